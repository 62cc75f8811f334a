"""While a sensor's cached calibration holds, a sweep needs no fit and its frame is no larger."""

import numpy as np
import pytest
import recordings
from numba.core.dispatcher import Dispatcher
from recordings import LAYOUTS, apply_layout

from octattention_ros import codec
from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates
from octattention_ros.codec.encoder import geometry_mode_decision
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.kernel_warmup import create_warmup_sweep
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.sensors.spinning import (
    cell_tracking,
    estimator,
    motion_tracking,
    ring_tracking,
)
from octattention_ros.sensors.spinning.tracking_warmup import warm_up_tracking_kernels
from octattention_ros.settings import EncoderSettings

TRANSFORMATIONS = {
    "none": lambda sweep, _: sweep,
    "dual returns": lambda sweep, _: recordings.add_second_returns(sweep),
    "vehicle frame": lambda sweep, _: recordings.to_vehicle_frame(sweep),
    "deskewed": lambda sweep, speed: recordings.deskew_sweep(sweep, (speed, 0.2, 0.1)),
}


@pytest.fixture(scope="module")
def sweeps_by_speed():
    return {speed: recordings.create_sweep(0, 16, 500, speed) for speed in (9.0, 9.2, 9.4)}


@pytest.fixture
def complete_fits(monkeypatch):
    """Return a list that gets one entry for each complete fit."""
    calls, fit_grid = [], estimator.fit_grid
    monkeypatch.setattr(estimator, "fit_grid", lambda *args: calls.append(1) or fit_grid(*args))
    return calls


def assert_last_sweep_is_tracked(clouds, complete_fits):
    encoder = codec.Encoder(lattice="beam")
    for points in clouds:
        complete_fits.clear()
        data = encoder.encode(points)
    assert not complete_fits
    verify_reconstruction(points, codec.decode(data), 0.02)
    assert len(data) < 1.04 * len(codec.encode(points, lattice="beam"))


def test_warmup_loads_every_tracking_kernel():
    warm_up_tracking_kernels(create_warmup_sweep())
    for module in (cell_tracking, motion_tracking, ring_tracking):
        for name, kernel in vars(module).items():
            if isinstance(kernel, Dispatcher) and kernel.targetoptions.get("nogil"):
                assert kernel.signatures, name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_each_layout_is_tracked(layout, transformation, sweeps_by_speed, complete_fits):
    transform = TRANSFORMATIONS[transformation]
    clouds = [apply_layout(transform(s, speed), layout) for speed, s in sweeps_by_speed.items()]
    assert_last_sweep_is_tracked(clouds, complete_fits)


def test_scrambled_sweeps_are_tracked(sweeps_by_speed, complete_fits):
    clouds = [apply_layout(sweep, "firings") for sweep in sweeps_by_speed.values()]
    assert_last_sweep_is_tracked(map(recordings.sort_unstably, clouds), complete_fits)


@pytest.mark.parametrize("layout", ["rings", "firings_with_zeros"])
def test_abrupt_change_of_motion_is_tracked(layout, sweeps_by_speed, complete_fits):
    sweeps = [recordings.deskew_sweep(sweep) for sweep in sweeps_by_speed.values()]
    sweeps[-1] = recordings.deskew_sweep(sweeps_by_speed[9.4], (3.0, 0, 0), (0, 0, -0.1))
    assert_last_sweep_is_tracked([apply_layout(sweep, layout) for sweep in sweeps], complete_fits)


@pytest.mark.parametrize("layout", ["image", "rings", "firings", "firings_with_ring"])
def test_another_sensor_is_not_tracked(layout, sweeps_by_speed):
    encoder = codec.Encoder()
    encoder.encode(apply_layout(sweeps_by_speed[9.0], layout))
    points = apply_layout(recordings.create_sweep(1, 16, 500), layout)
    assert len(encoder.encode(points)) < 1.04 * len(codec.encode(points))


def test_settled_stream_has_no_periodic_octree_trial(sweeps_by_speed, monkeypatch):
    monkeypatch.setattr(geometry_mode_decision, "_FRAMES_PER_DECISION", 2)
    encoder, points = codec.Encoder(), apply_layout(sweeps_by_speed[9.0], "image")
    first_size = len(encoder.encode(points))
    monkeypatch.delattr(geometry_mode_decision, "build_octree_partition")
    for _ in range(6):
        assert len(encoder.encode(points)) == pytest.approx(first_size, rel=0.01)


def test_float32_extraction_matches_the_general_one():
    values = np.array([0, -0.0, 1, 1e-45, 3e38, np.inf, -np.inf, np.nan], "f4")
    xyz = np.array(np.meshgrid(values, values, values)).reshape(3, -1)
    cloud = Cloud.from_array(xyz.T)
    sweep = SourceSweep.from_cloud(cloud, EncoderSettings())
    np.testing.assert_array_equal(sweep.xyz, extract_coordinates(cloud.points))
    np.testing.assert_array_equal(sweep.valid_mask, compute_valid_mask(sweep.xyz))
