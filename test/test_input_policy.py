"""Source selection, loss accounting and subscription handover, on a simulated clock."""

import pytest
from support import ManualClock

from octattention_ros.transport.input_statistics import InputStatistics
from octattention_ros.transport.source_selection import SourceSelector
from octattention_ros.transport.subscription_handover import ReceivedSample, SubscriptionHandover


def run_selector(ticks_by_stream, tick_count, publisher_count=0):
    """Simulate ticks of 0.1 s. Return accepted and ignored (stream, tick) pairs, and conflicts."""
    selector = SourceSelector(clock := ManualClock(), failover_seconds=2.0)
    selector.publisher_count = publisher_count
    accepted, ignored, conflicts = [], [], []
    for tick in range(tick_count):
        clock.now = tick / 10
        streams = [stream for stream, ticks in ticks_by_stream.items() if tick in ticks]
        for selection in [selector.poll(), *(selector.add(s, s, (s, tick)) for s in streams)]:
            accepted += selection.accepted
            ignored += selection.ignored
        conflicts.append(selector.describe_conflict())
    return accepted, ignored, conflicts


@pytest.mark.parametrize("interval", [1, 5, 10, 40])
def test_selector_stays_with_its_live_source_and_names_both(interval):
    ticks = {"A": range(0, 400, interval), "B": range(85, 380)}
    accepted, ignored, conflicts = run_selector(ticks, 400)
    assert accepted == [("A", tick) for tick in ticks["A"]]
    assert sorted(ignored) == [("B", tick) for tick in ticks["B"]]
    assert all("following A, ignoring B" in conflict for conflict in conflicts[125:380])


def test_two_slow_sources_do_not_alternate():
    accepted, _, conflicts = run_selector({"A": range(0, 900, 50), "B": range(25, 900, 50)}, 900)
    assert len({stream for stream, tick in accepted if tick > 100}) == 1
    assert all(conflicts[160:])


@pytest.mark.parametrize("downtime", [0, 5, 100])
def test_restart_loses_nothing_and_is_no_conflict(downtime):
    ticks = {"A": range(30), "B": range(30 + downtime, 33 + downtime)}
    accepted, ignored, conflicts = run_selector(ticks, 200)
    assert accepted == [(stream, tick) for stream in ticks for tick in ticks[stream]]
    assert (ignored, set(conflicts)) == ([], {None})


def test_looped_bag_with_restart_in_it_is_followed():
    ticks = {"A": [*range(30), *range(60, 90)], "B": [*range(30, 60), *range(90, 120)]}
    accepted, _, conflicts = run_selector(ticks, 250)
    assert ([tick for _, tick in accepted], set(conflicts)) == (list(range(120)), {None})


def test_outage_of_source_does_not_select_other_sender():
    ticks = {"A": [*range(50), *range(500, 600)], "B": range(10, 600)}
    accepted, _, conflicts = run_selector(ticks, 600, publisher_count=2)
    assert accepted == [("A", tick) for tick in ticks["A"]]
    assert all(conflicts[11:])


def test_restarted_source_is_preferred_to_other_sender():
    ticks = {"A": range(50), "B": range(10, 200), "C": range(150, 200)}
    accepted, _, _ = run_selector(ticks, 200, publisher_count=3)
    assert accepted == [(stream, tick) for stream in "AC" for tick in ticks[stream]]


def test_failover_follows_end_of_source_and_is_reported():
    accepted, _, conflicts = run_selector({"A": range(50), "B": range(10, 200)}, 200, 1)
    assert accepted[50:] == [("B", tick) for tick in range(70, 200)]
    assert "switched to B" in conflicts[100]
    assert conflicts[-1] is None


def test_conflict_ends_after_second_source_stops():
    _, _, conflicts = run_selector({"A": range(200), "B": range(10, 50)}, 200)
    assert (bool(conflicts[90]), conflicts[110]) == (True, None)


@pytest.mark.parametrize(
    ("observations", "expected"),
    [
        ([40, 41, 146, 147], 104),
        ([1, "3", 5, 6], 3),
        ([1, 5, "3", 6], 3),
        ([1, "2", 9], 7),
        ([1, 2, "4"], 4),
        ([900, 901, 1, 2, 902, 904, 3], 1),
    ],
    ids=["gap", "event first", "gap first", "partial event", "event only", "two writers"],
)
def test_each_loss_is_counted_once(observations, expected):
    """An integer is a sequence number, and a string the count of a lost-message event."""
    statistics = InputStatistics(ManualClock())
    counts = [
        statistics.count_gap_losses("A", observation)
        if isinstance(observation, int)
        else statistics.count_event_losses(int(observation))
        for observation in observations
    ]
    assert sum(counts) == expected


def test_old_gap_does_not_absorb_later_event():
    statistics = InputStatistics(clock := ManualClock())
    assert [
        statistics.count_gap_losses(*message) for message in [("A", 1), ("B", 50), ("A", 9)]
    ] == [0, 0, 7]
    clock.now = 3.0
    assert statistics.count_event_losses(2) == 2


def test_delay_ignores_clock_offset_and_recovers_from_clock_step():
    statistics, delays = InputStatistics(clock := ManualClock()), []
    for second in range(100):
        clock.now = second
        source_time = second + 7000 - 4 * (second == 5) - 3600 * (second >= 10)
        delays.append(statistics.estimate_delay("A", source_time))
    assert (delays[:10], delays[-1]) == ([0] * 5 + [4] + [0] * 4, 0)


@pytest.mark.parametrize(("publishers", "expected"), [("AABB", []), ("AABA", ["B"])])
def test_replaced_publisher_is_not_interleaved(publishers, expected):
    statistics, interleaved = InputStatistics(clock := ManualClock()), []
    for publisher in publishers:
        clock.now += 0.1
        interleaved += statistics.find_interleaved_publishers(publisher)
    assert interleaved == expected


@pytest.mark.parametrize(
    ("events", "replays_history", "expected"),
    [
        ("n1 [ o2 o3 n3 n4 o4 n5 ] n6", False, "123456"),
        ("n1 [ o2 o3 n2 ] n3 n4", False, "1234"),
        ("n1 [ n3 o2 n4 ] n5", False, "12345"),
        ("n2 [ n1 n2 ] n3", True, "23"),
        ("[ n1 ]", True, "1"),
        ("n1 [ o1 o1 n1 ] n2 n1", False, "11121"),
    ],
    ids=["in step", "new lags", "old lags", "history", "only history", "equal keys"],
)
def test_handover_delivers_each_message_once_and_in_order(events, replays_history, expected):
    """`o` and `n` are the old and the new subscription; brackets enclose their overlap."""
    handover, delivered = SubscriptionHandover(clock := ManualClock()), []
    for event in events.split():
        if event == "[":
            handover.begin(True, replays_history)
        elif event == "]":
            clock.now += 2
            delivered += handover.finish()
        else:
            add_sample = handover.add_from_old if event[0] == "o" else handover.add_from_new
            delivered += add_sample(ReceivedSample(event[1], key=event[1]))
    assert "".join(sample.message for sample in delivered) == expected
