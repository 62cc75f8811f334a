"""The octree networks of format 2: their architectures, and the distributions that they output.

A node's occupancy is two 16-way symbols: its four lower children, then its four upper ones. A
perceptron on the node's features gives the lower symbol's logits, and the inputs of one more layer,
which also sees the lower symbol and gives the upper one's logits.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from octattention_ros.models.octree_features import (
    DETAILED_LIST_SIZE,
    NEAREST_NAMES,
    REFERENCE_NAMES,
    STATISTIC_SHIFTS,
)
from octattention_ros.models.plane_network import (
    ACTIVATION_BITS,
    ACTIVATION_LIMIT,
    CHANNEL_MULTIPLE,
    approximate_exp2,
)

SYMBOL_COUNT = 16
FREQUENCY_BITS = 15
HEIGHT_CLASS_COUNT = 4  # rows of the first layer's bias: heights 1, 2, 3 and greater
# Bytes before a node's extracted features: its two symbols, its height class, and 1 if it is coded.
TILE_LABEL_COUNT = 4
MAX_LOGIT = 30.0
SLOT_BITS = 6  # the search replaces these low bits of a float32 distance by the candidate's number


class NeighbourSearch(NamedTuple):
    list_size: int  # how many nearest nodes are kept
    candidate_count: int  # how many children of the parent's neighbours are compared; below 64


class OctreeArchitecture(NamedTuple):
    """What one network reads and outputs. Its weights give the widths of its hidden layers."""

    searches: tuple[NeighbourSearch, ...]  # in the node's level, then in each reference
    feature_names: tuple[str, ...]
    upper_width: int  # the inputs of the upper symbol's layer

    @property
    def network_name(self) -> str:
        return "octree_inter" if len(self.searches) > 1 else "octree"

    @property
    def input_count(self) -> int:
        return -(-len(self.feature_names) // CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE

    @property
    def list_sizes(self) -> list[int]:
        return [search.list_size for search in self.searches]

    @property
    def statistic_names(self) -> list[str]:
        return [name for name in STATISTIC_SHIFTS if name in self.feature_names]


def _list_names(prefix: str, suffixes: Sequence[Any]) -> str:
    return " ".join(f"{prefix}{suffix}" for suffix in suffixes)


def _extend_for_inter(
    intra: OctreeArchitecture, search: NeighbourSearch, *reference_features: str
) -> OctreeArchitecture:
    names = [
        f"{reference}_{name}"
        for reference, features in zip(REFERENCE_NAMES, reference_features, strict=True)
        for name in features.split()
    ]
    return intra._replace(
        searches=(*intra.searches, search, search), feature_names=(*intra.feature_names, *names)
    )


_BASIC_FEATURES = f"""
    azimuth elevation range cell_size branching mean_child_count mean_cone_agreement
    mean_histogram_agreement mean_range_agreement mean_surface_agreement
    {_list_names("wide_gradient_", "xyz")} {_list_names("narrow_mean_", "xyz")}
    cone_offset ring_offset ring_left ring_right gap_asymmetry range_gradient range_variance
    child_count {_list_names("layer_centroid_", "xyz")} second_distance
    face_low_x face_low_y {_list_names("face_high_", "xyz")}
    {_list_names("coded_face_low_", "xyz")} coded_face_high_x coded_face_high_y
    {_list_names("touching", range(8))}"""
_REALTIME = OctreeArchitecture(
    (NeighbourSearch(8, 20),), (*_BASIC_FEATURES.split(), "histogram_slope", "histogram_peak"), 24
)
_FAST_FEATURES = f"""{_BASIC_FEATURES}
    recent_child_count {_list_names("histogram", [1, 2, 3, 4, "_total"])}
    {_list_names("narrow_gradient_", "xyz")} narrow_weight {_list_names("wide_mean_", "xyz")}
    {_list_names("wide_precision_", ["xz", "yz", "zz"])}
    cone_variance cone_weight gap_size range_offset range_slope ring_child_count last_distance
    {_list_names("coded_cone", range(6))} {_list_names("open_cone", range(4))} second_above
    {_list_names("edges", range(8))}"""
_FAST = OctreeArchitecture((NeighbourSearch(14, 32),), tuple(_FAST_FEATURES.split()), 32)
_NEIGHBOUR_SUFFIXES = "radial", "lateral", "above", "children"
_BEST_FEATURES = f"""{_FAST_FEATURES}
    histogram0 histogram5 wide_weight face_low_z coded_face_high_z first_distance
    {_list_names("narrow_precision_", ["xx", "xy", "xz", "yy", "yz", "zz"])}
    {_list_names("wide_precision_", ["xx", "xy", "yy"])}
    {" ".join(_list_names(f"{name}_", _NEIGHBOUR_SUFFIXES) for name in NEAREST_NAMES)}
    {_list_names("cell", [index for index in range(27) if index not in range(10, 17, 2)])}
    {_list_names("face_child", range(48))}"""
_BEST = OctreeArchitecture(
    (NeighbourSearch(DETAILED_LIST_SIZE, 48),), tuple(dict.fromkeys(_BEST_FEATURES.split())), 48
)
_BASIC_REFERENCE_FEATURES = f"""
    {_list_names("narrow_gradient_", "xyz")} first_distance mean_surface_agreement cone_offset"""
_MATCH_FEATURES = (
    f"{_BASIC_REFERENCE_FEATURES} {_list_names('child', range(8))} recent_match child_count"
)
_FULL_REFERENCE_FEATURES = (
    f"{_MATCH_FEATURES} mean_match mean_cone_agreement range_gradient narrow_weight"
)

# A weights file names each network's architecture by its index here.
OCTREE_ARCHITECTURES = (
    _REALTIME,
    _FAST,
    _extend_for_inter(_REALTIME, NeighbourSearch(3, 9), _MATCH_FEATURES, _BASIC_REFERENCE_FEATURES),
    _extend_for_inter(_FAST, NeighbourSearch(5, 14), *[_FULL_REFERENCE_FEATURES] * 2),
    _BEST,
    _extend_for_inter(_BEST, NeighbourSearch(8, 24), *[_FULL_REFERENCE_FEATURES] * 2),
)


def get_octree_tensor_shapes(
    architecture_index: int, hidden_widths: Sequence[int]
) -> dict[str, tuple[int, ...]]:
    """Return each tensor's shape. Those named `*_weight` are int16, and the others int32."""
    architecture = OCTREE_ARCHITECTURES[architecture_index]
    widths = [architecture.input_count, *hidden_widths, SYMBOL_COUNT + architecture.upper_width]
    shapes: dict[str, tuple[int, ...]] = {"architecture": (1,)}
    for index, (input_count, output_count) in enumerate(itertools.pairwise(widths)):
        shapes[f"layer{index}_weight"] = output_count, input_count
        shapes[f"layer{index}_bias"] = (
            (output_count,) if index else (HEIGHT_CLASS_COUNT, output_count)
        )
    return shapes | {
        "upper_table": (SYMBOL_COUNT, architecture.upper_width),
        "upper_weight": (SYMBOL_COUNT, architecture.upper_width),
        "upper_bias": (SYMBOL_COUNT,),
    }


