"""The wide context of a cell: more columns and rows, and means over them.

It follows the conventions of `plane_features`, and adds to that module's `CellContext`.
"""

from collections.abc import Sequence
from typing import Any

from octattention_ros.models.plane_features import (
    ADJACENT_ABOVE,
    ADJACENT_BELOW,
    CURRENT_ROW,
    FAR_ABOVE,
    FAR_BELOW,
    MAX_VALUE,
    NETWORK_PLANES,
    ROW_ABOVE,
    ROW_BELOW,
    CellContext,
    TileContext,
    compand_values,
    encode_state,
    interpolate_sides,
    subtract_if_positive,
)

_ADJACENT_ROLES = {"adjacent_above": ADJACENT_ABOVE, "adjacent_below": ADJACENT_BELOW}
_FAR_ROLES = {"far_above": FAR_ABOVE, "far_below": FAR_BELOW}
_MEAN_OFFSETS = range(-2, 4)


def _load_line(
    context: TileContext, plane_index: int, row_role: int, offsets: Sequence[int] = range(-1, 3)
) -> list[Any]:
    return [context.load_coarse(plane_index, row_role, offset) for offset in offsets]


def _average_positive(ops: Any, cells: Sequence[Any]) -> Any:
    """Return the mean of the positive `cells`, or 0 if there is none."""
    values = [ops.maximum(cell, 0.0) for cell in cells]
    counts = [ops.minimum(value, 1.0) for value in values]
    return sum(values[1:], values[0]) / ops.maximum(sum(counts[1:], counts[0]), 1.0)


def _add_candidate(ops: Any, cell: CellContext, name: str, prediction: Any) -> None:
    """Add `prediction`, where it is positive, as both a candidate and a feature."""
    cell.candidates[name] = ops.where(prediction > 0.0, prediction - cell.base, 0.0)
    cell.features[name] = compand_values(ops, cell.candidates[name])


def _add_difference(ops: Any, cell: CellContext, name: str, left: Any, right: Any) -> None:
    cell.features[name] = compand_values(ops, subtract_if_positive(ops, left, right))


def _add_coarse_rows(ops: Any, context: TileContext, is_range: bool, cell: CellContext) -> None:
    """Describe the coarse cells of the two rows on each side."""
    current_left, current_right = _load_line(context, 0, CURRENT_ROW, (0, 1))
    for name, role in (_ADJACENT_ROLES | _FAR_ROLES).items():
        left2, left, right, right2 = _load_line(context, 0, role)
        middle = interpolate_sides(ops, left, right, 0.0, is_range)
        _add_candidate(ops, cell, f"{name}_middle", middle)
        _add_difference(ops, cell, f"{name}_left_step", current_left, left)
        _add_difference(ops, cell, f"{name}_right_step", current_right, right)
        _add_difference(ops, cell, f"{name}_slope", right, left)
        _add_difference(ops, cell, f"{name}_left_slope", left, left2)
        _add_difference(ops, cell, f"{name}_right_slope", right, right2)
        cell.features[f"{name}_states"] = encode_state(ops, left) + encode_state(ops, right)


def _add_coded_rows(
    ops: Any, context: TileContext, is_range: bool, local_mean: Any, cell: CellContext
) -> None:
    """Describe the diagonal neighbours in this level, and each row's deviation from its mean."""
    for name, role in {"above": ROW_ABOVE, "below": ROW_BELOW}.items():
        left2, left, right, right2 = _load_line(context, 0, role)
        centre = context.load_current(0, role)
        for side, offset, sides in (("previous", -1, (left2, left)), ("next", 1, (right, right2))):
            diagonal = context.load_current(0, role, offset)
            middle = interpolate_sides(ops, sides[0], sides[1], diagonal, is_range)
            _add_difference(ops, cell, f"{name}_{side}_residual", diagonal, middle)
            _add_difference(ops, cell, f"{name}_{side}", diagonal, centre)
        row_mean = _average_positive(ops, _load_line(context, 0, role, _MEAN_OFFSETS))
        deviation = subtract_if_positive(ops, centre, row_mean)
        _add_candidate(ops, cell, f"{name}_deviation", local_mean + deviation)


def _add_known_plane(
    ops: Any, context: TileContext, plane_index: int, name: str, local_mean: Any, cell: CellContext
) -> None:
    """Describe the ranges or the reference channel, of which every cell is known."""
    centre = context.load_current(plane_index, CURRENT_ROW)
    left2, _, right, right2 = _load_line(context, plane_index, CURRENT_ROW)
    adjacent = {
        key: context.load_current(plane_index, role) for key, role in _ADJACENT_ROLES.items()
    }
    for side, neighbour in ({"left2": left2, "right2": right2} | adjacent).items():
        _add_difference(ops, cell, f"{name}_{side}_step", centre, neighbour)
    cell.features[f"{name}_magnitude"] = compand_values(ops, ops.maximum(centre, 0.0) * 0.0625)
    if name == "range":
        above, below = adjacent.values()
        middle = interpolate_sides(ops, above, below, centre, is_range=True)
        _add_difference(ops, cell, "range_vertical_bend", centre, middle)
        _add_difference(ops, cell, "range_slope", right2, left2)
        return
    _add_difference(ops, cell, "reference_right_step", centre, right)
    mean = _average_positive(ops, _load_line(context, plane_index, CURRENT_ROW, _MEAN_OFFSETS))
    prediction = ops.minimum(local_mean * centre / ops.maximum(mean, 1.0), float(MAX_VALUE))
    _add_candidate(ops, cell, "reference_deviation", prediction)


def add_wide_context(ops: Any, context: TileContext, network_name: str, cell: CellContext) -> None:
    """Add the wide features and candidates of a tile to `cell`."""
    is_range = network_name.startswith("range")
    for name, offset in {"left4": -3, "right4": 4, "left5": -4, "right5": 5}.items():
        _add_candidate(ops, cell, name, context.load_coarse(0, CURRENT_ROW, offset))
    local_mean = _average_positive(ops, _load_line(context, 0, CURRENT_ROW, _MEAN_OFFSETS))
    _add_candidate(ops, cell, "local_mean", local_mean)
    left = ops.maximum(context.load_coarse(0, CURRENT_ROW, 0), 0.0)
    tile_sum, tile_count = (
        ops.to_float(ops.sum_lanes(ops.to_int(terms))) for terms in (left, ops.minimum(left, 1.0))
    )
    _add_candidate(ops, cell, "tile_mean", tile_sum / ops.maximum(tile_count, 1.0))
    _add_coarse_rows(ops, context, is_range, cell)
    _add_coded_rows(ops, context, is_range, local_mean, cell)
    for plane_index, name in enumerate(NETWORK_PLANES[network_name]):
        if name in ("range", "reference"):
            _add_known_plane(ops, context, plane_index, name, local_mean, cell)
