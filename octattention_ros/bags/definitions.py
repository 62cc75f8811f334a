"""Supplies standard message definitions to bags that lack them, such as those before Iron."""

import functools
from typing import Any

from rosbags.typesys import Stores, get_typestore

from octattention_ros.bags.messages import (
    derive_topic,
    get_message_type,
    is_distribution_independent,
)
from octattention_ros.bags.records import QOS_KEY, TYPE_HASH_KEY, Topic

_DISTRIBUTIONS = [
    store.value.removeprefix("ros2_") for store in Stores if store.value.startswith("ros2_")
]
_DISTRIBUTION_BY_VERSION = {1: "dashing", 2: "eloquent", 3: "foxy", 6: "iron", 7: "iron"}
_FOXY_AND_GALACTIC_VERSION = 4
_GALACTIC_INFINITE_SECONDS = "sec: 9223372036\n"  # Foxy records a vendor-specific value


@functools.cache
def _load_typestore(distribution: str) -> Any:
    return get_typestore(Stores(f"ros2_{distribution}"))


def _infer_distribution(topic: Topic, bag_metadata: dict[str, Any]) -> str:
    if bag_metadata.get("ros_distro") in _DISTRIBUTIONS:
        return str(bag_metadata["ros_distro"])
    version = bag_metadata.get("version", 5)
    if version == _FOXY_AND_GALACTIC_VERSION:
        return "galactic" if _GALACTIC_INFINITE_SECONDS in topic.get_metadata(QOS_KEY) else "foxy"
    return _DISTRIBUTION_BY_VERSION.get(version, "jazzy" if version > 7 else "humble")


def _matches_store(store: Any, topic: Topic, type_name: str, sample: bytes | None) -> bool:
    if type_name not in store.types:
        return False
    if topic.get_metadata(TYPE_HASH_KEY).startswith("RIHS01_"):
        return bool(store.hash_rihs01(type_name) == topic.get_metadata(TYPE_HASH_KEY))
    try:
        if sample is not None:
            store.deserialize_cdr(sample, type_name)
    except Exception:  # rosbags' generated code raises many exception types
        return False
    return True


def add_definition(topic: Topic, bag_metadata: dict[str, Any], sample: bytes | None) -> Topic:
    """Return `topic` with the definition of the distribution that recorded it, if it has none.

    The distribution that `bag_metadata` implies is tried first. A definition must match the topic's
    type hash, or else deserialise `sample`, a message of the topic.
    """
    if topic.definition or not (type_name := get_message_type(topic)):
        return topic
    if is_distribution_independent(topic):
        return derive_topic(topic, topic.name, type_name)
    if topic.encoding != "cdr":
        return topic
    inferred_distribution = _infer_distribution(topic, bag_metadata)
    for distribution in [inferred_distribution, *(_DISTRIBUTIONS if sample else [])]:
        if _matches_store(store := _load_typestore(distribution), topic, type_name, sample):
            definition, _ = store.generate_msgdef(type_name, ros_version=2)
            return topic._replace(definition=definition.encode(), definition_encoding="ros2msg")
    return topic
