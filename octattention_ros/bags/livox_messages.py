"""Livox's `CustomMsg` as a cloud, and back.

The drivers' releases and forks differ in their fields, so the layout is read from the topic's
definition. The points are one numpy view: rosbags would create an object for each.
"""

import functools
from typing import Any, NamedTuple

import msgpack
import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore
from rosbags.typesys.msg import normalize_msgtype

from octattention_ros.bags.records import TYPE_HASH_KEY, Topic
from octattention_ros.cloud import Cloud, get_field_layouts, get_field_names, pack_columns
from octattention_ros.settings import AXES

# Stored. The value is the msgpack list [package, values of the message fields], followed by the
# message fields and the point fields unless both are the standard ones.
_METADATA_KEY = "livox"
_STANDARD_MESSAGE_FIELDS = "uint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd"
_STANDARD_POINT_FIELDS = (
    "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\nuint8 line"
)
_DRIVER_PACKAGES = ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
_HEADER_TYPE = "std_msgs/msg/Header"
_PREFIX_TYPE = "octattention_ros/msg/LivoxPrefix"  # a message up to the length of its points
_COUNT_FIELD = "point_num"
_NUMBER_TYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float32", "float64"),
}
_CDR_HEADER_BYTES, _MAX_CDR_PADDING = 4, 3
_CDR_BYTE_ORDERS = {b"\0\0": ">", b"\0\1": "<"}


class LivoxLayout(NamedTuple):
    """A variant of `CustomMsg`. Fields are lines of a .msg file, without comments."""

    package: str
    message_fields: str = _STANDARD_MESSAGE_FIELDS  # those between `header` and `points`
    point_fields: str = _STANDARD_POINT_FIELDS

    @property
    def type_name(self) -> str:
        return f"{self.package}/msg/CustomMsg"

    def get_point_dtype(self, encoding: str, byte_order: str = "<") -> np.dtype:
        """Return the serialised type of a point. CDR aligns each number to its size."""
        fields = [
            (name, np.dtype(type_name).newbyteorder(byte_order))  # type: ignore[arg-type]
            for type_name, name in map(str.split, self.point_fields.splitlines())
        ]
        return np.dtype(fields, align=encoding == "cdr")

    def list_message_field_names(self) -> list[str]:
        return [line.split()[1] for line in self.message_fields.splitlines()]


@functools.lru_cache(16)
def load_typestore(layout: LivoxLayout, encoding: str) -> Any:
    """Return a rosbags typestore with the types of `layout`."""
    store = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)
    prefix = f"std_msgs/Header header\n{layout.message_fields}\n"
    definitions = {
        f"{layout.package}/msg/CustomPoint": layout.point_fields,
        layout.type_name: f"{prefix}CustomPoint[] points",
        _PREFIX_TYPE: f"{prefix}uint32 points",
    }
    for name, definition in definitions.items():
        store.register(get_types_from_msg(definition, name))
    return store


def _format_fields(fields: list[tuple[str, Any]]) -> str:
    """Return rosbags' `fields` as text. Raise ValueError unless they are numbers or arrays."""
    lines = []
    for name, (node_type, details) in fields:
        suffix = ""
        if node_type == Nodetype.ARRAY:
            (node_type, details), suffix = details[0], f"[{details[1]}]"
        if node_type != Nodetype.BASE or details[0] not in _NUMBER_TYPES:
            raise ValueError(f"field {name!r} is not numeric")
        lines.append(f"{details[0]}{suffix} {name}")
    return "\n".join(lines)


def _parse_definition(package: str, definition: bytes) -> LivoxLayout:
    """Raise ValueError, KeyError, TypeError or TypesysError if no layout describes `definition`."""
    type_name, point_type = LivoxLayout(package).type_name, f"{package}/msg/CustomPoint"
    types = get_types_from_msg(definition.decode(errors="replace"), type_name)
    constants, (header, *message_fields, points) = types[type_name]
    point_constants, point_fields = types[point_type]
    layout = LivoxLayout(package, _format_fields(message_fields), _format_fields(point_fields))
    dtype = layout.get_point_dtype("cdr")
    if (
        constants
        or point_constants
        or header != ("header", (Nodetype.NAME, _HEADER_TYPE))
        or points != ("points", (Nodetype.SEQUENCE, ((Nodetype.NAME, point_type), 0)))
        or not set(AXES) <= set(get_field_names(dtype))
        or dtype[0].itemsize != dtype.alignment  # otherwise CDR has no constant stride
    ):
        raise ValueError(f"{type_name} is not a header, numbers and points")
    return layout


