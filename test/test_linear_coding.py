"""The linear attribute method, and the time tables of a destaggered image."""

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_round_trip, count_section_bits, create_cloud
from test_attribute_methods import METHOD_TAG, REFERENCE_TAG, read_records

from octattention_ros import codec
from octattention_ros.codec.attributes.linear_coding import (
    MAX_LINEAR_VALUE,
    MAX_WEIGHT,
    encode_linear,
    prepare_linear_decoding,
)
from octattention_ros.codec.attributes.records import PredictionMethod
from octattention_ros.codec.encoder import attribute_mode_decision
from octattention_ros.codec.encoder.attribute_tables import _estimate_shifts
from octattention_ros.codec.encoder.linear_weights import fit_linear_weights
from octattention_ros.codec.entropy.delta_coding import encode_deltas

NO_VALUES = np.empty(0, np.int64)


def create_colour_cloud(shape=(96, 128)):
    """Return a depth camera's cloud, whose chroma is constant in each 2 × 2 block."""
    rng, (row, column) = np.random.default_rng(0), np.indices(shape)
    z = (2 + 0.003 * row + 0.1 * np.sin(column / 9)).round(3)
    xyz = np.stack([(column - 64) * z / 100, (row - 48) * z / 100, z], -1)
    luma = 120 + 40 * np.sin(row / 5 + column / 7) + rng.normal(0, 3, shape)
    chroma = rng.integers(-9, 10, (2, *shape))[:, row // 2, column // 2]
    blue, green, red = np.rint([luma + chroma[0], luma, luma + chroma[1]]).astype("u4")
    rgb = (red << 16 | green << 8 | blue).view("f4")
    return create_cloud(xyz.reshape(-1, 3), rgb=rgb.ravel()).reshape(shape)


def test_colour_is_linear_and_smaller_than_with_the_neighbour_model(monkeypatch):
    points = create_colour_cloud()
    data = assert_round_trip(points, model="realtime")
    records = read_records(data)["rgb"][:3]
    assert [record[METHOD_TAG] for record in records] == [PredictionMethod.LINEAR] * 3
    assert all(record[REFERENCE_TAG] for record in records[1:])
    monkeypatch.setattr(attribute_mode_decision, "_ADAPTIVE_METHODS", [PredictionMethod.NEIGHBOURS])
    neighbour_bits = count_section_bits(codec.encode(points, model="realtime"), "field rgb")
    assert count_section_bits(data, "field rgb") < 0.8 * neighbour_bits


def test_cached_linear_mode_gives_the_frame_of_a_new_encoder():
    points, encoder = create_colour_cloud(), codec.Encoder(model="realtime")
    first_records, second_records = (read_records(encoder.encode(points)) for _ in range(2))
    assert first_records == second_records


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.sampled_from([(1, 1), (1, 300), (40, 1), (4, 6), (5, 7), (9, 515), (227, 300)]),
    st.integers(1, 3),
    st.sampled_from([0, 1, 255, MAX_LINEAR_VALUE]),
    st.sampled_from([0, 0.3, 1]),
    st.booleans(),
)
def test_planes_round_trip(seed, shape, plane_count, max_value, absent_fraction, is_fitted):
    rng = np.random.default_rng(seed)
    is_absent = rng.random(shape) < absent_fraction
    planes = np.where(is_absent, -1, rng.integers(0, max_value + 1, (plane_count, *shape)))
    planes = list(planes.astype(np.int32))
    weights = fit_linear_weights(planes)
    if not is_fitted:
        weights = rng.integers(-MAX_WEIGHT, MAX_WEIGHT + 1, weights.shape)
    stream, decoded = encode_linear(planes, weights, np.array([7, 0])), -is_absent.astype(np.int32)
    decoding = prepare_linear_decoding(stream, [decoded, *planes[1:]], 2)
    for decode_slice in reversed(decoding.slice_tasks):
        decode_slice()
    assert len(decoding.slice_tasks) == 1 + (shape == (227, 300))
    assert decoding.unassigned_values.tolist() == [7, 0]
    assert np.array_equal(decoded, planes[0])


def test_weight_beyond_the_limit_is_rejected():
    plane = np.zeros((2, 2), np.int32)
    entries = msgpack.unpackb(encode_linear([plane], fit_linear_weights([plane]), NO_VALUES))
    entries[0] = encode_deltas(np.zeros(3), np.full(20, MAX_WEIGHT + 1), NO_VALUES)
    with pytest.raises(ValueError, match="weights must be in"):
        prepare_linear_decoding(msgpack.packb(entries), [plane], 0)


def test_wrong_slice_count_is_rejected():
    plane = np.zeros((2, 2), np.int32)
    entries = msgpack.unpackb(encode_linear([plane], fit_linear_weights([plane]), NO_VALUES))
    entries[2] *= 2
    with pytest.raises(ValueError, match="tokens must be 1 byte strings, got 2"):
        prepare_linear_decoding(msgpack.packb(entries), [plane], 0)


@pytest.mark.parametrize("seed", range(4))
def test_row_shifts_are_exact_despite_jittered_times(seed):
    times = 1000 * np.arange(256) + np.random.default_rng(seed).integers(0, 300, 256)
    shifts = np.arange(512) % 4 * 3
    values = times[(np.arange(256) + shifts[:, None]) % 256]
    point_indices = np.arange(values.size, dtype=np.int32).reshape(values.shape)
    assert _estimate_shifts(point_indices, values.ravel()).tolist() == shifts.tolist()
