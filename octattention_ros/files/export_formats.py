"""Adapts the points of a message to what each cloud file format can hold."""

import numpy as np

from octattention_ros.cloud import (
    Cloud,
    compute_valid_mask,
    extract_coordinates,
    get_field_names,
    pack_columns,
)
from octattention_ros.files.headers import PADDING_NAME
from octattention_ros.settings import AXES

EXPORT_FORMATS = ("pcd", "ply", "laz", "bin", "npy")
_INTENSITY_NAMES = ("intensity", "reflectivity", "signal")  # in order of preference
_MAX_FLOAT32_ERROR = 1e-3  # metres
_Columns = dict[str, np.ndarray]


def adapt_to_format(points: np.ndarray, file_format: str) -> tuple[Cloud, list[str]]:
    """Return the structured `points` as a cloud for `file_format`, and a note on each change."""
    flat_points, notes = points.reshape(-1), list[str]()
    columns = {
        # A PointCloud2's duplicate field names have a null character and an index as a suffix.
        name.replace("\0", "_"): flat_points[name]
        for name in get_field_names(points.dtype)
        if name.partition("\0")[0] != PADDING_NAME
    }
    if not points.size:  # filters publish empty clouds without fields
        columns |= {axis: np.empty(0, np.float32) for axis in AXES if axis not in columns}
    if file_format == "npy":
        return Cloud(pack_columns(columns).reshape(points.shape)), notes
    columns = {
        name: values.view(np.uint8) if values.dtype == bool else values
        for name, values in columns.items()
    }
    if file_format in ("pcd", "ply"):
        return Cloud(pack_columns(columns).reshape(points.shape)), notes
    if not (valid_mask := compute_valid_mask(extract_coordinates(points))).all():
        columns = {name: values[valid_mask] for name, values in columns.items()}
        notes.append(f"points without a return are omitted from .{file_format} files")
    adapt_columns = _select_kitti_columns if file_format == "bin" else _rename_for_las
    return Cloud(pack_columns(adapt_columns(columns, notes))), notes


def _select_kitti_columns(columns: _Columns, notes: list[str]) -> _Columns:
    """Return x, y, z and intensity as float32, and append to `notes`."""
    result = {axis: columns[axis].astype(np.float32) for axis in AXES}
    for axis, values in result.items():
        if (error := np.abs(values - columns[axis]).max(initial=0)) > _MAX_FLOAT32_ERROR:
            raise ValueError(f"float32 would change {axis} by {error:g} m; try .pcd")
    names = (name for name in _INTENSITY_NAMES if name in columns and columns[name].ndim == 1)
    source_name = next(names, None)
    intensity = columns[source_name] if source_name else np.zeros_like(result["x"])
    if source_name != "intensity" and len(intensity):
        notes.append(f"intensity is {f'the field {source_name}' if source_name else 0}")
    if omitted_names := [name for name in columns if name not in (*AXES, source_name)]:
        notes.append(
            f"a .bin file has only x, y, z and intensity, without {', '.join(omitted_names)}"
        )
    return result | {"intensity": intensity.astype(np.float32)}


def _rename_for_las(columns: _Columns, notes: list[str]) -> _Columns:
    """Move an intensity that LAS's uint16 cannot hold to an extra field, and append to `notes`."""
    values = columns.get("intensity", np.empty(0))
    with np.errstate(invalid="ignore"):
        if np.array_equal(values.astype(np.uint16), values):
            return columns
    notes.append("intensity is not a 16-bit integer, so it is in the extra field intensity_value")
    return {
        "intensity_value" if name == "intensity" else name: column
        for name, column in columns.items()
    }
