"""rosbag2's bag metadata: `metadata.yaml`, and its copy inside each storage file."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from mcap.records import Metadata

from octattention_ros.bags.messages import FRAME_TOPIC_SUFFIX
from octattention_ros.bags.records import QOS_KEY, TYPE_HASH_KEY, BagStatistics, Record, Topic

METADATA_FILE_NAME, METADATA_ROOT_KEY = "metadata.yaml", "rosbag2_bagfile_information"
METADATA_RECORD_NAME, METADATA_RECORD_KEY = "rosbag2", "serialized_metadata"
DISTRIBUTION_KEY = "ROS_DISTRO"
_MIN_VERSION = 4  # older versions resolve file paths against the parent directory
_HUMBLE_VERSION = 5
_NAMED_QOS_VERSION = 9  # from here on, QoS profiles are a list with policy names
_TEXT_KEYS = {"custom_data", "ros_distro", "relative_file_paths", "path", "name", "type"}
_LITERALS = {"true": True, "false": False, "null": None, "~": None}


def _convert_scalars(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: value if key in _TEXT_KEYS else _convert_scalars(value)
            for key, value in node.items()
        }
    if isinstance(node, list):
        return [_convert_scalars(item) for item in node]
    return int(node) if re.fullmatch(r"0|-?[1-9][0-9]*", node) else _LITERALS.get(node, node)


def parse_metadata(text: str | bytes) -> dict[str, Any]:
    """Return an empty dict if `text` is not bag metadata.

    rosbag2 writes strings such as `1.10` and `NO` unquoted, so YAML's implicit types do not apply.
    """
    with suppress(yaml.YAMLError, AttributeError, TypeError, KeyError):
        document = yaml.load(text, yaml.BaseLoader)
        metadata = _convert_scalars(document.get(METADATA_ROOT_KEY, document))
        if not isinstance(metadata.get("custom_data"), dict):
            metadata["custom_data"] = {}
        paths = metadata["relative_file_paths"]
        entries = metadata.get("topics_with_message_count") or []
        names = [*paths, *(entry["topic_metadata"]["name"] for entry in entries)]
        numbers = metadata["version"], metadata.get("message_count", 0)
        if (
            isinstance(paths, list)
            and all(isinstance(name, str) for name in names)
            and all(isinstance(number, int) for number in numbers)
        ):
            return metadata
    return {}


def read_metadata(directory: Path) -> dict[str, Any]:
    path = directory / METADATA_FILE_NAME
    return parse_metadata(path.read_bytes()) if path.is_file() else {}


def parse_metadata_record(record: Record) -> dict[str, Any]:
    """Return the bag metadata that `record` embeds. Humble embeds only its distribution name."""
    if not isinstance(record, Metadata) or record.name != METADATA_RECORD_NAME:
        return {}
    if record.metadata.keys() - {METADATA_RECORD_KEY, DISTRIBUTION_KEY}:
        return {}
    metadata = parse_metadata(record.metadata.get(METADATA_RECORD_KEY, ""))
    if DISTRIBUTION_KEY in record.metadata:
        metadata["ros_distro"] = record.metadata[DISTRIBUTION_KEY]
    return metadata


class _Dumper(yaml.SafeDumper):
    """Quotes every string that a YAML 1.1 or 1.2 parser could read as another type."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.0-9]|[yYnN]$"), None)


def format_metadata(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper)


def _build_extent_entry(file_statistics: Iterable[BagStatistics]) -> dict[str, Any]:
    nonempty_statistics = [statistics for statistics in file_statistics if statistics.counts]
    times = [time for statistics in nonempty_statistics for time in statistics.time_span] or [0]
    return {
        "starting_time": {"nanoseconds_since_epoch": min(times)},
        "duration": {"nanoseconds": max(times) - min(times)},
        "message_count": sum(statistics.counts.total() for statistics in nonempty_statistics),
    }


def _build_topic_entry(topic: Topic, source_topics: dict[str, Any], version: int) -> dict[str, Any]:
    names = topic.name, topic.name.removesuffix(FRAME_TOPIC_SUFFIX), topic.name + FRAME_TOPIC_SUFFIX
    source_entry: dict = next((source_topics[name] for name in names if name in source_topics), {})
    profiles = source_entry.get(QOS_KEY) or topic.get_metadata(QOS_KEY)
    if version >= _NAMED_QOS_VERSION and isinstance(profiles, str):
        try:
            profiles = yaml.safe_load(profiles) or []
        except yaml.YAMLError as error:
            raise ValueError(f"{QOS_KEY} of {topic.name} is not valid YAML: {error}") from error
    # rosbags writes an MCAP topic's type hash only here.
    is_same_type = source_entry.get("type") == topic.type
    source_hash = source_entry.get("type_description_hash", "") if is_same_type else ""
    return source_entry | {
        "name": topic.name,
        "type": topic.type,
        "serialization_format": topic.encoding,
        QOS_KEY: profiles,
        "type_description_hash": topic.get_metadata(TYPE_HASH_KEY) or source_hash,
    }


def build_metadata(
    source_metadata: dict[str, Any],
    file_statistics: dict[str, BagStatistics],
    storage: str,
    compression_mode: str,
) -> dict[str, Any]:
    """Return `source_metadata` updated for `file_statistics`, with every key rosbag2 requires."""
    topics = {
        key: topic
        for statistics in file_statistics.values()
        for key, topic in statistics.topics.items()
    }
    has_named_qos = any(
        re.search(r"history: *[a-z]", topic.get_metadata(QOS_KEY)) for topic in topics.values()
    )
    default_version = _NAMED_QOS_VERSION if has_named_qos else _HUMBLE_VERSION
    version = max(source_metadata.get("version", default_version), _MIN_VERSION)
    source_topics = {
        entry["topic_metadata"]["name"]: entry["topic_metadata"]
        for entry in source_metadata.get("topics_with_message_count") or []
    }
    return {
        "custom_data": {},
        "ros_distro": "",
        **source_metadata,
        **_build_extent_entry(file_statistics.values()),
        "version": version,
        "storage_identifier": storage,
        "compression_format": "zstd" if compression_mode else "",
        "compression_mode": compression_mode.upper(),
        "relative_file_paths": list(file_statistics),
        "files": [
            {"path": name, **_build_extent_entry([statistics])}
            for name, statistics in file_statistics.items()
        ],
        "topics_with_message_count": [
            {
                "topic_metadata": _build_topic_entry(topic, source_topics, version),
                "message_count": sum(
                    statistics.counts[key] for statistics in file_statistics.values()
                ),
            }
            for key, topic in topics.items()
        ],
    }
