"""The message queue, sequence tracking and topic statistics."""

import pytest
from support import ManualClock

from octattention_ros.transport.message_queue import MessageQueue, QueuedMessage
from octattention_ros.transport.sequence_numbers import SequenceTracker
from octattention_ros.transport.topic_statistics import FrameStatistics, TopicStatistics

MB = 1 << 20


def enqueue_messages(queue, topics, only_newest, max_bytes):
    messages = [QueuedMessage(topic, index, MB, 0) for index, topic in enumerate(topics)]
    return [
        evicted.message
        for message in messages
        for evicted in queue.put(message, only_newest, max_bytes)
    ]


def test_full_queue_evicts_oldest_messages():
    queue = MessageQueue()
    assert enqueue_messages(queue, "ababa", False, 3.5 * MB) == [0, 1]
    assert queue.get().message == 2
    assert [queued.message for queued in queue.close()] == [3, 4]
    assert queue.get() is None


def test_only_newest_keeps_one_message_per_topic():
    queue = MessageQueue()
    assert enqueue_messages(queue, "abaa", True, 2.5 * MB) == [0, 2]
    assert [queue.get().message for _ in range(2)] == [1, 3]


def test_queue_accepts_message_larger_than_its_limit():
    queue = MessageQueue()
    assert enqueue_messages(queue, "a", False, 10) == []
    assert queue.get().message == 0


@pytest.mark.parametrize(
    ("sequences", "missing"),
    [
        ([5, 6, 9], [0, 0, 2]),
        ([0, 1, 3, 2, 3, 4], [0, 0, 1, None, None, 0]),
        ([0, 1, 2, 0, 1, 2], [0] * 6),  # a looped bag
        ([7, 7, 7], [0] * 3),  # of one frame
        ([0, 50, 20, 21], [0, 49, 0, 0]),  # a seek
        ([2**32 - 1, 0, 1], [0] * 3),
    ],
)
def test_sequence_tracker_counts_gaps_and_rejects_late_frames(sequences, missing):
    tracker = SequenceTracker()
    assert [tracker.admit(1, sequence) for sequence in sequences] == missing


def test_sequence_tracker_counts_gaps_per_stream():
    tracker = SequenceTracker()
    frames = [(1, 0), (2, 70), (1, 3), (2, 72), (1, 4), (2, 71)]
    assert [tracker.admit(*frame) for frame in frames] == [0, 0, 2, 1, 0, None]


@pytest.mark.parametrize(("max_age", "expected"), [(5, [0, 2, 3]), (0, [])])
def test_expire_removes_old_messages_except_the_newest_of_a_topic(max_age, expected):
    queue = MessageQueue()
    for index, topic in enumerate("abaaaa"):
        queue.put(QueuedMessage(topic, index, MB, arrival_time=index), False, 100 * MB)
    assert [queued.message for queued in queue.expire(8.5, max_age)] == expected
    assert queue.get_oldest_age("b", 8.5) == 7.5
    assert [queued.message for queued in queue.close()] == sorted({*range(6)} - {*expected})


def test_rates_cover_the_window_and_fall_to_zero_when_idle():
    statistics = TopicStatistics(clock := ManualClock())
    for tick in range(1, 81):
        clock.now = tick / 8
        statistics.record_received_message()
        statistics.record_published_frame(
            FrameStatistics(cloud_bytes=1600, frame_bytes=50, valid_point_count=100),
            clock.now - 0.04,
        )
    clock.now += 0.01
    values = statistics.get_diagnostic_values()
    assert (values["rate_hz"], values["frame_bytes_per_second"]) == ("8.00", "400")
    assert (values["bits_per_point"], values["latency_ms"]) == ("4.00", "40.0")
    assert not statistics.is_idle
    clock.now += 6
    assert statistics.is_idle
    assert (
        statistics.get_diagnostic_values()["rate_hz"],
        statistics.get_diagnostic_values()["published"],
    ) == ("0.00", "80")


def test_a_delayed_message_is_a_fault_but_not_the_last_error():
    statistics = TopicStatistics(ManualClock())
    assert statistics.record_delay(0.9) is None
    assert not statistics.get_recent_faults()
    assert "2.5 s" in statistics.record_delay(2.5)
    assert list(statistics.get_recent_faults()) == ["delayed"]
    assert (
        statistics.get_diagnostic_values()["delayed"],
        statistics.get_diagnostic_values()["last_error"],
    ) == ("1", "")


@pytest.mark.parametrize(("interval", "expected"), [(0.1, True), (1.0, True), (10.0, False)])
def test_only_frequent_messages_are_periodic(interval, expected):
    statistics = TopicStatistics(clock := ManualClock())
    for index in range(9):
        clock.now = index * interval
        statistics.record_received_message()
    assert statistics.is_periodic == expected


def test_fault_cause_is_logged_once_per_window():
    statistics = TopicStatistics(clock := ManualClock())
    assert "section 3" in statistics.record_fault("refused", cause="section 3 is corrupt")
    assert statistics.record_fault("refused", cause="section 4 is corrupt") is None
    assert "no z" in statistics.record_fault("refused", cause="no z")
    clock.now = 6
    assert not statistics.get_recent_faults()
    assert "4 so far" in statistics.record_fault("refused", cause="no z")
