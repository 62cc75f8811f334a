"""Merged clouds as Autoware makes them, and the bounds on a stream's searches."""

import numpy as np
import pytest
import recordings
from scipy.spatial.transform import Rotation
from support import create_cloud

from octattention_ros import codec
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.sensors.merged.segmentation import find_sensor_spans
from octattention_ros.sensors.spinning import estimator


def create_mounted_xyz(seed, position, pitch=0.0, speed=9.0, layout="rings"):
    """Return the (n, 3) points of a sweep, deskewed and in the vehicle's frame."""
    sweep = recordings.create_sweep(seed, beams=12, firings=500)
    rotation = Rotation.from_euler("yz", [pitch, seed])
    sweep = recordings.deskew_sweep(sweep, rotation.inv().apply([speed, 0, 0]), np.zeros(3))
    return rotation.apply(extract_coordinates(recordings.apply_layout(sweep, layout)).T) + position


@pytest.fixture(scope="module")
def parts():
    """The first two sensors are 0.25 m apart, which is less than deskewing moves them."""
    mounts = ([2.0, 0.8, 1.0], 0.0), ([2.2, 0.8, 0.85], 0.6), ([0.0, -0.5, 2.0], 0.0)
    return [create_mounted_xyz(seed, *mount) for seed, mount in enumerate(mounts)]


@pytest.fixture
def searches(monkeypatch):
    """The list to which each search for a spinning sensor appends its number of returns."""
    counts, fit_by_search = [], estimator._fit_by_search

    def record_search(sweep, *args):
        counts.append(len(sweep.point_indices))
        return fit_by_search(sweep, *args)

    monkeypatch.setattr(estimator, "_fit_by_search", record_search)
    return counts


def test_deskewed_ring_major_sensors_have_one_span_each(parts):
    xyz = np.vstack(parts).T.copy()
    spans = find_sensor_spans(xyz, compute_valid_mask(xyz))
    assert [span.stop - span.start for span in spans] == list(map(len, parts))


def test_stream_searches_each_sensor_once(parts, searches):
    parts = [parts[0], parts[2], parts[1]]
    encoder, points = codec.Encoder(model="realtime"), create_cloud(np.vstack(parts))
    frames = [encoder.encode(points) for _ in range(3)]
    assert sorted(searches) == sorted(map(len, parts))
    segments = codec.info(frames[2]).layout.sensor_segments
    assert [len(segment.indices) for segment in segments] == list(map(len, parts))
    assert len(frames[2]) < 1.05 * len(frames[0])
    verify_reconstruction(points, codec.decode(frames[2]), 0.02)


def test_changed_sensors_are_searched_one_in_each_sweep(searches):
    def create_merged_cloud(pitch):
        mounts = ([2.0, 0.8, 1.0], pitch), ([2.0, -0.8, 1.0], pitch), ([0.0, 0.0, 2.0], 0.0)
        xyz = [
            create_mounted_xyz(seed, *mount, 0.0, "firings") for seed, mount in enumerate(mounts)
        ]
        return create_cloud(np.vstack(xyz))

    encoder, points = codec.Encoder(model="realtime"), create_merged_cloud(0.0)
    for _ in range(9):
        encoder.encode(points)
    points, search_counts = create_merged_cloud(0.3), []
    for _ in range(3):
        searches.clear()
        frame = encoder.encode(points)
        search_counts.append(len(searches))
    assert search_counts == [1, 1, 0]
    assert len(frame) < 1.05 * len(codec.encode(points, model="realtime"))


def test_searches_of_a_stream_without_a_sensor_become_rarer(searches):
    encoder = codec.Encoder(model="realtime", lattice="beam")
    points = create_cloud(np.random.default_rng(0).normal(0, 5, (600, 3)))
    for _ in range(33):
        encoder.encode(points)
    assert len(searches) == 7  # the first sweep, and 1, 2, 4, 8, 16 and 32 sweeps later


@pytest.mark.parametrize("modification", ["deskew_sweep", "add_second_returns"])
def test_ring_major_cloud_costs_about_as_much_as_in_firing_order(modification):
    sweep = getattr(recordings, modification)(recordings.create_sweep(1, beams=16, lead=0.08))
    ring_major_size, firing_major_size = (
        len(codec.encode(recordings.apply_layout(sweep, layout), model="realtime", fields="x,y,z"))
        for layout in ("rings", "firings_with_ring")
    )
    assert ring_major_size < 1.2 * firing_major_size