def split_occupancy(occupancy: Any) -> tuple[Any, Any]:
    """Return the lower and the upper symbol: bits 7, 5, 3, 1 and bits 6, 4, 2, 0."""

    def extract_even_bits(byte: Any) -> Any:
        pairs = ((byte & 0x44) >> 1) | (byte & 0x11)
        return (pairs | (pairs >> 2)) & 15

    return extract_even_bits(occupancy >> 1), extract_even_bits(occupancy)


def join_symbols(lower: Any, upper: Any) -> Any:
    """Return the occupancy that `split_occupancy` splits into these symbols."""

    def spread_bits(symbol: Any) -> Any:
        pairs = (symbol | (symbol << 2)) & 0x33
        return (pairs | (pairs << 1)) & 0x55

    return (spread_bits(lower) << 1) | spread_bits(upper)


def compute_upper_inputs(ops: Any, outputs: Sequence[Any], table_row: Sequence[Any]) -> list[Any]:
    """Return the activations for the perceptron's float `outputs` and a row of `upper_table`."""
    return [
        ops.clamp(ops.to_int(output * float(1 << ACTIVATION_BITS)) + entry, 0, ACTIVATION_LIMIT)
        for output, entry in zip(outputs[SYMBOL_COUNT:], table_row, strict=True)
    ]


def compute_interval_ends(ops: Any, logits: Sequence[Any], lower_symbol: Any = None) -> list[Any]:
    """Return where each symbol's interval of [0, 2^FREQUENCY_BITS) ends. Logits are in bits.

    Every interval is nonempty, but for that of the upper symbol 0 after a `lower_symbol` of 0.
    """
    scores = [approximate_exp2(ops, ops.clamp(logit, -MAX_LOGIT, MAX_LOGIT)) for logit in logits]
    first_floor = 1
    if lower_symbol is not None:
        scores[0] = ops.where(lower_symbol > 0, scores[0], 0.0)
        first_floor = ops.minimum(lower_symbol, 1)
    *sums, total = itertools.accumulate(scores)
    scale = ops.reciprocal(total) * float((1 << FREQUENCY_BITS) - SYMBOL_COUNT)
    ends = [ops.to_int(value * scale) + (first_floor + index) for index, value in enumerate(sums)]
    return [*ends, ends[0] * 0 + (1 << FREQUENCY_BITS)]
