"""The `Cloud` type, its size limits, and functions on the structured arrays that hold points."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.settings import AXES

MAX_POINTS = 1 << 26
MAX_FIELDS = 1024
MAX_BYTES = 1 << 32


class FieldLayout(NamedTuple):
    """The name, type, byte offset and shape of one field of a point."""

    name: str
    type: str  # numpy type string, such as "<f4"
    offset: int
    shape: tuple[int, ...] = ()  # () for a scalar field


@dataclass(frozen=True)
class Cloud:
    """A structured array of points, with the properties that an array cannot store."""

    points: np.ndarray  # structured, (n,) or (height, width)
    is_dense: bool = False  # PointCloud2.is_dense: preserved, but not relied on
    row_padding: int = 0  # bytes after each row of a PointCloud2
    is_unstructured_array: bool = False  # whether the input array was (n, 3+) floats
    metadata: Mapping[str, bytes] = field(default_factory=dict)  # from a file header, such as a CRS

    def __post_init__(self) -> None:
        validate_layout(self.points.dtype, self.points.shape, self.row_padding)

    @classmethod
    def from_array(cls, points: np.ndarray) -> "Cloud":
        """Wrap `points`: a structured array with x, y and z, or floats of shape (n, 3+)."""
        points = np.asarray(points)
        if points.dtype.names is not None:
            return cls(points)
        if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind != "f":
            raise ValueError(
                "points must be a structured array with x, y and z, or floats of shape (n, 3+),"
                f" not {points.dtype} of shape {points.shape}"
            )
        _validate_field_count(points.shape[1])
        names = [*AXES, *(f"column{index}" for index in range(3, points.shape[1]))]
        dtype = np.dtype([(name, points.dtype) for name in names])
        return cls(np.ascontiguousarray(points).reshape(-1).view(dtype), is_unstructured_array=True)

    def to_array(self) -> np.ndarray:
        """Return the points in the array form that `from_array` received."""
        if not self.is_unstructured_array:
            return self.points
        return self.points.view(self.points.dtype[0]).reshape(
            -1, len(get_field_names(self.points.dtype))
        )

    def select_fields(self, names: Iterable[str]) -> "Cloud":
        """Return a cloud with only the fields `names`, in their existing order.

        Padding is removed if any field is dropped.
        """
        field_names, requested_names = get_field_names(self.points.dtype), set(names)
        if (missing_names := requested_names.difference(field_names)) and self.points.size:
            raise ValueError(
                f"the cloud has no field {sorted(missing_names)}; it has {list(field_names)}"
            )
        if requested_names.issuperset(field_names):
            return self
        selected_names = [name for name in field_names if name in requested_names]
        dtype = np.dtype([(name, self.points.dtype[name]) for name in selected_names])
        return replace(self, points=self.points[selected_names].astype(dtype), row_padding=0)

    def pack_points(self) -> np.ndarray:
        """Return the points as files store them: (n,), little-endian and without padding."""
        if not get_field_names(self.points.dtype):
            raise ValueError("a file cannot hold a cloud that has no fields")
        flat_points = self.points.reshape(-1)
        return pack_columns(
            {name: flat_points[name] for name in get_field_names(flat_points.dtype)}
        )


def pack_columns(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a little-endian structured array with one field for each (n, ...) column."""
    dtype = [
        (name, column.dtype.newbyteorder("<"), column.shape[1:]) for name, column in columns.items()
    ]
    points = np.empty(len(next(iter(columns.values()))), dtype)
    for name, values in columns.items():
        points[name] = values
    return points


def get_field_names(dtype: np.dtype) -> tuple[str, ...]:
    """Return the field names of `dtype`; an unstructured type has none."""
    return dtype.names or ()


def get_field_layouts(dtype: np.dtype) -> list[FieldLayout]:
    """Return the layout of each field of `dtype`, in declaration order."""
    dtype_fields: Mapping[str, tuple[Any, ...]] = dtype.fields or {}
    return [
        FieldLayout(name, dtype[name].base.str, dtype_fields[name][1], dtype[name].shape)
        for name in get_field_names(dtype)
    ]


def build_point_dtype(fields: list[FieldLayout], point_step: int) -> np.dtype:
    """Return the structured type of a point of `point_step` bytes that contains `fields`."""
    _validate_field_count(len(fields))
    for name, type_code, offset, shape in fields:
        if offset + np.dtype(type_code).itemsize * math.prod(shape) > point_step:
            raise ValueError(f"field {name!r} at offset {offset} overruns point_step {point_step}")
    return np.dtype(
        {
            "names": [layout.name for layout in fields],
            "formats": [np.dtype((layout.type, tuple(layout.shape))) for layout in fields],
            "offsets": [layout.offset for layout in fields],
            "itemsize": point_step,
        }
    )


