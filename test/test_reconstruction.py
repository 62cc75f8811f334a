"""The reconstruction guarantee, and the functions that verify it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import TESTED_MODELS, assert_round_trip, create_cloud, create_sweep

from octattention_ros import codec, simulate
from octattention_ros.cloud import (
    FieldLayout,
    build_point_dtype,
    compute_valid_mask,
    count_valid_points,
    extract_coordinates,
)
from octattention_ros.codec.verification import (
    VerificationError,
    verify_reconstruction,
    verify_unordered_reconstruction,
)

RNG = np.random.default_rng(0)
GAUSSIAN_XYZ = RNG.normal(0, 3, (3000, 3))


@pytest.mark.parametrize("driver", simulate.DRIVERS)
@pytest.mark.parametrize("model", TESTED_MODELS)
def test_driver_layout_round_trips_at_under_half_size(driver, model):
    points = create_sweep(driver)
    assert len(assert_round_trip(points, model=model)) < points.nbytes / 2


@pytest.mark.parametrize("max_error", [0, 1e-300, 1e-7, 0.001, 0.02, 0.5, 1000, 1e300])
def test_frame_meets_and_reports_max_error(max_error):
    assert codec.info(assert_round_trip(create_sweep(), max_error)).error_reached == max_error


EXTREME_CLOUDS = {
    "empty": create_cloud([]),
    "no rows": create_cloud([]).reshape(0, 5),
    "empty, without fields": np.zeros(0, []),
    "one point": create_cloud([1, 2, 3]),
    "identical": create_cloud([[1, 2, 3]] * 500),
    "all invalid": create_cloud([[np.nan, 1, 2], [0, -0.0, 0], [-np.inf, np.inf, 0]] * 50),
    "near the origin": create_cloud(GAUSSIAN_XYZ / 1000),
    "outliers": create_cloud(
        [*GAUSSIAN_XYZ, [1e30, 0, 0], [0, -3e38, 1], [6e4, 0, 0], [1e-40, 0, 0]]
    ),
    "huge extent": create_cloud(GAUSSIAN_XYZ * 1e6),
    "map, float32": create_cloud(GAUSSIAN_XYZ + np.array([5e5, 5.4e6, 300])),
    "map, float64": create_cloud(GAUSSIAN_XYZ + np.array([5e5, 5.4e6, 300]), "f8"),
    "float16": create_cloud(GAUSSIAN_XYZ * 20, "f2"),
    "int16": create_cloud([*(GAUSSIAN_XYZ * 100), [32767, -32768, 0]], "i2"),
    "int64": create_cloud([[2**62 + 1, 1, 1], [2**53 + 1, 0, 0], [5, 6, 7]], "i8"),
    "solid block": create_cloud(np.indices((20, 20, 20)).reshape(3, -1).T * 0.023),
    "big-endian": create_sweep().astype(create_sweep().dtype.newbyteorder(">")),
    "strided view": create_sweep()[::2, ::-3],
}


@pytest.mark.parametrize("name", EXTREME_CLOUDS)
@pytest.mark.parametrize("model", TESTED_MODELS)
def test_extreme_cloud_round_trips(name, model):
    points = EXTREME_CLOUDS[name]
    assert_round_trip(points, model=model)
    decoded = codec.decode(codec.encode(points, model=model, keep_order=False))
    assert (len(decoded) > 0) == (count_valid_points(points) > 0)
    verify_unordered_reconstruction(points, decoded, 0.02)


@pytest.mark.parametrize(
    ("name", "expected_count"), [("outliers", 3), ("near the origin", 0), ("map, float64", 0)]
)
def test_only_outliers_are_stored_exactly(name, expected_count):
    assert codec.info(codec.encode(EXTREME_CLOUDS[name])).layout.exact_points == expected_count


SCALAR_TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


@st.composite
def draw_cloud(draw):
    """Draw random bytes in a random point layout, with some coordinates in 0..100."""
    byte_order, fields, end_offset = draw(st.sampled_from("<>")), [], 0
    for name in draw(st.permutations(["x", "y", "z", *"abc"[: draw(st.integers(0, 3))]])):
        shape = () if name in "xyz" else draw(st.sampled_from([(), (1,), (3,), (2, 2)]))
        scalar_type = byte_order + draw(st.sampled_from(SCALAR_TYPES))
        fields.append(FieldLayout(name, scalar_type, end_offset + draw(st.integers(0, 3)), shape))
        end_offset = fields[-1].offset + np.dtype((scalar_type, shape)).itemsize
    dtype = build_point_dtype(fields, end_offset + draw(st.integers(0, 5)))
    shape = draw(arrays.array_shapes(max_dims=2, min_side=0, max_side=12))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    points = np.ndarray(shape, dtype, bytearray(rng.bytes(dtype.itemsize * int(np.prod(shape)))))
    is_in_range = rng.random(shape) < draw(st.floats(0, 1))
    for axis in "xyz":
        points[axis][is_in_range] = rng.uniform(0, draw(st.floats(0, 100)), is_in_range.sum())
    return points


@given(draw_cloud(), st.just(0) | st.floats(1e-6, 10), st.sampled_from(TESTED_MODELS))
def test_arbitrary_layout_and_values_round_trip(points, max_error, model):
    assert_round_trip(points, max_error, model=model)


def test_padding_decodes_to_zeros():
    points = create_sweep("ouster_xyz")
    points.view(np.float32)[:, 3::4] = 1
    assert not codec.decode(codec.encode(points)).view(np.uint32)[:, 3::4].any()


def test_encoder_does_not_modify_input():
    points = create_sweep()
    original_bytes = points.tobytes()
    codec.encode(points)
    assert points.tobytes() == original_bytes


@pytest.mark.parametrize("scalar_type", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(0, 3), (500, 3), (500, 6)])
def test_unstructured_array_decodes_to_unstructured_array(scalar_type, shape):
    points = np.asfortranarray(RNG.normal(0, 5, shape).astype(scalar_type))
    decoded = codec.decode(codec.encode(points))
    assert (decoded.dtype, decoded.shape) == (points.dtype, shape)
    assert (np.linalg.norm(decoded[:, :3] - points[:, :3], axis=1) <= 0.02).all()
    assert np.array_equal(decoded[:, 3:], points[:, 3:])


def test_errors_are_unbiased_and_planar_scan_stays_planar():
    points = GAUSSIAN_XYZ * [1, 1, 0]
    errors = codec.decode(codec.encode(points)) - points
    assert np.abs(errors.mean(axis=0)).max() < 0.0005
    assert not errors[:, 2].any()


@pytest.mark.parametrize("fields", ["ring, x,y,z", ["x", "y", "z", "ring"]])
def test_selected_fields_decode_packed(fields):
    points = create_sweep()
    decoded = codec.decode(codec.encode(points, fields=fields))
    assert decoded.dtype == np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4"), ("ring", "u2")])
    verify_reconstruction(points[["x", "y", "z", "ring"]].astype(decoded.dtype), decoded, 0.02)


def test_unordered_octree_keeps_first_point_of_each_cell():
    xyz = [[5, 5, 5], [np.nan] * 3, [1, 1, 1], [5.001, 5, 5], [0, 0, 0], [1, 1, 1], [1e30, 0, 0]]
    decoded = codec.decode(codec.encode(create_cloud(xyz, id=np.arange(7)), keep_order=False))
    assert sorted(decoded["id"]) == [0, 2, 6]
    assert compute_valid_mask(extract_coordinates(decoded)).all()


@pytest.mark.parametrize(
    ("field", "row", "value", "message"),
    [("x", 0, 1.03, "moved"), ("z", 1, 0, "'z'"), ("x", 1, 4, "validity"), ("id", 0, 9, "'id'")],
)
def test_verification_detects_modified_value(field, row, value, message):
    points = create_cloud([[1, 2, 3], [np.nan, 0, 5]], id=np.arange(2))
    modified_points = points.copy()
    modified_points[field][row] = value
    with pytest.raises(VerificationError, match=message):
        verify_reconstruction(points, modified_points, 0.02)


def test_unordered_verification_detects_missing_or_added_point():
    two_points, one_point = create_cloud([[1, 2, 3], [4, 5, 6]]), create_cloud([1, 2, 3])
    for pair in ((two_points, one_point), (one_point, two_points)):
        with pytest.raises(VerificationError, match="moved"):
            verify_unordered_reconstruction(*pair, 0.02)
