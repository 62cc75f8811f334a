"""Forwarded messages, remote settings and the shared bit rate, in memory and in simulated time."""

import random

import pytest
from rosbags.typesys import Stores, get_typestore
from support import ManualClock

from octattention_ros.transport.channel import DatagramChannel
from octattention_ros.transport.congestion_control import CongestionController
from octattention_ros.transport.forwarding import (
    FORWARDING_INTERVAL_SECONDS,
    ForwardedMessage,
    MessageReceiver,
    MessageSender,
)
from octattention_ros.transport.message_merging import TF_TYPE, deserialise_message
from octattention_ros.transport.receiver_reports import ReceiverReport
from octattention_ros.transport.remote_settings import (
    RequestArbiter,
    create_requests,
    parse_limits,
    parse_request,
)
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.settings import SenderSettings

STORE = get_typestore(Stores.LATEST)
LIMITS = parse_limits("max_bitrate=1e5..1e6; max_range=10..100; keep_box=-50..50")


def create_tf_message(topic, child_frame_id, x):
    def create_message(name, *values):
        return STORE.types[name.replace("/", "/msg/")](*values)

    header = create_message(
        "std_msgs/Header", create_message("builtin_interfaces/Time", 1, 0), "odom"
    )
    transform = create_message(
        "geometry_msgs/Transform",
        create_message("geometry_msgs/Vector3", x, 0, 0),
        create_message("geometry_msgs/Quaternion", 0, 0, 0, 1),
    )
    stamped = create_message("geometry_msgs/TransformStamped", header, child_frame_id, transform)
    data = STORE.serialize_cdr(create_message("tf2_msgs/TFMessage", [stamped]), TF_TYPE)
    return ForwardedMessage(topic, TF_TYPE, topic == "/tf_static", bytes(data))


def get_translations(message):
    transforms = deserialise_message(TF_TYPE, message.data).transforms
    return {entry.child_frame_id: entry.transform.translation.x for entry in transforms}


class SimulatedLink:
    """One robot with the stream id 7, and any number of desks."""

    def __init__(self, loss_rate=0.0, max_bitrate=1e6):
        self.clock, self._random, self._loss_rate = ManualClock(), random.Random(1), loss_rate
        self._channel, self._desks, self.sent = DatagramChannel(self._broadcast), [], []
        settings = SenderSettings(transport="packets", max_bitrate=max_bitrate)
        self.pacer = PacedSender(settings, self.clock, self._channel.properties)
        self.pacer.get_stream_id("clouds")
        self.sender = MessageSender(self._channel, 7, self.pacer.reserve_message_bytes, self.clock)

    def _broadcast(self, data):
        self.sent.append((self.clock.now, len(data) + self._channel.properties.overhead_bytes))
        for channel, _ in self._desks:
            if self._random.random() >= self._loss_rate:
                channel.deliver(data)

    def add_desk(self, stream_id=7):
        channel, received = DatagramChannel(self._channel.deliver), []
        receiver = MessageReceiver(channel, lambda: stream_id, received.append, self.clock)
        self._desks.append((channel, receiver))
        receiver.poll()
        return received

    def run(self, seconds, on_step=lambda: None):
        for _ in range(round(seconds / FORWARDING_INTERVAL_SECONDS)):
            on_step()
            self.clock.now += FORWARDING_INTERVAL_SECONDS
            self.sender.poll(10)
            for _, receiver in self._desks:
                receiver.poll()


def test_newest_transform_of_each_frame_is_forwarded():
    link = SimulatedLink()
    received = link.add_desk()
    for frame_id, x in ("base", 1), ("arm", 2), ("base", 3):
        link.sender.add_message(create_tf_message("/tf", frame_id, x))
    link.run(0.2)
    link.sender.add_message(create_tf_message("/tf", "arm", 4))
    link.run(3)
    assert list(map(get_translations, received)) == [{"base": 3, "arm": 2}, {"arm": 4}]


