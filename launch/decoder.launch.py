from launch import LaunchDescription
from octattention_ros.nodes.launch_description import create_launch_description
from octattention_ros.settings import DecoderSettings
from octattention_ros.transport.settings import ReceiverSettings


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("decoder", ReceiverSettings, DecoderSettings)
