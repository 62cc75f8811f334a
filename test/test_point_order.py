"""Point orders that deviate from the cell scan order in a known way cost almost no bits."""

import msgpack
import numpy as np
import pytest
import recordings
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_round_trip, count_section_bits

from octattention_ros import codec
from octattention_ros.codec.entropy.delta_coding import encode_deltas
from octattention_ros.codec.range_image.cell_order import (
    CellOrder,
    CellScan,
    decode_cell_order,
    encode_cell_order,
)
from octattention_ros.codec.range_image.cell_states import CELL_RETURN, assign_point_indices
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.introsort import compute_introsort_order


def test_introsort_order_is_that_of_libstdcpp():
    expected = [*range(1, 7), 0, 17, 20, 18, 19, *range(21, 27), 15, 16, *range(7, 15), 27]
    expected += range(39, 27, -1)
    assert compute_introsort_order(np.array([7, 20, 1, 12])).tolist() == expected


@settings(max_examples=3)
@given(st.integers(0, 100), st.sampled_from([6, 12]), st.booleans())
def test_sort_by_packet_time_costs_under_a_fifth_of_a_bit(seed, firings_per_packet, has_pose):
    sweep = recordings.create_sweep(seed, 32, 400)
    sweep = recordings.to_vehicle_frame(sweep) if has_pose else sweep
    points = recordings.apply_layout(sweep, "firings_with_ring")
    firings = np.unique(points["time"], return_inverse=True)[1]
    points = recordings.sort_by_packet(points, firings // firings_per_packet)
    encoder = codec.Encoder(model="realtime")
    for frame in (encoder.encode(points), encoder.encode(points)):
        verify_reconstruction(points, codec.decode(frame), 0.02)
        assert count_section_bits(frame, "beam order") < 0.2 * len(points)


def test_swapped_returns_of_a_ring_keep_their_cells():
    points = recordings.apply_layout(recordings.create_sweep(0), "rings_with_ring")
    indices = np.arange(100, len(points) - 1, 700)
    points[[*indices, *indices + 1]] = points[[*indices + 1, *indices]]
    frame = assert_round_trip(points, model="realtime")
    assert codec.info(frame).layout.beam_points == len(points)
    assert count_section_bits(frame, "beam order") < 60 * len(indices)


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([(0, 3), (1, 3), (3,), (0, 1, 2, 3)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 3, 300]),
    st.integers(0, 3),
)
def test_cell_order_round_trips(seed, states, ring_major, is_sorted, swap_count, extra_count):
    rng = np.random.default_rng(seed)
    cell_states = rng.choice(np.array(states, np.uint8), (20, 30))
    scan = CellScan(ring_major, rng.integers(0, 30, 20) * ring_major)
    ranks = assign_point_indices(cell_states, *scan, np.arange(0))
    point_count = np.count_nonzero(cell_states) + extra_count
    order = np.arange(point_count)
    if is_sorted:
        sizes = np.count_nonzero(cell_states.T.reshape(10, -1), axis=1)
        sizes[-1] += extra_count
        order = compute_introsort_order(sizes)
    for pair in rng.integers(0, point_count, (swap_count, 2)):
        order[pair] = order[pair[::-1]]
    indices = np.append(np.argsort(order), -1).astype(np.int32)[ranks]
    payload = encode_cell_order(CellOrder(cell_states, indices), scan, point_count)
    bins = (cell_states == CELL_RETURN).astype(np.int32)
    decoded = decode_cell_order(payload, bins, scan, point_count)
    assert np.array_equal(decoded.cell_states, cell_states)
    assert np.array_equal(decoded.cell_point_indices, indices)


@pytest.mark.parametrize(
    ("state", "sizes", "cells", "distances", "message"),
    [
        (3, [], [], [], "state"),
        (0, [1] * 4, [], [], "group_count"),
        (0, [2, 2], [], [], "sum to 3"),
        (0, [4, -1], [], [], "above 0"),
        (0, [], [4], [0], "ascend"),
        (0, [], [1, 1], [0, 0], "ascend"),
        (0, [], [3], [1], "distinct"),
        (0, [], [0], [1], "distinct"),
        (0, [], [0], [2**32], "distinct"),
    ],
)
def test_invalid_cell_moves_are_rejected(state, sizes, cells, distances, message):
    moves = msgpack.packb([len(sizes), len(cells), encode_deltas(sizes, cells, distances)])
    bins, scan = np.array([[5, 5, 5, 0]], np.int32), CellScan(True, np.zeros(1, np.int64))
    with pytest.raises(ValueError, match=message):
        decode_cell_order(msgpack.packb([state, b"\2" + moves]), bins, scan, 3)
