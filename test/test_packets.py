"""The packet link on a simulated clock: real frames, through a queue, a delay and losses."""

import bisect
import heapq
import itertools
import math
import random
import statistics
from functools import cache, partial

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import create_stationary_sweeps, create_sweep

from octattention_ros import codec
from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.congestion_control import CongestionController
from octattention_ros.transport.fec_allocation import (
    LossModel,
    allocate_fec,
    compute_frame_capacity,
)
from octattention_ros.transport.packets import (
    MAX_PAYLOAD_BYTES,
    Packet,
    append_crc,
    compute_packet_overhead,
    packetise_frame,
    reassemble_frame,
)
from octattention_ros.transport.receiver import PacketReceiver
from octattention_ros.transport.receiver_reports import ReceiverReport
from octattention_ros.transport.sender import PacedSender
from octattention_ros.transport.settings import SenderSettings

TICK_SECONDS = 0.002
LINK = LinkProperties(1178, 162, 4000, 0.85)  # the values for DDS, without importing ROS


@cache
def encode_at_quality_step(beam_count, step):
    """Return a frame of one sweep. Consecutive steps differ by about 3% in size."""
    settings = {"fields": "x,y,z", "keep_order": False, "lattice": "cartesian"}
    return codec.encode(create_test_sweep(beam_count), max_error=0.04 * 1.03**step, **settings)


@cache
def create_test_sweep(beam_count):
    return create_sweep("velodyne_flat", beam_count, 16 * beam_count)


def select_frame_within(max_bytes, beam_count):
    encode_frame = partial(encode_at_quality_step, beam_count)
    step = bisect.bisect(range(160), -max_bytes - 1, key=lambda step: -len(encode_frame(step)))
    return encode_frame(step)


class SimulatedLink:
    """`capacity` and `is_lost` are functions of time. The receiver's clock has offset and drift."""

    def __init__(self, capacity=lambda _: 1e7, is_lost=lambda _: False, topics=(64,), **settings):
        self.now, self.capacity, self.is_lost, self.topics = 0.0, capacity, is_lost, topics
        self.settings = SenderSettings(transport="packets", **{"max_bitrate": 1e6} | settings)
        self.restart_sender()
        self.receivers = {
            topic: PacketReceiver(lambda: 77 + 1.0001 * self.now, LINK) for topic in topics
        }
        self.events, self.event_counter, self.busy_until = [], itertools.count(), 0.0
        self.sent_packets, self.received_frames = [], []
        self.has_feedback, self.jitter, self.buffer_seconds = True, 0.0, 1.0
        self.random = random.Random(0)

    def restart_sender(self, link=LINK):
        self.sender = PacedSender(self.settings, lambda: self.now, link)

    def schedule_event(self, time, function, *args):
        heapq.heappush(self.events, (time, next(self.event_counter), function, args))

    def run_until(self, end_time):
        for tick in range(round(self.now / TICK_SECONDS), round(end_time / TICK_SECONDS)):
            self.now = tick * TICK_SECONDS
            for topic, receiver in self.receivers.items():
                if tick % 50 == 0:
                    self.sender.record_sweep_arrival(topic)
                    if max_bytes := self.sender.allocate_frame_budget(topic):
                        self.sender.enqueue_packets(
                            topic, self.now, select_frame_within(max_bytes, topic)
                        )
                if tick % 10 == 0:
                    self.record_frames(receiver.poll())
                if tick % 40 == 0 and (report := receiver.create_report()) and self.has_feedback:
                    self.schedule_event(self.now + 0.05, self.sender.handle_report, topic, report)
            while due_entry := self.sender.dequeue_next()[0]:
                self.transmit_packet(*due_entry)
            while self.events and self.events[0][0] <= self.now:
                _, _, function, args = heapq.heappop(self.events)
                function(*args)
        self.now = end_time
        return self

    def transmit_packet(self, topic, data):
        self.sent_packets.append(
            (self.now, bits := 8 * Packet.from_bytes(data).compute_wire_size(LINK))
        )
        if self.busy_until - self.now > self.buffer_seconds:
            return
        self.busy_until = max(self.busy_until, self.now) + bits / self.capacity(self.now)
        for _ in range(0 if self.is_lost(self.now) else 1 + bool(self.jitter)):
            time = self.busy_until + 0.05 + self.random.uniform(0, self.jitter)
            self.schedule_event(
                time, lambda: self.record_frames(self.receivers[topic].add_packet(data))
            )

    def record_frames(self, sweeps):
        self.received_frames += [
            (received.message_header, self.now, codec.info(received.frame)) for received in sweeps
        ]

    def compute_delivery_rate(self, start, stop, predicate=lambda _: True):
        match_count = sum(
            start <= send_time < stop and predicate(info)
            for send_time, _, info in self.received_frames
        )
        return match_count / (10 * (stop - start) * len(self.topics))

    def count_bits_in_second(self, start):
        return sum(bits for time, bits in self.sent_packets if start <= time < start + 1)

    def list_latencies(self, start, stop):
        return [
            arrival_time - send_time
            for send_time, arrival_time, _ in self.received_frames
            if start <= arrival_time < stop
        ]


