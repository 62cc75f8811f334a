"""LAS and LAZ files. Coordinates are read as float64 metres; all other content is metadata."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import laspy
import msgpack
import numpy as np

from octattention_ros.cloud import (
    Cloud,
    build_point_dtype,
    extract_coordinates,
    get_field_layouts,
    get_field_names,
    pack_columns,
)
from octattention_ros.files.las_container import (
    LasContainer,
    parse_las_container,
    write_las_container,
)
from octattention_ros.files.las_extra_bytes import add_extra_dimension, parse_extra_dimensions
from octattention_ros.files.las_units import compute_metres_per_unit
from octattention_ros.settings import AXES

_HEADER_KEY = "las_header"
_GRID_KEY = "las_grid"
_UNSCALED_KEY = "las_unscaled_fields"
_STORED_AXES = ("X", "Y", "Z")
_MAX_POINT_FORMAT = 10
_INT32 = np.iinfo(np.int32)
_MIN_GRID_STEP = 1e-7  # metres; float64 resolves 4e-9 at the Earth's circumference
_FLOAT_ERROR = 2e-8  # metres
_BLOCK_POINT_COUNT = 1 << 16


class CoordinateGrid(NamedTuple):
    """(3,) arrays. A stored integer means `integer * scales + offsets` in the file's units."""

    scales: np.ndarray
    offsets: np.ndarray
    metres_per_unit: np.ndarray

    def quantise_points(self, xyz: np.ndarray) -> np.ndarray:
        return np.rint((xyz - self.offsets) / self.scales)

    def holds_points(self, points: np.ndarray) -> bool:
        """Return whether storing the structured array `points` on this grid adds no error."""
        xyz, factors = extract_coordinates(points).T, self.metres_per_unit
        stored_xyz = self.quantise_points(xyz) * self.scales + self.offsets
        stored_xyz = stored_xyz.astype(points.dtype["x"])
        return np.allclose(stored_xyz * factors, xyz * factors, rtol=1e-15, atol=1e-10)


def read_cloud(file: BinaryIO, _name: str) -> Cloud:
    container, records = parse_las_container(file.read())
    point_format = _get_point_format(container)
    scales, offsets = container["scales"], container["offsets"]
    if not (np.isfinite([scales, offsets]).all() and scales.all()):
        raise ValueError(
            f"its scales must be finite and nonzero and its offsets finite,"
            f" got {scales} and {offsets}"
        )
    record = _view_standard_record(records, point_format)
    columns = {name: np.asarray(record[name]) for name in point_format.dimension_names}
    integers = [columns.pop(axis) for axis in _STORED_AXES]
    bounds = _compute_bounds(integers)
    metres_per_unit = compute_metres_per_unit(container, (bounds * scales + offsets).T)
    source_grid = CoordinateGrid(scales, offsets, metres_per_unit)
    unscaled_names = []
    for dimension in parse_extra_dimensions(container):
        stored_values = dimension.get_view(records)
        with np.errstate(all="ignore"):
            values = dimension.apply_scaling(stored_values)
            if dimension.remove_scaling(values).tobytes() != stored_values.tobytes():
                values = stored_values  # float64 cannot hold the scaled values exactly
                unscaled_names.append(dimension.name)
        columns[dimension.name] = values
    empty_file = io.BytesIO()
    write_las_container(empty_file, container, records[:0], compress=False)
    metadata = {
        _HEADER_KEY: empty_file.getvalue(),
        _GRID_KEY: np.array(_subdivide_grid(source_grid, bounds), "<f8").tobytes(),
    }
    if unscaled_names:
        metadata[_UNSCALED_KEY] = msgpack.packb(unscaled_names)
    points = pack_columns(dict.fromkeys(AXES, np.broadcast_to(0.0, len(records))) | columns)
    for index, axis in enumerate(AXES):  # in place, because a survey can fill the memory
        np.multiply(integers[index], scales[index], out=points[axis])
        points[axis] += offsets[index]
        points[axis] *= metres_per_unit[index]
    return Cloud(points, metadata=metadata)


