"""Resolves the topic names that a caller requests against the cloud topics of a bag."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.messages import (
    FRAME_TOPIC_SUFFIX,
    FRAME_TYPE,
    OFFLINE_STREAM_ID,
    deserialise_message,
    get_message_type,
    is_cloud_topic,
)
from octattention_ros.bags.records import Message, Topic
from octattention_ros.settings import parse_name_list

TopicFilter = Callable[[Topic], bool]
TopicNames = str | Iterable[str] | None  # a list or a comma-separated string; None for all


def is_sweep_topic(topic: Topic) -> bool:
    """Return whether the messages of `topic` are clouds or frames."""
    return get_message_type(topic) == FRAME_TYPE or is_cloud_topic(topic)


def list_cloud_topics(topics: list[Topic]) -> list[str]:
    """Return the names of the cloud and frame `topics`, without FRAME_TOPIC_SUFFIX."""
    names = (
        topic.name.removesuffix(FRAME_TOPIC_SUFFIX) for topic in filter(is_sweep_topic, topics)
    )
    return list(dict.fromkeys(names))


def normalise_topic_name(name: str) -> str:
    """Return `name` with a leading slash, which a ROS 1 bag may omit, and without the suffix."""
    return "/" + name.removesuffix(FRAME_TOPIC_SUFFIX).lstrip("/")


def require_cloud_topics(
    path: Path, bag_topics: list[Topic], names: Iterable[str], parameter_name: str
) -> None:
    """Raise ValueError unless each of `names` is a cloud topic of `bag_topics`, from `path`."""
    available_names = list_cloud_topics(bag_topics)
    keys = set(map(normalise_topic_name, available_names))
    if missing_names := sorted(name for name in names if normalise_topic_name(name) not in keys):
        raise ValueError(
            f"{parameter_name} must be among the cloud topics of {path}, {available_names};"
            f" got {missing_names}"
        )


def create_sweep_filter(
    path: Path, bag_topics: list[Topic], topics: TopicNames, allow_missing: bool = False
) -> TopicFilter:
    """Return a predicate for the cloud and frame topics named in `topics`, or for all if None.

    Unless `allow_missing`, raise ValueError if `bag_topics`, from `path`, lacks one of them.
    """
    if topics is None:
        return is_sweep_topic
    names = parse_name_list("topics", topics)
    if not allow_missing:
        require_cloud_topics(path, bag_topics, names, "topics")
    keys = set(map(normalise_topic_name, names))
    return lambda topic: is_sweep_topic(topic) and normalise_topic_name(topic.name) in keys


class SweepStreams:
    """The streams of sweeps that `topics` (default: all) selects among the `bag_topics` of `bag`.

    `T` and `T/octattention` are one stream `T`, as `compress` writes them. If they are an encoder
    node's input and output, they hold the same sweeps, so each is a stream with its stored name.
    """

    def __init__(self, bag: BagReader, bag_topics: list[Topic], topics: TopicNames) -> None:
        requested_names = None if topics is None else parse_name_list("topics", topics)
        is_selected = create_sweep_filter(bag.path, bag_topics, requested_names)
        self._stream_names = names = {
            topic.name: topic.name.removesuffix(FRAME_TOPIC_SUFFIX)
            for topic in filter(is_selected, bag_topics)
        }
        paired_names = {name for name in names if name != names[name] and names[name] in names}
        requested_keys = {name.lstrip("/") for name in requested_names or names}
        for frame_name in _find_live_topics(bag, paired_names):
            for name in (names[frame_name], frame_name):
                names[name] = name
                if name.lstrip("/") not in requested_keys:
                    del names[name]

    def is_selected(self, topic: Topic) -> bool:
        return topic.name in self._stream_names and is_sweep_topic(topic)

    def get_name(self, topic: Topic) -> str:
        return self._stream_names[topic.name]

    def list_names(self) -> list[str]:
        return list(dict.fromkeys(self._stream_names.values()))


def _find_live_topics(bag: BagReader, frame_topic_names: set[str]) -> list[str]:
    """Return those of `frame_topic_names` whose first valid frame is from an encoder node."""
    stream_ids: dict[str, int] = {}
    for record in bag.read_records() if frame_topic_names else ():
        if isinstance(record, Message) and record.topic.name in frame_topic_names:
            with suppress(ValueError):
                if get_message_type(record.topic) == FRAME_TYPE:
                    stream_ids.setdefault(record.topic.name, deserialise_message(record).stream_id)
            if len(stream_ids) == len(frame_topic_names):
                break
    return [name for name, stream_id in stream_ids.items() if stream_id != OFFLINE_STREAM_ID]
