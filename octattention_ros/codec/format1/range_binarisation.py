"""Binarisation of a range bin into a sequence of binary decisions.

The decisions are, in order: the return flag, the index of the nearest predictor candidate (a range
from the causal neighbourhood), and the residual from that candidate as a zero flag, a sign and a
truncated unary/Exp-Golomb magnitude. A decision that earlier ones imply is not coded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from octattention_ros.codec.entropy.context_quantisation import to_int64
from octattention_ros.codec.range_image.image import MAX_RANGE_BIN
from octattention_ros.jit import jit_helper, jit_inline, jit_kernel

CANDIDATE_COUNT = 7
MIN_CANDIDATE_SEPARATION = 5  # range bins; a closer candidate is a duplicate
MAX_RANGE_DECISIONS = 64
BYPASS = 0  # decision index of an equiprobable bit, coded without the network

# Decision indices, which select a row of the output layer.
_RETURN_DECISION, _FIRST_CANDIDATE_DECISION = 1, 2
_UNARY_PREFIX_COUNT, _EXPONENTIAL_PREFIX_COUNT, _SUFFIX_CONTEXT_COUNT = 6, 13, 10
_MAGNITUDE_DECISION_COUNT = _UNARY_PREFIX_COUNT + _EXPONENTIAL_PREFIX_COUNT + _SUFFIX_CONTEXT_COUNT
_FIRST_RESIDUAL_DECISION = _FIRST_CANDIDATE_DECISION + CANDIDATE_COUNT
_RESIDUAL_DECISION_COUNT = 2 + 2 * _MAGNITUDE_DECISION_COUNT  # zero flag, sign, two magnitudes
_MAX_RESIDUAL_CONTEXT = 3  # candidates from this index on share their residual decisions

DecisionCoder = Callable[[Any, int, bool], bool]


@jit_helper
def _compute_candidate_interval(candidates: np.ndarray, candidate_index: int) -> tuple[int, int]:
    """Return the inclusive interval of range bins whose nearest candidate is `candidate_index`.

    A bin midway between two candidates belongs to the smaller one.
    """
    min_bin, max_bin = 1, MAX_RANGE_BIN
    for other_candidate in candidates:
        midpoint = (other_candidate + candidates[candidate_index]) >> 1
        min_bin = (
            max(min_bin, midpoint + 1)
            if 0 < other_candidate < candidates[candidate_index]
            else min_bin
        )
        max_bin = (
            min(max_bin, midpoint) if other_candidate > candidates[candidate_index] else max_bin
        )
    return min_bin, max_bin


@jit_inline
def code_range(
    code_decision: DecisionCoder,
    coder_state: Any,
    candidates: np.ndarray,
    is_return_known: bool,
    range_bin: int,
) -> int:
    """Encode or decode one range bin against its (CANDIDATE_COUNT,) `candidates`, and return it.

    `code_decision(coder_state, decision, bit)` codes each bit. A decoder ignores `range_bin`. If
    `is_return_known`, a skip flag has signalled a return and the return flag is omitted.
    """
    if not (is_return_known or code_decision(coder_state, _RETURN_DECISION, range_bin > 0)):
        return 0
    last_index = CANDIDATE_COUNT - 1
    while candidates[last_index] == 0:
        last_index -= 1
    candidate_index, min_bin, max_bin = 0, 1, MAX_RANGE_BIN
    while last_index:
        if candidates[candidate_index]:
            min_bin, max_bin = _compute_candidate_interval(candidates, candidate_index)
            if candidate_index == last_index or code_decision(
                coder_state,
                _FIRST_CANDIDATE_DECISION + candidate_index,
                min_bin <= range_bin <= max_bin,
            ):
                break
        candidate_index += 1

    candidate = to_int64(candidates[candidate_index])
    base_decision = (
        _FIRST_RESIDUAL_DECISION
        + min(candidate_index, _MAX_RESIDUAL_CONTEXT) * _RESIDUAL_DECISION_COUNT
    )
    if code_decision(coder_state, base_decision, range_bin == candidate):
        return candidate
    is_positive = candidate == min_bin or (
        candidate < max_bin and code_decision(coder_state, base_decision + 1, range_bin > candidate)
    )
    max_magnitude = max_bin - candidate if is_positive else candidate - min_bin
    magnitude = abs(range_bin - candidate)
    base_decision += 2 + _MAGNITUDE_DECISION_COUNT * is_positive

    # The magnitude is in [min_magnitude, min_magnitude + interval_width). The prefix advances by
    # intervals of width 1, then of doubling width. The suffix bisects the final interval.
    min_magnitude, interval_width, prefix_length = 1, 1, 0
    while min_magnitude + interval_width <= max_magnitude:
        if not code_decision(
            coder_state,
            base_decision + min(prefix_length, _UNARY_PREFIX_COUNT + _EXPONENTIAL_PREFIX_COUNT - 1),
            magnitude >= min_magnitude + interval_width,
        ):
            break
        min_magnitude, prefix_length = min_magnitude + interval_width, prefix_length + 1
        interval_width <<= prefix_length >= _UNARY_PREFIX_COUNT
    decision = (
        base_decision
        + _UNARY_PREFIX_COUNT
        + _EXPONENTIAL_PREFIX_COUNT
        + min(prefix_length - _UNARY_PREFIX_COUNT, _SUFFIX_CONTEXT_COUNT - 1)
    )
    while interval_width > 1:
        interval_width >>= 1
        if min_magnitude + interval_width <= max_magnitude and code_decision(
            coder_state, decision, magnitude >= min_magnitude + interval_width
        ):
            min_magnitude += interval_width
        decision = BYPASS
    return candidate + min_magnitude if is_positive else candidate - min_magnitude


@jit_helper
def _record_decision(decisions: np.ndarray, decision: int, bit: bool) -> bool:
    """Append `decision` to `decisions`, negated if `bit` is 0. `decisions[0]` holds the count."""
    if decision != BYPASS and decisions[0] < len(decisions) - 1:
        decisions[0] += 1
        decisions[decisions[0]] = decision if bit else -decision
    return bit


@jit_kernel
def binarise_ranges(
    candidates: np.ndarray,
    is_return_known: np.ndarray,
    range_bins: np.ndarray,
    max_decision_count: int,
) -> np.ndarray:
    """Return the (n, max_decision_count) int16 training targets of (n,) `range_bins`.

    Each row lists the indices of the non-bypass decisions, negated where the bit is 0, and is
    padded with zeros.
    """
    decisions = np.zeros((len(range_bins), 1 + max_decision_count), np.int16)
    for node in range(len(range_bins)):
        code_range(
            _record_decision,
            decisions[node],
            candidates[node],
            is_return_known[node],
            np.int64(range_bins[node]),
        )
    return decisions[:, 1:]