class BufferingLink(SimulatedLink):
    """As QUIC does, its transport holds packets back during a stall, and then sends them all."""

    def __init__(self, stall_start, stall_end):
        super().__init__()
        self.restart_sender(LINK._replace(buffers_in_outage=True))
        self.stall_start, self.stall_end = stall_start, stall_end

    def transmit_packet(self, topic, data):
        if self.stall_start <= self.now < self.stall_end + TICK_SECONDS:
            self.schedule_event(self.stall_end, super().transmit_packet, topic, data)
        else:
            super().transmit_packet(topic, data)


def create_random_loss(fraction):
    draw_uniform = random.Random(1).random
    return lambda _: draw_uniform() < fraction


def create_burst_loss(fraction, length):
    draw_uniform = random.Random(1).random
    loss_runs = (
        [True] * length if draw_uniform() < fraction / length / (1 - fraction) else [False]
        for _ in itertools.count()
    )
    losses = itertools.chain.from_iterable(loss_runs)
    return lambda _: next(losses)


@pytest.mark.parametrize("topics", [(64,), (64, 8), (64, 60)])
@pytest.mark.parametrize("max_bitrate", [5e5, 2e6])
def test_sender_uses_most_of_max_bitrate_and_never_exceeds_it(topics, max_bitrate):
    link = SimulatedLink(topics=topics, max_bitrate=max_bitrate).run_until(10)
    assert max(link.count_bits_in_second(time) for time, _ in link.sent_packets) <= max_bitrate
    assert statistics.mean(map(link.count_bits_in_second, range(2, 10))) >= 0.85 * max_bitrate


@pytest.mark.parametrize("stall_seconds", [0.1, 0.3, 0.5, 1.5])
def test_packets_that_the_transport_buffers_count_towards_max_bitrate(stall_seconds):
    link = BufferingLink(2.03, 2.03 + stall_seconds).run_until(6)
    assert max(link.count_bits_in_second(time) for time, _ in link.sent_packets) <= 1e6
    assert link.compute_delivery_rate(link.stall_end + 1.3, 5.7) > 0.85


@pytest.mark.parametrize("has_feedback", [True, False])
def test_parity_recovers_five_percent_loss(has_feedback):
    link = SimulatedLink(is_lost=create_random_loss(0.05))
    link.has_feedback = has_feedback
    assert link.run_until(61).compute_delivery_rate(0, 60, lambda info: info.complete) >= 0.99
    assert int(link.receivers[64].get_diagnostic_values()["repaired"]) > 100


@pytest.mark.parametrize(
    "is_lost", [create_random_loss(0.2), create_burst_loss(0.05, 10)], ids=["20%", "bursts"]
)
def test_coarse_layer_survives_heavy_loss(is_lost):
    link = SimulatedLink(is_lost=is_lost).run_until(61)
    assert link.compute_delivery_rate(0, 60, lambda info: info.error_reached <= 0.5) >= 0.95
    assert link.compute_delivery_rate(0, 60, lambda info: not info.complete) > 0


def test_send_rate_recovers_after_reports_of_total_loss():
    controller, settings = (
        CongestionController(),
        SenderSettings(transport="packets", max_bitrate=2e6),
    )
    controller.record_sent_packet(1, 1000, 0.0)
    for tick in range(300):
        controller.handle_report(
            ReceiverReport(0, 1, 100, 0, 1e4, 0, 0, 0, float(tick < 50)), 25e4, tick / 10
        )
    assert controller.get_send_rate(25e4, settings, 30.0) == 25e4


