"""The decisions of the setting `progressive`: the coarse layer, and which points to merge."""

import itertools

import numpy as np

from octattention_ros.cloud import extract_coordinates
from octattention_ros.codec.companding import ErrorBound, compute_distances
from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.encoder.octree_quantisation import build_octree_partition
from octattention_ros.codec.encoder.octree_thinning import thin_octree
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.entropy_models import EntropyModel
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.octree.coarse_points import encode_coarse_points
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partial_decoding import compute_prefix_errors, decode_partial_frame
from octattention_ros.codec.partition import DecodingContext, InterReference
from octattention_ros.codec.reconstruction import ERROR_BOUND_MARGIN
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.jit import jit_kernel

# The coarse layer's bound is COARSE_ERROR metres, up to a max_error of _MAX_FINE_ERROR. Beyond that
# it is a multiple of max_error that an octree without its last two levels meets by itself.
COARSE_ERROR, _MAX_FINE_ERROR, _COARSE_ERROR_RATIO = 0.5, 0.14, 4.01
_MAX_LAYER_FRACTION = 0.395  # of the frame's bytes
_MAX_PREFIX_FRACTION = 0.37  # the same, before the coarse points
_MAX_PREFIX_TRIAL_COUNT = 2
# An octree level with a larger bound than this misses too many points, and the next one is better.
_MAX_LEVEL_ERROR_RATIO = 1.15
_MAX_CELL_INDEX = 2.0**40
_BINS_PER_OCTAVE = 8  # of distance, in the search for the dense points


def insert_coarse_layer(
    sections: list[Section],
    header: FrameHeader,
    sweep: SourceSweep,
    reference: InterReference | None,
    entropy_model: EntropyModel,
    thread_pool: ThreadPool,
) -> list[Section]:
    """Return `sections` with the coarse points that give an early prefix an error bound.

    `reference` is None for a keyframe.
    """
    is_fine = header.max_error <= _MAX_FINE_ERROR
    error_bound = COARSE_ERROR if is_fine else _COARSE_ERROR_RATIO * header.max_error
    header_count = 2 if reference else 1
    if header.beam_points and header.cartesian_points:
        sections = _advance_octree_levels(sections, header, header_count, error_bound)
    ends = list(itertools.accumulate(section.size for section in sections))
    count = max(int(np.searchsorted(ends, _MAX_PREFIX_FRACTION * ends[-1])), header_count)
    errors = list(compute_prefix_errors(sections[:count], header))
    if errors[-1] <= error_bound or _MAX_LEVEL_ERROR_RATIO * error_bound < errors[-1] < np.inf:
        return sections
    is_octree = any(section.section_type == SectionType.OCTREE_GEOMETRY for section in sections)
    if errors[-1] == np.inf and is_octree and not (header.beam_points or header.stray_points):
        return sections  # coarse points would repeat the octree's first levels

    trial_count = _MAX_PREFIX_TRIAL_COUNT if errors[-1] == np.inf else 1
    best_end, best_sections = np.inf, sections
    for index in range(count, max(count - trial_count, header_count - 1), -1):
        context = DecodingContext(SectionPayloads(sections[:index]), header, thread_pool)
        if not (section := _cover_prefix(context, sweep, error_bound, reference, entropy_model)):
            break
        if (end := ends[index - 1] + section.size) < best_end:
            best_end, best_sections = end, [*sections[:index], section, *sections[index:]]
        if end <= _MAX_LAYER_FRACTION * (ends[-1] + section.size):
            break
    return best_sections


def _advance_octree_levels(
    sections: list[Section], header: FrameHeader, index: int, error_bound: float
) -> list[Section]:
    """Move the octree's sections, until they about reach `error_bound`, to `index`."""
    start = [section.section_type for section in sections].index(SectionType.OCTREE_PARAMETERS)
    stop = start + 1
    for error in list(OctreePartition.compute_prefix_errors(sections, header))[stop:]:
        if sections[stop].section_type != SectionType.OCTREE_GEOMETRY:
            break
        stop += 1
        if error <= _MAX_LEVEL_ERROR_RATIO * error_bound:
            break
    return [*sections[:index], *sections[start:stop], *sections[index:start], *sections[stop:]]


