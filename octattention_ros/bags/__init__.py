"""Bag reading and conversion without ROS: rosbag2 directories, MCAP, sqlite3 and ROS 1 files."""

from octattention_ros.bags.cloud_export import export_clouds
from octattention_ros.bags.cloud_reader import clouds
from octattention_ros.bags.conversion import compress, decompress
from octattention_ros.bags.sweep_decoding import RecordedSweep
from octattention_ros.bags.sweep_sequence import SweepDataset, SweepSequence

__all__ = [
    "RecordedSweep",
    "SweepDataset",
    "SweepSequence",
    "clouds",
    "compress",
    "decompress",
    "export_clouds",
]
