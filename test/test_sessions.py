"""Sender and receiver sessions, connected in memory without ROS."""

import contextlib
import queue
from collections import Counter

import pytest
from support import ManualClock, create_stationary_sweeps, create_sweep

from octattention_ros import codec
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.transport.adapter import Delivery, LinkProperties, MessageHeader
from octattention_ros.transport.channel import DatagramChannel
from octattention_ros.transport.receiver_session import create_receiver_session
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.sender_session import create_sender_session
from octattention_ros.transport.settings import SenderSettings
from octattention_ros.transport.streaming import CloudReceiver, CloudSender
from octattention_ros.transport.topic_statistics import FrameStatistics


class MemoryAdapter:
    """One end of a link, and the observer of that end's session."""

    properties = LinkProperties(mtu_bytes=500, overhead_bytes=28)

    def __init__(self, is_reliable):
        self.is_reliable, self.is_connected = is_reliable, True
        self.sent, self.faults = [], Counter()

    def send_datagram(self, message):
        self.sent.append(message)
        if self.is_connected:
            self.peer.receive_callback(Delivery(message))

    send_frame = send_datagram

    def set_receive_callback(self, callback):
        self.receive_callback = callback

    def subscribe_weights(self, callback):
        pass

    def record_arrival(self):
        pass

    def report_fault(self, fault, count=1, cause=""):
        self.faults[fault] += count


@pytest.mark.parametrize(
    ("transport", "expected_indices"), [("frames", [0, 1]), ("packets", [0, 1, 4])]
)
def test_sessions_count_a_lost_frame_and_packets_recover_by_keyframe(transport, expected_indices):
    clock, frames, decoded_indices = ManualClock(), [], []
    robot, operator = (MemoryAdapter(is_reliable=transport == "frames") for _ in range(2))
    robot.peer, operator.peer = operator, robot
    settings = SenderSettings(transport=transport, max_bitrate=8e6)
    sender = PacedSender(settings, clock, robot.properties)
    sender_session = create_sender_session(robot, sender, robot, clock)
    sender_session.set_encoder(codec.Encoder(keyframe_interval=99))
    receiver_session = create_receiver_session(
        operator, operator, lambda frame, _: frames.append(frame), clock
    )
    receiver_session.set_decoder(codec.Decoder())

    for index, points in enumerate(create_stationary_sweeps(5)):
        robot.is_connected, header = index != 2, MessageHeader(index, 7, "lidar")
        sender_session.record_sweep_arrival(points, is_latched=False)
        sender_session.send_sweep(Cloud(points), header, subscriber_count=1, is_latched=False)
        for _ in range(100):
            clock.now += 0.001
            while due_entry := sender.dequeue_next()[0]:
                sender_session.transmit(due_entry[1])
        while frames:
            with contextlib.suppress(codec.MissingReference):
                sweep = receiver_session.decode_frame(frames.pop(0), prefers_newest=False)
                assert (sweep.message_header, sweep.error_bound) == (header, 0.02)
                verify_reconstruction(points, sweep.cloud.points, 0.02)
                decoded_indices.append(index)
        for task in receiver_session.list_periodic_tasks():
            task.callback()

    assert (decoded_indices, +operator.faults) == (expected_indices, {"lost": 1})
    if transport == "packets":
        assert 400 < max(map(len, robot.sent)) <= 500 - 28


@pytest.mark.parametrize("driver", ["ouster", "velodyne_flat", "zed"])
def test_frame_statistics_count_the_valid_points_from_the_header(driver):
    points = create_sweep(driver)
    statistics = FrameStatistics.from_header(codec.info(codec.encode(points)).layout, 0, 0)
    assert statistics.valid_point_count == count_valid_points(points)


def test_one_way_channel_with_a_small_mtu_delivers_a_sweep_despite_loss():
    sweeps, sizes, points = queue.Queue(), [], create_sweep("velodyne_flat")
    radio = LinkProperties(mtu_bytes=250, overhead_bytes=12)
    desk = DatagramChannel(lambda _: None, properties=radio)

    def send_datagram(data):
        sizes.append(len(data))
        if len(sizes) != 2:
            desk.deliver(data)

    with CloudReceiver(desk, sweeps.put):
        with CloudSender(
            DatagramChannel(send_datagram, properties=radio), 2e6, fields="x,y,z"
        ) as sender:
            assert sender.send_sweep(points, "lidar", stamp_ns=5_000_000_007)
        sweep = sweeps.get(timeout=60)
    assert (sweep.message_header, sweep.is_complete) == ((5, 7, "lidar"), True)
    assert max(sizes) <= 250 - 12
