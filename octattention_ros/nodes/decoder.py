"""The decoder node: subscribes to frames or packets, and publishes clouds and their quality."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import Header

from octattention_ros import codec, pointcloud2
from octattention_ros.cloud import Cloud
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.codec.kernel_warmup import DEFAULT_MODEL_NAMES, warm_up_decoder_kernels
from octattention_ros.models.weights import load_weights
from octattention_ros.msg import SweepQuality
from octattention_ros.nodes.codec_node import CodecNode, NodeConfiguration, StreamName
from octattention_ros.nodes.dds_adapter import DdsReceiverAdapter, to_ros_header
from octattention_ros.nodes.endpoints import DECODED_ENDPOINT, PACKET_ENDPOINT, QUALITY_ENDPOINT
from octattention_ros.nodes.robot_connection import RobotConnection
from octattention_ros.nodes.subscription import ChannelInput, InputSubscription
from octattention_ros.nodes.topic_pipeline import TopicPipeline
from octattention_ros.settings import AXES, DecoderSettings
from octattention_ros.transport.channel import DESK_CLOUD_CHANNEL, DESK_MESSAGE_CHANNEL
from octattention_ros.transport.model_selection import FALLBACK_MODEL_NAME
from octattention_ros.transport.receiver import ReceivedFrame
from octattention_ros.transport.receiver_session import (
    PacketReceiverSession,
    create_receiver_session,
)
from octattention_ros.transport.remote_settings import create_requests
from octattention_ros.transport.settings import ReceiverSettings
from octattention_ros.transport.subscription_handover import ReceivedSample
from octattention_ros.transport.topic_statistics import FrameStatistics

_MIN_STALENESS_INTERVAL_SECONDS, _MAX_STALENESS_INTERVAL_SECONDS = 0.02, 0.5
_EMPTY_CLOUD = Cloud(np.zeros(0, [(axis, "<f4") for axis in AXES]), is_dense=True)


class DecoderPipeline(TopicPipeline):
    node: "DecoderNode"
    settings: ReceiverSettings

    def __init__(self, node: "DecoderNode", stream: StreamName, topic: str) -> None:
        topic = stream.prefix + stream.topic if stream.robot_id else topic
        super().__init__(node, topic, node.settings, node.message_queue)
        self._adapter: Any
        if node.zenoh_link:
            self._adapter = node.open_channel(stream, DESK_CLOUD_CHANNEL)
            self._adapter.report_errors = self.report_errors
            self.source = node, PACKET_ENDPOINT  # only its name is used
        else:
            transport = self.settings.transport
            self._adapter = DdsReceiverAdapter(self.endpoints, node.link_node, transport)
            self.source = node.link_node, self._adapter.data_endpoint
        self.target = node, DECODED_ENDPOINT
        self._session = create_receiver_session(self._adapter, self, self._on_frame, time.monotonic)
        self._stream = stream
        self.connection: RobotConnection | None = None  # only for the first topic of each robot
        self._last_header: Header | None = None  # of the last cloud, until that becomes stale
        self._publish_lock = threading.Lock()
        self._is_conflict_logged = False
        self._timers = [
            node.link_node.create_timer(
                interval, functools.partial(self._run_task, callback), clock=node.steady_clock
            )
            for interval, callback in self._session.list_periodic_tasks()
        ]

    def configure(self, settings: ReceiverSettings, codec: Any) -> None:
        super().configure(settings, codec)
        self._session.set_decoder(codec)

    def create_input(self) -> InputSubscription | ChannelInput:
        if self.node.zenoh_link:
            return ChannelInput(self._adapter.count_receivers)
        return super().create_input()

    def open_connection(self) -> None:
        assert isinstance(self._session, PacketReceiverSession)
        channel = self.node.open_channel(self._stream, DESK_MESSAGE_CHANNEL)
        channel.report_errors = self.report_errors
        self.connection = RobotConnection(
            self.node, self._stream.robot_id, channel, self._session.get_stream_id
        )

    def advertise_outputs(self) -> None:
        self.advertise_output(self.node, QUALITY_ENDPOINT)
        self.advertise_output(*self.target, self.settings.output_reliability)

    def on_sample(self, sample: ReceivedSample, transit_delay: float) -> None:
        self._adapter.deliver_sample(sample, self.input, transit_delay)

    def on_lost(self, event_count: int) -> None:
        """Do nothing: sequence numbers count losses, including those in a bag or a bridge."""

    def _on_frame(self, received: ReceivedFrame, transit_delay: float) -> None:
        can_supersede = self.prefers_newest and is_keyframe(received.frame)
        self.enqueue_message(received, len(received.frame), transit_delay, can_supersede)

    def _run_task(self, callback: Callable[[], None]) -> None:
        """Run a periodic task of the session, and log the start of a source conflict."""
        with self.report_errors():
            callback()
            conflict = self._session.selector.describe_conflict()
            if conflict and not self._is_conflict_logged:
                self.node.get_logger().error(f"{self.source_name}: {conflict}")
            self._is_conflict_logged = bool(conflict)

    def convert_message(self, message: ReceivedFrame) -> FrameStatistics:
        sweep = self._session.decode_frame(message, self.prefers_newest)
        header = to_ros_header(sweep.message_header)
        quality = SweepQuality(
            complete=sweep.is_complete,
            completeness=message.completeness,
            error=sweep.error_bound,
            sharp_within=sweep.frame_header.sharp_within,
            points_given_up=sweep.frame_header.given_up,
            reach=sweep.frame_header.reach,
        )
        with self._publish_lock:
            cloud_bytes = self._publish_sweep(header, sweep.cloud, quality)
            self._last_header = header
        return sweep.compute_statistics(cloud_bytes, len(message.frame))

    def _publish_sweep(self, header: Header, cloud: Cloud | None, quality: SweepQuality) -> int:
        """Publish `cloud`, unless it is None, and `quality`. Return the cloud's size in bytes."""
        message = pointcloud2.to_message(cloud or _EMPTY_CLOUD, PointCloud2, PointField)
        message.header = quality.header = header
        if cloud:
            self.endpoints.publish(*self.target, message)
        # Second, or the cloud would overwrite it in Fast DDS's shared memory before it is read.
        self.endpoints.publish(self.node, QUALITY_ENDPOINT, quality)
        return len(message.data)

    @property
    def _is_stale(self) -> bool:
        has_timed_out = 0 < self.settings.stale_after < self.statistics.seconds_since_publish
        return has_timed_out and not (self.is_silence_expected and self._last_header)

    @property
    def seconds_until_stale(self) -> float:
        """A lower bound on the time until a cloud, published now or earlier, becomes stale."""
        timeout = self.settings.stale_after or math.inf
        remaining_seconds = timeout - self.statistics.seconds_since_publish
        is_announced = remaining_seconds < 0 and (self.is_silence_expected or not self._last_header)
        return timeout if is_announced else remaining_seconds

    def list_errors(self) -> list[str]:
        errors = []
        if self._is_stale:
            errors.append(f"no sweep for {self.statistics.seconds_since_publish:.1f} s")
        if conflict := self._session.selector.describe_conflict():
            errors.append(f"{conflict} (publishers: {self.input.list_publisher_names()})")
        if self.connection and (refusal := self.connection.describe_refusal()):
            errors.append(refusal)
        return errors

    def list_warnings(self) -> list[str]:
        warnings = super().list_warnings()
        if count := self.endpoints.get_publisher(*self.target).count_other_publishers():
            warnings.append(f"{self.target_name} has {count} other publishers")
        return warnings

    def publish_staleness(self) -> bool:
        """Announce once that the last cloud is older than `stale_after`. Return whether it did."""
        with self._publish_lock:
            if not (self._last_header and self._is_stale):
                return False
            cloud = _EMPTY_CLOUD if self.settings.clear_when_stale else None
            self._publish_sweep(self._last_header, cloud, SweepQuality(error=math.inf, stale=True))
            self._last_header = None
            return True

    def get_diagnostic_values(self) -> dict[str, str]:
        return super().get_diagnostic_values() | self._session.get_diagnostic_values()

    def close(self) -> None:
        for timer in self._timers:
            self.node.link_node.destroy_timer(timer)
        if self.connection:
            self.connection.close()
        if self.node.zenoh_link:
            self._adapter.close()
        super().close()


