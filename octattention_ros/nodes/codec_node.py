"""The base of both nodes: parameters, a pipeline per topic, and the codec's worker thread."""

import copy
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import InvalidTopicNameException
from rclpy.expand_topic_name import expand_topic_name
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.validate_topic_name import validate_topic_name

from octattention_ros.nodes.dds_adapter import DdsChannel
from octattention_ros.nodes.link_domain import LinkDomain
from octattention_ros.nodes.parameter_descriptors import create_descriptor
from octattention_ros.nodes.parameters import find_misspelled_parameters
from octattention_ros.nodes.topic_pipeline import TopicPipeline
from octattention_ros.settings import Settings
from octattention_ros.transport.channel import ChannelNames, DatagramChannel
from octattention_ros.transport.forwarding import DIAGNOSTICS_TOPIC, FORWARDING_INTERVAL_SECONDS
from octattention_ros.transport.message_queue import MessageQueue
from octattention_ros.transport.model_selection import PRIMARY_MODEL_NAME
from octattention_ros.transport.reed_solomon import warm_up_reed_solomon
from octattention_ros.transport.settings import AUTOMATIC_MODEL_NAME

if TYPE_CHECKING:
    from octattention_ros.transport.zenoh_link import ZenohLink

_GRAPH_INTERVAL_SECONDS = 0.1
DIAGNOSTICS_INTERVAL_SECONDS = 1.0


class StreamName(NamedTuple):
    robot_id: str  # or ""
    topic: str  # resolved

    @property
    def prefix(self) -> str:
        return f"/{self.robot_id}" if self.robot_id else ""


class NodeConfiguration(NamedTuple):
    settings: Any
    codecs: dict[str, Any]  # by resolved topic

    @property
    def model(self) -> Any:
        """The loaded model, which is the same for all topics."""
        return next(iter(self.codecs.values())).model