def test_latched_messages_reach_late_desks_once_despite_loss():
    link = SimulatedLink(loss_rate=0.3)
    model = ForwardedMessage("/model", "a/msg/B", True, random.Random(2).randbytes(20_000))
    for message in model, *(create_tf_message("/tf_static", name, 1) for name in "ab"):
        link.sender.add_message(message)
    link.run(1)
    assert not link.sent
    desks = []
    for _ in range(2):
        desks.append(link.add_desk())
        link.run(15)
    for received in desks:
        received_model, transforms = sorted(received)
        assert (received_model, get_translations(transforms)) == (model, {"a": 1, "b": 1})
    assert link.sent[-1][0] < link.clock.now - 3


def test_transforms_of_a_stream_that_is_not_followed_are_ignored():
    link = SimulatedLink()
    received = link.add_desk(stream_id=8)
    link.sender.add_message(create_tf_message("/tf_static", "lidar", 1))
    link.run(2)
    assert link.sent
    assert not received


@pytest.mark.parametrize("copy_count", [1, 2])
def test_large_messages_take_a_quarter_of_the_rate_and_do_not_block_transforms(copy_count):
    link, generator = SimulatedLink(), random.Random(3)
    link.pacer.set_copy_count(copy_count)
    received = link.add_desk()

    def add_messages():
        link.sender.add_message(ForwardedMessage("/a", "a/msg/B", False, generator.randbytes(9999)))
        link.sender.add_message(create_tf_message("/tf", "base", 1))

    link.run(10, add_messages)
    message_bitrate = 8 * sum(size for _, size in link.sent) / 10
    cloud_bitrate = float(link.pacer.get_diagnostic_values("clouds")["allowed_bitrate"])
    assert 0.15e6 < copy_count * message_bitrate <= 0.255e6
    assert 0.9e6 < copy_count * (message_bitrate + cloud_bitrate) <= 1e6
    assert sum(message.topic == "/tf" for message in received) > 80


def test_send_rate_follows_the_slower_of_two_receivers_until_it_leaves():
    controller, settings = CongestionController(), SenderSettings(max_bitrate=1e6, min_bitrate=0)
    controller.record_sent_packet(1, 1000, 0.0)
    fast = ReceiverReport(0, 1, 100, 0, 1e5, 0, 0, 0, 0, receiver_id=1)
    slow = fast._replace(receive_rate=2e4, queue_delay=0.2, receiver_id=2)
    controller.handle_report(ReceiverReport.from_bytes(slow.to_bytes()), 125e3, 0.1)
    for tick in range(2, 40):
        controller.handle_report(fast, 125e3, tick / 10)
        if tick < 30:
            assert controller.get_send_rate(125e3, settings, tick / 10) < 2e4
    assert controller.get_send_rate(125e3, settings, 4.0) == 125e3


@pytest.mark.parametrize(
    ("request_text", "expected_message"),
    [
        ("max_bitrate=2e6", "max_bitrate must be in the robot's limits, 100000..1e"),
        ("max_range=0", "max_range must be in the robot's limits"),
        ("max_range=nan", "max_range must be a number"),
        ("keep_box=-60,0,0,1,1,1", "keep_box must be in the robot's limits"),
        ("max_range=20;max_error=0.1", "do not include max_error"),
        ("model=/etc/passwd", "must be one of max_bitrate"),
    ],
)
def test_remote_settings_outside_the_limits_are_refused(request_text, expected_message):
    arbiter = RequestArbiter(lambda text: parse_request(text, LIMITS))
    assert arbiter.select_values({1: "max_range=30"}) == {"max_range": 30}
    assert arbiter.select_values({1: request_text}) == {"max_range": 30}
    assert expected_message in arbiter.refusals[request_text]


def test_default_limits_refuse_everything():
    with pytest.raises(ValueError, match="do not include max_range"):
        parse_request("max_range=30", parse_limits(SenderSettings().remote_limits))


def test_newest_request_applies_until_its_desk_leaves():
    arbiter = RequestArbiter(lambda text: parse_request(text, LIMITS))
    requests = create_requests("b:max_range=20; max_range=30", ("a", "b"))
    assert arbiter.select_values({1: requests["a"], 2: ""}) == {"max_range": 30}
    assert arbiter.select_values({1: requests["a"], 2: requests["b"]}) == {"max_range": 20}
    assert arbiter.select_values({1: requests["a"]}) == {"max_range": 30}
    assert arbiter.select_values({}) == {}
