"""Coding of the point order of a cloud that is not in cell scan order.

A point's rank is its index in cell scan order. Sorting or filtering leaves ascending and descending
runs of ranks, and a new run often starts next to the end of a recent one.
"""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.entropy.adaptive_models import (
    INTEGER_CONTEXT_COUNT,
    MAX_INTEGER_DECISIONS,
    code_flag,
    code_signed,
    create_probability_table,
)
from octattention_ros.codec.entropy.context_quantisation import count_bits
from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)
from octattention_ros.jit import jit_helper, jit_loop

_RUN_HISTORY_SIZE = 8
_RUN_LENGTH_CONTEXT_COUNT = 24


class _PermutationTables(NamedTuple):
    """Adaptive probability tables."""

    continuation: np.ndarray  # flags: the run continues, or reverses
    resumption: np.ndarray  # flags: the rank is next to the end of a recent run
    distance: np.ndarray  # signed rank differences


def encode_permutation(ranks: np.ndarray) -> bytes:
    """Encode the (n,) `ranks` of the points. The identity permutation takes no bytes."""
    if np.array_equal(ranks, np.arange(len(ranks))):
        return b""
    coder = create_range_encoder(len(ranks) * MAX_INTEGER_DECISIONS)
    _code_permutation(coder, ranks.astype(np.int64))
    return b"\1" + finish_stream(coder)


def decode_permutation(data: bytes, point_count: int) -> np.ndarray:
    """Decode (point_count,) ranks. Raise ValueError if they are not a permutation."""
    ranks = np.arange(point_count)
    if data and not _code_permutation(create_range_decoder(data[1:]), ranks):
        raise ValueError(f"point order must list each rank in 0..{point_count - 1} exactly once")
    return ranks


def _code_permutation(coder: RangeCoder, ranks: np.ndarray) -> bool:
    """Encode or decode `ranks` in place. Return whether they are a permutation."""
    flag_tables = (
        create_probability_table(2, 16 * _RUN_LENGTH_CONTEXT_COUNT),
        create_probability_table(3, 4 * _RUN_HISTORY_SIZE),
    )
    tables = _PermutationTables(*flag_tables, create_probability_table(3, INTEGER_CONTEXT_COUNT))
    # The kernel offsets ranks by 2, with two unavailable sentinel ranks at each end.
    is_free = np.pad(np.ones(len(ranks), bool), 2)
    return _code_ranks(coder, tables, ranks, is_free, np.ones(_RUN_HISTORY_SIZE, np.int64))


@jit_helper
def _code_run_start(
    coder: RangeCoder,
    tables: _PermutationTables,
    is_free: np.ndarray,
    run_ends: np.ndarray,
    run_length: int,
    rank: int,
) -> int:
    """Code the first `rank` of a run: next to one of `run_ends`, or as a signed difference."""
    run_class = min(run_length, 2) if run_length < 6 else 2
    for history_index in range(1, _RUN_HISTORY_SIZE):
        for side in range(2):
            adjacent_rank = run_ends[history_index] + 1 - 2 * side
            context = 4 * history_index + 2 * side + (abs(adjacent_rank - run_ends[0]) < 16)
            if is_free[adjacent_rank] and code_flag(
                coder, tables.resumption[run_class], context, rank == adjacent_rank
            ):
                return adjacent_rank
    expected_bit_length = count_bits(abs(run_ends[1] - run_ends[0])) * (run_length == 0)
    return run_ends[0] + code_signed(
        coder, tables.distance[run_class], expected_bit_length, rank - run_ends[0]
    )


@jit_loop
def _code_ranks(
    coder: RangeCoder,
    tables: _PermutationTables,
    ranks: np.ndarray,
    is_free: np.ndarray,
    run_ends: np.ndarray,
) -> bool:
    """Encode or decode `ranks` in place. Return False at a rank that is invalid or repeated."""
    direction, run_length, previous_run_length = 1, 0, 0
    for point_index in range(len(ranks)):
        rank, previous_rank = ranks[point_index] + 2, run_ends[0]
        history_context = (previous_run_length == 0) + 2 * (
            abs(run_length - previous_run_length) < 2
        )
        context = (
            16 * min(run_length, _RUN_LENGTH_CONTEXT_COUNT - 1)
            + 4 * history_context
            + 2 * (direction > 0)
        )
        context += not is_free[min(max(previous_rank + 2 * direction, 0), len(is_free) - 1)]
        if is_free[previous_rank + direction] and code_flag(
            coder, tables.continuation[0], context, rank == previous_rank + direction
        ):
            rank, run_length = previous_rank + direction, run_length + 1
        elif is_free[previous_rank - direction] and code_flag(
            coder, tables.continuation[1], context, rank == previous_rank - direction
        ):
            rank, run_length, direction = previous_rank - direction, run_length + 1, -direction
        else:
            rank = _code_run_start(coder, tables, is_free, run_ends, run_length, rank)
            if not (0 <= rank < len(is_free) and is_free[rank]):
                return False
            for history_index in range(_RUN_HISTORY_SIZE - 1, 0, -1):
                run_ends[history_index] = run_ends[history_index - 1]
            run_length, previous_run_length = 0, run_length
        ranks[point_index], run_ends[0], is_free[rank] = rank - 2, rank, False
    return True
