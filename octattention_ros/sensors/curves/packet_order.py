"""Restores the firing order of a cloud whose packets are interleaved.

A driver may stamp each packet on arrival. Sorting by time then merges packets that arrived in a
burst, and each keeps its own order. Several streams, each with a beam search, compete for every
return. A return that continues none of them starts a new run, and the runs are then concatenated.
"""

import numpy as np

from octattention_ros.jit import jit_helper, jit_loop
from octattention_ros.sensors.curves.direction_filter import load_measurement
from octattention_ros.sensors.curves.directions import ReturnDirections
from octattention_ros.sensors.curves.laser_array import LaserArray
from octattention_ros.sensors.curves.slot_search import (
    Beam,
    apply_candidates,
    create_beam,
    offer_continuations,
    offer_restarts,
)

_STREAM_COUNT = 5
_MAX_FIRING_GAP = 3  # a longer jump is more probably the start of the next packet
_MAX_IDLE_COUNT = 48  # returns of other streams after which a stream has ended
_PRUNING_RATIO = 0.03  # only the run is needed, and not the exact slot
_STREAM_DTYPE = np.dtype([(name, "i8") for name in ("start", "end", "last_index", "run")])


def restore_packet_order(directions: ReturnDirections, array: LaserArray) -> ReturnDirections:
    """Return `directions` in their probable firing order."""
    beam = create_beam(len(array.offset_weights), 1, _PRUNING_RATIO)
    hypotheses, deviations, candidates, nodes = (
        np.stack([values] * _STREAM_COUNT) for values in beam[:-1]
    )
    beams = Beam(hypotheses, deviations, candidates, nodes, _PRUNING_RATIO)
    streams = np.array([(0, 1, -_MAX_IDLE_COUNT, 0)] * _STREAM_COUNT, _STREAM_DTYPE)
    runs = np.empty(len(directions.ranges), np.int64)
    _assign_runs(directions, array, beams, streams, runs)
    order = runs.argsort(kind="stable")
    return ReturnDirections(*(values.take(order, axis=-1) for values in directions))


@jit_helper
def _get_beam(beams: Beam, index: int) -> Beam:
    return Beam(
        beams.hypotheses[index],
        beams.deviations[index],
        beams.candidates[index],
        beams.nodes[index],
        beams.pruning_ratio,
    )


@jit_helper
def _clear_candidates(candidates: np.ndarray) -> None:
    for candidate in candidates:
        if not candidate.probability:
            break
        candidate.probability = 0.0


@jit_loop
def _assign_runs(
    directions: ReturnDirections,
    array: LaserArray,
    beams: Beam,
    streams: np.ndarray,
    runs: np.ndarray,
) -> None:
    """Write the index of each return's run. The arrays of `beams` have a leading stream axis."""
    run_count = 0
    for index in range(len(runs)):
        measurement = load_measurement(directions, array, index)
        winner, is_accurate = -1, False
        for max_gap in (0, _MAX_FIRING_GAP):  # most returns are in some stream's next slot
            winner, best_probability = -1, 0.0
            for stream_index in range(_STREAM_COUNT):
                stream = streams[stream_index]
                if index - stream.last_index >= _MAX_IDLE_COUNT or is_accurate:
                    continue
                beam = _get_beam(beams, stream_index)
                _clear_candidates(beam.candidates)
                for parent in range(stream.start, stream.end):
                    is_match = offer_continuations(array, beam, measurement, parent, max_gap)
                    is_accurate |= is_match and (max_gap > 0 or stream.end - stream.start == 1)
                if beam.candidates[0].probability > best_probability:
                    winner, best_probability = stream_index, beam.candidates[0].probability
            if is_accurate:
                break
        if not is_accurate:
            oldest = newest = 0
            for stream_index in range(_STREAM_COUNT):
                if streams[stream_index].last_index < streams[oldest].last_index:
                    oldest = stream_index
                if streams[stream_index].last_index > streams[newest].last_index:
                    newest = stream_index
            stream, beam = streams[oldest], _get_beam(beams, oldest)
            if winner != oldest:
                # A restart's probability depends on its distance from the latest return.
                _clear_candidates(beam.candidates)
                spare = stream.end % len(beam.hypotheses)
                beam.hypotheses[spare] = beams.hypotheses[newest, streams[newest].start]
                offer_restarts(array, beam, measurement, spare, False)
                if beam.candidates[0].probability > best_probability:
                    winner, stream.run, run_count = oldest, run_count, run_count + 1
        stream = streams[winner]
        stream.start, stream.end = apply_candidates(array, _get_beam(beams, winner), measurement, 0)
        stream.last_index, runs[index] = index, stream.run
