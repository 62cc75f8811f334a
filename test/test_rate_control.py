"""Rate control, cropping, distance-dependent error bounds and partial decoding."""

import math

import numpy as np
import pytest
from scipy.spatial import KDTree
from support import TESTED_MODELS, create_cloud, create_sweep

from octattention_ros import codec, simulate
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.codec.encoder import geometry_mode_decision
from octattention_ros.codec.encoder.frame_encoding import encode_frame
from octattention_ros.codec.verification import verify_frame
from octattention_ros.settings import EncoderSettings

UNORDERED_XYZ_SETTINGS = {"fields": "x,y,z", "keep_order": False}


def encode_and_verify(points, **settings):
    data = codec.encode(points, **settings)
    decoded = codec.decode(data)
    verify_frame(Cloud(points), data, decoded, EncoderSettings(**settings))
    return data, decoded


@pytest.mark.parametrize("lattice", ["auto", "cartesian"])
@pytest.mark.parametrize("byte_budget", [400, 3000, 12_000])
@pytest.mark.parametrize("model", ["fast", "fast_format1"])
def test_frame_nearly_fills_budget_and_reports_error(large_sweep, byte_budget, lattice, model):
    data, _ = encode_and_verify(
        large_sweep, model=model, max_bytes=byte_budget, lattice=lattice, **UNORDERED_XYZ_SETTINGS
    )
    assert 0.75 * byte_budget < len(data) <= byte_budget
    assert codec.info(data).error_reached > 0.02


@pytest.mark.parametrize("max_error", [0, 0.02])
def test_sufficient_budget_does_not_change_frame(max_error):
    unconstrained_data = codec.encode(create_sweep(), max_error=max_error)
    encoder = codec.Encoder(max_error=max_error, max_bytes=len(unconstrained_data))
    assert encoder.encode(create_sweep()) == unconstrained_data


def test_rate_control_mostly_needs_one_pass_per_frame(monkeypatch):
    passes, original_encode_frame = [], encode_frame
    monkeypatch.setattr(
        geometry_mode_decision,
        "encode_frame",
        lambda *args: passes.append(1) or original_encode_frame(*args),
    )
    encoder = codec.Encoder(lattice="cartesian", **UNORDERED_XYZ_SETTINGS)
    pass_counts = []
    for points, byte_budget in zip(simulate.drive(), [4000] * 10 + [2000] * 10, strict=False):
        passes.clear()
        assert 0.85 * byte_budget < len(encoder.encode(points, byte_budget)) <= byte_budget
        pass_counts.append(len(passes))
    assert (
        max(pass_counts[0], pass_counts[10]) <= 5
    )  # these frames search for the error of a new budget
    assert sum(pass_counts[1:10] + pass_counts[11:]) <= 18 + 4


@pytest.mark.parametrize(
    ("settings", "suggestion"),
    [
        ({}, "field ambient takes.*fields=x,y,z"),
        ({"max_bytes": 50, **UNORDERED_XYZ_SETTINGS}, "a larger max_bytes"),
    ],
)
def test_infeasible_budget_error_suggests_settings(settings, suggestion):
    with pytest.raises(ValueError, match=suggestion):
        codec.encode(create_sweep(), **{"max_bytes": 1500} | settings)


@pytest.mark.parametrize("driver", ["ouster", "velodyne_flat"])
@pytest.mark.parametrize("keep_order", [False, True])
def test_error_limit_drops_farthest_points(driver, keep_order):
    points, settings = create_sweep(driver, 32, 512), {"fields": "x,y,z", "keep_order": keep_order}
    data, decoded = encode_and_verify(points, max_bytes=2500, error_limit=0.03, **settings)
    layout, distances = codec.info(data).layout, np.linalg.norm(extract_valid_xyz(points), axis=1)
    assert len(data) <= 2500
    assert layout.max_error == pytest.approx(0.03)
    assert 0 < layout.given_up == np.sum(distances >= layout.reach) < len(distances)
    assert np.linalg.norm(extract_valid_xyz(decoded), axis=1).max() < layout.reach + 0.03


@pytest.mark.parametrize("lattice", ["beam", "cartesian"])
def test_sharp_within_keeps_near_bound_and_reduces_size(large_sweep, lattice):
    data, decoded = encode_and_verify(large_sweep, sharp_within=4, lattice=lattice, fields="x,y,z")
    original_xyz = extract_valid_xyz(large_sweep)
    errors, distances = (
        np.linalg.norm(vectors, axis=1)
        for vectors in (extract_valid_xyz(decoded) - original_xyz, original_xyz)
    )
    assert (errors <= 0.02 * np.maximum(distances / 4, 1)).all()
    assert errors.max() > 0.1
    assert len(data) < 0.85 * len(codec.encode(large_sweep, lattice=lattice, fields="x,y,z"))


@pytest.mark.parametrize(
    ("crop", "expected_indices"),
    [
        ({"min_range": 2}, [1, 2]),
        ({"max_range": 6}, [0, 1]),
        ({"keep_box": "0,-1,-1, 20,1,1"}, [0, 2]),
        ({"remove_box": [-2, -2, -2, 2, 2, 2], "max_range": 6}, [1]),
    ],
)
def test_crop_settings_remove_points(crop, expected_indices):
    points = create_cloud([[1, 0, 0], [0, 5, 0], [9, 0, 0]], index=np.arange(3))
    assert encode_and_verify(points, **crop)[1]["index"].tolist() == expected_indices
    _, image = encode_and_verify(points.reshape(3, 1), **crop)
    assert np.flatnonzero(np.isfinite(image["x"])).tolist() == expected_indices


@pytest.mark.parametrize(
    "settings", [{"lattice": "cartesian"}, {"lattice": "cartesian", "sharp_within": 5.0}, {}]
)
@pytest.mark.parametrize("model", TESTED_MODELS)
def test_each_prefix_meets_its_reported_error_bound(large_sweep, settings, model):
    points = large_sweep[:30_000].copy()
    data, original_xyz = codec.encode(points, model=model, **settings), extract_valid_xyz(points)
    growth = np.maximum(
        np.linalg.norm(original_xyz, axis=1) / settings.get("sharp_within", math.inf), 1
    )
    point_counts = set()
    for end_offset, error in codec.info(data).prefixes[:-1]:
        info, coarse = (
            codec.info(data[: end_offset + 3]),
            codec.decode(data[: end_offset + 3], partial=True),
        )
        assert (info.complete, info.error_reached) == (False, error)
        assert coarse.dtype.names == ("x", "y", "z")
        assert (KDTree(extract_valid_xyz(coarse)).query(original_xyz)[0] <= error * growth).all()
        point_counts.add(len(coarse))
    assert len(point_counts) > 4
    assert error == 0.02
    assert codec.decode(data, partial=True).tobytes() == codec.decode(data).tobytes()


def test_prefix_without_outliers_reports_infinite_error():
    data = codec.encode(np.array([[1, 2, 3], [2, 2, 3], [1e30, 0, 0]]))
    ends, errors = zip(*codec.info(data).prefixes, strict=True)
    assert errors[-3:] == (math.inf, 0.02, 0.02)
    assert codec.decode(data[: ends[-2]], partial=True).shape == (3, 3)
    with pytest.raises(codec.DecodeError, match="truncated"):
        codec.decode(data[:20], partial=True)
