"""Rate control: meets a frame's byte budget by varying one quantisation parameter (QP).

The QP is the natural logarithm of `max_error` up to `error_limit`. Beyond that it drops the
farthest points. The logarithm of the frame size is approximately linear in it.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.container import PREAMBLE_SIZE, SectionType, sum_section_sizes
from octattention_ros.codec.encoder.frame_encoding import EncodedFrame
from octattention_ros.codec.encoder.octree_quantisation import build_octree_partition
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.frame_info import list_section_sizes
from octattention_ros.settings import EncoderSettings


class _SizeTarget(NamedTuple):
    """Fractions of the byte budget."""

    target_fraction: float
    min_fraction: float  # a frame of at least this size needs no further pass


# In a stream the window is wider, so that most frames need one pass.
_STREAM_TARGET, _FIRST_FRAME_TARGET = _SizeTarget(0.96, 0.88), _SizeTarget(0.985, 0.96)
_FIRST_PROGRESSIVE_TARGET = _SizeTarget(0.994, 0.985)
_MIN_ERROR, _DEFAULT_ERROR_LIMIT = 1e-4, 32.0  # metres
_MIN_SLOPE, _MAX_SLOPE = 0.1, 4.0
_MAX_QP_STEP = 2.0
# The change in QP from which two passes give a slope. Between sweeps, the scene changes too.
_MIN_SLOPE_INTERVAL, _MIN_PROGRESSIVE_SLOPE_INTERVAL = 0.05, 0.3
_MAX_PASS_COUNT = 5  # after which any frame within the budget is accepted
_BYTES_PER_NODE, _OVERHEAD_BYTES = 1 / 3, 200


class RateModel(NamedTuple):
    """A linear model of the logarithm of the frame size, through the last pass."""

    qp: float
    size: float  # bytes
    slope: float = 1.0  # decrease of log(size) per unit of QP; 0 before the first pass

    def add_measurement(self, qp: float, size: int, min_interval: float) -> "RateModel":
        """Return the model after a pass at `qp` gave `size` bytes."""
        if abs(qp - self.qp) < min_interval or not self.slope:
            return RateModel(qp, size, self.slope or 1.0)
        slope = math.log(self.size / size) / (qp - self.qp)
        return RateModel(qp, size, float(np.clip(slope, _MIN_SLOPE, _MAX_SLOPE)))


def _compute_min_qp(settings: EncoderSettings) -> float:
    return math.log(max(settings.max_error, _MIN_ERROR))


def initialise_rate_model(sweep: SourceSweep, byte_budget: int) -> RateModel:
    """Estimate the QP for `byte_budget` from the node count of each level of an octree."""
    max_error, qp = max(sweep.settings.max_error, 0.005), _compute_min_qp(sweep.settings)
    target_size = _FIRST_FRAME_TARGET.target_fraction * byte_budget
    bound = sweep.error_bound._replace(max_error=max_error)
    if octree := build_octree_partition(sweep.points, sweep.xyz, sweep.valid_mask, bound):
        sizes = _OVERHEAD_BYTES + _BYTES_PER_NODE * np.cumsum(list(map(len, octree.occupancy)))
        level_qps = math.log(max_error) + math.log(2) * np.arange(len(sizes))[::-1]
        if sizes[-1] > 3 * byte_budget:  # otherwise a range image may fit at the minimum QP
            qp = float(np.interp(math.log(target_size), np.log(sizes), level_qps))
    return RateModel(qp, target_size, 0.0)


def encode_within_budget(
    encode_pass: Callable[[float, float], EncodedFrame],
    settings: EncoderSettings,
    byte_budget: int,
    rate_model: RateModel,
) -> tuple[EncodedFrame, RateModel]:
    """Return a frame of at most `byte_budget` bytes, and the rate model at its QP.

    `encode_pass(max_error, point_fraction)` encodes the sweep once. Raise ValueError if no QP
    meets the budget.
    """
    min_qp = _compute_min_qp(settings)
    error_limit = settings.error_limit or max(_DEFAULT_ERROR_LIMIT, settings.max_error)
    first_target = _FIRST_PROGRESSIVE_TARGET if settings.progressive else _FIRST_FRAME_TARGET
    target_fraction, min_fraction = _STREAM_TARGET if rate_model.slope else first_target
    failing_qp, passing_qp = -math.inf, math.inf  # the search interval
    best: tuple[EncodedFrame, RateModel] | None = None
    for pass_count in itertools.count(1):
        # Take a secant step, or bisect if that leaves the interval.
        size_ratio = rate_model.size / (target_fraction * byte_budget)
        qp_step = min(math.log(size_ratio) / (rate_model.slope or 1.0), _MAX_QP_STEP)
        fits_at_min_qp = rate_model.qp == min_qp and rate_model.size <= byte_budget
        qp = min_qp if fits_at_min_qp else max(rate_model.qp + qp_step, min_qp)
        if not failing_qp < qp < passing_qp:
            qp = (max(failing_qp, min_qp) + min(passing_qp, failing_qp + 2 * _MAX_QP_STEP)) / 2

        excess_qp = max(qp - math.log(error_limit), 0.0)
        max_error = settings.max_error if qp == min_qp else math.exp(qp - excess_qp)
        point_fraction = math.exp(-excess_qp / 2) if settings.error_limit else 1.0
        frame = encode_pass(min(max_error, error_limit), point_fraction)
        size = PREAMBLE_SIZE + sum_section_sizes(frame.sections)
        is_new_sweep = settings.progressive and pass_count == 1
        min_interval = _MIN_PROGRESSIVE_SLOPE_INTERVAL if is_new_sweep else _MIN_SLOPE_INTERVAL
        rate_model = rate_model.add_measurement(qp, size, min_interval)
        if size <= byte_budget:
            best, passing_qp = (frame, rate_model), qp
        else:
            failing_qp = qp

        if best:
            is_close = best[1].size >= min_fraction * byte_budget
            if passing_qp == min_qp or is_close or pass_count >= _MAX_PASS_COUNT:
                return best
        else:
            is_max_qp = point_fraction < 1e-6 if settings.error_limit else excess_qp > 0
            if is_max_qp or (settings.keep_order and _sum_fixed_sizes(frame) > 0.9 * byte_budget):
                break
    raise ValueError(_format_budget_error(frame, settings, byte_budget))


def _sum_fixed_sizes(frame: EncodedFrame) -> int:
    """Return the bytes of the sections that a larger `max_error` does not reduce."""
    fixed_types = SectionType.EXACT_POINTS, SectionType.ATTRIBUTE, SectionType.CHECKSUM
    return sum_section_sizes(
        section for section in frame.sections if section.section_type in fixed_types
    )


def _format_budget_error(frame: EncodedFrame, settings: EncoderSettings, byte_budget: int) -> str:
    """Return a message with the largest sections of `frame`, and settings that reduce them."""
    sizes = list_section_sizes(frame.sections, frame.header)
    costs = [
        f"{label} takes {size:,}"
        for label, size in sorted(sizes, key=lambda entry: -entry[1])[:4]
        if not label.endswith("geometry")
    ]
    suggestions = []
    if any(section.section_type == SectionType.ATTRIBUTE for section in frame.sections):
        suggestions += ["fields=x,y,z", "a field_tolerance"]
    if settings.keep_order:
        suggestions.append("keep_order=false")
    suggestions.append("a larger max_bytes")
    return (
        f"a frame cannot fit in {byte_budget:,} bytes, as {', '.join(costs)};"
        f" try {', or '.join(suggestions)}"
    )