def _cover_prefix(
    context: DecodingContext,
    sweep: SourceSweep,
    error_bound: float,
    reference: InterReference | None,
    entropy_model: EntropyModel,
) -> Section | None:
    """Return the coarse points for the prefix `context`, or None if no octree can hold them."""
    prefix_xyz = extract_coordinates(decode_partial_frame(context, entropy_model, reference).points)
    is_missed = _find_missed_points(
        np.ascontiguousarray(sweep.xyz),
        sweep.valid_mask,
        np.ascontiguousarray(prefix_xyz),
        error_bound * ERROR_BOUND_MARGIN,
    )
    octree = build_octree_partition(sweep.points, sweep.xyz, is_missed, ErrorBound(error_bound))
    if (len(octree.point_indices) if octree else 0) < np.count_nonzero(is_missed):
        return None
    octree = octree and thin_octree(octree, sweep.xyz, error_bound)
    if octree and octree.leaf_cells.shape[1] > context.header.points:
        return None
    coder = entropy_model.get_coder(OctreePartition)
    return encode_coarse_points(octree, error_bound, coder, context.thread_pool)


@jit_kernel
def _find_missed_points(
    xyz: np.ndarray, valid_mask: np.ndarray, targets: np.ndarray, radius: float
) -> np.ndarray:
    """Return which valid points of the (3, n) `xyz` have none of `targets` within `radius`.

    The targets are in a hash table of cells of twice `radius`, so a point searches eight cells.
    """

    def hash_cell(x: float, y: float, z: float) -> np.int64:
        key = np.int64(0)
        for value in (x, y, z):
            cell = min(max(np.floor(value / (2 * radius)), -_MAX_CELL_INDEX), _MAX_CELL_INDEX)
            key = (key + np.int64(cell)) * 0x2545F4914F6CDD1D
        return key >> 40 & 0xFFFF

    def is_near(index: int, target: int) -> bool:
        x, y = xyz[0, index] - targets[0, target], xyz[1, index] - targets[1, target]
        z = xyz[2, index] - targets[2, target]
        return x * x + y * y + z * z < radius * radius

    heads, successors = np.full(1 << 16, -1, np.int32), np.empty(targets.shape[1], np.int32)
    for target in range(len(successors)):
        bucket = hash_cell(targets[0, target], targets[1, target], targets[2, target])
        heads[bucket], successors[target] = target, heads[bucket]
    is_missed, last_target = valid_mask.copy(), 0
    for index in range(len(is_missed) if len(successors) else 0):
        is_missed[index] = is_missed[index] and not is_near(index, last_target)
        for corner in range(8):
            if not is_missed[index]:
                break
            target = heads[
                hash_cell(
                    xyz[0, index] + radius * ((corner & 1) * 2 - 1),
                    xyz[1, index] + radius * ((corner & 2) - 1),
                    xyz[2, index] + radius * ((corner & 4) // 2 - 1),
                )
            ]
            while target >= 0 and not is_near(index, target):
                target = successors[target]
            if target >= 0:
                is_missed[index], last_target = False, target
    return is_missed


def find_dense_points(sweep: SourceSweep, min_points_per_leaf: float) -> np.ndarray:
    """Return the (n,) mask of the near points that are cheaper merged in an octree's leaves.

    That is a ball around the origin, since a ragged border would cost bits in a range image.
    """
    is_dense = np.zeros(len(sweep.valid_mask), bool)
    octree = build_octree_partition(sweep.points, sweep.xyz, sweep.valid_mask, sweep.error_bound)
    if not octree:
        return is_dense
    centres = octree.leaf_cells + np.array(octree.parameters.corner, float)[:, None]
    bins = (_BINS_PER_OCTAVE * np.log2(1 + compute_distances(centres))).astype(np.intp)
    gains = np.bincount(bins, np.bincount(octree.leaf_indices) - min_points_per_leaf)
    is_dense_leaf = bins < np.append(0, gains.cumsum()).argmax()
    is_dense[octree.point_indices] = is_dense_leaf.take(octree.leaf_indices)
    return is_dense
