"""Decides whether a point sequence replaces the octree, and quantises points to its grid."""

import math
import struct
from collections.abc import Mapping

import numpy as np

from octattention_ros.codec.container import SectionType, sum_section_sizes
from octattention_ros.codec.encoder.frame_encoding import (
    EncodedFrame,
    EncodingContext,
    encode_frame,
)
from octattention_ros.codec.encoder.octree_quantisation import select_grid_step
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.point_sequence.cell_coding import MAX_CELL, encode_cells
from octattention_ros.codec.point_sequence.partition import (
    PointSequencePartition,
    SequenceGrid,
)
from octattention_ros.codec.reconstruction import (
    ERROR_BOUND_MARGIN,
    check_error_bound,
)
from octattention_ros.settings import AXES
from octattention_ros.stage_timers import time_stage

_RUN_COUNT, _RUN_LENGTH = 8, 256  # of the points from which the size is estimated
_MAX_SIZE_RATIO = 1.05  # of that estimate, which includes the cost of learning, to the octree
_MIN_POINT_COUNT = 32
# In the metadata of a cloud from a LAS file: its scales and offsets, and metres per unit.
_LAS_SCALES = struct.Struct("<131x6d")
_LAS_UNITS = struct.Struct("<48x3d")


def encode_sequence_if_smaller(
    sweep: SourceSweep, frame: EncodedFrame, context: EncodingContext
) -> EncodedFrame:
    """Return the smaller of `frame` and, if that has no sensor partition, a point sequence."""
    settings = sweep.settings
    is_allowed = settings.lattice == "auto" and settings.keep_order and frame.is_keyframe
    if not is_allowed or frame.header.beam_points or frame.header.format_version == 1:
        return frame
    other_types = SectionType.HEADER, SectionType.ATTRIBUTE, SectionType.CHECKSUM
    geometry = (section for section in frame.sections if section.section_type not in other_types)
    with time_stage("tree"):
        partition = _build_point_sequence(sweep, sum_section_sizes(geometry))
    if not partition:
        return frame
    sequence_frame = encode_frame(sweep, [partition], frame.attribute_modes, None, context)
    return min(frame, sequence_frame, key=lambda item: sum_section_sizes(item.sections))


def _build_point_sequence(sweep: SourceSweep, octree_size: int) -> PointSequencePartition | None:
    """Return the point sequence of `sweep` if it is likely to take under `octree_size` bytes."""
    point_indices, max_error = np.flatnonzero(sweep.valid_mask), sweep.settings.max_error
    if len(point_indices) < _MIN_POINT_COUNT:
        return None
    run_length = min(_RUN_LENGTH, len(point_indices) // _RUN_COUNT)
    starts = np.arange(_RUN_COUNT)[:, None] * (len(point_indices) // _RUN_COUNT)
    sample = sweep.xyz.take(point_indices[starts + np.arange(run_length)].ravel(), axis=1)
    grid = _select_grid(sweep, sample)
    if not (grid and grid.is_valid()):
        return None
    sample_size = len(encode_cells(_quantise_points(sample, grid)))
    if sample_size * len(point_indices) > _MAX_SIZE_RATIO * octree_size * sample.shape[1]:
        return None

    xyz, dtype = sweep.xyz.take(point_indices, axis=1), sweep.points.dtype
    cells = _quantise_points(xyz, grid)
    if max_error:
        reconstructed_xyz = grid.reconstruct_points(cells, dtype)
        is_within_bound = check_error_bound(reconstructed_xyz, xyz, sweep.error_bound)
        if not is_within_bound.any():
            return None
        point_indices, cells = point_indices[is_within_bound], cells[:, is_within_bound]
        reconstructed_xyz = [values[is_within_bound] for values in reconstructed_xyz]
    else:  # float residuals restore the original values
        reconstructed_xyz = [sweep.points[axis][point_indices] for axis in AXES]
    return PointSequencePartition(
        None, point_indices, reconstructed_xyz, grid, cells, not max_error, dtype
    )


@np.errstate(all="ignore")
def _compute_multiples(xyz: np.ndarray, grid: SequenceGrid) -> np.ndarray:
    """Return the unrounded cells of the (3, n) `xyz`, within ±MAX_CELL."""
    multiples = (xyz / grid.metres_per_unit - grid.offsets) / grid.scales
    return np.fmin(np.fmax((multiples - grid.phases) / grid.strides, -MAX_CELL), MAX_CELL)


def _quantise_points(xyz: np.ndarray, grid: SequenceGrid) -> np.ndarray:
    return np.rint(_compute_multiples(xyz, grid)).astype(np.int64)


def _select_grid(sweep: SourceSweep, sample: np.ndarray) -> SequenceGrid | None:
    """Return the coarsest grid for the (3, k) `sample` of `sweep`, or None if there is none."""
    max_error, zeros, ones = sweep.settings.max_error, np.zeros((3, 1)), np.ones((3, 1))
    if grid := _read_las_grid(sweep.cloud.metadata):
        multiples = _compute_multiples(sample, grid)
        if np.abs(multiples - (integers := np.rint(multiples).astype(np.int64))).max() < 0.25:
            divisors = np.gcd.reduce(np.diff(integers), axis=1, keepdims=True).clip(1)
            # A cell of k stored values is wider than the distance between the outermost of them.
            width = 2 * max_error * ERROR_BOUND_MARGIN**2 / math.sqrt(3)
            counts = width // np.abs(divisors * grid.scales * grid.metres_per_unit) + 1
            phases = integers[:, :1] % divisors + (counts - 1) % 2 * divisors / 2
            return grid._replace(strides=counts * divisors, phases=phases)
    step = select_grid_step(sample, sweep.points.dtype, max_error)
    return SequenceGrid(ones, zeros, step * ones, zeros, ones) if step else None


def _read_las_grid(metadata: Mapping[str, bytes]) -> SequenceGrid | None:
    """Return the grid of the LAS file that a cloud came from. Its points may have moved since."""
    header, units = metadata.get("las_header", b""), metadata.get("las_grid", b"")
    if len(header) < _LAS_SCALES.size or len(units) < _LAS_UNITS.size:
        return None
    values = 1, 1, 1, 0, 0, 0, *_LAS_SCALES.unpack_from(header), *_LAS_UNITS.unpack_from(units)
    grid = SequenceGrid(*np.array(values, float).reshape(-1, 3, 1))
    return grid if grid.is_valid() and (grid.scales * grid.metres_per_unit).all() else None
