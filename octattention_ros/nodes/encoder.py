"""The encoder node: subscribes to PointCloud2 topics, and publishes frames or packets."""

import dataclasses
import threading
import time
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.serialization import serialize_message
from sensor_msgs.msg import PointCloud2

from octattention_ros import codec, pointcloud2
from octattention_ros.backends.selection import LoadedModel
from octattention_ros.cloud import Cloud, get_field_names
from octattention_ros.codec.kernel_warmup import warm_up_kernels
from octattention_ros.codec.model_loading import load_model
from octattention_ros.models.weights import get_shipped_name, load_weights
from octattention_ros.nodes.codec_node import CodecNode, NodeConfiguration, StreamName
from octattention_ros.nodes.dds_adapter import (
    DDS_LINK_PROPERTIES,
    DdsSenderAdapter,
    from_ros_header,
    to_compressed_cloud,
)
from octattention_ros.nodes.endpoints import CLOUD_ENDPOINT, FRAME_ENDPOINT, PACKET_ENDPOINT
from octattention_ros.nodes.forwarded_topics import ForwardingSubscriptions
from octattention_ros.nodes.topic_pipeline import TopicPipeline
from octattention_ros.topic_settings import (
    apply_topic_settings,
    omit_missing_fields,
    parse_topic_settings,
)
from octattention_ros.transport.channel import ROBOT_CLOUD_CHANNEL, ROBOT_MESSAGE_CHANNEL
from octattention_ros.transport.forwarding import (
    DIAGNOSTICS_TOPIC,
    ForwardedMessage,
    MessageSender,
    RobotStatus,
)
from octattention_ros.transport.message_merging import DIAGNOSTICS_TYPE
from octattention_ros.transport.model_selection import (
    FALLBACK_MODEL_NAME,
    PRIMARY_MODEL_NAME,
    ModelSelector,
)
from octattention_ros.transport.pacer import PacerThread
from octattention_ros.transport.remote_settings import RequestArbiter, parse_limits, parse_request
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.sender_session import create_sender_session
from octattention_ros.transport.settings import (
    AUTOMATIC_MODEL_NAME,
    NodeEncoderSettings,
    SenderSettings,
)
from octattention_ros.transport.subscription_handover import ReceivedSample
from octattention_ros.transport.topic_statistics import FrameStatistics

_FALLBACK_DESCRIPTION = (
    f"encoding with the model {FALLBACK_MODEL_NAME}, because {PRIMARY_MODEL_NAME} fell behind"
)
_PAUSE_DESCRIPTION = "no subscriber is discovered, so clouds are not encoded"


class TopicEncoder(codec.Encoder):
    """Accepts a cloud that lacks some of the fields that the settings name."""

    missing_field_names: tuple[str, ...] | None = None  # None until a cloud has points

    def encode(self, points: np.ndarray | Cloud, max_bytes: int | None = None) -> bytes:
        array, settings = points.points if isinstance(points, Cloud) else points, self.settings
        if array.size:
            field_names = tuple(get_field_names(array.dtype))
            self.settings, self.missing_field_names = omit_missing_fields(settings, field_names)
        try:
            return super().encode(points, max_bytes)
        finally:
            self.settings = settings