def _view_standard_record(
    records: np.ndarray, point_format: laspy.PointFormat
) -> laspy.PackedPointRecord:
    """Return a view of the standard dimensions in the (n, record_size) bytes `records`."""
    dtype = build_point_dtype(get_field_layouts(point_format.dtype()), records.shape[1])
    return laspy.PackedPointRecord(records.reshape(-1).view(dtype), point_format)


def _compute_bounds(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (2, 3) minima and maxima of three (n,) `columns`, or (0, 3) if n is 0."""
    if not len(columns[0]):
        return np.empty((0, 3))
    return np.array([(values.min(), values.max()) for values in columns], float).T


def _split_blocks(values: np.ndarray) -> list[np.ndarray]:
    """Return views of consecutive parts of `values`, to bound the memory of temporary arrays."""
    return np.array_split(values, len(values) // _BLOCK_POINT_COUNT + 1)


def _get_point_format(container: LasContainer) -> laspy.PointFormat:
    if (format_id := container["point_format"]) > _MAX_POINT_FORMAT:
        raise ValueError(f"its point format must be 0 to {_MAX_POINT_FORMAT}, got {format_id}")
    point_format = laspy.PointFormat(format_id)
    if container["record_size"] < point_format.size:
        raise ValueError(
            f"its records have {container['record_size']} bytes, but point format {format_id}"
            f" needs {point_format.size}"
        )
    return point_format


def _subdivide_grid(grid: CoordinateGrid, integers: np.ndarray) -> CoordinateGrid:
    """Return the finest decimal subdivision of `grid` whose int32 range covers `integers`."""
    if not len(integers):
        return grid
    minimum, maximum = integers.min(axis=0).astype(float), integers.max(axis=0).astype(float)
    centre = np.ceil((minimum + maximum) / 2)
    max_divisors = np.minimum(
        _INT32.max / (centre - minimum + 1),
        np.abs(grid.scales) * grid.metres_per_unit / _MIN_GRID_STEP,
    )
    divisors = 10 ** np.floor(np.log10(np.maximum(max_divisors, 1)))
    return CoordinateGrid(
        grid.scales / divisors, grid.offsets + centre * grid.scales, grid.metres_per_unit
    )


def _get_output_grid(cloud: Cloud) -> CoordinateGrid | None:
    if _GRID_KEY not in cloud.metadata:
        return None
    return CoordinateGrid(*np.frombuffer(cloud.metadata[_GRID_KEY], "<f8").reshape(3, 3))


def get_las_rounding_error(cloud: Cloud) -> float:
    """Return how far, in metres, `write_cloud` can move a point that `read_cloud` read."""
    if (grid := _get_output_grid(cloud)) is None:
        return 0.0
    return float(np.linalg.norm(grid.scales * grid.metres_per_unit)) / 2 + _FLOAT_ERROR


def restore_units(cloud: Cloud) -> Cloud:
    """Return the cloud with coordinates in the units of its source file."""
    if (grid := _get_output_grid(cloud)) is None or not cloud.points.size:
        return cloud
    if (grid.metres_per_unit == 1).all():
        return cloud
    points = cloud.points.copy()
    for axis, factor in zip(AXES, grid.metres_per_unit, strict=True):
        points[axis] /= factor
    return replace(cloud, points=points)


def write_cloud(file: BinaryIO, name: str, cloud: Cloud) -> None:
    """Write a cloud whose coordinates are in the units of its source file."""
    points = cloud.points.reshape(-1) if cloud.points.size else cloud.pack_points()
    bounds = _compute_bounds([points[axis] for axis in AXES]) if len(points) else np.empty((0, 3))
    if not np.isfinite(bounds).all():
        raise ValueError("a LAS file cannot hold the cloud's NaN or infinite points; try .pcd")
    empty_file = cloud.metadata.get(_HEADER_KEY) or _create_empty_file()
    container, _ = parse_las_container(empty_file, allow_surplus=True)
    point_format = _get_point_format(container)
    field_names = [field for field in get_field_names(points.dtype) if field not in AXES]
    standard_names = set(point_format.dimension_names).difference(_STORED_AXES)
    known_names = standard_names | {entry.name for entry in parse_extra_dimensions(container)}
    for field in field_names:
        if field not in known_names:
            add_extra_dimension(container, field, points.dtype[field])
    dimensions = {entry.name: entry for entry in parse_extra_dimensions(container)}
    for field in msgpack.unpackb(cloud.metadata.get(_UNSCALED_KEY, msgpack.packb([]))):
        dimensions[field] = dimensions[field]._replace(scaling=None)
    records = np.zeros((len(points), container["record_size"]), np.uint8)
    record = _view_standard_record(records, point_format)
    for field in field_names if len(points) else ():
        try:
            with np.errstate(all="ignore"):
                if field in standard_names:
                    record[field] = points[field]
                    stored_values = np.asarray(record[field])
                else:
                    view = dimensions[field].get_view(records)
                    view[...] = dimensions[field].remove_scaling(points[field].reshape(view.shape))
                    stored_values = (
                        dimensions[field].apply_scaling(view).reshape(points[field].shape)
                    )
            is_exact = np.array_equal(stored_values, points[field], equal_nan=True)
        except (KeyError, OverflowError, TypeError, ValueError):
            is_exact = False
        if not is_exact:
            raise ValueError(f"a LAS file cannot hold the values of {field!r}; try .pcd")
    if len(points):
        grid = _select_grid(cloud, container, bounds)
        for block, record_block in zip(*map(_split_blocks, (points, record.array)), strict=True):
            # The source point lies within the int32 range, so clipping only reduces the error.
            integers = grid.quantise_points(extract_coordinates(block).T)
            for axis, values in zip(_STORED_AXES, integers.T, strict=True):
                record_block[axis] = values.clip(_INT32.min, _INT32.max)
        bounds = _compute_bounds([record.array[axis] for axis in _STORED_AXES])
        bounds = bounds * grid.scales + grid.offsets
        container["scales"], container["offsets"] = grid.scales, grid.offsets
        container["bounds"] = np.stack([bounds.max(axis=0), bounds.min(axis=0)], axis=1)
    return_counts = np.bincount(np.asarray(record["return_number"]), minlength=16)[1:]
    container["return_counts"], container["legacy_return_counts"] = return_counts, return_counts[:5]
    is_compressed = name.endswith(".laz")
    if not is_compressed:
        container.move_ambiguous_trailer()
    write_las_container(file, container, records, is_compressed)


def _create_empty_file() -> bytes:
    file = io.BytesIO()
    laspy.LasHeader(point_format=6, version="1.4").write_to(file)
    return file.getvalue()


def _select_grid(cloud: Cloud, container: LasContainer, bounds: np.ndarray) -> CoordinateGrid:
    """Return the coarsest grid that adds no error to `cloud`, or else the finest.

    `bounds` is (2, 3): the minima and maxima of its coordinates.
    """
    output_grid = _get_output_grid(cloud)
    factors = output_grid.metres_per_unit if output_grid else np.ones(3)
    centre = np.round(bounds.mean(axis=0))
    grids = [CoordinateGrid(container["scales"], container["offsets"], factors)]
    grids += [CoordinateGrid(np.full(3, 10.0**-digits), centre, factors) for digits in range(2, 10)]
    finest_grid = None
    for grid in grids:
        integers = grid.quantise_points(bounds)
        if _INT32.min <= integers.min() and integers.max() <= _INT32.max:
            if all(map(grid.holds_points, _split_blocks(cloud.points.reshape(-1)))):
                return grid
            finest_grid = grid
    if output_grid:
        return output_grid
    if finest_grid and (_HEADER_KEY in cloud.metadata or finest_grid.scales.max() <= 1e-6):
        return finest_grid
    raise ValueError(
        f"a LAS file cannot hold the extent {np.ptp(bounds, axis=0)} m as int32 with a scale of"
        " 1e-6 or less; try .pcd"
    )