class CodecNode(Node):
    role: Literal["robot", "desk"]
    node_settings_type: type[Settings]
    codec_settings_type: type[Settings]
    create_codec: Callable[..., Any]
    create_pipeline: Callable[..., TopicPipeline]

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if spelling_errors := find_misspelled_parameters(self._parameter_overrides):
            raise ValueError(spelling_errors[0])
        self.message_queue = MessageQueue()
        self._worker = threading.Thread(target=self._run_worker, name="codec")
        self.pipelines: dict[StreamName, Any] = {}
        # For timers, since simulated time can be paused.
        self.steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        configuration = self._declare_parameters()
        settings = configuration.settings
        self.warm_up_codec()
        if settings.transport == "packets":
            warm_up_reed_solomon()
        self.open_link(settings)
        self.apply_configuration(configuration)
        self.add_on_set_parameters_callback(self._on_parameters)

        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, DIAGNOSTICS_TOPIC, 10)
        if settings.transport == "packets":
            self.create_timer(
                FORWARDING_INTERVAL_SECONDS, self.poll_messages, clock=self.steady_clock
            )
        self.create_timer(_GRAPH_INTERVAL_SECONDS, self._update_qos, clock=self.steady_clock)
        self.create_timer(
            DIAGNOSTICS_INTERVAL_SECONDS, self.publish_diagnostics, clock=self.steady_clock
        )
        self._worker.start()
        self.get_logger().info(f"ready, on {configuration.model.device}")

    def destroy_node(self) -> None:
        if unprocessed := self.message_queue.close():
            self.get_logger().warning(f"stopping; {len(unprocessed)} queued messages are skipped")
        if self._worker.is_alive():
            self._worker.join()
        if self._link_domain:
            self._link_domain.close()
        if self.zenoh_link:
            self.zenoh_link.close()
        super().destroy_node()

    def warm_up_codec(self) -> None:
        """Load or compile the codec's kernels, so that the first message is not delayed."""
        raise NotImplementedError

    def poll_messages(self) -> None:
        """Exchange forwarded messages and remote settings. Runs periodically in packet mode."""
        raise NotImplementedError

    @property
    def has_separate_link(self) -> bool:
        return bool(self.zenoh_link or self._link_domain)

    def open_channel(self, stream: StreamName, names: ChannelNames) -> DatagramChannel:
        if self.zenoh_link:
            return self.zenoh_link.open_channel(stream.robot_id, stream.topic, names)
        return DdsChannel(self.link_node, stream.prefix, stream.topic, names)

    def open_link(self, settings: Any) -> None:
        self.zenoh_link: ZenohLink | None = None
        self._link_domain: LinkDomain | None = None
        if settings.uses_zenoh:
            try:
                from octattention_ros.transport import zenoh_link
            except ModuleNotFoundError as error:
                raise ValueError(str(error)) from error
            self.zenoh_link = zenoh_link.ZenohLink(settings, self.role)
        elif settings.link_domain not in (-1, self.context.get_domain_id()):
            self._link_domain = LinkDomain(self, settings.link_domain)
        self.link_node: Node = self._link_domain.node if self._link_domain else self

    def _skip_expired_messages(self) -> None:
        for expired in self.message_queue.expire(time.monotonic(), self.settings.max_queue_age):
            expired.topic.report_fault("skipped")

    def _run_worker(self) -> None:
        while queued := self.message_queue.get():
            pipeline = queued.topic
            delay = queued.transit_delay + time.monotonic() - queued.arrival_time
            pipeline.log_warning(pipeline.statistics.record_delay(delay))
            with pipeline.report_errors():
                if frame_statistics := pipeline.convert_message(queued.message):
                    pipeline.statistics.record_published_frame(
                        frame_statistics, queued.arrival_time
                    )
                else:
                    pipeline.report_fault("skipped")
            self._skip_expired_messages()

    def _declare_parameters(self) -> NodeConfiguration:
        """Declare a ROS parameter for each setting, and return the initial configuration."""
        fields = [
            *dataclasses.fields(self.node_settings_type),
            *dataclasses.fields(self.codec_settings_type),
        ]
        overrides = {name: value.value for name, value in self._parameter_overrides.items()}
        self._parameter_values = {
            field.name: overrides.get(field.name, field.default) for field in fields
        }
        # First, since its errors are clearer than those of the descriptors' ranges.
        configuration = self.create_configuration(self._parameter_values)
        for field in fields:
            self.declare_parameter(field.name, field.default, create_descriptor(field))
        return configuration

    def create_configuration(self, values: dict[str, Any]) -> NodeConfiguration:
        """Return the node settings and new codecs for `values`, or raise ValueError."""
        node_names = self.node_settings_type.get_field_names()
        settings: Any = self.node_settings_type(**{name: values[name] for name in node_names})
        topics = [self.resolve_valid_topic("topics", topic) for topic in settings.topics]
        for topic in settings.forward_topics:
            self.resolve_valid_topic("forward_topics", topic)
        codec_values = {name: value for name, value in values.items() if name not in node_names}
        if codec_values["model"] == AUTOMATIC_MODEL_NAME:
            codec_values["model"] = PRIMARY_MODEL_NAME
        return NodeConfiguration(settings, dict.fromkeys(topics, self.create_codec(**codec_values)))

    def resolve_valid_topic(self, parameter_name: str, topic: str) -> str:
        try:
            validate_topic_name(topic)
            expand_topic_name(topic, self.get_name(), self.get_namespace())
        except (InvalidTopicNameException, ValueError) as error:
            raise ValueError(
                f"{parameter_name} must be valid names, got {topic!r}: {error}"
            ) from error
        return self.resolve_topic_name(topic)

    def apply_configuration(self, configuration: NodeConfiguration) -> None:
        """Create, close and configure pipelines. A codec is kept if its settings are unchanged."""
        self.settings = settings = configuration.settings
        topics = {
            StreamName(robot_id, self.resolve_topic_name(topic)): topic
            for robot_id in settings.robot_ids
            for topic in settings.topics
        }
        for stream in self.pipelines.keys() - topics.keys():
            self.pipelines.pop(stream).close()
        for stream, topic in topics.items():
            if stream not in self.pipelines:
                self.pipelines[stream] = self.create_pipeline(self, stream, topic)
            pipeline, codec = self.pipelines[stream], configuration.codecs[stream.topic]
            identity = codec.settings, codec.model.id
            # Each stream has a separate codec, since a codec keeps state between sweeps.
            is_unchanged = identity == pipeline.codec_identity
            pipeline.configure(settings, pipeline.codec if is_unchanged else copy.copy(codec))
            pipeline.codec_identity = identity
        self._update_qos()

    def on_parameters_changed(self, configuration: NodeConfiguration) -> None:
        self.apply_configuration(configuration)

    def _on_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        values = {parameter.name: parameter.value for parameter in parameters}
        if changes := {name: values[name] for name in values if name in self._parameter_values}:
            try:
                configuration = self.create_configuration(self._parameter_values | changes)
            except ValueError as error:
                return SetParametersResult(successful=False, reason=str(error))
            self._parameter_values |= changes
            self.on_parameters_changed(configuration)
            self.get_logger().info(f"parameters changed: {changes}")
        return SetParametersResult(successful=True)

    def _update_qos(self) -> None:
        for pipeline in self.pipelines.values():
            pipeline.update_qos()

    def publish_diagnostics(self) -> DiagnosticArray:
        report = DiagnosticArray(
            status=[pipeline.get_status() for pipeline in self.pipelines.values()]
        )
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(report)
        return report
