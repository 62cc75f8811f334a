"""The context of a cell of a plane, as features and candidate predictions.

A plane is an image of integers: the range bins of a range image, or one attribute channel. A cell
holds 0 (no return, or a zero value), a positive value, or -1 if it does not exist or is not yet
decoded. Every function takes its array operations from `ops`, so that this one definition runs on
torch tensors and is traced into the CPU kernels. Values have shape (..., LANE_COUNT): a tile of
adjacent cells of one row and level. Features are integers within ±FEATURE_LIMIT.
"""

from typing import Any, NamedTuple, Protocol

FEATURE_LIMIT = 2047
MAX_VALUE = (1 << 22) - 1
# The rows above and below are of earlier groups. The adjacent and far rows, which are one and two
# rows away, may be of any group, so only their coarse cells are known in the plane being coded.
ROW_ROLE_COUNT = 7
CURRENT_ROW, ROW_ABOVE, ROW_BELOW, ADJACENT_ABOVE, ADJACENT_BELOW, FAR_ABOVE, FAR_BELOW = range(7)
STATISTIC_COUNT = 7

# The planes that a network reads. It codes the first.
NETWORK_PLANES = {
    "range": ("target",),
    "range_inter": ("target", "compensated", "temporal_mean", "colocated", "second_candidate"),
    "attribute": ("target", "range", "reference"),
    "attribute_inter": ("target", "range", "reference", "previous"),
}
_RANGE_PREDICTION_UNIT = 0.25  # range bins
_SMOOTH_RANGE_BEND = 64  # a companded second difference of 6 bins


class RowParameters(NamedTuple):
    """Floats that are the same for every cell of a row."""

    elevation: Any  # radians
    row_spacing: Any  # radians to the row above; 0 without one
    column_spacing: Any  # radians between the columns of this level
    cell_size: Any  # 2·log₂ of the range step in metres
    default_value: Any  # the prediction of a cell that has no positive neighbour


class TileContext(Protocol):
    """The neighbourhood of a tile. Plane indices follow NETWORK_PLANES."""

    def load_coarse(self, plane_index: int, row_role: int, offset: int) -> Any:
        """Return cells of earlier levels: `offset` 0 is the left neighbour and 1 the right."""

    def load_current(self, plane_index: int, row_role: int, offset: int = 0) -> Any:
        """Return the cells of this level, `offset` of its columns right of the tile's."""


class CellContext(NamedTuple):
    features: dict[str, Any]  # int32
    candidates: dict[str, Any]  # float32 predictions, minus `base`
    base: Any  # float32: the interpolation between the left and right neighbours


def compand_values(ops: Any, values: Any) -> Any:
    """Return about 32·log₂(1 + |values| / 2), with the sign of `values`, as int32."""
    magnitudes = (ops.view_as_int(abs(values) + 2.0) - 0x40000000) >> 18
    return ops.where(values < 0.0, -magnitudes, magnitudes)


def encode_state(ops: Any, values: Any) -> Any:
    """Return 0 for a positive value, -32 for zero and -64 for an absent cell."""
    return ops.to_int(ops.minimum(values, 1.0) * 32.0 - 32.0)


def subtract_if_positive(ops: Any, left: Any, right: Any) -> Any:
    return ops.where(ops.minimum(left, right) > 0.0, left - right, 0.0)


def interpolate_sides(ops: Any, left: Any, right: Any, fallback: Any, is_range: bool) -> Any:
    """Return the value midway, the only positive one, or else `fallback`."""
    total, larger = left + right, ops.maximum(left, right)
    # Across a flat surface, the inverse of range is linear in azimuth.
    middle = left * right * 2.0 / ops.maximum(total, 1.0) if is_range else total * 0.5
    one_sided = ops.where(larger > 0.0, larger, fallback)
    return ops.where(ops.minimum(left, right) > 0.0, middle, one_sided)


def _compute_bend(ops: Any, context: TileContext, plane_index: int, row_role: int) -> Any:
    """Return the companded second difference at the left neighbour, and where it is defined."""
    before, centre, after = (context.load_coarse(plane_index, row_role, n) for n in (-1, 0, 1))
    is_defined = ops.minimum(ops.minimum(before, centre), after) > 0.0
    return ops.where(
        is_defined, compand_values(ops, centre + centre - before - after), 0
    ), is_defined


def compute_statistics(ops: Any, context: TileContext, network_name: str) -> list[Any]:
    """Return STATISTIC_COUNT integer terms, whose sums describe the noise of earlier levels."""
    plane_count = len(NETWORK_PLANES[network_name])
    bend, is_smooth = _compute_bend(ops, context, 0, CURRENT_ROW)
    if network_name.startswith("range"):
        is_smooth = is_smooth & (abs(bend) <= _SMOOTH_RANGE_BEND)

    def correlate_bends(other_bend: Any) -> Any:
        return ops.clamp(bend, -16, 16) * ops.clamp(other_bend, -16, 16)

    def correlate_plane(plane_index: int) -> Any:
        if plane_index >= plane_count:
            return bend * 0
        return correlate_bends(_compute_bend(ops, context, plane_index, CURRENT_ROW)[0])

    left, above_left = (context.load_coarse(0, role, 0) for role in (CURRENT_ROW, ROW_ABOVE))
    above_bend, below_bend = (_compute_bend(ops, context, 0, n)[0] for n in (ROW_ABOVE, ROW_BELOW))
    smooth_terms = (
        abs(bend),
        abs(compand_values(ops, left - above_left)),
        correlate_bends(above_bend + below_bend),
        correlate_plane(1),
        correlate_plane(2),
    )
    return [
        ops.where(is_smooth, 1, 0),
        ops.where(left == 0.0, 1, 0),
        *(ops.where(is_smooth, term, 0) for term in smooth_terms),
    ]


