"""Detects MCAP content that a sqlite3 or ROS 1 output cannot store."""

from collections import Counter

from octattention_ros.bags.records import QOS_KEY, TYPE_HASH_KEY, Message, Record, Topic


class ContainerLossDetector:
    """Counts the values in a bag's records that the output format `storage` drops.

    A value without information is no loss: a publish time that is 0 or equals the log time, a
    sequence number of 0, or an empty channel metadata value.
    """

    def __init__(self, storage: str) -> None:
        self._storage = storage
        self._message_counts = Counter[tuple[str, str]]()  # by topic name and dropped field
        self._topics: dict[Topic, None] = {}  # an ordered set

    def add_record(self, record: Record) -> None:
        if self._storage == "mcap":
            return
        if isinstance(record, Topic):
            self._topics[record] = None
        elif isinstance(record, Message):
            if record.publish_time not in (0, record.log_time):
                self._message_counts[record.topic.name, "publish_time"] += 1
            if record.sequence:
                self._message_counts[record.topic.name, "sequence"] += 1

    def list_losses(self) -> list[str]:
        """Return one description for each topic and kind of dropped value."""
        losses = [
            f"the {field_name} of {count:,} message(s) on {topic_name}"
            for (topic_name, field_name), count in self._message_counts.items()
        ]
        definitions: dict[str, bytes] = {}  # sqlite3 stores one for each type
        # A ROS 1 connection header stores any key, and its own definition.
        for topic in self._topics if self._storage == "sqlite3" else ():
            keys = {key for key, value in topic.metadata if value} - {QOS_KEY, TYPE_HASH_KEY}
            if keys:
                losses.append(f"the channel metadata {sorted(keys)} of {topic.name}")
            definition = topic.definition
            if definition and definitions.setdefault(topic.type, definition) != definition:
                losses.append(f"a second definition of {topic.type}, on {topic.name}")
        return [f"{self._storage} cannot store {loss}; an MCAP output keeps it" for loss in losses]
