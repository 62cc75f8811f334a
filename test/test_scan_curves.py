"""The scan curve partition, on simulated Livox and MEMS scanners."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
from support import assert_round_trip, count_section_bits, create_cloud, create_sweep

from octattention_ros import codec, files
from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates
from octattention_ros.codec.container import SectionType, parse_container, serialise_container
from octattention_ros.codec.entropy.delta_coding import encode_deltas
from octattention_ros.codec.scan_curves.parameters import parse_scan_curve_parameters
from octattention_ros.codec.verification import verify_frame
from octattention_ros.sensors.curves.estimator import fit_firing_grid
from octattention_ros.settings import EncoderSettings
from octattention_ros.simulate.layouts import DRIVERS, apply_driver_layout
from octattention_ros.simulate.scan_curves import SCAN_CURVE_GENERATORS
from octattention_ros.simulate.scene import generate_room
from octattention_ros.simulate.sensors import generate_curve_sensor, simulate_sweep

KINDS = list(SCAN_CURVE_GENERATORS)
PACKET_SIZE = 96  # points
PARAMETER_NAMES = [
    "laser_ranks",
    "piece_count",
    "range_step",
    "companding_threshold",
    "origin",
    "column_pitch",
    "row_pitch",
    "is_folded",
    "is_periodic",
    "pieces",
    "coefficients",
]


def simulate_cloud(kind, seed=0, point_count=6000):
    """Return a sweep in the Livox layout, in which a missing return is (0, 0, 0)."""
    rng = np.random.default_rng(seed)
    sensor = replace(generate_curve_sensor(rng, kind, point_count), dropout=0.1)
    sweep = simulate_sweep(generate_room(rng), sensor, rng, (0.0, 0.0, 1.2))
    return apply_driver_layout(sweep, DRIVERS["livox"])


def remove_missing_returns(points):
    return points[compute_valid_mask(extract_coordinates(points))]


def translate_points(points, offset):
    points = points.copy()
    for axis, distance in zip("xyz", offset, strict=True):
        points[axis] += distance
    return points


def interleave_packets(points):
    """Sort by time, as if every third packet had arrived together with the next."""
    indices = np.arange(len(points))
    delays = (indices // PACKET_SIZE % 3 == 0) * (PACKET_SIZE - 7.5)
    return points[np.argsort(indices + delays)]


def fit_grid(points, calibration=None):
    xyz = extract_coordinates(points)
    return fit_firing_grid(xyz, compute_valid_mask(xyz), calibration)


def compute_laser_accuracy(points, fit):
    """Return the fraction of `points` whose row in the grid is their `line`."""
    point_indices = fit.grid.point_indices
    is_correct = points["line"][point_indices] == np.arange(len(point_indices))[:, None]
    return np.count_nonzero(is_correct & (point_indices >= 0)) / len(points)


def count_curve_points(frame):
    layout = codec.info(frame).layout
    return layout.beam_points if find_curve_parameters(frame) else 0


def find_curve_parameters(frame):
    """Return the entries of the frame's scan curve parameters by name, or None."""
    for section in parse_container(frame)[0]:
        if section.section_type == SectionType.RANGE_IMAGE_PARAMETERS:
            entries = msgpack.unpackb(section.payload)
            if isinstance(entries[0], bytes):
                return dict(zip(PARAMETER_NAMES, entries, strict=True))
    return None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_error_bound_and_point_order_hold_on_generated_sensors(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    points = simulate_cloud(kind, seed + 1)
    if seed != 0:
        points = remove_missing_returns(points)
    if seed == 2:
        points = points[["x", "y", "z", "intensity"]]
    outliers = rng.choice(np.flatnonzero(points["x"]), 5, replace=False)
    points["z"][outliers] += [0.05, -1.0, 30.0, 1e30, np.nan]
    max_error = float(np.exp(rng.uniform(np.log(0.001), np.log(0.05))))
    frame = assert_round_trip(points, max_error, model="realtime", lattice="beam")
    assert count_curve_points(frame) > 0.97 * np.count_nonzero(points["x"])


@pytest.mark.parametrize("kind", KINDS)
def test_lasers_are_recovered_without_missing_returns_or_fields(kind):
    points = remove_missing_returns(simulate_cloud(kind))
    fit = fit_grid(points[["x", "y", "z"]])
    assert compute_laser_accuracy(points, fit) > 0.99
    assert not fit.is_cached
    assert fit_grid(points, fit.calibration).is_cached


def test_a_raster_is_folded_and_its_order_is_free():
    points = remove_missing_returns(simulate_cloud("mems_raster", point_count=9000))
    points = points[["x", "y", "z"]]
    frame = assert_round_trip(points, model="realtime")
    assert find_curve_parameters(frame)["is_folded"]
    assert count_section_bits(frame, "beam order") < 0.05 * len(points)
    assert len(frame) < 0.5 * len(codec.encode(points, model="realtime", lattice="cartesian"))


@pytest.mark.parametrize("keeps_missing_returns", [True, False])
def test_revolutions_are_predicted_from_each_other(keeps_missing_returns):
    points = simulate_cloud("rotating_array", seed=1, point_count=8000)[["x", "y", "z"]]
    if keeps_missing_returns:
        points[3000:3800] = 0  # a gap of more than half a revolution
    else:
        points = remove_missing_returns(points)
    frame = assert_round_trip(points, model="realtime", lattice="beam")
    assert find_curve_parameters(frame)["is_periodic"]
    assert count_curve_points(frame) > 0.99 * np.count_nonzero(points["x"])


def test_interleaved_packets_are_separated():
    points = remove_missing_returns(interleave_packets(simulate_cloud("multi_line")))
    fit = fit_grid(points)
    assert fit.calibration.is_interleaved
    assert compute_laser_accuracy(points, fit) > 0.97
    assert count_curve_points(assert_round_trip(points, model="realtime")) > 0.98 * len(points)


def test_transformed_missing_returns_give_the_origin():
    offset = 1.2, -0.3, 1.2
    points = translate_points(simulate_cloud("multi_line"), offset)
    np.testing.assert_allclose(fit_grid(points).calibration.origin, offset, atol=1e-3)
    assert count_curve_points(assert_round_trip(points, model="realtime")) > 0.98 * len(points)


def test_mid360_in_a_vehicle_frame_keeps_its_four_lasers(real_data):
    points = files.read_cloud(real_data / "train/livox_mid360_driving/030.pcd").points
    fit = fit_grid(translate_points(remove_missing_returns(points), offset := (-2.0, 1.0, 0.8)))
    np.testing.assert_allclose(fit.calibration.origin, offset, atol=0.01)
    assert len(fit.grid.ranges) == 4


def test_parallax_gives_the_origin():
    rng, offset, phases = np.random.default_rng(0), (0.4, -0.1, 0.6), np.arange(4000) * 0.01
    angles = 0.2 * (np.exp(1j * phases) + np.exp(-0.63j * phases))
    directions = np.stack([np.ones(len(phases)), angles.real, angles.imag], axis=1)
    depths = rng.uniform(5, 20, 100).repeat(40) + rng.normal(0, 0.02, len(phases))
    points = create_cloud(directions * depths[:, None] + offset)
    np.testing.assert_allclose(fit_grid(points).calibration.origin, offset, atol=0.02)


@pytest.mark.parametrize(
    "settings", [{"max_error": 0}, {"sharp_within": 2.0}, {"keep_order": False}]
)
def test_other_settings_keep_their_guarantee(settings):
    points = simulate_cloud("rosette")
    frame = codec.encode(points, model="realtime", lattice="beam", **settings)
    assert count_curve_points(frame)
    verify_frame(Cloud(points), frame, codec.decode(frame), EncoderSettings(**settings))


def test_a_calibration_of_another_scanner_is_replaced():
    calibration = fit_grid(simulate_cloud("rotating_array")).calibration
    points = simulate_cloud("multi_line")
    fit = fit_grid(points, calibration)
    assert not fit.is_cached
    assert compute_laser_accuracy(points, fit) == 1


def test_other_clouds_are_rejected():
    points = simulate_cloud("rosette")
    assert fit_grid(np.random.default_rng(0).permutation(points)) is None
    assert fit_grid(points[:100]) is None
    assert fit_grid(create_sweep("ouster", firings=512)) is None
    assert fit_grid(create_sweep("velodyne_flat", firings=512)) is None


@pytest.fixture(scope="module")
def frame():
    return codec.encode(simulate_cloud("multi_line", point_count=1500), model="realtime")


def encode_pieces(*sequences):
    return {"piece_count": len(sequences[0]), "pieces": encode_deltas(*map(np.array, sequences))}


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"laser_ranks": b""}, "laser count must be in 1..64, got 0"),
        ({"laser_ranks": b"\0\0"}, "laser_ranks must be a permutation"),
        ({"piece_count": 0}, "piece_count must be in"),
        ({"piece_count": 1 << 40}, "piece_count must be in"),
        ({"range_step": float("nan")}, "range_step must be between"),
        ({"companding_threshold": -1.0}, "companding_threshold must be finite"),
        ({"origin": bytes(25)}, "length of origin must be in 0..24"),
        ({"origin": np.array([np.inf]).tobytes()}, "origin must be finite"),
        ({"row_pitch": 0}, "row_pitch must be in"),
        ({"column_pitch": 1 << 50}, "column_pitch must be in"),
        (encode_pieces([0], [9]), "piece length must be in 1..1024, got 0"),
        (encode_pieces([1025], [9]), "piece length must be in 1..1024, got 1025"),
        (encode_pieces([9], [31]), "exponent must be in 0..30, got 31"),
        (encode_pieces([1024] * 9, [9] * 9), "at most 24000 cells"),
        (encode_pieces([9], [9], [-1], [0], [0]) | {"is_folded": True}, "row must be in"),
        (encode_pieces([9], [9], [0], [-1], [0]) | {"is_folded": True}, "column must be in"),
        (encode_pieces([9], [9], [0], [0], [2]) | {"is_folded": True}, "is_reversed must be in"),
        (encode_pieces([9], [9], [999], [999], [0]) | {"is_folded": True}, "at most 24000 cells"),
        (encode_pieces([9, 9], [9, 9], [0, 0], [0, 8], [0, 1]) | {"is_folded": True}, "overlap"),
    ],
)
def test_malformed_parameters_are_rejected(frame, replacements, message):
    payload = msgpack.packb(list((find_curve_parameters(frame) | replacements).values()))
    with pytest.raises(ValueError, match=message):
        parse_scan_curve_parameters(payload, 1500)


