"""At a `max_error` of 0, sensor partitions restore every bit, in far fewer bytes."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
import recordings
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.recfunctions import repack_fields
from support import count_section_bits, create_cloud

from octattention_ros import codec
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.encoder import spinning_estimate
from octattention_ros.codec.encoder.range_step_detection import detect_range_step
from octattention_ros.codec.lossless.coordinate_residuals import (
    RayPrediction,
    decode_coordinate_residuals,
    encode_coordinate_residuals,
)
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.codec.range_image.sensor_partition import SensorPartition

LOSSLESS = {"max_error": 0, "model": "realtime"}


def create_driver_xyz(seed=0, range_step=0.002, rounds_azimuths=False):
    """Return the (rings, firings, 3) float64 points of a driver, with 0 for no return."""
    rng, (rings, firings) = np.random.default_rng(seed), np.indices((16, 450))
    azimuth_degrees = 0.8 * firings + 0.0137 * rings
    if rounds_azimuths:
        speeds = rng.integers(79, 82, 450) / 100
        azimuth_degrees = np.round(np.cumsum(speeds) - speeds + speeds * rings / 23, 2)
    azimuths, elevations = np.radians(azimuth_degrees), np.radians(2.0 * rings - 20)
    ranges = 12 + 7 * np.sin(firings / 40) + rings / 3 + rng.normal(0, 0.02, rings.shape)
    ranges = np.rint(ranges / range_step) * range_step * (rng.random(rings.shape) > 0.03)
    radii = ranges * np.cos(elevations)
    return np.dstack(
        [radii * np.cos(azimuths), radii * np.sin(azimuths), ranges * np.sin(elevations)]
    )


def assert_bit_exact(points, **options):
    """Encode and decode `points`, compare the bits of each field, and return the frame."""
    frame = codec.encode(points, **LOSSLESS | options)
    decoded = codec.decode(frame)
    assert decoded.dtype == points.dtype
    assert repack_fields(decoded).tobytes() == repack_fields(points).tobytes()
    return frame


def count_last_bits_per_point(frame):
    return count_section_bits(frame, "beam residue") / codec.info(frame).layout.beam_points


@pytest.mark.parametrize(
    ("options", "decimals", "dtype", "max_bits"),
    [
        ({}, 99, "f4", 3),
        ({"range_step": 0.008}, 99, ">f4", 3),
        ({"rounds_azimuths": True}, 99, "f4", 5),
        ({}, 3, "f4", 2),
        ({}, 3, "f8", 2),
    ],
)
def test_only_the_rounding_of_a_driver_costs_bits(options, decimals, dtype, max_bits):
    xyz = create_driver_xyz(**options).round(decimals)
    frame = assert_bit_exact(create_cloud(xyz, dtype).reshape(xyz.shape[:2]))
    assert count_last_bits_per_point(frame) < max_bits


def test_range_field_is_coded_once():
    xyz = create_driver_xyz(range_step=0.004)
    millimetres = np.rint(1000 * np.linalg.norm(xyz, axis=2)).astype("u4").ravel()
    frame = assert_bit_exact(create_cloud(xyz, range=millimetres).reshape(xyz.shape[:2]))
    assert count_section_bits(frame, "field") < 0.1 * len(millimetres)


@settings(max_examples=6)
@given(
    st.integers(0, 100),
    st.sampled_from(list(recordings.LAYOUTS)),
    st.sampled_from([replace, recordings.to_vehicle_frame, recordings.deskew_sweep]),
    st.lists(st.tuples(st.integers(0, 999), st.sampled_from("xyz"), st.integers(0, 2**32 - 1))),
)
def test_any_bit_pattern_in_a_sweep_is_restored(seed, layout, transform, replacements):
    sweep = transform(recordings.add_zero_ranges(recordings.create_sweep(seed, 8, 300, 9.0)))
    points = recordings.apply_layout(sweep, layout)
    special_values = [(3, "x", 0x80000000), (5, "y", 0x7FC01234), (7, "z", 0xFF800001), (9, "z", 1)]
    for index, axis, bits in special_values + replacements:
        points.reshape(-1)[axis].view("u4")[index] = bits
    assert_bit_exact(points, lattice="beam")


def test_inter_frames_unordered_frames_and_prefixes_are_exact():
    encoder, decoder = codec.Encoder(keyframe_interval=3, **LOSSLESS), codec.Decoder()
    for seed in (0, 0, 1):
        points = create_cloud(create_driver_xyz(seed).swapaxes(0, 1))
        assert decoder.decode(encoder.encode(points)).tobytes() == points.tobytes()
    expected = np.sort(points[compute_valid_mask(extract_coordinates(points))])
    frame = codec.encode(points, keep_order=False, **LOSSLESS)
    assert count_last_bits_per_point(frame) < 3
    assert np.array_equal(np.sort(codec.decode(frame)), expected)
    assert np.array_equal(np.sort(codec.decode(frame[:-5], partial=True)), expected)


def test_frame_is_no_larger_than_without_a_sensor_model():
    xyz = create_driver_xyz()
    for points in (create_cloud(xyz), create_cloud(xyz.round(1)), create_cloud(xyz[:, :40], "f2")):
        assert len(assert_bit_exact(points)) <= len(assert_bit_exact(points, lattice="cartesian"))


def test_default_prediction_of_a_sensor_partition_is_exact(monkeypatch):
    monkeypatch.setattr(spinning_estimate, "LosslessSweep", type(None))
    for name in ("encode_last_bits", "decode_last_bits"):
        monkeypatch.setattr(RangeImagePartition, name, getattr(SensorPartition, name))
    frame = assert_bit_exact(create_cloud(create_driver_xyz().round(3)), lattice="beam")
    assert count_last_bits_per_point(frame) < 9


def create_prediction(xyz):
    ranges = np.linalg.norm(xyz, axis=0)
    rows = np.arange(len(ranges), dtype=np.int32) // 8
    return RayPrediction(xyz, xyz / ranges.clip(1e-9), ranges, rows, np.array([0.0, 0, 1]))


@settings(max_examples=100)
@given(st.data(), st.sampled_from(["f2", "f4", ">f4", "f8", "i2", "u1", "i8"]), st.integers(1, 20))
def test_any_finite_values_are_restored_from_any_prediction(data, dtype, point_count):
    limits = {"allow_nan": False, "allow_infinity": False} if "f" in dtype else None
    xyz = list(data.draw(hnp.arrays(dtype, (3, point_count), elements=limits)))
    offsets = data.draw(hnp.arrays(float, (3, point_count), elements=st.floats(-100, 100)))
    prediction = create_prediction(np.array(xyz, float).clip(-1e7, 1e7) + offsets**3 / 1e4)
    payload = encode_coordinate_residuals(prediction, xyz)
    decoded = decode_coordinate_residuals(payload, prediction, create_cloud([], dtype).dtype)
    assert np.array(decoded, dtype).tobytes() == np.array(xyz, dtype).tobytes()


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [(0, 0.0, "unit"), (2, 4, "number_format"), (3, b"\x10" * 6, "filters"), (3, b"", "filters")],
)
def test_invalid_entries_are_rejected(index, value, message):
    prediction = create_prediction(np.ones((3, 4)))
    entries = msgpack.unpackb(encode_coordinate_residuals(prediction, list(np.ones((3, 4)))))
    entries[index] = value
    with pytest.raises(ValueError, match=message):
        decode_coordinate_residuals(msgpack.packb(entries), prediction, create_cloud([]).dtype)


def test_random_streams_decode_to_some_values():
    rng, prediction = np.random.default_rng(0), create_prediction(np.arange(300.0).reshape(3, -1))
    for unit in (5e-324, 1e-3, 1e308) * 20:
        filters = bytes(rng.integers(0, [16, 256] * 3).tolist())
        entries = [
            unit,
            True,
            int(rng.integers(4)),
            filters,
            rng.bytes(99),
            rng.bytes(5),
            b"",
            b"",
            b"",
        ]
        xyz = decode_coordinate_residuals(
            msgpack.packb(entries), prediction, create_cloud([]).dtype
        )
        assert [values.shape for values in xyz] == [(100,)] * 3


@pytest.mark.parametrize("step", [0.0, 0.001, 0.002, 0.0025, 0.008, 0.02])
def test_range_step_is_detected(step):
    rng = np.random.default_rng(0)
    ranges = 20 + rng.normal(0, 0.05, 5000).cumsum()
    ranges = np.rint(ranges / step) * step + 0.0123 if step else ranges
    assert detect_range_step(ranges + rng.normal(0, 0.12 * step, 5000)) == step