@functools.cache
def find_layout(topic: Topic) -> LivoxLayout | None:
    """Return the layout of `topic`, or None if it is not a `CustomMsg` that can be restored."""
    if topic.encoding not in ("cdr", "ros1") or not topic.type.endswith("/CustomMsg"):
        return None
    package = normalize_msgtype(topic.type).partition("/")[0]
    if topic.definition and topic.definition_encoding in ("ros1msg", "ros2msg"):
        try:
            layout = _parse_definition(package, topic.definition)
        except (ValueError, KeyError, TypeError, TypesysError):
            return None
    elif package in _DRIVER_PACKAGES:
        layout = LivoxLayout(package)
    else:
        return None
    type_hash = topic.get_metadata(TYPE_HASH_KEY)
    if not type_hash.startswith("RIHS01_"):
        return layout
    expected_hash = load_typestore(layout, topic.encoding).hash_rihs01(layout.type_name)
    return layout if type_hash == expected_hash else None


def _get_points_size(dtype: np.dtype, point_count: int) -> int:
    """Return the serialised size of the points. The last has no trailing padding."""
    last_size = get_field_layouts(dtype)[-1].offset + dtype[-1].itemsize
    return point_count and (point_count - 1) * dtype.itemsize + last_size


def deserialise_cloud(layout: LivoxLayout, encoding: str, data: bytes) -> tuple[Any, Cloud]:
    """Return the header, and a (1, n) cloud whose metadata has the message's other fields."""
    store, is_cdr = load_typestore(layout, encoding), encoding == "cdr"
    definition, body = store.get_msgdef(_PREFIX_TYPE), data[_CDR_HEADER_BYTES * is_cdr :]
    try:
        byte_order = _CDR_BYTE_ORDERS[bytes(data[:2])] if is_cdr else "<"
        deserialise = definition.deserialize_ros1
        if is_cdr:
            is_little = byte_order == "<"
            deserialise = (
                definition.deserialize_cdr_le if is_little else definition.deserialize_cdr_be
            )
        prefix, offset = deserialise(body, 0, definition.cls, store)
    except Exception as error:  # rosbags' generated code raises many exception types
        raise ValueError(f"it is not a valid {layout.type_name}: {error!r}") from error
    dtype, point_count = layout.get_point_dtype(encoding, byte_order), prefix.points
    offset += -offset % dtype.alignment if point_count else 0
    expected_size = _get_points_size(dtype, point_count)
    if not 0 <= len(body) - offset - expected_size <= _MAX_CDR_PADDING * is_cdr:
        raise ValueError(
            f"it is not a valid {layout.type_name}: its points have"
            f" {'fewer' if len(body) < offset + expected_size else 'more'} bytes than their count"
            " and definition require"
        )
    points = np.frombuffer(bytes(body[offset:]) + bytes(dtype.itemsize), dtype, point_count)
    values = [
        # None stands for the number of points, which a crop changes.
        None if name == _COUNT_FIELD and value == point_count else value
        for name in layout.list_message_field_names()
        for value in [np.asarray(getattr(prefix, name)).tolist()]
    ]
    custom_fields = layout[1:] if layout != LivoxLayout(layout.package) else ()
    metadata = {_METADATA_KEY: msgpack.packb([layout.package, values, *custom_fields])}
    packed_points = pack_columns({name: points[name] for name in get_field_names(dtype)})
    return prefix.header, Cloud(packed_points[None], metadata=metadata)


def get_cloud_layout(cloud: Cloud) -> LivoxLayout | None:
    """Return the layout of the message that `cloud` came from, or None for any other cloud."""
    if _METADATA_KEY not in cloud.metadata:
        return None
    package, _, *custom_fields = msgpack.unpackb(cloud.metadata[_METADATA_KEY])
    return LivoxLayout(package, *custom_fields)


def serialise_cloud(layout: LivoxLayout, encoding: str, header: Any, cloud: Cloud) -> bytes:
    """Invert `deserialise_cloud`. A point field that `cloud` lacks is 0."""
    store, dtype = load_typestore(layout, encoding), layout.get_point_dtype(encoding)
    points = np.zeros(cloud.points.size, dtype)
    for name in get_field_names(cloud.points.dtype):
        points[name] = cloud.points[name].reshape(-1)
    fields, values = {}, msgpack.unpackb(cloud.metadata[_METADATA_KEY])[1]
    for line, value in zip(layout.message_fields.splitlines(), values, strict=True):
        type_name, name = line.split()
        if isinstance(value, list):
            value = np.array(value, type_name.partition("[")[0])
        fields[name] = len(points) if value is None else value
    prefix = store.types[_PREFIX_TYPE](header=header, points=len(points), **fields)
    serialise = store.serialize_ros1 if encoding == "ros1" else store.serialize_cdr
    data = bytes(serialise(prefix, _PREFIX_TYPE))
    padding = bytes(-(len(data) - _CDR_HEADER_BYTES) % dtype.alignment if len(points) else 0)
    return data + padding + points.tobytes()[: _get_points_size(dtype, len(points))]