class EncoderPipeline(TopicPipeline):
    node: "EncoderNode"

    def __init__(self, node: "EncoderNode", stream: StreamName, topic: str) -> None:
        super().__init__(node, topic, node.settings, node.message_queue, stream.prefix)
        self.source, transport = (node, CLOUD_ENDPOINT), self.settings.transport
        self._channels = []
        self.adapter: Any
        if node.zenoh_link:
            self.adapter = node.open_channel(stream, ROBOT_CLOUD_CHANNEL)
            self._channels.append(self.adapter)
            self.target, self._frame_nodes = (node, PACKET_ENDPOINT), {node}  # only for its name
        else:
            self.adapter = DdsSenderAdapter(self.endpoints, node, node.link_node, transport)
            self.target = node.link_node, self.adapter.data_endpoint
            self._frame_nodes = self.adapter.frame_nodes
        self._session = create_sender_session(self.adapter, node.sender, self, time.monotonic)
        self._is_paused, self._unsubscribed_count = False, 0
        if transport == "packets":
            self._channels.append(channel := node.open_channel(stream, ROBOT_MESSAGE_CHANNEL))
            stream_id = node.sender.get_stream_id(self._session)
            self.message_sender = MessageSender(
                channel, stream_id, node.sender.reserve_message_bytes, time.monotonic
            )
        for channel in self._channels:
            channel.report_errors = self.report_errors

    def configure(self, settings: SenderSettings, codec: Any) -> None:
        super().configure(settings, codec)
        self._session.set_encoder(codec)

    def advertise_outputs(self) -> None:
        for node in self._frame_nodes:
            self.advertise_output(node, FRAME_ENDPOINT, self.settings.output_reliability)
        if self.target[1] is not FRAME_ENDPOINT and not self.node.zenoh_link:
            self.advertise_output(*self.target)

    def count_target_subscribers(self) -> int:
        return self.adapter.count_receivers()

    def _count_subscribers(self) -> int:
        """Return the total over the frames and the packets."""
        zenoh_count = self.adapter.count_receivers() if self.node.zenoh_link else 0
        return zenoh_count + self.endpoints.count_subscribers()

    def on_sample(self, sample: ReceivedSample, transit_delay: float) -> None:
        self.record_arrival()
        if sample.publisher_id and sample.sequence:
            gap_count = self.input_statistics.count_gap_losses(sample.publisher_id, sample.sequence)
            self.report_fault("lost", gap_count)
        if self._is_interleaved(sample):
            self.report_fault("mixed", cause=self.input.list_publisher_names())
        self._update_pause()
        if self._is_paused:
            self._unsubscribed_count += 1
            return
        self._session.record_sweep_arrival(sample.message, self.is_static)
        self.enqueue_message(sample.message, len(sample.message.data), transit_delay)

    def on_lost(self, event_count: int) -> None:
        self.report_fault("lost", self.input_statistics.count_event_losses(event_count))

    def _is_interleaved(self, sample: ReceivedSample) -> bool:
        if sample.publisher_id is None:
            return len(self.input.publishers) > 1
        return bool(self.input_statistics.find_interleaved_publishers(sample.publisher_id))

    def _update_pause(self) -> None:
        """Pause while no output has a subscriber, unless a latched output stores its frames."""
        has_subscriber = self._session.poll_subscribers(self._count_subscribers())
        is_paused = self.statistics.has_received and not (has_subscriber or self.is_latched)
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            line = _PAUSE_DESCRIPTION if is_paused else "encoding resumes"
            self.node.get_logger().info(f"{self.source_name}: {line}")

    def update_qos(self) -> None:
        super().update_qos()
        self._update_pause()
        if message := self._session.poll_resend():
            self.enqueue_message(message, len(message.data))

    def convert_message(self, message: PointCloud2) -> FrameStatistics | None:
        start_time = time.monotonic()
        self.node.apply_selected_model(self)
        cloud, header = pointcloud2.from_message(message), from_ros_header(message.header)
        subscriber_count = self._count_subscribers()
        frame_message = self._session.send_sweep(cloud, header, subscriber_count, self.is_static)
        if frame_message is None:
            return None
        self.node.pacer.wake()
        if self.target != (self.node, FRAME_ENDPOINT):
            self.endpoints.publish(self.node, FRAME_ENDPOINT, to_compressed_cloud(frame_message))
        frame_header = codec.info(frame_message.frame).layout
        self.node.record_encoding(self, time.monotonic() - start_time)
        return FrameStatistics.from_header(
            frame_header, len(message.data), len(frame_message.frame)
        )

    def list_warnings(self) -> list[str]:
        warnings = super().list_warnings()
        # On a link, the cause may be an outage, or a lack of the return path that discovery needs.
        if self._is_paused and self.target != (self.node, FRAME_ENDPOINT):
            warnings.append(_PAUSE_DESCRIPTION)
        if self.node.is_fallback_active and not self._is_paused:
            warnings.append(_FALLBACK_DESCRIPTION)
        if names := self.node.list_unknown_fields():
            warnings.append(f"no topic has the fields {', '.join(names)}, which the settings name")
        return warnings

    def get_diagnostic_values(self) -> dict[str, str]:
        model_id = self.codec.model.id
        return {
            **super().get_diagnostic_values(),
            "model": get_shipped_name(model_id) or model_id.hex(),
            "unsubscribed": str(self._unsubscribed_count),
            "missing_fields": ",".join(self.codec.missing_field_names or ()),
            "remote_settings": self.node.describe_remote_values(),
            **self._session.get_diagnostic_values(),
        }

    def close(self) -> None:
        super().close()
        for channel in self._channels:
            channel.close()
        self._session.close()