@pytest.mark.parametrize("buffer_seconds", [0.02, 0.3, 5.0])
def test_send_rate_follows_capacity_changes(buffer_seconds):
    link = SimulatedLink(capacity=lambda now: 5e5 if 5 <= now < 15 else 2e6, max_bitrate=2e6)
    link.buffer_seconds = buffer_seconds
    baseline_latency = statistics.median(link.run_until(30).list_latencies(1, 5))
    assert max(link.list_latencies(7, 15)) < baseline_latency + 0.1
    assert link.compute_delivery_rate(8, 14) > 0.9
    assert link.count_bits_in_second(13) > 0.6 * 5e5
    assert link.count_bits_in_second(28) > 0.8 * 2e6


def test_latency_recovers_immediately_after_outage():
    link = SimulatedLink(is_lost=lambda now: 3 <= now < 13).run_until(16)
    assert max(link.list_latencies(13, 14)) < 0.3
    assert len(link.list_latencies(13, 14)) >= 8
    assert link.count_bits_in_second(15) > 0.85e6


def test_receiver_handles_reordering_duplicates_late_start_and_restart():
    link = SimulatedLink(is_lost=lambda now: now < 1.03)
    link.jitter = 0.025
    link.run_until(4).restart_sender()
    link.run_until(8)
    stamps = [send_time for send_time, _, _ in link.received_frames]
    assert stamps == sorted(set(stamps))
    assert link.compute_delivery_rate(1.1, 3.9, lambda info: info.complete) > 0.99
    assert link.compute_delivery_rate(4.5, 7.5, lambda info: info.complete) > 0.99
    assert float(link.receivers[64].get_diagnostic_values()["packet_loss"]) < 0.01


@pytest.mark.parametrize("delivered_fraction", [0, 0.7], ids=["lost", "coarse"])
def test_undecodable_gop_causes_one_keyframe_despite_delayed_reports(delivered_fraction):
    link, decoder = (
        SimulatedLink(max_bitrate=2e6, assumed_loss=0.2, max_parity=0.1),
        codec.Decoder(),
    )
    encoder = codec.Encoder(keyframe_interval=99, lattice="cartesian", keep_order=False)
    sender, receiver, reports, outcomes = link.sender, link.receivers[64], [], ""
    for index, points in enumerate(create_stationary_sweeps(10)):
        sender.record_sweep_arrival(64), sender.allocate_frame_budget(64)
        if sender.needs_keyframe(64):
            encoder.end_run()
        sender.enqueue_packets(64, index, encoder.encode(points))
        datagrams = []
        for _ in range(500):
            link.now += 0.001
            datagrams += [due_entry[1]] if (due_entry := sender.dequeue_next()[0]) else []
        frames = [
            received
            for data in datagrams[
                : int(delivered_fraction * len(datagrams)) if index == 2 else None
            ]
            for received in receiver.add_packet(data)
        ]
        link.now += 1
        for received in frames + receiver.poll():
            try:
                decoder.decode(received.frame, partial=True)
                outcomes += (
                    "c"
                    if received.completeness < 1
                    else "f"
                    if codec.info(received.frame).reference
                    else "K"
                )
            except codec.MissingReference:
                receiver.request_keyframe(received)
                outcomes += "-"
        reports.append(receiver.create_report())
        if index >= 2 and reports[index - 2]:
            sender.handle_report(64, reports[index - 2])
    assert outcomes == ("Kfc--Kffff" if delivered_fraction else "Kf---Kfff")


def create_packets(stream_id, sweep_index):
    data = msgpack.packb(stream_id) + bytes(3000)
    layout = allocate_fec(len(data), 0, 4000, LossModel(0.0, 0, 0.0), LINK)
    return [
        Packet(stream_id, sweep_index, 0, 0, index, layout, payload).to_bytes()
        for index, payload in enumerate(packetise_frame(data, layout))
    ]


def receive_sweeps(schedule):
    """Deliver one list of packets every 0.1 s. Return the receiver and each frame's header."""
    clock = [0.0]
    receiver, headers = PacketReceiver(lambda: clock[0]), []
    for datagrams in schedule:
        clock[0] += 0.1
        sweeps = receiver.poll() + [
            sweep for data in datagrams for sweep in receiver.add_packet(data)
        ]
        headers += [sweep.message_header for sweep in sweeps]
    return receiver, headers


