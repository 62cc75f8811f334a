"""The sensor fit lets spinning LiDAR sweeps of any layout be coded as range images."""

import numpy as np
import pytest
import recordings
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import LAYOUTS, apply_layout
from support import assert_round_trip, count_section_bits, create_cloud, create_sweep

from octattention_ros import codec
from octattention_ros.cloud import compute_valid_mask, count_valid_points, extract_coordinates
from octattention_ros.codec.range_image.image import create_empty_range_image
from octattention_ros.codec.range_image.permutation import decode_permutation, encode_permutation
from octattention_ros.codec.verification import (
    verify_reconstruction,
    verify_unordered_reconstruction,
)
from octattention_ros.sensors.spinning.estimator import FIT_TOLERANCE, fit_sensor_model
from octattention_ros.sensors.spinning.hypothesis_search import HypothesisSearch
from octattention_ros.sensors.spinning.ring_merging import merge_split_rings

GEOMETRY_SECTIONS = "beam", "cartesian", "exact"


@pytest.fixture(scope="module")
def sweep():
    return recordings.create_sweep(0)


def assert_range_image_coding(points, max_size_ratio):
    """Assert a round trip with geometry and order below `max_size_ratio` of the octree's bits."""
    frame = assert_round_trip(points)
    assert codec.info(frame).layout.beam_points > 0.95 * count_valid_points(points)
    octree_frame = codec.encode(points, lattice="cartesian")
    assert count_section_bits(frame, *GEOMETRY_SECTIONS) < max_size_ratio * count_section_bits(
        octree_frame, *GEOMETRY_SECTIONS
    )
    return frame


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "modification",
    [
        None,
        "crop_azimuth",
        "stagger_rows",
        "add_second_returns",
        "to_vehicle_frame",
        "deskew_sweep",
    ],
)
def test_fit_handles_each_layout_and_modification(sweep, layout, modification):
    modified_sweep = getattr(recordings, modification)(sweep) if modification else sweep
    assert_range_image_coding(apply_layout(modified_sweep, layout), max_size_ratio=0.62)


def test_order_and_ring_field_cost_under_a_tenth_of_a_bit_per_point(sweep):
    points = apply_layout(sweep, "firings_with_ring")
    assert count_section_bits(assert_round_trip(points), "beam order", "field ring") < 0.1 * len(
        points
    )


def test_fit_ignores_incorrect_ring_field(sweep):
    points = apply_layout(sweep, "firings_with_ring")
    points["ring"] //= 2
    assert_range_image_coding(points, max_size_ratio=0.4)


def test_fit_handles_deskewed_zero_range_returns(sweep):
    points = apply_layout(recordings.deskew_sweep(recordings.add_zero_ranges(sweep)), "firings")
    assert_range_image_coding(points, max_size_ratio=0.45)


@pytest.mark.parametrize("layout", ["firings", "firings_with_ring"])
def test_fit_handles_unstably_sorted_cloud(sweep, layout):
    assert_range_image_coding(
        recordings.sort_unstably(apply_layout(sweep, layout)), max_size_ratio=0.4
    )


@settings(max_examples=3)
@given(st.integers(0, 100), st.booleans())
def test_deskewed_cloud_without_rings_costs_about_as_much_as_the_original(seed, has_pose):
    sweep = recordings.create_sweep(seed, 24, 500, speed=9.0)
    deskewed = recordings.deskew_sweep(sweep)
    deskewed = recordings.to_vehicle_frame(deskewed) if has_pose else deskewed
    original_bits, bits = (
        count_section_bits(assert_round_trip(apply_layout(item, "firings")), *GEOMETRY_SECTIONS)
        for item in (sweep, deskewed)
    )
    assert bits < 1.15 * original_bits


def test_parts_of_one_laser_are_merged():
    rng, lasers = np.random.default_rng(0), np.tile(np.arange(8, dtype=np.int32), 300)
    radii = rng.uniform(4, 30, len(lasers))
    z = radii * (0.01 * lasers + rng.normal(0, 2e-4, len(lasers)))
    rings = np.where((lasers == 3) & (radii > 10), np.int32(8), lasers)
    merged = merge_split_rings(rings, radii, z, 0.0)
    assert len(set(zip(lasers, merged, strict=True))) == len(set(merged)) == 8


def test_alternating_laser_sets_give_one_column_for_each_firing(sweep):
    image = apply_layout(sweep, "image_by_firing")
    firings, lasers = np.indices(image.shape)
    image["ring"] = lasers
    has_return = compute_valid_mask(extract_coordinates(image)).reshape(image.shape)
    points = image[has_return & ((lasers % 3 == 0) | (lasers % 3 - 1 == firings % 2))]
    fit = fit_sensor_model(
        points, extract_coordinates(points), np.ones(len(points), bool), FIT_TOLERANCE, None
    )
    assert fit.grid.point_indices.shape[1] <= len(image) + 1
    assert_round_trip(points)


def test_lasers_at_half_firing_rate_reduce_geometry_bits(sweep):
    points = apply_layout(sweep, "image_by_firing")
    complete_bits = count_section_bits(assert_round_trip(points), "beam geometry")
    points["x"][::2, :12] = np.nan
    assert count_section_bits(assert_round_trip(points), "beam geometry") < 0.95 * complete_bits


def test_masked_sector_adds_negligible_bits(sweep):
    def count_geometry_bits(firings):
        image = apply_layout(sweep, "image_by_firing")[firings].ravel()
        return count_section_bits(
            assert_round_trip(image[compute_valid_mask(extract_coordinates(image))]),
            "beam geometry",
        )

    assert count_geometry_bits(np.r_[:200, 600:700]) < 1.05 * (
        count_geometry_bits(np.r_[:200]) + count_geometry_bits(np.r_[600:700])
    )


