"""Publishes sweeps, metrics, the status and other topics on a Foxglove WebSocket server."""

import threading
from collections import deque
from types import SimpleNamespace
from typing import Any

import foxglove
import numpy as np

from octattention_ros.bags.messages import CLOUD_TYPE, derive_topic, serialise_cloud
from octattention_ros.bags.records import Message, Topic
from octattention_ros.cloud import Cloud, get_field_names, pack_columns
from octattention_ros.viewer.events import Source, Sweep
from octattention_ros.viewer.monitor import Metrics
from octattention_ros.viewer.presentation import Status
from octattention_ros.viewer.transforms import is_static_transform_topic

METRICS_TOPIC_SUFFIX = "/octattention/metrics"
_METRICS_SCHEMA = {
    "title": "octattention.Metrics",
    "type": "object",
    "properties": {name: {"type": "number"} for name in Metrics._fields},
}
_MAX_STATIC_MESSAGE_COUNT = 32  # for each topic; below the server's backlog
_STATUS_ID = "octattention"
# The other types are unknown to Foxglove's PointCloud2 decoder.
_REPLACEMENT_TYPES = {"b1": "u1", "i8": "f8", "u8": "f8", "f2": "f4"}
_EMPTY_POINTS = np.zeros(0, [(axis, "<f4") for axis in "xyz"])


def _serialise_sweep(sweep: Sweep) -> bytes:
    points = sweep.points.reshape(-1) if sweep.points.size else _EMPTY_POINTS
    columns = {
        name: points[name].astype(_REPLACEMENT_TYPES.get(dtype.str[1:], dtype), copy=False)
        for name in get_field_names(points.dtype)
        for dtype in [points.dtype[name].base]
    }
    cloud = Cloud(pack_columns(columns).reshape(sweep.points.shape))
    seconds, nanoseconds = divmod(sweep.time if sweep.stamp is None else sweep.stamp, 10**9)
    stamp = SimpleNamespace(sec=seconds, nanosec=nanoseconds)
    return serialise_cloud("cdr", SimpleNamespace(stamp=stamp, frame_id=sweep.frame_id), cloud)


def _create_cloud_topic(name: str) -> Topic:
    return derive_topic(Topic(name, CLOUD_TYPE, "cdr"), name, CLOUD_TYPE)


class FoxgloveOutput:
    """Implements `Output`. The last message of each topic is kept for late subscribers."""

    def __init__(self, source: Source, context: foxglove.Context, server: Any) -> None:
        self._context, self._server, self._is_live = context, server, source.time_span is None
        self._channels: dict[tuple[str, str], foxglove.Channel] = {}  # by topic name and type
        self._retained: dict[int, tuple[foxglove.Channel, deque[bytes]]] = {}  # by channel ID
        self._lock = threading.Lock()  # orders the retained messages before newer ones
        self._time, self._warning, self._stale_topics = 0, "", set[str]()
        self._last_sweeps: dict[str, Sweep] = {}  # without their points
        for topic in source.other_topics:
            self._get_channel(topic)
        for name in source.cloud_topics:
            self._get_channel(_create_cloud_topic(name))
            self._get_metrics_channel(name)

    def write_sweep(self, sweep: Sweep) -> None:
        self._last_sweeps[sweep.topic] = sweep._replace(points=_EMPTY_POINTS)
        channel = self._get_channel(_create_cloud_topic(sweep.topic))
        self._publish(channel, _serialise_sweep(sweep), sweep.time)

    def write_metrics(self, topic: str, time: int, metrics: Metrics) -> None:
        self._get_metrics_channel(topic).log(metrics.to_dict(), log_time=time)

    def write_message(self, message: Message) -> None:
        self._publish(self._get_channel(message.topic), bytes(message.data), message.log_time)

    def write_status(self, status: Status) -> None:
        self._advance_time(status.time)
        # A status message is only an entry in a list, so the stale cloud is removed as well.
        for topic in status.stale_topics - self._stale_topics:
            self.write_sweep(self._last_sweeps[topic]._replace(time=status.time))
        self._stale_topics = status.stale_topics
        stale_lines = [f"{topic} is STALE" for topic in sorted(status.stale_topics)]
        if (warning := "; ".join(stale_lines + status.warnings)) != self._warning:
            self._warning = warning
            self._publish_warning()

    def send_retained_messages(self, channel_id: int) -> None:
        """Repeat the warning and the channel's last messages, for a new subscriber."""
        self._advance_time(self._time)
        if channel_id in self._retained:
            channel, messages = self._retained[channel_id]
            with self._lock:
                for data in messages:
                    channel.log(data, log_time=self._time)
        if self._warning:
            self._publish_warning()

    def restart(self, time: int) -> None:
        """Discard the retained messages, before the events from `time` on are written."""
        with self._lock:
            self._time = time
            for _, messages in self._retained.values():
                messages.clear()

    def _publish_warning(self) -> None:
        if self._warning:
            self._server.publish_status(self._warning, foxglove.StatusLevel.Warning, _STATUS_ID)
        else:
            self._server.remove_status([_STATUS_ID])

    def _advance_time(self, time: int) -> None:
        """Foxglove treats a decreasing time as a seek, and a bag's times need not be sorted."""
        if time >= self._time:
            self._time = time
            if not self._is_live:
                self._server.broadcast_time(time)

    def _publish(self, channel: foxglove.Channel, data: bytes, time: int) -> None:
        self._advance_time(time)
        with self._lock:
            if data not in (messages := self._retained[channel.id()][1]):
                messages.append(data)
            channel.log(data, log_time=max(time, 0))

    def _get_channel(self, topic: Topic) -> foxglove.Channel:
        if (key := (topic.name, topic.type)) not in self._channels:
            schema = foxglove.Schema(
                name=topic.type, encoding=topic.definition_encoding, data=topic.definition
            )
            self._channels[key] = channel = foxglove.Channel(
                topic.name,
                schema=schema if topic.definition else None,
                message_encoding=topic.encoding,
                context=self._context,
            )
            count = _MAX_STATIC_MESSAGE_COUNT if is_static_transform_topic(topic) else 1
            self._retained[channel.id()] = channel, deque(maxlen=count)
        return self._channels[key]

    def _get_metrics_channel(self, cloud_topic: str) -> foxglove.Channel:
        if (key := (cloud_topic + METRICS_TOPIC_SUFFIX, "")) not in self._channels:
            self._channels[key] = foxglove.Channel(
                key[0], schema=_METRICS_SCHEMA, context=self._context
            )
        return self._channels[key]
