"""Attribute coding: lossless or within a tolerance, at the expected bit rates."""

import numpy as np
import pytest
import recordings
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_round_trip, count_section_bits, create_cloud, create_sweep

from octattention_ros import codec
from octattention_ros.cloud import extract_coordinates
from octattention_ros.codec.verification import VerificationError, verify_reconstruction
from octattention_ros.settings import EncoderSettings, RelativeTolerance

RNG = np.random.default_rng(0)
XYZ = extract_coordinates(create_sweep("velodyne_flat", 16, 128)).T
SCALAR_TYPES = ["?", "i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8"]


@pytest.mark.parametrize(
    ("driver", "field", "max_bits_per_point"),
    [
        ("ouster", "ring", 0.05),
        ("ouster", "t", 0.3),
        ("ouster", "range", 5.6),  # millimetres within a step of 40
        ("ouster", "ambient", 2),  # correlated with intensity
        ("hesai", "timestamp", 0.3),
        ("velodyne_flat", "time", 1.5),
        ("nebula", "azimuth", 1.5),
        ("nebula", "elevation", 0.2),
        ("nebula", "distance", 4.6),
    ],
)
def test_geometry_derived_attribute_has_low_bit_rate(driver, field, max_bits_per_point):
    points = create_sweep(driver, 32, 512)
    assert (
        count_section_bits(assert_round_trip(points), f"field {field}")
        < max_bits_per_point * points.size
    )


def test_timestamps_of_destaggered_image_have_low_bit_rate():
    points = recordings.apply_layout(recordings.stagger_rows(recordings.create_sweep(0)), "image")
    assert count_section_bits(assert_round_trip(points), "field time") < 1.5 * points.size


@pytest.mark.parametrize("dtype", ["u1", "u8", "f4", "f8", ("u2", 3), ("f4", 33)])
def test_random_attribute_has_little_overhead(dtype):
    noise = np.frombuffer(RNG.bytes(len(XYZ) * np.dtype(dtype).itemsize), dtype)
    assert (
        count_section_bits(assert_round_trip(create_cloud(XYZ, noise=noise)), "field")
        < 8.3 * noise.nbytes
    )


def test_decimal_floats_with_exceptions_cost_about_as_much_as_integers():
    counts = RNG.integers(0, 8, len(XYZ))
    floats = (counts / 100).astype("f4")
    floats[[5, 50, 500]] = np.nan, -0.0, 0.123456
    data = assert_round_trip(create_cloud(XYZ, integers=counts, floats=floats[::-1]))
    assert count_section_bits(data, "field floats") < 1.3 * count_section_bits(
        data, "field integers"
    )