def test_an_oversized_coefficient_is_rejected(frame):
    entries = find_curve_parameters(frame)
    entries["coefficients"] = b"\0" * 64  # every decision decodes as 1
    with pytest.raises(ValueError, match="coefficient must be within"):
        parse_scan_curve_parameters(msgpack.packb(list(entries.values())), 1500)


def test_a_prefix_gives_a_subset_of_the_points():
    points = simulate_cloud("mems_raster", point_count=9000)[["x", "y", "z"]]
    frame = codec.encode(points, model="realtime")
    coarse_xyz = extract_coordinates(codec.decode(frame[: len(frame) * 2 // 3], partial=True))
    assert 0 < coarse_xyz.shape[1] < len(points)
    distances = np.linalg.norm(
        coarse_xyz[:, ::20, None] - extract_coordinates(points)[:, None], axis=0
    )
    assert np.quantile(distances.min(axis=1), 0.9) < 0.02


def test_corrupt_sections_raise_decode_errors(frame):
    rng, sections = np.random.default_rng(0), parse_container(frame)[0]
    decoder, expected = codec.Decoder(threads=1), codec.decode(frame).tobytes()
    indices = [index for index, item in enumerate(sections) if 3 <= item.section_type <= 6]
    error_count = 0
    for index in rng.choice(indices, 120):
        payload = bytearray(sections[index].payload or b"\0")
        payload[rng.integers(len(payload))] ^= rng.integers(1, 256)
        corrupt = [*sections]
        corrupt[index] = sections[index]._replace(payload=bytes(payload))
        try:
            assert decoder.decode(serialise_container(corrupt, 2)).tobytes() == expected
        except codec.DecodeError:
            error_count += 1
    assert error_count > 90