def _normalise_statistics(ops: Any, prefix: str, sums: list[Any], cell_count: Any) -> dict:
    smooth_count, zero_count, roughness, row_difference, *correlations = map(ops.to_float, sums)
    means = {
        "smooth_fraction": smooth_count * 64.0 / cell_count,
        "zero_fraction": zero_count * 64.0 / cell_count,
        "roughness": roughness * 2.0 / (smooth_count + 1.0),
        "row_difference": row_difference * 2.0 / (smooth_count + 1.0),
    }
    for name, values in zip(("vertical", "plane1", "plane2"), correlations, strict=True):
        means[f"{name}_correlation"] = values / (smooth_count + 5.0)
    return {f"{prefix}_{name}": ops.to_int(values) for name, values in means.items()}


def _extract_target_context(
    ops: Any, context: TileContext, default_value: Any, is_range: bool
) -> CellContext:
    """Describe the decoded neighbours in the plane that is being coded."""
    offsets = {"left": 0, "right": 1, "left2": -1, "right2": 2, "left3": -2, "right3": 3}
    cells = {name: context.load_coarse(0, CURRENT_ROW, offset) for name, offset in offsets.items()}
    row_roles = {"above": ROW_ABOVE, "below": ROW_BELOW}
    cells |= {name: context.load_current(0, role) for name, role in row_roles.items()}
    fallback = default_value
    for name in ("right2", "left2", "below", "above"):
        fallback = ops.where(cells[name] > 0.0, cells[name], fallback)
    base = interpolate_sides(ops, cells["left"], cells["right"], fallback, is_range)

    candidates = {name: ops.where(cell > 0.0, cell - base, 0.0) for name, cell in cells.items()}
    for side in ("left", "right"):
        slope = subtract_if_positive(ops, cells[side], cells[f"{side}2"])
        candidates[f"{side}_extrapolation"] = candidates[side] + slope * 0.5
    features = {
        f"{name}_state": encode_state(ops, cells[name]) for name in ("left", "right", *row_roles)
    }
    planar_candidates = {}
    for row_name, role in row_roles.items():
        centre = cells[row_name]
        sides = {side: context.load_coarse(0, role, offsets[side]) for side in ("left", "right")}
        residual = centre - interpolate_sides(ops, sides["left"], sides["right"], centre, is_range)
        candidates[f"{row_name}_residual"] = ops.where(centre > 0.0, residual, 0.0)
        left_state, right_state = (encode_state(ops, side) for side in sides.values())
        features[f"{row_name}_side_states"] = left_state + right_state
        for side, corner in sides.items():
            gradient = subtract_if_positive(ops, centre, corner)
            planar_candidates[f"{row_name}_{side}_planar"] = candidates[side] + gradient
            features[f"{row_name}_{side}_gradient"] = compand_values(ops, gradient)
            row_step = subtract_if_positive(ops, cells[side], corner)
            features[f"{row_name}_{side}_step"] = compand_values(ops, row_step)

    features |= {name: compand_values(ops, candidate) for name, candidate in candidates.items()}
    extrapolations = (abs(features[f"{side}_extrapolation"]) for side in ("left", "right"))
    features |= {
        "outer_states": encode_state(ops, cells["left2"]) + encode_state(ops, cells["right2"]),
        "magnitude": compand_values(ops, base) - 128,
        "fraction": ops.to_int(base * 64.0) & 63,
        "side_spread": abs(features["left"]) + abs(features["right"]),
        "extrapolation_spread": ops.minimum(*extrapolations),
        "residual_spread": abs(features["above_residual"]) + abs(features["below_residual"]),
    }
    return CellContext(features, {"base": base * 0.0} | candidates | planar_candidates, base)


def _load_cross(context: TileContext, plane_index: int) -> dict[str, Any]:
    """Return the four nearest neighbours."""
    return {
        "left": context.load_coarse(plane_index, CURRENT_ROW, 0),
        "right": context.load_coarse(plane_index, CURRENT_ROW, 1),
        "above": context.load_current(plane_index, ROW_ABOVE),
        "below": context.load_current(plane_index, ROW_BELOW),
    }


