"""The `ros2 bag record` command that records everything except the encoders' raw clouds."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import rclpy
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from octattention_ros.nodes.dds_profile import override_environment
from octattention_ros.nodes.ros_arguments import normalise_arguments
from octattention_ros.transport.settings import SenderSettings


class EncoderConfiguration(NamedTuple):
    input_topics: list[str]  # absolute names, after remapping
    use_sim_time: bool


def resolve_configuration(encoder_command: Sequence[str]) -> EncoderConfiguration:
    """Return what the encoder that `encoder_command` starts will use.

    A temporary node with the same arguments applies rcl's rules for parameters and remapping.
    """
    context = rclpy.Context()
    with (
        tempfile.TemporaryDirectory() as directory,
        override_environment({"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF", "ROS_STATIC_PEERS": ""}),
    ):
        rclpy.init(
            args=normalise_arguments(encoder_command, Path(directory)),
            context=context,
            signal_handler_options=SignalHandlerOptions.NO,
        )
        node = Node(
            "encoder_node",
            context=context,
            enable_rosout=False,
            start_parameter_services=False,
            automatically_declare_parameters_from_overrides=True,
        )
    try:
        topics = SenderSettings.topics
        if node.has_parameter("topics"):
            topics = SenderSettings(topics=node.get_parameter("topics").value).topics
        input_topics = [node.resolve_topic_name(topic) for topic in topics]
        return EncoderConfiguration(input_topics, node.get_parameter("use_sim_time").value)
    finally:
        node.destroy_node()
        context.shutdown()


def create_record_command(
    output_directory: Path, cloud_topics: Iterable[str], use_sim_time: bool
) -> list[str]:
    # A negative lookahead in --regex, since the exclusion options differ between distributions.
    clouds = "|".join(map(re.escape, cloud_topics))
    pattern = (
        f"^(?!({clouds})(/decoded)?$)(?!.*/octattention/(packets|reports|messages|requests)$).*"
    )
    command = ["ros2", "bag", "record", f"--output={output_directory}", f"--regex={pattern}"]
    return [*command, "--use-sim-time"] if use_sim_time else command