class EncoderNode(CodecNode):
    role = "robot"
    settings: SenderSettings
    node_settings_type, codec_settings_type = SenderSettings, NodeEncoderSettings
    create_codec, create_pipeline = TopicEncoder, EncoderPipeline

    def __init__(self) -> None:
        self._forwarding = ForwardingSubscriptions(self, self._forward_message)
        self._arbiter = RequestArbiter(self._validate_request)
        self._remote_values: dict[str, Any] = {}
        self._publisher_id = b""
        self._model_selector = ModelSelector(time.monotonic)
        self._automatic_models: dict[str, LoadedModel] = {}  # by name; empty unless model is auto
        self._model_lock = threading.Lock()  # orders the worker's selection and a parameter change
        super().__init__("encoder_node")
        self.pacer.start()

    def open_link(self, settings: SenderSettings) -> None:
        super().open_link(settings)
        properties = self.zenoh_link.properties if self.zenoh_link else DDS_LINK_PROPERTIES
        self.sender = PacedSender(settings, time.monotonic, properties)
        self.pacer = PacerThread(self.sender)

    def warm_up_codec(self) -> None:
        models = {PRIMARY_MODEL_NAME, FALLBACK_MODEL_NAME, self._parameter_values["model"]}
        warm_up_kernels(models=sorted(models - {AUTOMATIC_MODEL_NAME}))

    def create_configuration(
        self, values: dict[str, Any], remote_values: dict[str, Any] | None = None
    ) -> NodeConfiguration:
        """`remote_values` override both `values` and the settings of single topics."""
        remote_values = remote_values or {}
        settings, codecs = super().create_configuration(values | remote_values)
        topic_settings: dict[str, dict[str, Any]] = {}
        for topic, overrides in parse_topic_settings(settings.topic_settings).items():
            topic_settings.setdefault(self.resolve_valid_topic("topic_settings", topic), {}).update(
                (name, value) for name, value in overrides.items() if name not in remote_values
            )
        shared_settings = next(iter(codecs.values())).settings
        settings_by_topic = apply_topic_settings(shared_settings, topic_settings, codecs)
        for topic in topic_settings:
            codecs[topic] = TopicEncoder(**dataclasses.asdict(settings_by_topic[topic]))
        return NodeConfiguration(settings, codecs)

    def on_parameters_changed(self, configuration: NodeConfiguration) -> None:
        """Apply the robot's own settings. The next poll validates the desks' requests again."""
        self._arbiter, self._remote_values = RequestArbiter(self._validate_request), {}
        self.apply_configuration(configuration)

    def apply_configuration(self, configuration: NodeConfiguration) -> None:
        self.sender.configure(configuration.settings)
        if configuration.codecs.keys() - {stream.topic for stream in self.pipelines}:
            self._forwarding.reset()  # a new topic's sender needs the latched messages
        models = {}
        if self._parameter_values["model"] == AUTOMATIC_MODEL_NAME:
            fallback_model = load_model(load_weights(FALLBACK_MODEL_NAME), "cpu")
            models = {PRIMARY_MODEL_NAME: configuration.model, FALLBACK_MODEL_NAME: fallback_model}
        with self._model_lock:
            if not models and self._automatic_models:
                self._model_selector = ModelSelector(time.monotonic)
            self._automatic_models, self._configured_model = models, configuration.model
            super().apply_configuration(configuration)
        if self._forwards_messages:
            names = list(map(self.resolve_topic_name, self.settings.forward_topics))
            self._forwarding.update(self.settings.forward_topics)
            for pipeline in self.pipelines.values():
                pipeline.message_sender.retain_topics(names)

    def list_unknown_fields(self) -> list[str]:
        """Return the fields that the settings name and no topic has, as after a typing error."""
        missing_names = [pipeline.codec.missing_field_names for pipeline in self.pipelines.values()]
        return sorted(set.intersection(*(set(names or ()) for names in missing_names)))

    def describe_remote_values(self) -> str:
        return ";".join(f"{name}={value}" for name, value in self._remote_values.items())

    def poll_messages(self) -> None:
        self._forwarding.poll()
        pipelines = self.pipelines.values()
        self.sender.set_copy_count(max(pipeline.adapter.count_copies() for pipeline in pipelines))
        requests: dict[int, str] = {}
        for pipeline in pipelines:
            requests |= pipeline.message_sender.get_requested_settings()
        if (values := self._arbiter.select_values(requests)) != self._remote_values:
            self._remote_values = values
            self.apply_configuration(self.create_configuration(self._parameter_values, values))
            self.get_logger().info(f"remote_settings: {self.describe_remote_values() or 'none'}")
        latched_depths = {
            stream.topic: pipeline.latched_depth
            for stream, pipeline in self.pipelines.items()
            if pipeline.is_latched
        }
        status = RobotStatus(self._find_publisher_id(), latched_depths, self._arbiter.refusals)
        for pipeline in pipelines:
            with pipeline.report_errors():
                pipeline.message_sender.set_status(status)
                pipeline.message_sender.poll(self.settings.forward_rate)

    def _validate_request(self, text: str) -> dict[str, Any]:
        values = parse_request(text, parse_limits(self.settings.remote_limits))
        self.create_configuration(self._parameter_values, values)
        return values

    def _find_publisher_id(self) -> bytes:
        """Return the GID of the diagnostics publisher, which rclpy gives only through the graph."""
        if not self._publisher_id:
            node_name = self.get_namespace(), self.get_name()
            for publisher in self.get_publishers_info_by_topic(DIAGNOSTICS_TOPIC):
                if (publisher.node_namespace, publisher.node_name) == node_name:
                    self._publisher_id = bytes(publisher.endpoint_gid)
        return self._publisher_id

    @property
    def _forwards_messages(self) -> bool:
        """Without a separate link, the desk already receives the robot's topics."""
        return self.has_separate_link and self.settings.transport == "packets"

    def _forward_message(self, message: ForwardedMessage) -> None:
        for pipeline in self.pipelines.values():
            pipeline.message_sender.add_message(message)

    def publish_diagnostics(self) -> DiagnosticArray:
        report = super().publish_diagnostics()
        if self._forwards_messages:
            self._forwarding.update(self.settings.forward_topics)
            data = serialize_message(report)
            self._forward_message(
                ForwardedMessage(DIAGNOSTICS_TOPIC, DIAGNOSTICS_TYPE, False, data)
            )
        return report

    @property
    def is_fallback_active(self) -> bool:
        return self._model_selector.is_fallback_active

    def apply_selected_model(self, pipeline: EncoderPipeline) -> None:
        """On the worker thread: give the encoder of `pipeline` the model for its next cloud."""
        with self._model_lock:
            name = self._model_selector.model_name
            pipeline.codec.set_model(self._automatic_models.get(name, self._configured_model))

    def record_encoding(self, pipeline: EncoderPipeline, duration: float) -> None:
        """On the worker thread: select the model after `pipeline` took `duration` seconds."""
        with self._model_lock:
            if not self._automatic_models:
                return
            queue_state = self.message_queue.get_state(pipeline, time.monotonic())
            if not self._model_selector.record_encoding(duration, queue_state, self.settings):
                return
        if self.is_fallback_active:
            self.get_logger().warning(f"{_FALLBACK_DESCRIPTION}; set model to prevent switching")
        else:
            self.get_logger().info(f"encoding with the model {PRIMARY_MODEL_NAME} again")

    def destroy_node(self) -> None:
        self.pacer.stop()
        super().destroy_node()
