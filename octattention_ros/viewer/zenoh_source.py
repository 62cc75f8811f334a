"""A robot's Zenoh link as a live source. Does not import ROS."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.channel import DESK_CLOUD_CHANNEL, DESK_MESSAGE_CHANNEL
from octattention_ros.transport.zenoh_link import ZenohLink
from octattention_ros.transport.zenoh_settings import ZenohSettings
from octattention_ros.viewer.live_source import LiveSource

_DISCOVERY_SECONDS = 1.0


class _TopicDiscovery:
    """Subscribes to the `topics` (default: all) that one robot offers, as they appear."""

    def __init__(
        self, link: ZenohLink, source: LiveSource, robot_id: str | None, topics: Sequence[str]
    ) -> None:
        self._link, self._source, self._robot_id = link, source, robot_id
        self._topics = source.cloud_topics = [f"/{topic.strip('/')}" for topic in topics]
        self._open_topics: list[str] = []

    def update_subscriptions(self) -> None:
        offers = self._link.list_topics()
        robot_ids = sorted({robot_id for robot_id, _ in offers})
        if self._robot_id is None and len(robot_ids) == 1:
            self._robot_id = robot_ids[0]
        offered_topics = [topic for robot_id, topic in offers if robot_id == self._robot_id]
        for topic in offered_topics:
            if topic not in self._open_topics and topic in (self._topics or offered_topics):
                self._open_topic(topic)
        missing_topics = [topic for topic in self._topics if topic not in offered_topics]
        if not offers:
            self._source.add_notice("no robot is connected")
        elif not offered_topics:
            self._source.add_notice(f"--robot-id must select one of {robot_ids}")
        elif missing_topics:
            self._source.add_notice(f"the robot offers {offered_topics}, not {missing_topics}")

    def _open_topic(self, topic: str) -> None:
        cloud_channel, message_channel = (
            self._link.open_channel(self._robot_id or "", topic, names)
            for names in (DESK_CLOUD_CHANNEL, DESK_MESSAGE_CHANNEL)
        )
        cloud_channel.report_errors = self._source.report_errors
        self._source.add_stream(topic, cloud_channel)
        self._source.add_forwarded_messages(topic, message_channel)
        self._open_topics.append(topic)


@contextmanager
def open_zenoh_source(
    zenoh_settings: ZenohSettings,
    settings: DecoderSettings,
    robot_id: str | None,
    topics: Sequence[str],
) -> Iterator[LiveSource]:
    """`robot_id` may be None if only one robot is on the link."""
    with ZenohLink(zenoh_settings, "desk") as link, LiveSource(settings) as source:
        discovery = _TopicDiscovery(link, source, robot_id, topics)
        source.start_periodic_task(_DISCOVERY_SECONDS, discovery.update_subscriptions)
        yield source
