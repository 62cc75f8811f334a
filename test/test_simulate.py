import numpy as np
import pytest
from support import create_sweep

from octattention_ros import simulate
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.simulate.scene import BOX, CYLINDER, ELLIPSOID, SOLID_DTYPE, Scene


@pytest.mark.parametrize("shape", [BOX, CYLINDER, ELLIPSOID])
def test_cast_rays_returns_solid_ground_and_infinite_ranges(shape):
    solids = np.array([(shape, (10, 0, 2), (1, 1, 1), 0, 0, 0.5)], SOLID_DTYPE)
    directions = np.array([[1, 0, 0], [0, 0.6, -0.8], [-1, 0, 0]])
    ranges, _ = Scene(solids, np.zeros((1, 4))).cast_rays(
        np.tile([0.0, 0, 2], (3, 1)), directions, np.random.default_rng(0)
    )
    assert ranges == pytest.approx([9, 2.5, np.inf])


def test_drive_is_deterministic_and_changes_position():
    drive = simulate.drive("ouster", 16, 256)
    first, second = next(drive), next(drive)
    assert first.tobytes() == create_sweep().tobytes()
    assert np.abs(first["range"].astype(int) - second["range"]).mean() > 100


def test_driver_layouts_have_expected_shapes_and_invalid_values():
    ouster = create_sweep("ouster")
    velodyne = create_sweep("velodyne")
    hesai = create_sweep("hesai")
    assert (ouster.shape, velodyne.shape, hesai.shape) == ((16, 256), (256, 16), (4096,))
    assert (ouster.itemsize, velodyne.itemsize, hesai.itemsize) == (48, 22, 26)
    is_missing = ~compute_valid_mask(extract_coordinates(hesai))
    assert 0.02 < is_missing.mean() < 0.5
    assert not hesai["x"][is_missing].any()
    assert (
        np.isnan(velodyne["x"]).sum()
        == np.isinf(create_sweep("gazebo")["x"]).sum()
        == is_missing.sum()
    )
    assert len(create_sweep("velodyne_flat")) == (~is_missing).sum()
