"""Definitions and serialisation of the cloud, frame and weights message types."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.msg import denormalize_msgtype, normalize_msgtype

from octattention_ros import pointcloud2
from octattention_ros.bags import livox_messages
from octattention_ros.bags.livox_messages import LivoxLayout
from octattention_ros.bags.records import MD5_KEY, TYPE_HASH_KEY, Message, Topic
from octattention_ros.cloud import Cloud

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
FRAME_TYPE = "octattention_ros/msg/CompressedCloud"
WEIGHTS_TYPE = "octattention_ros/msg/Weights"
FRAME_TOPIC_SUFFIX = "/octattention"
OFFLINE_STREAM_ID = 0  # the stream_id of frames from `bag compress`
_CDR_BIG_ENDIAN, _CDR_LITTLE_ENDIAN = b"\0\0", b"\0\1"
_PACKAGE_DEFINITIONS = {
    FRAME_TYPE: "std_msgs/Header header\nuint32 stream_id\nuint32 sequence\nuint8[] frame",
    WEIGHTS_TYPE: "uint8[] safetensors",
    # rosbags' ROS 1 store lacks this type.
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}


@functools.cache
def _load_typestore(encoding: str) -> Any:
    store = get_typestore(Stores.ROS1_NOETIC if encoding == "ros1" else Stores.ROS2_HUMBLE)
    for name, definition in _PACKAGE_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    return store


def get_message_type(topic: Topic) -> str | None:
    """Return the ROS 2 form of the topic's type name, or None if it has no ROS encoding."""
    return (
        _normalise_type_name(topic.type)
        if topic.encoding in ("cdr", "ros1") and topic.type
        else None
    )


_normalise_type_name = functools.cache(normalize_msgtype)


@functools.cache
def derive_topic(topic: Topic, name: str, message_type: str | LivoxLayout) -> Topic:
    """Return `topic` with `name` and the definition of `message_type`. Its QoS is unchanged."""
    if isinstance(message_type, LivoxLayout):
        store = livox_messages.load_typestore(message_type, topic.encoding)
        type_name = message_type.type_name
    else:
        store, type_name = _load_typestore(topic.encoding), message_type
    metadata = dict(topic.metadata)
    is_ros1 = topic.encoding == "ros1"
    definition, md5 = store.generate_msgdef(type_name, ros_version=1 if is_ros1 else 2)
    if is_ros1 or metadata.get(TYPE_HASH_KEY):
        metadata |= {MD5_KEY: md5} if is_ros1 else {TYPE_HASH_KEY: store.hash_rihs01(type_name)}
    return Topic(
        name,
        denormalize_msgtype(type_name) if is_ros1 else type_name,
        topic.encoding,
        definition.encode(),
        "ros1msg" if is_ros1 else "ros2msg",
        tuple(metadata.items()),
    )


def is_distribution_independent(topic: Topic) -> bool:
    """Return whether `derive_topic` defines the topic's type correctly for every distribution."""
    type_name = get_message_type(topic)
    is_standard_ros1 = topic.encoding == "ros1" and type_name in _load_typestore("ros1").types
    return is_standard_ros1 or type_name in (CLOUD_TYPE, FRAME_TYPE, WEIGHTS_TYPE)


def deserialise_message(message: Message) -> Any:
    """Return the ROS message object in `message`. Raise ValueError if its data is invalid."""
    store, data = _load_typestore(message.topic.encoding), message.data
    type_name = get_message_type(message.topic)
    try:
        if message.topic.encoding == "ros1":
            return store.deserialize_ros1(data, type_name)
        if data[:2] not in (_CDR_BIG_ENDIAN, _CDR_LITTLE_ENDIAN):
            return store.deserialize_cdr(data, type_name)
        # rclpy ignores any padding after a message, whereas `deserialize_cdr` allows 3 bytes.
        definition = store.get_msgdef(type_name)
        is_little_endian = data[:2] == _CDR_LITTLE_ENDIAN
        decode = (
            definition.deserialize_cdr_le if is_little_endian else definition.deserialize_cdr_be
        )
        result, size = decode(data[4:], 0, definition.cls, store)
        if size + 4 > len(data):
            raise ValueError(f"expected {size + 4} bytes, got {len(data)}")
    except Exception as error:  # rosbags' generated code raises many exception types
        raise ValueError(f"it is not a valid {message.topic.type}: {error!r}") from error
    return result


def serialise_message(encoding: str, type_name: str, **fields: Any) -> bytes:
    """Serialise a message of `type_name` with `fields`, in the `encoding` cdr or ros1."""
    store = _load_typestore(encoding)
    for name in fields.keys() & {"data", "frame", "safetensors"}:
        fields[name] = np.frombuffer(fields[name], np.uint8)
    serialise = store.serialize_ros1 if encoding == "ros1" else store.serialize_cdr
    return bytes(serialise(store.types[type_name](**fields), type_name))


def is_cloud_topic(topic: Topic) -> bool:
    """Return whether the messages of `topic` are `PointCloud2` or Livox's `CustomMsg`."""
    return get_message_type(topic) == CLOUD_TYPE or bool(livox_messages.find_layout(topic))


def deserialise_cloud(message: Message) -> tuple[Any, Cloud]:
    """Return the header and cloud of `message`, whose topic satisfies `is_cloud_topic`."""
    if layout := livox_messages.find_layout(message.topic):
        return livox_messages.deserialise_cloud(layout, message.topic.encoding, message.data)
    cloud_message = deserialise_message(message)
    return cloud_message.header, pointcloud2.from_message(cloud_message)


def serialise_cloud(encoding: str, header: Any, cloud: Cloud) -> bytes:
    """Serialise `cloud` as the message type that it came from; by default, `PointCloud2`."""
    if layout := livox_messages.get_cloud_layout(cloud):
        return livox_messages.serialise_cloud(layout, encoding, header, cloud)
    fields = vars(pointcloud2.to_message(cloud, SimpleNamespace, SimpleNamespace))
    return serialise_message(encoding, CLOUD_TYPE, header=header, **fields)
