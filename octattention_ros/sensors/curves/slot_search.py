"""One step of a beam search for the slots of returns. A slot is firing × laser count + laser.

Each hypothesis has a filter of the laser array's angles. A return continues a hypothesis in a later
slot, restarts its filter (after a flyback or a long gap), or is an outlier. Most returns have one
hypothesis and one plausible slot.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_helper
from octattention_ros.sensors.curves.direction_filter import (
    DEVIATION_DTYPE,
    STATE_FIELDS,
    Measurement,
    compute_innovation,
    compute_interval,
    compute_squared_jump,
    project_firing,
    restart_filter,
    update_filter,
)
from octattention_ros.sensors.curves.laser_array import LaserArray

CONTINUATION, RESTART, OUTLIER = range(3)
_BEAM_WIDTH = 12
_NEXT_SLOT_PRIOR, _RESTART_PRIOR, _OUTLIER_PRIOR = 0.7, 2e-3, 1e-4

_HYPOTHESIS_DTYPE = np.dtype(
    [
        ("probability", "f8"),  # relative to the best hypothesis
        ("node", "i8"),  # index of the last decision
        ("history", "i8"),  # a hash of the last eight decisions
        *STATE_FIELDS,
    ]
)
_CANDIDATE_DTYPE = np.dtype(
    [("probability", "f8"), *((name, "i8") for name in ("parent", "firing", "laser", "event"))]
)
_NODE_DTYPE = np.dtype([("parent", "i4"), ("event", "i4"), ("slot", "i8")])


class Beam(NamedTuple):
    """Hypotheses alternate between the two halves of the first two arrays."""

    hypotheses: np.ndarray  # (2 · _BEAM_WIDTH,)
    deviations: np.ndarray  # (2 · _BEAM_WIDTH, lasers)
    candidates: np.ndarray  # (_BEAM_WIDTH,) by descending probability; 0 for an unused entry
    nodes: np.ndarray  # the tree of decisions
    pruning_ratio: float  # of the best hypothesis's probability, below which another is dropped


def create_beam(laser_count: int, step_count: int, pruning_ratio: float) -> Beam:
    """Return a beam with one hypothesis, which can record the decisions of `step_count` returns."""
    hypotheses = np.zeros(2 * _BEAM_WIDTH, _HYPOTHESIS_DTYPE)
    hypotheses["probability"], hypotheses["firing"] = 1.0, -1
    return Beam(
        hypotheses,
        np.zeros((2 * _BEAM_WIDTH, laser_count), DEVIATION_DTYPE),
        np.zeros(_BEAM_WIDTH, _CANDIDATE_DTYPE),
        np.empty(_BEAM_WIDTH * step_count, _NODE_DTYPE),  # most pages are never touched
        pruning_ratio,
    )


@jit_helper
def _offer_candidate(beam: Beam, probability: float, decision: tuple[int, int, int, int]) -> None:
    """Insert `decision` (parent, firing, laser, event) unless it is too improbable."""
    candidates, index = beam.candidates, _BEAM_WIDTH - 1
    if probability > max(
        candidates[index].probability, beam.pruning_ratio * candidates[0].probability
    ):
        while index and candidates[index - 1].probability < probability:
            if candidates[index - 1].probability:
                candidates[index] = candidates[index - 1]
            index -= 1
        candidate = candidates[index]
        candidate.probability = probability
        candidate.parent, candidate.firing, candidate.laser, candidate.event = decision


@jit_helper
def _offer_slot(
    array: LaserArray, beam: Beam, measurement: Measurement, parent: int, firing: int, laser: int
) -> bool:
    """Offer a continuation. Return whether it is so accurate that no other slot can compete."""
    state, deviation = beam.hypotheses[parent], beam.deviations[parent, laser]
    squared_error, variance = compute_innovation(
        array, state, deviation, measurement, firing, laser
    )
    skipped_count = (firing - state.firing) * len(array.offset_weights) + laser - state.laser - 1
    inverse_prior = 1 / _NEXT_SLOT_PRIOR
    if skipped_count:
        inverse_prior = skipped_count * (skipped_count + 1) / (1 - _NEXT_SLOT_PRIOR)
    # The density of Student's t with 4 degrees of freedom, without the common factor 1 / 2π.
    scale = variance + squared_error / 4
    probability = state.probability * variance * variance / (scale * scale * scale * inverse_prior)
    _offer_candidate(beam, probability, (parent, firing, laser, CONTINUATION))
    return scale < 2.5 * variance and 16 * scale < array.speed**2


@jit_helper
def offer_continuations(
    array: LaserArray, beam: Beam, measurement: Measurement, parent: int, max_gap: int
) -> bool:
    """Offer each laser's next firing, and its nearest within `max_gap`; for 0, only the next slot.

    Return whether an accurate slot ended the search.
    """
    state, laser_count = beam.hypotheses[parent], len(array.offset_weights)
    next_laser = state.laser + 1 if state.laser + 1 < laser_count else 0
    for attempt in range(2 * laser_count if max_gap else 1):
        laser = (state.laser + 1 + attempt) % laser_count if attempt else next_laser
        firing = state.firing + (laser <= state.laser)
        if attempt >= laser_count:
            deviation = beam.deviations[parent, laser]
            nearest_firing = project_firing(array, state, deviation, measurement, laser, max_gap)
            firing = max(nearest_firing, firing + 1)
        if _offer_slot(array, beam, measurement, parent, firing, laser) and attempt < laser_count:
            return True
    return False


@jit_helper
def offer_restarts(
    array: LaserArray, beam: Beam, measurement: Measurement, parent: int, allows_outlier: bool
) -> None:
    """Offer a restart from each laser, and an outlier. Short jumps are more probable."""
    state, laser_count = beam.hypotheses[parent], len(array.offset_weights)
    max_density = 0.0
    for laser in range(laser_count):
        squared_jump = compute_squared_jump(array, state, measurement, laser)
        density = state.probability / (squared_jump + 16 * array.speed**2)
        probability = density * _RESTART_PRIOR / laser_count
        _offer_candidate(beam, probability, (parent, state.firing + 1, laser, RESTART))
        max_density = max(max_density, density)
    if allows_outlier:
        decision = parent, state.firing, state.laser, OUTLIER
        _offer_candidate(beam, max_density * _OUTLIER_PRIOR, decision)


@jit_helper
def apply_candidates(
    array: LaserArray, beam: Beam, measurement: Measurement, node_count: int
) -> tuple[int, int]:
    """Turn the candidates into hypotheses and clear them. Return the hypotheses' index range."""
    best, laser_count = beam.candidates[0], len(array.offset_weights)
    start = _BEAM_WIDTH if best.parent < _BEAM_WIDTH else 0
    if beam.candidates[1].probability < beam.pruning_ratio * best.probability:
        start = best.parent  # the only survivor needs no copy
    index, scale = start, 1 / best.probability
    for rank in range(_BEAM_WIDTH):
        candidate = beam.candidates[rank]
        probability, candidate.probability = candidate.probability * scale, 0.0
        if not probability:
            break
        parent = beam.hypotheses[candidate.parent]
        code = (candidate.firing - parent.firing) * 32 + candidate.laser + 85 * candidate.event
        history = parent.history << 8 | (code + (code >> 8)) & 255
        is_redundant = rank > 0 and (probability < beam.pruning_ratio or start == best.parent)
        for other_index in range(start, index):
            is_redundant |= beam.hypotheses[other_index].history == history
        if is_redundant:
            continue
        if index != candidate.parent:
            beam.hypotheses[index] = parent
            for laser in range(laser_count):
                beam.deviations[index, laser] = beam.deviations[candidate.parent, laser]
        state, node = beam.hypotheses[index], beam.nodes[node_count]
        time = compute_interval(array, state, candidate.firing, candidate.laser)
        node.parent, node.event = state.node, candidate.event
        node.slot = candidate.firing * laser_count + candidate.laser
        state.probability, state.history, state.node = probability, history, node_count
        state.firing, state.laser = candidate.firing, candidate.laser
        if candidate.event == RESTART:
            restart_filter(array, state, beam.deviations[index], measurement)
        elif candidate.event == CONTINUATION:
            update_filter(array, state, beam.deviations[index, state.laser], measurement, time)
        index, node_count = index + 1, node_count + 1
    return start, index