def _add_range_context(ops: Any, context: TileContext, plane_index: int, cell: CellContext) -> None:
    """Describe the geometry around an attribute's cell: which neighbours share its surface."""
    centre, cross = (
        context.load_current(plane_index, CURRENT_ROW),
        _load_cross(context, plane_index),
    )
    residual = centre - interpolate_sides(ops, cross["left"], cross["right"], centre, is_range=True)
    cell.features["range"] = compand_values(ops, ops.maximum(centre, 0.0)) - 128
    cell.features["range_state"] = encode_state(ops, centre)
    cell.features["range_residual"] = compand_values(ops, ops.where(centre > 0.0, residual, 0.0))
    for name, neighbour in cross.items():
        step = compand_values(ops, subtract_if_positive(ops, centre, neighbour))
        cell.features[f"range_{name}_step"] = step
        cell.features[f"range_{name}_distance"] = abs(step)
        cell.features[f"range_{name}_state"] = encode_state(ops, neighbour)


def _add_reference_context(
    ops: Any, context: TileContext, plane_index: int, cell: CellContext
) -> None:
    """Describe an earlier channel of the same points, scaled to the target's level."""
    centre, cross = (
        context.load_current(plane_index, CURRENT_ROW),
        _load_cross(context, plane_index),
    )
    reference_base = interpolate_sides(ops, cross["left"], cross["right"], centre, is_range=False)
    gain = cell.base / ops.maximum(reference_base, 1.0)
    residual = ops.where(centre > 0.0, centre - reference_base, 0.0)
    cell.candidates["reference"] = ops.minimum(residual * gain, float(MAX_VALUE))
    cell.features["reference"] = compand_values(ops, cell.candidates["reference"])
    cell.features["reference_state"] = encode_state(ops, centre)
    for name in ("left", "above", "below"):
        step = subtract_if_positive(ops, cross[name], centre) * gain
        cell.features[f"reference_{name}_step"] = compand_values(ops, step)


def _add_prediction_context(
    ops: Any, context: TileContext, plane_index: int, name: str, unit: float, cell: CellContext
) -> None:
    """Describe an inter prediction of the target, and its residuals at the decoded neighbours."""
    centre = context.load_current(plane_index, CURRENT_ROW)
    targets, predictions = _load_cross(context, 0), _load_cross(context, plane_index)
    residuals = {
        side: subtract_if_positive(ops, targets[side], predictions[side] * unit) for side in targets
    }
    left, right = residuals["left"], residuals["right"]
    # At an edge one side is often mispredicted, so a large residual corrects little.
    smaller = ops.where(abs(left) < abs(right), left, right)
    limit = abs(smaller) + 2.0
    correction = (ops.clamp(left, -limit, limit) + ops.clamp(right, -limit, limit)) * 0.5
    for key, prediction in (
        (name, centre * unit),
        (f"{name}_corrected", centre * unit + correction),
    ):
        cell.candidates[key] = ops.where(centre > 0.0, prediction - cell.base, 0.0)
        cell.features[key] = compand_values(ops, cell.candidates[key])
    errors = {side: compand_values(ops, residual) for side, residual in residuals.items()}
    cell.features.update({f"{name}_{side}_error": error for side, error in errors.items()})
    left_state, right_state = (encode_state(ops, predictions[side]) for side in ("left", "right"))
    cell.features[f"{name}_state"] = encode_state(ops, centre)
    cell.features[f"{name}_side_states"] = left_state + right_state
    cell.features[f"{name}_spread"] = abs(errors["left"]) + abs(errors["right"])
    clipped_error = ops.minimum(abs(errors["left"]), 96)
    cell.features[f"{name}_tile_error"] = ops.sum_lanes(clipped_error) >> 3


def extract_context(
    ops: Any,
    context: TileContext,
    network_name: str,
    row: RowParameters,
    row_sums: list[Any],
    row_cell_count: Any,
) -> CellContext:
    """Return all that a network may use about each cell of a tile.

    `row_sums` are the sums of `compute_statistics` over the `row_cell_count` lanes of the row.
    """
    is_range = network_name.startswith("range")
    cell = _extract_target_context(ops, context, row.default_value, is_range)
    tile_sums = [ops.sum_lanes(term) for term in compute_statistics(ops, context, network_name)]
    cell.features.update(_normalise_statistics(ops, "tile", tile_sums, 16.0))
    cell.features.update(_normalise_statistics(ops, "row", row_sums, row_cell_count))
    cell.features.update(
        elevation=ops.to_int(ops.clamp(row.elevation, -2.0, 2.0) * 256.0),
        row_spacing=compand_values(ops, row.row_spacing * 1024.0),
        column_spacing=compand_values(ops, row.column_spacing * 4096.0) - 96,
        cell_size=ops.to_int(row.cell_size * 16.0) + 144,
        default_value=compand_values(ops, row.default_value) - 128,
    )
    for plane_index, name in enumerate(NETWORK_PLANES[network_name]):
        if name == "range":
            _add_range_context(ops, context, plane_index, cell)
        elif name == "reference":
            _add_reference_context(ops, context, plane_index, cell)
        elif name != "target":
            unit = _RANGE_PREDICTION_UNIT if is_range else 1.0
            _add_prediction_context(ops, context, plane_index, name, unit, cell)
    return cell
