"""The transformations that drivers and data sets apply to a spinning sensor's sweep."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from octattention_ros.introsort import compute_introsort_order
from octattention_ros.simulate.layouts import DriverLayout, apply_driver_layout
from octattention_ros.simulate.scene import generate_street
from octattention_ros.simulate.sensors import SimulatedSensor, simulate_sweep

RING_FIELDS = "intensity:f4@12 ring:u2@16 time:f4@18"
LAYOUTS = {
    "image": DriverLayout(RING_FIELDS, 22, ring_major=True, organised=True, no_return=np.nan),
    "image_by_firing": DriverLayout(RING_FIELDS, 22, organised=True, no_return=np.nan),
    "firings_with_zeros": DriverLayout("intensity:f4@12", 16, no_return=0),
    "firings": DriverLayout("intensity:f4@12", 16),
    "firings_with_ring": DriverLayout(RING_FIELDS, 22),
    "rings": DriverLayout("intensity:f4@12", 16, ring_major=True),
    "rings_with_ring": DriverLayout(RING_FIELDS, 22, ring_major=True),
}


def create_sweep(seed, beams=24, firings=700, speed=0.0, lead=0.05):
    """Simulate a sensor with uneven elevations, interleaved firing order and laser offsets.

    `speed` is in m/s, and `lead` is the largest azimuth offset in radians.
    """
    rng = np.random.default_rng(seed)
    elevation_degrees = np.linspace(-25, 8, beams) + rng.uniform(-0.3, 0.3, beams)
    elevation_degrees = elevation_degrees[
        np.argsort(np.arange(beams) % rng.integers(1, 3), kind="stable")
    ]
    azimuth = rng.uniform(0, 6) + rng.choice([-1, 1]) * np.arange(firings) * (2 * np.pi / firings)
    azimuth, elevation = np.meshgrid(azimuth, np.radians(elevation_degrees))
    max_offsets = [[[lead]], [[0.02]], [[0.02]]]
    offsets = rng.uniform(-1, 1, (3, beams, 1)) * max_offsets
    azimuth_offset, horizontal_offset, vertical_offset = offsets
    origins = np.broadcast_arrays(
        -horizontal_offset * np.sin(azimuth), horizontal_offset * np.cos(azimuth), vertical_offset
    )
    sensor = SimulatedSensor(
        elevation, azimuth + azimuth_offset, np.stack(origins, -1), np.zeros((beams, 1))
    )
    return simulate_sweep(generate_street(rng), sensor, rng, speed=speed)


def _select_cells(sweep, index):
    def index_attributes(instance, *names):
        return replace(instance, **{name: getattr(instance, name)[index] for name in names})

    sensor = index_attributes(sweep.sensor, "elevation", "azimuth", "origins")
    return replace(index_attributes(sweep, "xyz", "ranges", "intensity", "seconds"), sensor=sensor)


def crop_azimuth(sweep):
    return _select_cells(sweep, np.s_[:, : sweep.ranges.shape[1] * 2 // 5])


def stagger_rows(sweep):
    beams, firings = sweep.ranges.shape
    rows = np.arange(beams)[:, None]
    return _select_cells(sweep, (rows, (np.arange(firings) + 6 * (rows % 4)) % firings))


def add_second_returns(sweep):
    """Duplicate each row, with a second return 2 m farther on one ray in six."""
    rng, dual_sweep = (
        np.random.default_rng(0),
        _select_cells(sweep, np.arange(2 * len(sweep.ranges)) // 2),
    )
    extra_ranges = np.where(rng.random(sweep.ranges.shape) < 1 / 6, 2.0, np.nan)
    dual_sweep.ranges[1::2] += extra_ranges
    dual_sweep.xyz[1::2] += sweep.sensor.directions * extra_ranges[..., None]
    return dual_sweep


def to_vehicle_frame(sweep):
    rotated_xyz = Rotation.from_euler("xyz", [0.03, -0.2, 1.0]).apply(sweep.xyz.reshape(-1, 3))
    return replace(sweep, xyz=rotated_xyz.reshape(sweep.xyz.shape) + np.array([1.2, -0.3, 1.9]))


def deskew_sweep(sweep, velocity=(9.0, 0.2, 0.1), spin=(0.02, -0.03, 0.3)):
    """Transform to the sensor's pose at the end of the sweep; units are m/s and rad/s."""
    seconds = (sweep.seconds - sweep.seconds.max()).reshape(-1, 1)
    rotated_xyz = Rotation.from_rotvec(seconds * spin).apply(sweep.xyz.reshape(-1, 3))
    return replace(sweep, xyz=(rotated_xyz + seconds * velocity).reshape(sweep.xyz.shape))


def add_zero_ranges(sweep):
    """Represent a missing return as range 0, so that a later transform moves it too."""
    return replace(sweep, xyz=np.nan_to_num(sweep.xyz), ranges=np.nan_to_num(sweep.ranges))


def apply_layout(sweep, layout):
    return apply_driver_layout(sweep, LAYOUTS[layout])


def sort_unstably(points):
    """Shuffle blocks of 11 points locally, as an unstable sort by packet timestamp does."""
    block_indices = np.arange(len(points)) // 11
    keys = (
        block_indices
        + np.random.default_rng(0).uniform(0, 12, block_indices[-1] + 1)[block_indices]
    )
    return points[np.argsort(keys, kind="stable")]


def sort_by_packet(points, packet_indices):
    """Return `points` after `std::sort` of libstdc++ by their ascending `packet_indices`."""
    return points[compute_introsort_order(np.unique(packet_indices, return_counts=True)[1])]