class DecoderNode(CodecNode):
    role = "desk"
    settings: ReceiverSettings
    node_settings_type, codec_settings_type = ReceiverSettings, DecoderSettings
    create_codec, create_pipeline = codec.Decoder, DecoderPipeline

    def __init__(self) -> None:
        super().__init__("decoder_node")
        self._staleness_timer = self.create_timer(
            _MIN_STALENESS_INTERVAL_SECONDS, self._check_staleness, clock=self.steady_clock
        )

    def warm_up_codec(self) -> None:
        models = dict.fromkeys([*DEFAULT_MODEL_NAMES, self._parameter_values["model"]])
        warm_up_decoder_kernels(list(models))

    def apply_configuration(self, configuration: NodeConfiguration) -> None:
        for decoder in set(configuration.codecs.values()):
            decoder.add_model(load_weights(FALLBACK_MODEL_NAME))  # an encoder may switch any time
        super().apply_configuration(configuration)
        if self.settings.transport != "packets":
            return
        requests = create_requests(self.settings.remote_settings, self.settings.robot_ids)
        for robot_id, request in requests.items():
            # Pipelines are in order of creation, so an existing connection is in the first.
            pipeline = next(
                pipeline
                for stream, pipeline in self.pipelines.items()
                if stream.robot_id == robot_id
            )
            if not pipeline.connection:
                pipeline.open_connection()
            pipeline.connection.receiver.requested_settings = request

    def poll_messages(self) -> None:
        latched_depths = {}  # by robot; over DDS, the publishers' QoS tells the same
        for stream, pipeline in self.pipelines.items():
            with pipeline.report_errors():
                if connection := pipeline.connection:
                    connection.poll(self.settings)
                    latched_depths[stream.robot_id] = connection.receiver.status.latched_depths
                if self.zenoh_link:
                    pipeline.set_latched_depth(latched_depths[stream.robot_id].get(stream.topic, 0))

    def _check_staleness(self) -> None:
        """Announce the stale outputs, and schedule the next check for the earliest deadline."""
        if [pipeline for pipeline in self.pipelines.values() if pipeline.publish_staleness()]:
            self.publish_diagnostics()
        delay = min(pipeline.seconds_until_stale for pipeline in self.pipelines.values())
        delay = min(max(delay, _MIN_STALENESS_INTERVAL_SECONDS), _MAX_STALENESS_INTERVAL_SECONDS)
        self._staleness_timer.timer_period_ns = int(1e9 * delay)
        self._staleness_timer.reset()
