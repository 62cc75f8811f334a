from launch import LaunchDescription
from octattention_ros.nodes.launch_description import create_launch_description
from octattention_ros.transport.settings import NodeEncoderSettings, SenderSettings


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("encoder", SenderSettings, NodeEncoderSettings)
