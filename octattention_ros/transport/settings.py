"""The nodes' parameters, where they add to or differ from the codec's settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from octattention_ros.settings import (
    EncoderSettings,
    define_setting,
    parse_name_list,
    require_choice,
    require_value,
)
from octattention_ros.topic_settings import parse_topic_settings
from octattention_ros.transport.forwarding import MAX_TOPIC_COUNT
from octattention_ros.transport.remote_settings import create_requests, parse_limits
from octattention_ros.transport.zenoh_settings import (
    ZenohSettings,
    parse_optional_list,
    validate_robot_id,
)

AUTOMATIC_MODEL_NAME = "auto"
MIN_MAX_BITRATE = 20_000
MAX_DOMAIN_ID = 232
MAX_LOSS_FRACTION = 0.75
MIN_FORWARD_RATE, MAX_FORWARD_RATE = 0.01, 20.0
_MAX_QUEUE_AGE_HELP = "seconds after which a queued message is skipped; 0 for no limit"


@dataclass(frozen=True)
class NodeEncoderSettings(EncoderSettings):
    """The codec's settings as parameters of the encoder node, which can select the model."""

    model: str | os.PathLike = define_setting(
        AUTOMATIC_MODEL_NAME,
        "auto (fast, or realtime while fast is behind), a shipped model, or a weights file",
    )


@dataclass(frozen=True)
class NodeSettings(ZenohSettings):
    topics: Iterable[str] = define_setting(("/points",), "the PointCloud2 topics to carry")
    when_behind: str = define_setting(
        "queue", "queue the messages that wait for the codec, or keep only the newest"
    )
    queue_bytes: int = define_setting(
        1 << 28, "queued bytes above which the oldest messages are skipped"
    )
    max_queue_age: float = define_setting(10.0, _MAX_QUEUE_AGE_HELP)
    input_reliability: str = define_setting(
        "auto", "auto (as publishers offer), reliable or best_effort"
    )
    output_reliability: str = define_setting("reliable", "reliable or best_effort")
    transport: str = define_setting("frames", "frames (complete), or packets (paced, with parity)")
    link_domain: int = define_setting(-1, "the ROS domain of the link; -1 for the node's own")
    robot_id: str | Iterable[str] = define_setting(
        "none", "the robot's name in a fleet; for a decoder, the robots to receive"
    )
    forward_topics: str | Iterable[str] = define_setting(
        ("/tf", "/tf_static"), "small topics that cross a packet link to the desk, or none"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("topics", parse_name_list("topics", self.topics))
        require_choice("when_behind", ("queue", "newest"), self.when_behind)
        self._validate_integer("queue_bytes", 1)
        self._validate_quantity("max_queue_age", "seconds")
        reliabilities = ("reliable", "best_effort")
        require_choice("input_reliability", ("auto", *reliabilities), self.input_reliability)
        require_choice("output_reliability", reliabilities, self.output_reliability)
        require_choice("transport", ("frames", "packets"), self.transport)
        self._validate_integer("link_domain", -1, MAX_DOMAIN_ID)
        for name in ("robot_id", "forward_topics"):
            self._set_field(name, parse_optional_list(name, getattr(self, name)))
        for robot_id in self.robot_id:
            validate_robot_id(robot_id)
        topics = tuple(self.forward_topics)
        is_valid = len(topics) <= MAX_TOPIC_COUNT
        require_value(is_valid, "forward_topics", f"at most {MAX_TOPIC_COUNT} topics", topics)
        if self.uses_zenoh or self.robot_id:
            expected = "packets with Zenoh or a robot_id, as teleop:=true sets it"
            require_value(self.transport == "packets", "transport", expected, self.transport)

    @property
    def robot_ids(self) -> tuple[str, ...]:
        """The names in `robot_id`, or one empty name."""
        return tuple(self.robot_id) or ("",)


@dataclass(frozen=True)
class SenderSettings(NodeSettings):
    max_bitrate: float = define_setting(
        0.0, "bits per second on the wire, for all topics; 0 for no limit"
    )
    min_bitrate: float = define_setting(
        100_000.0, "the lowest bit rate that congestion control may select"
    )
    assumed_loss: float = define_setting(
        0.05, "the packet loss rate to assume until receiver reports arrive"
    )
    max_parity: float = define_setting(
        0.4, "the maximum fraction of parity in a frame's fine layer"
    )
    forward_rate: float = define_setting(
        MAX_FORWARD_RATE, "the maximum number of messages per second of each forwarded topic"
    )
    remote_limits: str = define_setting(
        "none", "what a desk may change, as max_bitrate=2e5..2e6;max_range=10..200"
    )
    topic_settings: str | Iterable[str] = define_setting(
        "none", "codec settings of single topics, as /livox:max_error=0.05;/livox:fields=x,y,z"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_value(len(self.robot_ids) == 1, "robot_id", "one name", self.robot_id)
        self._validate_quantity("forward_rate", "messages per second")
        is_valid = MIN_FORWARD_RATE <= self.forward_rate <= MAX_FORWARD_RATE
        expected = f"in {MIN_FORWARD_RATE:g}..{MAX_FORWARD_RATE:g}"
        require_value(is_valid, "forward_rate", expected, self.forward_rate)
        parse_limits(self.remote_limits)
        parse_topic_settings(self.topic_settings)
        for name in ("max_bitrate", "min_bitrate"):
            self._validate_quantity(name, "bits per second")
        is_uncapped = not self.max_bitrate and self.transport == "frames"
        expected = f"{MIN_MAX_BITRATE:,} bits per second or more (or 0, with transport frames)"
        is_valid = is_uncapped or self.max_bitrate >= MIN_MAX_BITRATE
        require_value(is_valid, "max_bitrate", expected, self.max_bitrate)
        for name in ("assumed_loss", "max_parity"):
            self._validate_quantity(name, "packets per packet sent")
            value, expected = getattr(self, name), f"a fraction in 0..{MAX_LOSS_FRACTION}"
            require_value(value <= MAX_LOSS_FRACTION, name, expected, value)


@dataclass(frozen=True)
class ReceiverSettings(NodeSettings):
    max_queue_age: float = define_setting(5.0, _MAX_QUEUE_AGE_HELP)
    stale_after: float = define_setting(
        5.0, "seconds without a sweep before the output is stale; 0 for never"
    )
    clear_when_stale: bool = define_setting(False, "whether to publish an empty cloud when stale")
    remote_settings: str = define_setting(
        "none", "encoder settings to request from the robot, as max_bitrate=5e5;max_range=30"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_quantity("stale_after", "seconds")
        self._validate_boolean("clear_when_stale")
        if any(create_requests(self.remote_settings, self.robot_ids).values()):
            expected = "packets with remote_settings"
            require_value(self.transport == "packets", "transport", expected, self.transport)
