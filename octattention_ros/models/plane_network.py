"""The plane networks of format 2: their architectures, and the distribution that they output.

A network is a perceptron on a cell's features. Its outputs give the probability of the value 0, and
a mixture for positive values. Each component of the mixture is an attention head: its mean is the
softmax-weighted sum of candidate predictions from the cell's neighbours.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from octattention_ros.models.plane_features import (
    NETWORK_PLANES,
    CellContext,
    RowParameters,
    TileContext,
    extract_context,
)
from octattention_ros.models.wide_features import add_wide_context

# An activation a stands for a / 2⁶, and a weight w for w / 2⁸. Operands have at most 11 bits and
# sums fewer than 24, so int16 products, float32 and TF32 all give the same integers.
ACTIVATION_BITS, WEIGHT_BITS = 6, 8
ACTIVATION_LIMIT, WEIGHT_LIMIT = 1023, 2047
MAX_CHANNEL_COUNT = 512
MAX_SUM = (1 << 24) - 1
CHANNEL_MULTIPLE = 4  # of each layer's input and output counts
LEVEL_COUNT, GROUP_COUNT, TILE_SIZE = 9, 6, 16

_MAX_LOGIT = 30.0
ATTENTION_GAIN = 4.0
_LOG_SCALE_LIMITS = -5.0, 20.0
_MAX_STANDARD_DISTANCE = 16384.0  # keeps every tail probability a normal float32


class PlaneArchitecture(NamedTuple):
    """What one network reads and outputs. Its weights give the widths of its hidden layers."""

    network_name: str  # a key of NETWORK_PLANES
    feature_names: tuple[str, ...]
    heads: tuple[tuple[str, ...], ...]  # the candidates of each mixture component

    @property
    def input_count(self) -> int:
        return _round_up_channels(len(self.feature_names))

    @property
    def output_sizes(self) -> list[int]:
        """Zero logit; the components' weight logits, log scales and offsets; attention logits."""
        component_count = len(self.heads)
        attention_sizes = [len(head) * (len(head) > 1) for head in self.heads]
        return [1, component_count, component_count, component_count, *attention_sizes]

    @property
    def output_count(self) -> int:
        return _round_up_channels(sum(self.output_sizes))

    @property
    def uses_row_statistics(self) -> bool:
        return "row_roughness" in self.feature_names

    @property
    def uses_wide_context(self) -> bool:
        return "adjacent_above_middle" in self.feature_names

    @property
    def output_names(self) -> list[tuple[str, int]]:
        """The meaning of each output: a parameter or a candidate, and its component."""
        components = range(len(self.heads))
        parameters = [(name, n) for name in ("weight", "scale", "offset") for n in components]
        logits = [(name, n) for n, head in enumerate(self.heads) if len(head) > 1 for name in head]
        return [("zero", 0), *parameters, *logits]


def get_level_columns(level: int) -> tuple[int, int]:
    """Return the first column of `level`, and the distance between its columns."""
    spacing = 1 << (LEVEL_COUNT - 1 - level)
    return (spacing, 2 * spacing) if level else (0, spacing)


def extract_network_context(
    ops: Any,
    context: TileContext,
    architecture: PlaneArchitecture,
    row: RowParameters,
    row_sums: list[Any],
    row_cell_count: Any,
) -> CellContext:
    """Return `extract_context`, with the wide context if `architecture` reads it."""
    cell = extract_context(ops, context, architecture.network_name, row, row_sums, row_cell_count)
    if architecture.uses_wide_context:
        add_wide_context(ops, context, architecture.network_name, cell)
    return cell


