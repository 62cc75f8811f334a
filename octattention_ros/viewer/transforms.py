"""Parses TF messages, and tracks which coordinate frames they connect."""

import math
from typing import NamedTuple

from octattention_ros.bags.messages import deserialise_message, get_message_type
from octattention_ros.bags.records import Message, Topic
from octattention_ros.transport.message_merging import TF_TYPE

_TRANSFORM_TYPES = TF_TYPE, "tf/msg/tfMessage"  # the two have the same fields


class Transform(NamedTuple):
    parent: str
    child: str
    translation: tuple[float, ...]  # x, y, z in metres
    rotation: tuple[float, ...]  # a quaternion: x, y, z, w


def is_transform_topic(topic: Topic) -> bool:
    return get_message_type(topic) in _TRANSFORM_TYPES


def is_static_transform_topic(topic: Topic) -> bool:
    return is_transform_topic(topic) and topic.name.endswith("tf_static")


def normalise_frame_id(frame_id: str) -> str:
    """Remove the leading slash of ROS 1's first TF library, as tf2 does."""
    return frame_id.removeprefix("/")


def parse_transforms(message: Message) -> list[Transform]:
    """Return the transforms in `message` that tf2 accepts. Raise ValueError if it is corrupt."""
    topic = message.topic._replace(type=TF_TYPE)
    transforms = []
    for stamped in deserialise_message(message._replace(topic=topic)).transforms:
        vector, quaternion = stamped.transform.translation, stamped.transform.rotation
        parent, child = map(normalise_frame_id, (stamped.header.frame_id, stamped.child_frame_id))
        translation = vector.x, vector.y, vector.z
        rotation = quaternion.x, quaternion.y, quaternion.z, quaternion.w
        is_finite = all(map(math.isfinite, translation + rotation))
        if parent and child and parent != child and is_finite and any(rotation):
            transforms.append(Transform(parent, child, translation, rotation))
    return transforms


def find_root_frame(frame_id: str, parents: dict[str, str]) -> str:
    """Return the root of the tree that holds `frame_id`; for a cycle, its least name."""
    path = [frame_id]
    while (parent := parents.get(path[-1])) is not None:
        if parent in path:
            return min(path[path.index(parent) :])
        path.append(parent)
    return path[-1]
