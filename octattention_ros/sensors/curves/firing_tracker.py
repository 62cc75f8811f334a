"""Assigns each return of a cloud to a laser and a firing."""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel, jit_loop
from octattention_ros.sensors.curves.direction_filter import load_measurement
from octattention_ros.sensors.curves.directions import ReturnDirections
from octattention_ros.sensors.curves.laser_array import LaserArray, is_smooth_triple
from octattention_ros.sensors.curves.slot_search import (
    CONTINUATION,
    RESTART,
    Beam,
    apply_candidates,
    create_beam,
    offer_continuations,
    offer_restarts,
)

_MAX_FIRING_GAP = 64
_PRUNING_RATIO = 3e-4


class FiringTrack(NamedTuple):
    slots: np.ndarray  # (n,) int64 firing × laser count + laser; meaningless for an OUTLIER
    events: np.ndarray  # (n,) uint8: CONTINUATION, RESTART or OUTLIER
    mean_log_likelihood: float  # nats per return; 0 if the slots needed no search

    @property
    def mismatch_rate(self) -> float:
        """Restarts and outliers per return."""
        return np.count_nonzero(self.events != CONTINUATION) / len(self.events)


def track_firings(directions: ReturnDirections, array: LaserArray) -> FiringTrack:
    """Return the most probable ascending slots of the returns in `directions`."""
    return_count = len(directions.ranges)
    if array.keeps_missing_returns:
        events = _detect_jumps(directions, len(array.laser_ranks))
        return FiringTrack(directions.point_indices, events, 0.0)
    beam = create_beam(len(array.offset_weights), return_count, _PRUNING_RATIO)
    slots, events = np.empty(return_count, np.int64), np.empty(return_count, np.uint8)
    log_likelihood = _search_slots(directions, array, beam, slots, events)
    return FiringTrack(slots, events, log_likelihood / return_count)


@jit_kernel
def _detect_jumps(directions: ReturnDirections, laser_count: int) -> np.ndarray:
    """Return the events of a cloud whose point indices are its slots."""
    slots, angles = directions.point_indices, directions.angles
    events = np.full(len(slots), CONTINUATION, np.uint8)
    # The index of the return in each slot, which is offset by two firings; -1 for none.
    indices, quiet_end = np.full(slots[-1] + 2 * laser_count + 1, -1, np.int32), 0
    for index, slot in enumerate(slots):
        first, middle = indices[slot], indices[slot + laser_count]
        indices[slot + 2 * laser_count] = index
        if min(first, middle) >= 0 and slot >= quiet_end:
            triple = angles[first], angles[middle], angles[index]
            if not is_smooth_triple(*triple, directions.ranges[middle]):
                # A jump is in the triples of two firings.
                events[index], quiet_end = RESTART, slot + 2 * laser_count
    return events


@jit_loop
def _search_slots(
    directions: ReturnDirections,
    array: LaserArray,
    beam: Beam,
    slots: np.ndarray,
    events: np.ndarray,
) -> float:
    """Write `slots` and `events`, and return their log-likelihood."""
    start, end, node_count, log_likelihood, likelihood = 0, 1, 0, 0.0, 1.0
    for index in range(len(slots)):
        measurement = load_measurement(directions, array, index)
        for parent in range(start, end):
            is_accurate = index > 0 and offer_continuations(
                array, beam, measurement, parent, _MAX_FIRING_GAP
            )
            if parent == start and not is_accurate:
                offer_restarts(array, beam, measurement, parent, index > 0)
        likelihood *= beam.candidates[0].probability
        if index & 7 == 7:
            log_likelihood, likelihood = log_likelihood + np.log(likelihood), 1.0
        start, end = apply_candidates(array, beam, measurement, node_count)
        node_count += end - start
    node_index = beam.hypotheses[start].node
    for index in range(len(slots) - 1, -1, -1):
        node = beam.nodes[node_index]
        slots[index], events[index], node_index = node.slot, node.event, node.parent
    return log_likelihood + np.log(likelihood)
