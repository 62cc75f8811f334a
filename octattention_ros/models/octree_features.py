"""The features of an octree node, for a tile of nodes at once.

Each function takes its operations from `ops`, and so runs both on torch tensors and in traced code.
Lengths are float32, in sides of a node. A node is seen in the reflection that puts it at an azimuth
of 0° to 45° from the sensor, so a network learns one eighth of a turn.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from octattention_ros.models.octree_level import NODE_SIDE, POSITION_BITS

FEATURE_UNIT, FEATURE_LIMIT = 32, 127  # a feature f stands for f / FEATURE_UNIT
HISTOGRAM_SIZE, HISTOGRAM_WINDOW = 16384, 8
REFERENCE_NAMES = "compensated", "static"
NEAREST_NAMES = "first", "second", "third", "fourth"
DETAILED_LIST_SIZE = 16  # a list of this many neighbours has further features
_AXES = "xyz"
_AXIS_PAIRS = tuple(itertools.combinations_with_replacement(range(3), 2))
_OCTANT_SIGNS = tuple(itertools.product((-1, 1), repeat=3))
_MAX_OFFSET = 255 * NODE_SIDE
_MAX_GAP = 64.0
_STATISTIC_BITS = 8  # a running mean has this many more fraction bits than its feature

# Running means along each lane: the shift that gives the weight of the latest node.
_INTRA_STATISTICS = {
    "recent_child_count": 2,
    "mean_child_count": 5,
    "mean_cone_agreement": 5,
    "mean_histogram_agreement": 6,
    "mean_range_agreement": 5,
    "mean_surface_agreement": 5,
}
_REFERENCE_STATISTICS = {
    "recent_match": 2,
    "mean_match": 5,
    "mean_cone_agreement": 4,
    "mean_surface_agreement": 4,
}
STATISTIC_SHIFTS = _INTRA_STATISTICS | {
    f"{reference}_{name}": shift
    for reference in REFERENCE_NAMES
    for name, shift in _REFERENCE_STATISTICS.items()
}


class TileContext(Protocol):
    """What is known about a tile. Values are int32, with one node in each lane."""

    position: Any  # x, y and z
    sensor_cell: Any  # x, y and z, in leaves
    height: Any
    leaf_size: Any
    branching: Any  # floor(16 · nodes / parents) of the level
    statistics: dict[str, Any]

    def load_neighbour(self, set_index: int, rank: Any) -> Sequence[Any]:
        """Return the record of a neighbour: in the level for `set_index` 0, else in a reference."""

    def load_histogram(self, indices: Any) -> Sequence[Any]:
        """Return the HISTOGRAM_WINDOW bins from `indices` on."""


class Reflection(NamedTuple):
    """Masks of the lanes that negate x, that negate y, and that then exchange the two."""

    flips_x: Any
    flips_y: Any
    swaps_axes: Any

    def transform_vector(self, ops: Any, vector: Sequence[Any]) -> list[Any]:
        x, y, z = vector
        x, y = ops.where(self.flips_x, -x, x), ops.where(self.flips_y, -y, y)
        return [ops.where(self.swaps_axes, y, x), ops.where(self.swaps_axes, x, y), z]

    def transform_occupancy(self, ops: Any, occupancy: Any, is_inverse: bool = False) -> Any:
        """Reflect up to three occupancy bytes in each lane."""
        exchanges = list(zip(self, (0x0F0F0F, 0x333333, 0x0C0C0C), (4, 2, 2), strict=True))
        for is_applied, low_bits, distance in exchanges[:: -1 if is_inverse else 1]:
            changes = ((occupancy >> distance) ^ occupancy) & ops.where(is_applied, low_bits, 0)
            occupancy = occupancy ^ changes ^ (changes << distance)
        return occupancy


class _Beam(NamedTuple):
    """The ray from the sensor through a node's centre."""

    reflection: Reflection
    azimuth_cos: Any
    azimuth_sin: Any
    elevation_cos: Any
    elevation_sin: Any
    curvature: Any  # of the circle around the sensor's vertical axis, halved
    distance: Any

    def project_offset(self, offset: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return an offset's parts along the ray, beside it, and above its elevation cone."""
        x, y, z = offset
        lateral = y * self.azimuth_cos - x * self.azimuth_sin
        outward = x * self.azimuth_cos + y * self.azimuth_sin + lateral * lateral * self.curvature
        radial = outward * self.elevation_cos + z * self.elevation_sin
        return radial, lateral, z * self.elevation_cos - outward * self.elevation_sin


class _Neighbour(NamedTuple):
    cell: list[Any]  # the offset of its centre
    centroid: list[Any]  # from its centre; 0 until it is coded
    offset: list[Any]  # the sum of the two
    squared_distance: Any  # of `offset`
    occupancy: Any  # not reflected; 0 until it is coded
    child_count: Any


class NodeContext(NamedTuple):
    values: dict[str, Any]  # the features as floats, and the predictions that statistics track
    beam: _Beam
    histogram_index: Any
    histogram_phase: Any
    reference_occupancy: dict[str, Any]  # of the same cell in each reference, reflected


def _add_terms(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _compute_dot(left: Sequence[Any], right: Sequence[Any]) -> Any:
    return _add_terms(a * b for a, b in zip(left, right, strict=True))


def _compute_log2(ops: Any, values: Any) -> Any:
    """Return log₂ of positive `values`, piecewise linearly."""
    return ops.to_float(ops.view_as_int(values) - (127 << 23)) * 2.0**-23


def _count_bits(byte: Any) -> Any:
    pairs = byte - ((byte >> 1) & 0x55)
    nibbles = (pairs & 0x33) + ((pairs >> 2) & 0x33)
    return (nibbles + (nibbles >> 4)) & 15


def _compute_beam(ops: Any, context: TileContext) -> _Beam:
    sensor = [
        ((2 * cell + 1) << (POSITION_BITS - 1)) >> context.height for cell in context.sensor_cell
    ]
    x, y, z = (node - origin for node, origin in zip(context.position, sensor, strict=True))
    reflection = Reflection(x < 0, y < 0, abs(y) > abs(x))
    x, y, z = (
        ops.to_float(v) * (1 / NODE_SIDE) for v in reflection.transform_vector(ops, (x, y, z))
    )
    squared_radius = x * x + y * y + 2.0**-12
    radius, distance = ops.sqrt(squared_radius), ops.sqrt(squared_radius + z * z)
    inverse_radius, inverse_distance = ops.reciprocal(radius), ops.reciprocal(distance)
    return _Beam(
        reflection,
        x * inverse_radius,
        y * inverse_radius,
        radius * inverse_distance,
        z * inverse_distance,
        ops.minimum(inverse_radius, 0.5) * 0.5,
        distance,
    )


def _unpack_centroid(ops: Any, reflection: Reflection, state_word: Any) -> list[Any]:
    fields = [(state_word << shift) >> 26 for shift in (14, 8, 2)]
    return reflection.transform_vector(ops, [ops.to_float(v) * (1 / NODE_SIDE) for v in fields])


def _load_neighbour(
    ops: Any, context: TileContext, beam: _Beam, set_index: int, rank: Any
) -> _Neighbour:
    *position, state_word = context.load_neighbour(set_index, rank)
    differences = [
        ops.to_float(ops.clamp(neighbour - node, -_MAX_OFFSET, _MAX_OFFSET)) * (1 / NODE_SIDE)
        for neighbour, node in zip(position, context.position, strict=True)
    ]
    cell = beam.reflection.transform_vector(ops, differences)
    centroid = _unpack_centroid(ops, beam.reflection, state_word)
    offset = [a + b for a, b in zip(cell, centroid, strict=True)]
    child_count = ops.to_float((state_word >> 8) & 15)
    return _Neighbour(
        cell, centroid, offset, _compute_dot(offset, offset), state_word & 255, child_count
    )


def _list_moments(name: str, weight: Any, offset: Sequence[Any]) -> dict[str, Any]:
    weighted = [weight * value for value in offset]
    first = {f"{name}_{axis}": weighted[axis] for axis in range(3)}
    second = {f"{name}_{a}{b}": weighted[a] * offset[b] for a, b in _AXIS_PAIRS}
    return {name: weight} | first | second


def _list_terms(ops: Any, beam: _Beam, neighbour: _Neighbour) -> dict[str, Any]:
    """Return what one neighbour adds to each sum. Names that start with `min_` are minima."""
    cell, centroid, offset, squared_distance, occupancy, child_count = neighbour
    is_coded = occupancy > 0
    coded = ops.where(is_coded, 1.0, 0.0)
    proximity = ops.reciprocal(squared_distance + 0.5)
    wide_weight = proximity * (coded + 1.0)
    narrow_weight, coded_weight = wide_weight * proximity, proximity * coded
    terms = _list_moments("narrow", narrow_weight, offset) | _list_moments(
        "wide", wide_weight, offset
    )
    terms |= {"coded": coded_weight, "children": coded_weight * child_count}

    # Returns of one laser lie on a cone. A neighbour near this node's cone is probably on its ring.
    radial, lateral, above = beam.project_offset(offset)
    on_ring = ops.maximum(1.0 - above * above * ops.where(is_coded, 1.75, 0.875), 0.0)
    far_weight = ops.reciprocal(squared_distance * 0.03125 + 1.0)
    cone_weight = on_ring * far_weight * (coded * 2.0 + 1.0)
    terms |= {
        "cone": cone_weight,
        "cone_1": cone_weight * above,
        "cone_2": cone_weight * above * above,
    }
    terms |= _list_moments("ring", on_ring * wide_weight, (radial, lateral, above))
    terms["ring_right"] = ops.where(lateral > 0.0, on_ring * proximity, 0.0)
    terms["ring_left"] = ops.where(lateral < 0.0, on_ring * proximity, 0.0)
    gap = ops.where(on_ring > 0.25, abs(lateral), _MAX_GAP)
    terms["min_right_gap"] = ops.where(lateral > 0.5, gap, _MAX_GAP)
    terms["min_left_gap"] = ops.where(lateral < -0.5, gap, _MAX_GAP)
    terms["ring_coded"] = on_ring * coded_weight
    terms["ring_children"] = on_ring * coded_weight * child_count
    bin_position = above * ops.where(is_coded, 4.0, 2.0)
    for name, weight, bin_count in (
        ("coded", far_weight * coded, 6),
        ("open", far_weight * (1.0 - coded), 4),
    ):
        for index in range(bin_count):
            overlap = ops.maximum(1.0 - abs(bin_position - (index - (bin_count - 1) / 2)), 0.0)
            terms[f"{name}_cone{index}"] = overlap * weight

    for axis in range(3):
        layer_weight = ops.where(cell[axis] == 0.0, coded_weight, 0.0)
        terms[f"layer{axis}"], terms[f"layer{axis}_centroid"] = (
            layer_weight,
            layer_weight * centroid[axis],
        )

    # Bit 9x + 3y + z + 13 of `adjacent` is the cell at (x, y, z). Faces hold a byte for each axis.
    cell_distance = _compute_dot(cell, cell)
    index = ops.to_int(cell[0] * 9.0 + cell[1] * 3.0 + cell[2])
    terms["adjacent"] = ops.where(cell_distance < 4.0, 1, 0) << ((index + 13) & 31)
    face = ops.where(cell_distance == 1.0, occupancy, 0)
    face = ops.where(abs(index) == 9, face, ops.where(abs(index) == 3, face << 8, face << 16))
    terms["low_faces"], terms["high_faces"] = (
        ops.where(index < 0, face, 0),
        ops.where(index > 0, face, 0),
    )
    return terms


def _sum_terms(
    ops: Any, context: TileContext, beam: _Beam, set_index: int, ranks: range
) -> dict[str, Any]:
    def list_terms(rank: Any) -> dict[str, Any]:
        return _list_terms(ops, beam, _load_neighbour(ops, context, beam, set_index, rank))

    def add_neighbour(index: Any, *sums: Any) -> list[Any]:
        return [
            ops.minimum(total, term) if name.startswith("min_") else total + term
            for total, (name, term) in zip(sums, list_terms(index + ranks[1]).items(), strict=True)
        ]

    first_terms = list_terms(ranks[0])
    sums = ops.run_loop(len(ranks) - 1, list(first_terms.values()), add_neighbour)
    return dict(zip(first_terms, sums, strict=True))


def _fit_gaussian(ops: Any, sums: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the parameters of the Gaussian that fits the neighbours and the node's own centre.

    The log density at a child's centre is linear in the gradient and the precision matrix.
    """
    scale = ops.reciprocal(sums[name] * 1.125 + 2.0**-20)
    mean = [sums[f"{name}_{axis}"] * scale for axis in range(3)]
    xx, xy, xz, yy, yz, zz = (
        sums[f"{name}_{a}{b}"] * scale - mean[a] * mean[b] for a, b in _AXIS_PAIRS
    )
    variance_floor = (xx + yy + zz) * 2.0**-9 + 0.03125
    xx, yy, zz = xx + variance_floor, yy + variance_floor, zz + variance_floor
    cofactors = [yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy]
    cofactors += [xx * zz - xz * xz, xy * xz - xx * yz, xx * yy - xy * xy]
    determinant = ops.maximum(_compute_dot((xx, xy, xz), cofactors[:3]), 2.0**-16)
    inverse = ops.reciprocal(determinant)
    precision = {pair: value * inverse for pair, value in zip(_AXIS_PAIRS, cofactors, strict=True)}
    values = {f"{name}_weight": _compute_log2(ops, sums[name] + 2.0**-12) * 0.25}
    for a, axis in enumerate(_AXES):
        row = [precision[min(a, b), max(a, b)] for b in range(3)]
        values[f"{name}_gradient_{axis}"] = _compute_dot(row, mean)
        values[f"{name}_mean_{axis}"] = mean[a] * ops.reciprocal(abs(mean[a]) + 1.0) * 3.0
    for (a, b), value in precision.items():
        values[f"{name}_precision_{_AXES[a]}{_AXES[b]}"] = value * (0.125 if a == b else 0.25)
    return values


def _fit_ring(ops: Any, sums: dict[str, Any]) -> dict[str, Any]:
    """Return the height of the node's ring above its cone, and a line through the ring's ranges."""
    cone_scale = ops.reciprocal(sums["cone"] + 0.25)
    cone_offset = sums["cone_1"] * cone_scale
    scale = ops.reciprocal(sums["ring"] + 2.0**-7)
    radial, lateral, above = (sums[f"ring_{axis}"] * scale for axis in range(3))
    covariance = sums["ring_01"] * scale - radial * lateral
    slope = covariance * ops.reciprocal(sums["ring_11"] * scale - lateral * lateral + 0.5)
    range_variance = ops.maximum(
        sums["ring_00"] * scale - radial * radial - slope * covariance, 0.0
    )
    range_offset = radial - slope * lateral
    # Firings are evenly spaced, so a return tends to lie midway between its ring's nearest ones.
    right_gap, left_gap = sums["min_right_gap"], sums["min_left_gap"]
    asymmetry = right_gap - left_gap
    values = {
        "gap_asymmetry": asymmetry * ops.reciprocal(asymmetry * asymmetry + 1.0) * 6.0,
        "gap_size": _compute_log2(ops, right_gap + left_gap) * 0.75 - 2.0,
        "cone_offset": cone_offset * 5.0,
        "cone_variance": (sums["cone_2"] * cone_scale - cone_offset * cone_offset) * 10.0,
        "cone_weight": ops.sqrt(sums["cone"]) * 0.5,
        "ring_offset": above * 5.0,
        "ring_left": ops.sqrt(sums["ring_left"]) * 2.0,
        "ring_right": ops.sqrt(sums["ring_right"]) * 2.0,
        "range_offset": range_offset * ops.reciprocal(abs(range_offset) + 1.0) * 4.0,
        "range_gradient": range_offset
        * ops.reciprocal(range_variance + range_offset * range_offset * 0.5 + 0.125),
        "range_slope": slope * 2.0,
        "range_variance": _compute_log2(ops, range_variance + 2.0**-6) * 0.5 + 1.0,
    }
    bins = [name for name in sums if name.startswith(("coded_cone", "open_cone"))]
    return values | {name: ops.sqrt(sums[name]) * 1.5 for name in bins}


def _summarise_children(ops: Any, sums: dict[str, Any]) -> dict[str, Any]:
    """Return means over the coded neighbours: of their child counts, and of their centroids."""
    values = {}
    for prefix in ("", "ring_"):
        weight = sums[f"{prefix}coded"]
        values[f"{prefix}child_count"] = (
            (sums[f"{prefix}children"] - weight) * ops.reciprocal(weight + 0.0625) * 0.75
        )
    for index, axis in enumerate(_AXES):
        scale = ops.reciprocal(sums[f"layer{index}"] + 0.25) * 8.0
        values[f"layer_centroid_{axis}"] = sums[f"layer{index}_centroid"] * scale
    return values


def _describe_adjacent_cells(
    ops: Any, beam: _Beam, sums: dict[str, Any], is_detailed: bool
) -> dict[str, Any]:
    """Return which adjacent cells hold nodes, and how many of their children touch each child.

    If `is_detailed`, also return each cell's presence, and each child of the six face neighbours.
    """

    def get_presence(cell: Sequence[int]) -> Any:
        return (sums["adjacent"] >> (9 * cell[0] + 3 * cell[1] + cell[2] + 13)) & 1

    values, faces, is_coded = {}, {}, {}
    for sign, side in ((-1, "low"), (1, "high")):
        packed = beam.reflection.transform_occupancy(ops, sums[f"{side}_faces"])
        for index, axis in enumerate(_AXES):
            face = faces[index, sign] = (packed >> 8 * index) & 255
            is_coded[index, sign] = ops.minimum(face, 1)
            presence = get_presence([sign * (other == index) for other in range(3)])
            values[f"face_{side}_{axis}"] = presence - is_coded[index, sign]
            values[f"coded_face_{side}_{axis}"] = is_coded[index, sign]
    for octant, signs in enumerate(_OCTANT_SIGNS):
        edges = [[sign * (a != index) for a, sign in enumerate(signs)] for index in range(3)]
        values[f"edges{octant}"] = _add_terms(map(get_presence, edges))
        values[f"touching{octant}"] = _add_terms(
            (faces[index, sign] >> 7 - (octant ^ 4 >> index)) & 1
            for index, sign in enumerate(signs)
        )
    if is_detailed:
        cells = itertools.product((-1, 0, 1), repeat=3)
        values |= {f"cell{index}": get_presence(cell) for index, cell in enumerate(cells)}
        for index, face in enumerate(faces.values()):
            values |= {f"face_child{8 * index + bit}": (face >> bit) & 1 for bit in range(8)}
    return {name: ops.to_float(value) for name, value in values.items()}


def _describe_neighbour(ops: Any, beam: _Beam, neighbour: _Neighbour, name: str) -> dict[str, Any]:
    radial, lateral, above = beam.project_offset(neighbour.offset)
    return {
        f"{name}_radial": radial * ops.reciprocal(abs(radial) + 1.5) * 4.0,
        f"{name}_lateral": lateral * ops.reciprocal(abs(lateral) + 2.0) * 4.0,
        f"{name}_children": ops.minimum(neighbour.child_count, 2.0) + neighbour.child_count * 0.25,
        f"{name}_distance": _compute_log2(ops, neighbour.squared_distance + 0.125) * 0.375,
        f"{name}_above": above * ops.reciprocal(above * above + 0.5) * 3.0,
    }


def _read_elevation_histogram(
    ops: Any, context: TileContext, beam: _Beam
) -> tuple[dict[str, Any], Any, Any]:
    """Return how many coded nodes at a similar range lie at elevations around this node's.

    There is a histogram for each half octave of range, with about four bins to a node's side.
    Also returns the first bin of the node's window, and the node's phase within a bin.
    """
    range_class = ops.view_as_int(beam.distance) >> 22
    bins_per_unit = ops.view_as_float((range_class << 22) | 1 << 21) * 4.0
    position = ops.maximum(beam.elevation_sin + 1.0, 0.0) * bins_per_unit
    whole_bins = ops.to_int(position)
    phase = position - ops.to_float(whole_bins)
    index = (whole_bins + range_class * 2531) & (HISTOGRAM_SIZE - 1)
    bins = [ops.to_float(count) for count in context.load_histogram(index)[:7]]
    counts = [low + (high - low) * phase for low, high in itertools.pairwise(bins)]
    total = _add_terms(counts) + 2.0
    scale = ops.reciprocal(total) * 6.0
    values = {f"histogram{number}": count * scale for number, count in enumerate(counts)}
    values["histogram_total"] = _compute_log2(ops, total) * 0.375
    values["histogram_slope"] = (counts[3] + counts[4] - counts[1] - counts[2]) * scale * 0.5
    values["histogram_peak"] = (counts[2] + counts[3]) * scale * 0.5
    return values, index, phase


def _describe_node_set(
    ops: Any, context: TileContext, beam: _Beam, set_index: int, ranks: range
) -> dict[str, Any]:
    sums = _sum_terms(ops, context, beam, set_index, ranks)
    values = _fit_gaussian(ops, sums, "narrow") | _fit_gaussian(ops, sums, "wide")
    values |= _fit_ring(ops, sums) | _summarise_children(ops, sums)
    is_detailed = ranks.stop >= DETAILED_LIST_SIZE
    nearest_ranks = zip(NEAREST_NAMES if is_detailed else NEAREST_NAMES[:2], ranks, strict=False)
    for name, rank in (*nearest_ranks, ("last", ranks[-1])):
        neighbour = _load_neighbour(ops, context, beam, set_index, rank)
        values |= _describe_neighbour(ops, beam, neighbour, name)
    return values | _describe_adjacent_cells(ops, beam, sums, is_detailed)


def extract_node_context(ops: Any, context: TileContext, list_sizes: Sequence[int]) -> NodeContext:
    """Return every feature. `list_sizes` has the number of neighbours in each node set.

    A node is the first of its own neighbours in its level. The compiler removes unused features.
    """
    beam = _compute_beam(ops, context)
    values, histogram_index, histogram_phase = _read_elevation_histogram(ops, context, beam)
    values |= _describe_node_set(ops, context, beam, 0, range(1, list_sizes[0]))
    values |= {
        "azimuth": beam.azimuth_sin * 4.0 - 1.5,
        "elevation": beam.elevation_sin * 3.5,
        "range": _compute_log2(ops, beam.distance) * 0.5 - 3.0,
        "cell_size": ops.to_float(context.leaf_size + 2 * context.height) * 0.25 + 1.5,
        "branching": ops.to_float(context.branching) * 0.0625 - 2.0,
    }
    reference_occupancy = {}
    for set_index, list_size in enumerate(list_sizes[1:], 1):
        name = REFERENCE_NAMES[set_index - 1]
        set_values = _describe_node_set(ops, context, beam, set_index, range(list_size))
        nearest = _load_neighbour(ops, context, beam, set_index, 0)
        occupancy = ops.where(_compute_dot(nearest.cell, nearest.cell) == 0.0, nearest.occupancy, 0)
        occupancy = reference_occupancy[name] = beam.reflection.transform_occupancy(ops, occupancy)
        set_values |= {f"child{n}": ops.to_float((occupancy >> 7 - n) & 1) * 2.0 for n in range(8)}
        values |= {f"{name}_{feature}": value for feature, value in set_values.items()}
    unit = 1 / (FEATURE_UNIT << _STATISTIC_BITS)
    values |= {name: ops.to_float(mean) * unit for name, mean in context.statistics.items()}
    return NodeContext(values, beam, histogram_index, histogram_phase, reference_occupancy)


def quantise_feature(ops: Any, value: Any) -> Any:
    return ops.to_int(ops.clamp(value * float(FEATURE_UNIT), -FEATURE_LIMIT, FEATURE_LIMIT))


def update_statistics(
    ops: Any, node: NodeContext, statistics: dict[str, Any], state_word: Any
) -> tuple[dict[str, Any], Any]:
    """Return the running means after a tile is coded, and each node's histogram bin."""
    values, reflection = node.values, node.beam.reflection
    centroid = _unpack_centroid(ops, reflection, state_word)
    radial, _, above = node.beam.project_offset(centroid)
    child_count = ops.to_float((state_word >> 8) & 15) - 1.0

    def measure_agreement(prefix: str) -> dict[str, Any]:
        gradient = [
            ops.clamp(values[f"{prefix}narrow_gradient_{axis}"], -2.0, 2.0) for axis in _AXES
        ]
        return {
            f"{prefix}mean_cone_agreement": values[f"{prefix}cone_offset"] * above * 6.0,
            f"{prefix}mean_surface_agreement": _compute_dot(gradient, centroid) * 4.0,
        }

    samples = measure_agreement("") | {
        "recent_child_count": child_count,
        "mean_child_count": child_count,
        "mean_histogram_agreement": values["histogram_slope"] * above * 8.0,
        "mean_range_agreement": values["range_gradient"] * radial * 8.0,
    }
    occupancy = reflection.transform_occupancy(ops, state_word & 255)
    for name, predicted in node.reference_occupancy.items():
        errors = _count_bits(occupancy ^ predicted)
        match = ops.to_float(2 * _count_bits(occupancy & predicted) + 1 - errors)
        samples |= measure_agreement(f"{name}_") | {
            f"{name}_recent_match": match,
            f"{name}_mean_match": match,
        }
    means = {
        name: mean
        + (
            ((quantise_feature(ops, samples[name]) << _STATISTIC_BITS) - mean)
            >> STATISTIC_SHIFTS[name]
        )
        for name, mean in statistics.items()
    }
    bin_offset = ops.to_int(node.histogram_phase + above * node.beam.elevation_cos * 4.0 + 3.0)
    return means, node.histogram_index + bin_offset