def test_receiver_ignores_second_stream_during_outage_of_first():
    schedule = [
        ([] if 30 <= index < 90 else create_packets(1, index)) + create_packets(2, index)
        for index in range(100)
    ]
    receiver, headers = receive_sweeps(schedule)
    assert headers == [1] * 40
    assert receiver.take_fault_counts() == {"lost": 60, "ignored": 100}
    assert "following stream 1, ignoring stream 2" in receiver.selector.describe_conflict()


def test_receiver_counts_lost_frames_when_none_is_recovered():
    receiver, headers = receive_sweeps(
        [create_packets(1, index)[:1] for index in range(10)] + [[]] * 20
    )
    assert (headers, receiver.take_fault_counts()) == ([], {"lost": 10})


def test_receiver_follows_looped_recording():
    _, headers = receive_sweeps([create_packets(1, index % 50) for index in range(100)])
    assert len(headers) >= 90


@pytest.mark.parametrize("loop_length", [7, 12, 50])
def test_receiver_delivers_or_counts_each_frame_of_a_looped_recording(loop_length):
    schedule = [create_packets(1, index % loop_length) for index in range(4 * loop_length)]
    receiver, headers = receive_sweeps([*schedule, create_packets(1, loop_length)])
    assert receiver.take_fault_counts() == {"late": len(schedule) + 1 - len(headers)}


def test_sender_counts_frames_dropped_after_rate_decrease():
    link = SimulatedLink(max_bitrate=2e6)
    link.sender.enqueue_packets(
        64, 0, select_frame_within(link.sender.allocate_frame_budget(64), 64)
    )
    link.sender.configure(SenderSettings(transport="packets", max_bitrate=2e4))
    link.sender.allocate_frame_budget(64)
    assert [link.sender.take_dropped_count(64) for _ in range(2)] == [1, 0]


@given(st.integers(1, 60_000), st.floats(0, 1), st.integers(2000, 90_000), st.randoms())
def test_any_sufficient_packet_subset_recovers_each_layer(size, fraction, wire_bytes, rng):
    data, losses = random.Random(size).randbytes(size), LossModel(0.1, 3, 0.4)
    layout = allocate_fec(size, math.ceil(fraction * size), wire_bytes, losses, LINK)
    payloads = packetise_frame(data, layout)
    assert len(payloads[0]) <= MAX_PAYLOAD_BYTES
    if size <= compute_frame_capacity(wire_bytes, 0, losses, LINK):
        assert (
            layout.shard_count * (layout.payload_size + compute_packet_overhead(LINK)) <= wire_bytes
        )
    shuffled_payloads = list(enumerate(payloads))
    random.Random(rng.random()).shuffle(shuffled_payloads)
    assert reassemble_frame(dict(shuffled_payloads[: layout.fine.data_shard_count]), layout) == data
    assert reassemble_frame(
        dict(shuffled_payloads[: layout.coarse.data_shard_count]), layout
    ).startswith(data[: layout.coarse.size])
    assert (
        reassemble_frame(dict(shuffled_payloads[: layout.coarse.data_shard_count - 1]), layout)
        == b""
    )


@given(st.integers(0, 34), st.integers(1, 255), st.booleans())
def test_corrupt_packet_or_report_raises_only_value_error(index, xor_mask, has_valid_crc):
    layout = allocate_fec(100, 40, 2000, LossModel(0.1, 0, 0.4), LINK)
    packet = Packet(1, 1, 1, 1, 0, layout, packetise_frame(b"\0" * 100, layout)[0]).to_bytes()
    report = ReceiverReport(1, 1, 1, *[0.1] * 6).to_bytes()
    for data, parse in (
        (packet, PacketReceiver(float).add_packet),
        (report, ReceiverReport.from_bytes),
    ):
        corrupt_data = data[:index] + bytes([data[index] ^ xor_mask]) + data[index + 1 :]
        try:
            parse(append_crc(corrupt_data[:-4]) if has_valid_crc else corrupt_data)
        except ValueError:
            continue
        assert has_valid_crc
