"""The fallback to the realtime model, on a simulated clock with the nodes' real queue."""

import itertools

import pytest
from support import ManualClock, create_stationary_sweeps, find_keyframe_indices

from octattention_ros import codec
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.transport.message_queue import MessageQueue, QueuedMessage
from octattention_ros.transport.model_selection import ModelSelector
from octattention_ros.transport.settings import SenderSettings

CLOUD_BYTES = 1 << 20


def simulate_encoder(get_duration, seconds, time_ratio=3, topic_count=1, **parameters):
    """Encode topics at 10 Hz. `get_duration(now)` is the primary model's seconds for a cloud.

    Return the times at which the model changed, and the number of skipped clouds.
    """
    clock, queue, settings = ManualClock(), MessageQueue(), SenderSettings(**parameters)
    clock.now, selector, switch_times = 0.0, ModelSelector(clock), []
    arrival_times = (index / 10 for index in itertools.count())
    next_arrival, only_newest = next(arrival_times), settings.when_behind == "newest"

    def advance_clock(end_time):
        nonlocal next_arrival
        while next_arrival <= end_time:
            for topic in range(topic_count):
                message = QueuedMessage(topic, None, CLOUD_BYTES, next_arrival)
                queue.put(message, only_newest, settings.queue_bytes)
            next_arrival = next(arrival_times)
        clock.now = end_time

    while clock.now < seconds:
        if not queue.get_state(None, clock.now).total_bytes:
            advance_clock(next_arrival)
        topic = queue.get().topic
        duration = get_duration(clock.now) / (time_ratio if selector.is_fallback_active else 1)
        advance_clock(clock.now + duration)
        if selector.record_encoding(duration, queue.get_state(topic, clock.now), settings):
            switch_times.append(clock.now)
        queue.expire(clock.now, settings.max_queue_age)
    return switch_times, queue.get_state(None, clock.now).skipped_count


@pytest.mark.parametrize("when_behind", ["queue", "newest"])
@pytest.mark.parametrize("topic_count", [1, 4])
def test_encoder_that_keeps_up_never_switches(when_behind, topic_count):
    result = simulate_encoder(
        lambda _: 0.095 / topic_count, 30, topic_count=topic_count, when_behind=when_behind
    )
    assert result == ([], 0)


def test_one_slow_sweep_causes_no_switch():
    assert simulate_encoder(lambda now: 0.06 if now else 2.0, 30) == ([], 0)


@pytest.mark.parametrize("load", [1.02, 1.3, 1.9])
@pytest.mark.parametrize(
    "parameters",
    [{}, {"when_behind": "newest"}, {"max_queue_age": 0.3}, {"queue_bytes": 5 * CLOUD_BYTES}],
)
def test_overloaded_encoder_switches_once_and_skips_nothing(load, parameters):
    switch_times, skipped_count = simulate_encoder(lambda _: load / 10, 60, **parameters)
    assert (len(switch_times), skipped_count) == (1, 0)


@pytest.mark.parametrize(("final_load", "expected_switch_count"), [(0.7, 2), (0.9, 1)])
@pytest.mark.parametrize("time_ratio", [2, 3])
def test_return_requires_a_margin(final_load, expected_switch_count, time_ratio):
    switch_times, skipped_count = simulate_encoder(
        lambda now: 0.15 if now < 20 else final_load / 10, 60, time_ratio
    )
    assert (len(switch_times), skipped_count) == (expected_switch_count, 0)
    assert switch_times[0] < 2
    assert all(20 < time < 31 for time in switch_times[1:])


def test_each_failed_return_doubles_the_hold_time():
    switch_times, skipped_count = simulate_encoder(lambda _: 0.15, 200, time_ratio=8)
    hold_times = [end - start for start, end in itertools.pairwise(switch_times)][::2]
    assert hold_times == pytest.approx([5, 10, 20, 40, 80], abs=2.5)
    assert skipped_count == 0


def test_skipped_cloud_activates_the_fallback():
    switch_times, skipped_count = simulate_encoder(
        lambda _: 0.01, 3, topic_count=2, queue_bytes=CLOUD_BYTES
    )
    assert (len(switch_times), skipped_count > 0) == (1, True)


def test_model_change_starts_a_gop_that_any_decoder_decodes():
    encoder, decoder, frames = codec.Encoder(keyframe_interval=99), codec.Decoder(), []
    models = {2: codec.Encoder(model="realtime").model, 4: encoder.model}
    for index, points in enumerate(create_stationary_sweeps(6)):
        encoder.set_model(models.get(index, encoder.model))
        frames.append(encoder.encode(points))
        verify_reconstruction(points, decoder.decode(frames[-1]), 0.02)
    expected_names = ["fast", "fast", "realtime", "realtime", "fast", "fast"]
    assert [codec.info(frame).model for frame in frames] == expected_names
    assert find_keyframe_indices(frames) == [0, 2, 4]
