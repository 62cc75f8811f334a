"""Conversion between `Cloud` and PointCloud2, or any class with that message's attributes."""

import array
from typing import Any

import numpy as np

from octattention_ros.cloud import (
    Cloud,
    FieldLayout,
    build_point_dtype,
    get_field_layouts,
    validate_cloud_size,
)

_TYPE_CODES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "b1"], 1))
_DATATYPES = {type_code: datatype for datatype, type_code in _TYPE_CODES.items()}
# PCL names every padding field "_", but numpy requires distinct names. A duplicate name gets this
# character, which no ROS string contains, and its index as a suffix.
_DUPLICATE_SEPARATOR = "\0"


def from_message(message: Any) -> Cloud:
    """Return a view of the data of `message`. Raise ValueError if its layout is inconsistent."""
    shape, point_step = (message.height, message.width), message.point_step
    validate_cloud_size(shape, point_step)
    dtype = build_point_dtype(_parse_fields(message), point_step)
    data, packed_row_size = np.frombuffer(message.data, np.uint8), message.width * point_step
    # Many publishers set row_step incorrectly. Ignore it if the data size implies no row padding.
    row_step = (
        packed_row_size if len(data) == message.height * packed_row_size else message.row_step
    )
    if row_step < packed_row_size or len(data) != message.height * row_step:
        raise ValueError(
            f"data has {len(data)} bytes, which does not fit height {message.height}, width"
            f" {message.width}, point_step {point_step} and row_step {message.row_step}"
        )
    points = np.ndarray(shape, dtype, data, strides=(row_step, point_step))
    return Cloud(points, bool(message.is_dense), row_step - packed_row_size)


def _parse_fields(message: Any) -> list[FieldLayout]:
    """Return the layout of each PointField of `message`, with distinct names."""
    fields: dict[str, FieldLayout] = {}
    for index, point_field in enumerate(message.fields):
        if point_field.datatype not in _TYPE_CODES:
            raise ValueError(
                f"field {point_field.name!r} has the unknown datatype {point_field.datatype}"
            )
        name = (
            f"{point_field.name}{_DUPLICATE_SEPARATOR}{index}"
            if point_field.name in fields
            else point_field.name
        )
        type_code = (">" if message.is_bigendian else "<") + _TYPE_CODES[point_field.datatype]
        # Some publishers leave count at 0. Read it as 1, as PCL does.
        fields[name] = FieldLayout(
            name,
            type_code,
            point_field.offset,
            (point_field.count,) if point_field.count > 1 else (),
        )
    return list(fields.values())


def to_message(cloud: Cloud, message_type: type, field_type: type) -> Any:
    """Return `cloud` as a new `message_type` with `field_type` fields. The header is not set."""
    points = np.atleast_2d(cloud.points)
    (height, width), point_step = points.shape, points.dtype.itemsize
    fields = get_field_layouts(points.dtype)
    byte_orders = {layout.type[0] for layout in fields} - {"|"}
    if len(byte_orders) > 1 or any(layout.type[1:] not in _DATATYPES for layout in fields):
        raise ValueError(f"a PointCloud2 cannot hold points of type {points.dtype}")
    message = message_type(
        height=height,
        width=width,
        fields=[
            field_type(
                name=name.partition(_DUPLICATE_SEPARATOR)[0],
                offset=offset,
                datatype=_DATATYPES[type_code[1:]],
                count=int(np.prod(shape)),
            )
            for name, type_code, offset, shape in fields
        ],
        is_bigendian=">" in byte_orders,
        point_step=point_step,
        row_step=width * point_step + cloud.row_padding,
        is_dense=cloud.is_dense,
    )
    # rclpy's setter copies an array.array and validates other sequences, so fill it in place.
    message.data = array.array("B")
    _write_rows(message.data, points, message.row_step)
    return message


def _write_rows(data: array.array, points: np.ndarray, row_step: int) -> None:
    """Fill the empty `data` with the (height, width) `points`, each row padded to `row_step`."""
    # Copy each point as one block, padding included.
    block_dtype = np.dtype((np.void, points.itemsize))
    if points.size and points.flags.c_contiguous and row_step == points[0].nbytes:
        data.frombytes(points.view(block_dtype).reshape(-1).view(np.uint8).data)
        return
    data.frombytes(bytes(len(points) * row_step))
    if points.size:
        rows = np.ndarray(points.shape, block_dtype, data, strides=(row_step, points.itemsize))
        rows[...] = points.view(block_dtype)