def compute_byte_count(shape: tuple[int, ...], point_step: int, row_padding: int) -> int:
    """Return the size of a cloud of `shape`; `point_step` and `row_padding` are in bytes."""
    return math.prod(shape) * point_step + math.prod(shape[:-1]) * row_padding


def validate_cloud_size(shape: tuple[int, ...], point_step: int, row_padding: int = 0) -> None:
    """Raise ValueError if `shape` is invalid or the cloud exceeds MAX_POINTS or MAX_BYTES."""
    if row_padding < 0:
        raise ValueError(f"row_padding must be 0 or more, not {row_padding}")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise ValueError(f"a cloud has shape (n,) or (height, width), not {shape}")
    if max(math.prod(shape), *shape) > MAX_POINTS:
        raise ValueError(f"a cloud of shape {shape} is past the limit of {MAX_POINTS:,} points")
    if (byte_count := compute_byte_count(shape, point_step, row_padding)) > MAX_BYTES:
        raise ValueError(f"a cloud of {byte_count:,} bytes is past the limit of {MAX_BYTES:,}")


def validate_layout(dtype: np.dtype, shape: tuple[int, ...], row_padding: int) -> None:
    """Raise ValueError unless the codec supports a cloud of this `dtype` and `shape`."""
    validate_cloud_size(shape, dtype.itemsize, row_padding)
    _validate_field_count(len(get_field_names(dtype)))
    fields = sorted(get_field_layouts(dtype), key=lambda layout: layout.offset)
    for name, type_code, _, field_shape in fields:
        if (
            np.dtype(type_code).kind not in "biuf"
            or np.dtype(type_code).itemsize > 8
            or 0 in field_shape
        ):
            raise ValueError(f"field {name!r} is {dtype[name]}, not numbers of up to 64 bits")
        if name in AXES and (field_shape or np.dtype(type_code).kind == "b"):
            raise ValueError(f"coordinate {name!r} must be one number, not {dtype[name]}")
    for previous, current in itertools.pairwise(fields):
        if previous.offset + dtype[previous.name].itemsize > current.offset:
            raise ValueError(f"fields {previous.name!r} and {current.name!r} overlap")
    # Filters publish empty clouds that have no fields at all.
    if math.prod(shape) and (
        missing_axes := [axis for axis in AXES if axis not in get_field_names(dtype)]
    ):
        raise ValueError(
            f"the cloud has no {', '.join(missing_axes)}; it has {list(get_field_names(dtype))}"
        )


def _validate_field_count(field_count: int) -> None:
    if field_count > MAX_FIELDS:
        raise ValueError(f"a cloud of {field_count:,} fields is past the limit of {MAX_FIELDS:,}")


def extract_coordinates(points: np.ndarray) -> np.ndarray:
    """Return x, y and z of the structured array `points` as (3, n) float64."""
    xyz = np.empty((3, points.size))
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        for row, axis in enumerate(AXES if points.size else ()):
            xyz[row].reshape(points.shape)[...] = points[axis]
    return xyz


@jit_kernel
def gather_coordinates(xyz: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `xyz[:, indices]` for a (3, n) `xyz` and `indices` in 0..n-1, faster than numpy."""
    gathered_xyz = np.empty((3, len(indices)))
    for axis in range(3):  # one at a time, so that a strided gather stays in the cache
        source, destination = xyz[axis], gathered_xyz[axis]
        for position in range(len(indices)):
            destination[position] = source[np.uint32(indices[position])]
    return gathered_xyz


def compute_valid_mask(xyz: np.ndarray) -> np.ndarray:
    """Return the (n,) mask of valid points in the (3, n) `xyz`.

    Drivers mark a missing return with NaN, infinity or (0, 0, 0).
    """
    return np.isfinite(xyz).all(axis=0) & (xyz != 0).any(axis=0)


def extract_valid_xyz(points: np.ndarray) -> np.ndarray:
    """Return the coordinates of the valid points of a structured array as (n, 3) float64."""
    xyz = extract_coordinates(points)
    return xyz.T[compute_valid_mask(xyz)]


def count_valid_points(points: np.ndarray) -> int:
    """Return the number of valid points in the structured array `points`."""
    return int(np.count_nonzero(compute_valid_mask(extract_coordinates(points))))
