"""numpy's `.npy` files: a structured array, or floats with x, y and z first. Never pickles."""

import io
import tokenize
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from octattention_ros.cloud import Cloud, get_field_layouts, get_field_names, validate_cloud_size
from octattention_ros.settings import AXES

_MAX_HEADER_BYTES = 1 << 16
_MAX_MATRIX_SIZE = 4  # of a pose or a calibration matrix
_MAX_COLUMN_COUNT = 64  # of an array with so few rows that it may be transposed


def _map_array(path: Path) -> np.memmap:
    """Map the array, which allocates nothing for a header that declares too many values."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(
            f"it must be one complete array from numpy.save, without Python objects: {error}"
        ) from error


def _has_object_type(path: Path) -> bool:
    with path.open("rb") as file:
        return b"'|O'" in file.read(_MAX_HEADER_BYTES).partition(b"}")[0]


def has_points(path: Path) -> bool:
    """Return False if the header at `path` shows other data, such as labels or 4 x 4 poses."""
    try:
        array = _map_array(path)
    except ValueError:  # a pickle is other data; reading reports a corrupt file
        return not _has_object_type(path)
    if array.dtype.names:
        return set(AXES) <= set(array.dtype.names)
    has_point_shape = array.ndim in (2, 3) and array.shape[-1] >= len(AXES)
    is_matrix = has_point_shape and 0 < array.shape[-2] <= _MAX_MATRIX_SIZE
    return array.dtype.kind == "f" and has_point_shape and not is_matrix


def read_cloud(file: BinaryIO, _name: str) -> Cloud:
    mapped_array = _map_array(Path(file.name))
    if surplus := file.seek(0, io.SEEK_END) - mapped_array.offset - mapped_array.nbytes:
        raise ValueError(f"{surplus:,} bytes follow its array of shape {mapped_array.shape}")
    if mapped_array.dtype.names:
        return Cloud(np.array(mapped_array, order="C"))
    shape = mapped_array.shape
    if mapped_array.dtype.kind != "f" or len(shape) not in (2, 3) or shape[-1] < len(AXES):
        raise ValueError(
            "it must be a structured array with x, y and z, or floats of shape (n, 3+) or (height,"
            f" width, 3+), not {mapped_array.dtype} of shape {shape}"
        )
    if len(shape) == 2 and len(AXES) <= shape[0] < _MAX_COLUMN_COUNT < shape[1]:
        raise ValueError(
            f"it must have one row for each point, but its shape is {shape}; transpose it"
        )
    validate_cloud_size(shape[:-1], shape[-1] * mapped_array.itemsize)
    cloud = Cloud.from_array(np.array(mapped_array, order="C").reshape(-1, shape[-1]))
    return replace(cloud, points=cloud.points.reshape(shape[:-1]))


def write_cloud(file: BinaryIO, _name: str, cloud: Cloud) -> None:
    points = cloud.points
    offsets = [layout.offset for layout in get_field_layouts(points.dtype)]
    if cloud.is_unstructured_array:
        points = cloud.to_array().reshape(*points.shape, len(get_field_names(points.dtype)))
    elif offsets != sorted(offsets):  # a header lists the fields by offset
        points = cloud.pack_points().reshape(points.shape)
    np.save(file, points, allow_pickle=False)