@st.composite
def draw_field_values(draw):
    """Draw smooth, periodic or noisy values of any type, some replaced by random bit patterns."""
    dtype, rng = (
        np.dtype(draw(st.sampled_from(SCALAR_TYPES))),
        np.random.default_rng(draw(st.integers(0, 999))),
    )
    shape = len(XYZ), *draw(st.sampled_from([(), (), (2,)]))
    steps = np.arange(np.prod(shape)).reshape(shape)
    base = draw(st.sampled_from([steps, steps // 50, steps % 16, rng.normal(0, 30, shape).round()]))
    scale, offset = (
        draw(st.sampled_from([0, 0.01, 1, 1e5, 1e15])),
        draw(st.sampled_from([0, -7, 1.7e18])),
    )
    with np.errstate(all="ignore"):
        values = (base * scale + offset).astype(dtype)
    if dtype.kind != "b":
        is_random = rng.random(shape) < draw(st.sampled_from([0, 0.002, 0.5]))
        values[is_random] = np.frombuffer(rng.bytes(is_random.sum() * dtype.itemsize), dtype)
    return values


@settings(max_examples=120)
@given(
    draw_field_values(),
    draw_field_values(),
    st.sampled_from([0, 0, 1e-9, 0.4, 2, 1e6, 1e300]),
    st.sampled_from(["beam", "cartesian"]),
)
def test_arbitrary_attribute_is_lossless_or_within_tolerance(first, second, tolerance, lattice):
    encoder = codec.Encoder(field_tolerance={"a": tolerance}, lattice=lattice)
    # The second sweep is coded with the cached modes of the first.
    for values in (first, np.resize(second.ravel().view(np.uint8), first.nbytes).view(first.dtype)):
        points = create_cloud(XYZ, a=values.reshape(first.shape), rgb=second)
        verify_reconstruction(points, codec.decode(encoder.encode(points)), 0.02, {"a": tolerance})


def test_field_tolerance_reduces_size_of_named_fields():
    points = create_sweep("ouster", 32, 512)
    lossless_data, lossy_data = (
        codec.encode(points),
        codec.encode(points, field_tolerance="intensity=4, range=25"),
    )
    verify_reconstruction(points, codec.decode(lossy_data), 0.02, {"intensity": 4, "range": 25})
    for label in ("field intensity", "field range"):
        assert count_section_bits(lossy_data, label) < 0.6 * count_section_bits(
            lossless_data, label
        )
    with pytest.raises(
        VerificationError, match="'intensity' changed by more than its tolerance of 1"
    ):
        verify_reconstruction(points, codec.decode(lossy_data), 0.02, {"intensity": 1, "range": 25})


def test_packed_colour_tolerance_applies_per_byte():
    points = create_sweep("zed", 32, 512)
    decoded = codec.decode(codec.encode(points, field_tolerance="rgb=3"))
    original_bytes, decoded_bytes = (
        cloud["rgb"].copy().view(np.uint8).astype(int) for cloud in (points, decoded)
    )
    assert 0 < np.abs(decoded_bytes - original_bytes).max() <= 3


@settings(max_examples=50)
@given(draw_field_values(), st.sampled_from([1e-9, 0.5, 5, 100, 1e6]))
def test_arbitrary_attribute_is_within_relative_tolerance(values, percent):
    points = create_cloud(XYZ, a=values)
    decoded = codec.decode(codec.encode(points, field_tolerance=f"a={percent}%", lattice="beam"))
    verify_reconstruction(points, decoded, 0.02, {"a": RelativeTolerance(percent)})


@pytest.mark.parametrize("model", ["realtime", "best_format1"])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_relative_tolerance_reduces_size_and_keeps_zeros(model, dtype):
    rng = np.random.default_rng(0)
    values = rng.lognormal(6, 0.5, len(XYZ)) * (rng.random(len(XYZ)) < 0.9)
    points = create_cloud(XYZ, intensity=values.astype(dtype))
    lossless, lossy = (
        codec.encode(points, model=model, field_tolerance=tolerance)
        for tolerance in (None, {"intensity": "5%"})
    )
    assert count_section_bits(lossy, "field") < 0.6 * count_section_bits(lossless, "field")
    decoded = codec.decode(lossy)
    errors = np.abs(decoded["intensity"].astype(float) - points["intensity"])
    assert (errors <= 0.05 * points["intensity"]).all()
    with pytest.raises(VerificationError, match=r"its tolerance of 2%"):
        verify_reconstruction(points, decoded, 0.02, {"intensity": RelativeTolerance(2)})


def test_relative_tolerance_has_canonical_text():
    parsed = EncoderSettings(field_tolerance="intensity = 5 %, t=1e-6, ring=0%")
    assert parsed.field_tolerance == "intensity=5.0%,t=1e-06,ring=0.0"
    assert parsed.tolerances == {"intensity": RelativeTolerance(5), "t": 1e-6, "ring": 0}
    for text in ("a=%", "a=-1%", "a=5%%", "a=nan%"):
        with pytest.raises(ValueError, match="field_tolerance must be"):
            EncoderSettings(field_tolerance=text)