def test_column_shifts_are_correct_with_many_empty_firings(sweep):
    image = apply_layout(sweep, "image_by_firing")
    points = image[np.r_[:500, 500:700:3]].ravel()
    points = points[compute_valid_mask(extract_coordinates(points))]
    fit = fit_sensor_model(
        points, extract_coordinates(points), np.ones(len(points), bool), FIT_TOLERANCE, None
    )
    shifts = create_empty_range_image(fit.sensor_model, 0.04, np.zeros(24, int)).column_shifts
    assert np.ptp(shifts) == pytest.approx(
        np.ptp(fit.sensor_model.azimuth_offset) / (2 * np.pi / 700), abs=1
    )


def test_outliers_fall_back_to_octree(sweep):
    points = apply_layout(sweep, "rings")
    points["z"][::200] += 500  # exceeds the maximum position residual
    layout = codec.info(assert_round_trip(points)).layout
    assert layout.beam_points > 0.98 * len(points)
    assert layout.cartesian_points > 0


def test_unstructured_cloud_falls_back_to_octree_in_beam_mode():
    points = create_cloud(np.random.default_rng(0).normal(0, 3, (3000, 3)))
    assert codec.info(assert_round_trip(points, lattice="beam")).layout.beam_points == 0


def test_encoder_caches_calibration_until_sensor_changes(monkeypatch):
    searches, search = [], HypothesisSearch.search_ordered
    monkeypatch.setattr(
        HypothesisSearch, "search_ordered", lambda instance: searches.append(1) or search(instance)
    )
    encoder, decoder = codec.Encoder(), codec.Decoder()
    same_sensor_clouds = [create_sweep("velodyne_flat", 32, 512, seed) for seed in range(3)]
    other_sensor_cloud = apply_layout(
        recordings.to_vehicle_frame(recordings.create_sweep(1)), "firings_with_ring"
    )
    search_counts = []
    for points in (*same_sensor_clouds, other_sensor_cloud):
        frame = encoder.encode(points)
        verify_reconstruction(points, decoder.decode(frame), 0.02)
        assert codec.info(frame).layout.beam_points > 0.99 * len(points)
        search_counts.append(len(searches))
    assert search_counts == [1, 1, 1, 2]


@pytest.mark.parametrize("layout", ["rings", "firings_with_ring"])
def test_deskewing_adds_few_bits_to_every_frame(layout):
    encoder = codec.Encoder(fields="x,y,z")
    for sweep_index in range(6):
        sweep = recordings.create_sweep(0, 32, 1000, 9 + sweep_index / 4)
        raw_frame = codec.encode(apply_layout(sweep, layout), fields="x,y,z")
        assert len(
            encoder.encode(apply_layout(recordings.deskew_sweep(sweep), layout))
        ) < 1.08 * len(raw_frame)


def test_deskewing_with_large_azimuth_offsets_adds_few_bits():
    sweep = recordings.create_sweep(0, 32, 1800, lead=0.1)
    raw_frame, deskewed_frame = (
        codec.encode(apply_layout(variant, "firings_with_ring"), fields="x,y,z,ring")
        for variant in (sweep, recordings.deskew_sweep(sweep))
    )
    assert count_section_bits(deskewed_frame, "beam geometry") < 1.02 * count_section_bits(
        raw_frame, "beam geometry"
    )


def test_leading_empty_columns_add_few_parameter_bits(sweep):
    points = apply_layout(sweep, "image")
    complete_bits = count_section_bits(assert_round_trip(points), "beam lattice")
    points["x"][:, :300] = np.nan
    assert count_section_bits(assert_round_trip(points), "beam lattice") < 1.2 * complete_bits


MODIFICATIONS = [
    recordings.add_zero_ranges,
    recordings.add_second_returns,
    recordings.stagger_rows,
    recordings.crop_azimuth,
    recordings.deskew_sweep,
    recordings.to_vehicle_frame,
]


@st.composite
def generate_sweeps(draw):
    sweep = recordings.create_sweep(
        draw(st.integers(0, 999)), draw(st.integers(2, 20)), draw(st.integers(60, 400))
    )
    for modification in MODIFICATIONS:
        sweep = modification(sweep) if draw(st.booleans()) else sweep
    points = apply_layout(sweep, draw(st.sampled_from(list(LAYOUTS))))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    is_perturbed = rng.random(points.shape) < draw(st.sampled_from([0, 0.01, 0.3]))
    points["y"][is_perturbed] += rng.normal(0, 1, is_perturbed.sum()) * draw(
        st.sampled_from([0.01, 5, 1e30, np.nan])
    )
    if draw(st.booleans()):
        dtype = draw(st.sampled_from(["<f8", ">f4"]))
        points = points.astype([(name, dtype) for name in points.dtype.names])
    return recordings.sort_unstably(points.ravel()) if draw(st.integers(0, 4)) == 0 else points


@settings(max_examples=50)
@given(generate_sweeps(), st.sampled_from([1e-5, 0.002, 0.02, 0.02, 0.3, 5]), st.booleans())
def test_error_bound_holds_for_any_sensor_and_layout(points, max_error, keep_order):
    frame = codec.encode(points, max_error=max_error, keep_order=keep_order, lattice="beam")
    verify = verify_reconstruction if keep_order else verify_unordered_reconstruction
    verify(points, codec.decode(frame), max_error)


@given(st.permutations(range(40)))
def test_permutation_round_trips(ranks):
    assert decode_permutation(encode_permutation(np.array(ranks)), len(ranks)).tolist() == ranks