def _round_up_channels(count: int) -> int:
    return -(-count // CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE


def split_sequence(items: Sequence[Any], sizes: Sequence[int]) -> list[Sequence[Any]]:
    ends = list(itertools.accumulate(sizes))
    return [items[end - size : end] for end, size in zip(ends, sizes, strict=True)]


def _define_architecture(network_name: str, features: str, *heads: str) -> PlaneArchitecture:
    return PlaneArchitecture(
        network_name, tuple(features.split()), tuple(tuple(head.split()) for head in heads)
    )


def _list_prediction_features(name: str) -> str:
    suffixes = "corrected left_error right_error above_error below_error state side_states spread"
    return " ".join([name, *(f"{name}_{suffix}" for suffix in [*suffixes.split(), "tile_error"])])


_BASIC_FEATURES = """
    left right above below left_extrapolation right_extrapolation above_residual below_residual
    left_state right_state above_state below_state magnitude side_spread extrapolation_spread
    residual_spread tile_roughness tile_zero_fraction"""
_ALL_FEATURES = f"""{_BASIC_FEATURES}
    fraction cell_size left2 right2 left3 right3 outer_states above_side_states below_side_states
    above_left_gradient above_right_gradient below_left_gradient below_right_gradient
    above_left_step above_right_step below_left_step below_right_step
    tile_smooth_fraction tile_row_difference tile_vertical_correlation
    row_smooth_fraction row_roughness row_vertical_correlation
    row_spacing column_spacing elevation"""
_BASIC_ATTRIBUTE_FEATURES = f"""{_BASIC_FEATURES}
    left2 right2 row_roughness range_state range_left_distance range_right_distance
    range_above_distance range_below_distance reference reference_state"""
_ALL_ATTRIBUTE_FEATURES = f"""{_ALL_FEATURES}
    default_value row_zero_fraction row_row_difference tile_plane2_correlation
    row_plane1_correlation row_plane2_correlation
    range range_state range_residual range_left_state range_right_state
    range_left_step range_right_step range_above_step range_below_step
    range_left_distance range_right_distance range_above_distance range_below_distance
    reference reference_state reference_left_step reference_above_step reference_below_step"""
_BASIC_HEAD = "base above_residual below_residual left_extrapolation right_extrapolation"
_FULL_HEAD = f"""{_BASIC_HEAD} left right above below left2 right2
    above_left_planar above_right_planar below_left_planar below_right_planar"""
_LEFT_HEAD, _RIGHT_HEAD = "left above left2", "right below right2"
_ATTRIBUTE_HEAD = "base left right left2 right2 above_residual below_residual reference"


def _combine_names(prefixes: str, suffixes: str) -> str:
    pairs = itertools.product(prefixes.split(), suffixes.split())
    return " ".join(f"{prefix}_{suffix}" for prefix, suffix in pairs)


_WIDE_FEATURES = f"""left4 right4 left5 right5 local_mean tile_mean
    {_combine_names("adjacent_above adjacent_below", "left_slope right_slope")}
    {_combine_names("adjacent_above adjacent_below", "middle left_step right_step slope states")}
    {_combine_names("far_above far_below", "middle left_step right_step slope states")}
    {_combine_names("above below", "previous_residual next_residual previous next deviation")}"""
_WIDE_RANGE_FEATURES = f"{_ALL_FEATURES} {_WIDE_FEATURES} row_zero_fraction row_row_difference"
_WIDE_ATTRIBUTE_FEATURES = f"""{_ALL_ATTRIBUTE_FEATURES} {_WIDE_FEATURES}
    {_combine_names("range reference", "left2_step right2_step adjacent_above_step")}
    {_combine_names("range reference", "adjacent_below_step magnitude")}
    range_vertical_bend range_slope reference_right_step reference_deviation"""
_WIDE_RANGE_HEADS = (
    f"{_FULL_HEAD} left3 right3 local_mean above_deviation below_deviation",
    f"{_LEFT_HEAD} left_extrapolation above_left_planar below_left_planar adjacent_above_middle",
    f"{_RIGHT_HEAD} right_extrapolation above_right_planar below_right_planar"
    " adjacent_below_middle",
    "base above below left2 right2 left3 right3",
)
_WIDE_ATTRIBUTE_HEADS = (
    f"""{_ATTRIBUTE_HEAD} above below local_mean tile_mean above_deviation below_deviation
    reference_deviation left3 right3""",
    "left above reference left2 local_mean",
    "right below reference right2 local_mean",
    "base above below tile_mean adjacent_above_middle adjacent_below_middle",
)
_RANGE_PREDICTION_FEATURES = f"""{_list_prediction_features("compensated")}
    {_list_prediction_features("temporal_mean")} {_list_prediction_features("colocated")}
    second_candidate"""
_RANGE_PREDICTION_HEADS = (
    """compensated compensated_corrected temporal_mean temporal_mean_corrected colocated
    colocated_corrected""",
    "compensated temporal_mean",
    "second_candidate colocated",
    "temporal_mean colocated",
)
_ATTRIBUTE_PREDICTION_HEADS = "previous previous_corrected", "previous", "previous", "previous"


def _extend_heads(heads: Sequence[str], additions: Sequence[str]) -> list[str]:
    return [f"{head} {addition}" for head, addition in zip(heads, additions, strict=False)]


# A weights file names each network's architecture by its index here.
ARCHITECTURES = (
    _define_architecture(
        "range", f"{_BASIC_FEATURES} fraction cell_size", f"{_BASIC_HEAD} left", "left", "right"
    ),
    _define_architecture("range", _ALL_FEATURES, _FULL_HEAD, _LEFT_HEAD, _RIGHT_HEAD),
    _define_architecture(
        "range_inter",
        f"""{_BASIC_FEATURES} fraction cell_size {_list_prediction_features("compensated")}
        {_list_prediction_features("temporal_mean")} colocated colocated_state""",
        f"{_BASIC_HEAD} left compensated_corrected temporal_mean_corrected temporal_mean",
        "left compensated",
        "right temporal_mean colocated",
    ),
    _define_architecture(
        "range_inter",
        f"{_ALL_FEATURES} {_RANGE_PREDICTION_FEATURES}",
        *_extend_heads((_FULL_HEAD, _LEFT_HEAD, _RIGHT_HEAD), _RANGE_PREDICTION_HEADS),
    ),
    _define_architecture("attribute", _BASIC_ATTRIBUTE_FEATURES, _ATTRIBUTE_HEAD, "base"),
    _define_architecture(
        "attribute",
        _ALL_ATTRIBUTE_FEATURES,
        f"{_ATTRIBUTE_HEAD} above below left3 right3",
        "left above reference",
        "right below reference",
    ),
    _define_architecture(
        "attribute_inter",
        f"{_BASIC_ATTRIBUTE_FEATURES} {_list_prediction_features('previous')}",
        f"{_ATTRIBUTE_HEAD} previous previous_corrected",
        "base previous",
    ),
    _define_architecture(
        "attribute_inter",
        f"{_ALL_ATTRIBUTE_FEATURES} {_list_prediction_features('previous')}",
        f"{_ATTRIBUTE_HEAD} above below left3 right3 previous previous_corrected",
        "left above reference previous",
        "right below reference previous",
    ),
    _define_architecture("range", _WIDE_RANGE_FEATURES, *_WIDE_RANGE_HEADS),
    _define_architecture(
        "range_inter",
        f"{_WIDE_RANGE_FEATURES} {_RANGE_PREDICTION_FEATURES}",
        *_extend_heads(_WIDE_RANGE_HEADS, _RANGE_PREDICTION_HEADS),
    ),
    _define_architecture("attribute", _WIDE_ATTRIBUTE_FEATURES, *_WIDE_ATTRIBUTE_HEADS),
    _define_architecture(
        "attribute_inter",
        f"{_WIDE_ATTRIBUTE_FEATURES} {_list_prediction_features('previous')}",
        *_extend_heads(_WIDE_ATTRIBUTE_HEADS, _ATTRIBUTE_PREDICTION_HEADS),
    ),
)
assert {architecture.network_name for architecture in ARCHITECTURES} == set(NETWORK_PLANES)


class Mixture(NamedTuple):
    """A cell's distribution. The lists have one entry for each component."""

    zero_probability: Any
    weights: list[Any]  # they sum to 1 - zero_probability
    means: list[Any]
    inverse_scales: list[Any]

    def list_parameters(self) -> list[Any]:
        return [self.zero_probability, *self.weights, *self.means, *self.inverse_scales]


def approximate_exp2(ops: Any, exponents: Any) -> Any:
    """Return 2^exponents within 3.1%, piecewise linearly, for exponents within ±_MAX_LOGIT."""
    return ops.view_as_float(ops.to_int(exponents * float(1 << 23)) + (127 << 23) - 361_000)


def _apply_attention(ops: Any, logits: Sequence[Any], candidates: Sequence[Any]) -> Any:
    """Return the softmax-weighted sum of `candidates`."""
    weighted_sum: Any = None
    max_logit, total = functools.reduce(ops.maximum, logits), None
    for logit, candidate in zip(logits, candidates, strict=True):
        exponent = ops.maximum((logit - max_logit) * ATTENTION_GAIN, -_MAX_LOGIT)
        score = approximate_exp2(ops, exponent)
        weighted_sum = score * candidate if total is None else weighted_sum + score * candidate
        total = score if total is None else total + score
    return weighted_sum / total


def compute_mixture(
    ops: Any,
    outputs: Sequence[Sequence[Any]],
    candidates: Sequence[Sequence[Any]],
    base: Any,
    exp2: Any = approximate_exp2,
    apply_attention: Any = _apply_attention,
) -> Mixture:
    """Return the distribution for float `outputs`, split by `PlaneArchitecture.output_sizes`.

    `candidates` holds those of each head. Training passes differentiable functions.
    """
    (zero_logit,), weight_logits, log_scales, offsets, *attention_logits = outputs
    zero_odds, *scores = (
        exp2(ops, ops.clamp(logit, -_MAX_LOGIT, _MAX_LOGIT))
        for logit in (zero_logit, *weight_logits)
    )
    positive_probability = ops.reciprocal(zero_odds + 1.0)
    normaliser = positive_probability / sum(scores[1:], scores[0])
    scales = [exp2(ops, ops.clamp(log_scale, *_LOG_SCALE_LIMITS)) for log_scale in log_scales]
    means = [
        base + (apply_attention(ops, logits, head) if len(head) > 1 else head[0]) + offset * scale
        for logits, head, offset, scale in zip(
            attention_logits, candidates, offsets, scales, strict=True
        )
    ]
    return Mixture(
        zero_odds * positive_probability,
        [score * normaliser for score in scores],
        means,
        [ops.reciprocal(scale) for scale in scales],
    )


def compute_tail_divisor(ops: Any, standard_distance: Any) -> Any:
    """Return d, where a component has the mass 1 / (2d) beyond `standard_distance` from its mean.

    Each operation is monotonic in the distance, so a rounded cumulative distribution never falls.
    """
    distance = ops.minimum(abs(standard_distance), _MAX_STANDARD_DISTANCE)
    polynomial = (distance * 1.5 + 1.0) * distance + 1.0
    return polynomial * polynomial
