"""No earlier cloud makes later frames much larger, or needs much more work, than a new encoder."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import recordings
from degenerate_clouds import generate_degenerate_cloud
from support import (
    assert_round_trip,
    create_cloud,
    create_stationary_sweeps,
    create_sweep,
    find_keyframe_indices,
)

from octattention_ros import codec, simulate
from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates
from octattention_ros.codec.encoder import channel_mode_decision, geometry_mode_decision
from octattention_ros.codec.encoder.frame_encoding import EncodedFrame
from octattention_ros.codec.encoder.motion_estimation import MotionEstimator
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.codec.verification import verify_frame
from octattention_ros.evaluation.baselines import ALL_FIELDS
from octattention_ros.evaluation.comparison import CODEC_NAME
from octattention_ros.evaluation.tables import BenchmarkDataset, build_codec_table
from octattention_ros.sensors.spinning.estimator import FIT_TOLERANCE, fit_sensor_model
from octattention_ros.sensors.spinning.hypothesis_search import HypothesisSearch
from octattention_ros.sensors.spinning.pose_refinement import IDENTITY_POSE, Residuals, refine_pose


@pytest.fixture
def encode_and_count(monkeypatch):
    """Return a function that gives a frame and the counts of the expensive steps behind it."""
    calls = []

    def count_calls(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: calls.append(label) or function(*args, **kwargs)
        )

    count_calls(HypothesisSearch, "search_ordered", "searches")
    count_calls(geometry_mode_decision, "encode_frame", "passes")
    count_calls(EncodedFrame, "encode_keyframe", "intra trials")
    count_calls(channel_mode_decision, "_measure_sample", "attribute trials")
    count_calls(MotionEstimator, "estimate_pose", "registrations")

    def encode(encoder, points):
        calls.clear()
        return encoder.encode(points), Counter(calls)

    return encode


def generate_sweeps(driver, count, seed=0):
    return list(itertools.islice(simulate.drive(driver, 16, 512, seed), count))


def add_noise(points, rng):
    points = points.copy()
    for axis in "xyz":
        points[axis] += rng.normal(0, 0.1, points.shape)
    return points


def replace_intensity(points, generate_values):
    points = points.copy()
    points["intensity"] = generate_values(points["intensity"].ravel()).reshape(points.shape)
    return points


def mask_points(points, rng):
    points = points.copy()
    points["x"][rng.random(points.shape) < rng.uniform(0.3, 0.9)] = np.nan
    return points


DISTORTIONS = {
    "empty": lambda points, rng: points[:0],
    "no fields": lambda points, rng: np.zeros(0, []),
    "start": lambda points, rng: points[: int(len(points) * rng.uniform(0.02, 0.8))],
    "end": lambda points, rng: points[int(len(points) * rng.uniform(0.2, 0.98)) :],
    "strided": lambda points, rng: points[:: rng.integers(2, 12)],
    "masked": mask_points,
    "noisy": add_noise,
    "shuffled": lambda points, rng: rng.permutation(points.ravel()).reshape(points.shape),
    "scrambled": lambda points, _: recordings.sort_unstably(points.ravel()).reshape(points.shape),
    "zero intensity": lambda points, rng: replace_intensity(points, np.zeros_like),
    "shuffled intensity": lambda points, rng: replace_intensity(points, rng.permutation),
}


@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize("driver", ["velodyne_flat", "ouster"])
def test_first_cloud_does_not_affect_later_sweeps(driver, distortion, encode_and_count):
    first, *sweeps = generate_sweeps(driver, 4)
    encoder = codec.Encoder()
    encoder.encode(DISTORTIONS[distortion](first, np.random.default_rng(0)))
    for points in sweeps:
        data, counts = encode_and_count(encoder, points)
        assert len(data) <= 1.03 * len(codec.encode(points))
        assert counts["searches"] <= 1
    assert (counts["searches"], counts["passes"]) == (0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_stream_is_no_worse_than_new_encoders(seed, encode_and_count):
    rng = np.random.default_rng(seed)
    driver = ["velodyne_flat", "ouster", "hesai"][seed % 3]
    settings = [{}, {"keep_order": False}, {"keyframe_interval": 5}, {"lattice": "beam"}][seed % 4]
    encoder, decoder = codec.Encoder(**settings), codec.Decoder()
    encoder.is_live = True
    stream_counts, new_counts = Counter(), Counter()
    for points in generate_sweeps(driver, 10, seed):
        if rng.random() < 0.5:
            points = DISTORTIONS[rng.choice(list(DISTORTIONS))](points, rng)
        data, counts = encode_and_count(encoder, points)
        verify_frame(Cloud(points), data, decoder.decode(data), encoder.settings)
        expected_data, expected_counts = encode_and_count(codec.Encoder(**settings), points)
        assert len(data) <= 1.05 * len(expected_data)
        assert counts["searches"] <= 1
        assert counts["passes"] <= expected_counts["passes"] + 1
        stream_counts += counts
        new_counts += expected_counts
    for label in ("searches", "passes", "attribute trials"):
        assert stream_counts[label] <= new_counts[label] + 1


@pytest.mark.parametrize("distortion", ["empty", "no fields", "start", "strided", "shuffled"])
@pytest.mark.parametrize("settings", [{}, {"max_bytes": 3000, "fields": "x,y,z"}], ids=str)
def test_clouds_between_sweeps_have_no_effect(distortion, settings, encode_and_count):
    settings = settings | {"keep_order": "max_bytes" not in settings}
    encoder, undisturbed_encoder = codec.Encoder(**settings), codec.Encoder(**settings)
    for points in generate_sweeps("velodyne_flat", 4):
        assert encode_and_count(encoder, points) == encode_and_count(undisturbed_encoder, points)
        encoder.encode(DISTORTIONS[distortion](points, np.random.default_rng(0)))


@pytest.mark.parametrize("lattice", ["auto", "cartesian"])
@pytest.mark.parametrize("point_count", [0, 600])
def test_small_cloud_is_not_used_as_a_reference(lattice, point_count, encode_and_count):
    first, second, third = create_stationary_sweeps(3, 16, 256)
    encoder = codec.Encoder(keyframe_interval=10, lattice=lattice)
    encoder.encode(first[:point_count])
    data, counts = encode_and_count(encoder, second)
    assert data == codec.encode(second, lattice=lattice)
    assert counts["registrations"] == counts["intra trials"] == 0
    assert find_keyframe_indices([data, encoder.encode(third)]) == [0]


def test_steady_octree_stream_stops_searching(encode_and_count):
    encoder, clouds = codec.Encoder(), np.random.default_rng(0).normal(0, 3, (6, 2000, 3))
    search_counts = [encode_and_count(encoder, xyz)[1]["searches"] for xyz in clouds]
    assert search_counts == [1, 1, 0, 0, 0, 0]


def generate_merged_sweeps(count):
    """Return clouds of two sensors in one array, as a concatenating filter publishes them."""
    front, rear = (generate_sweeps("ouster_xyz", count, seed) for seed in (0, 1))
    for index, points in enumerate(rear):
        points["x"] += 0.5 * index
    return [np.concatenate(pair) for pair in zip(front, rear, strict=True)]


@pytest.mark.parametrize("settings", [{}, {"keep_order": False, "max_error": 0.3}], ids=str)
def test_auto_is_not_much_larger_than_either_geometry_mode(settings):
    encoder = codec.Encoder(**settings)
    for points in [*generate_merged_sweeps(4), create_sweep("ouster")]:
        sizes = [
            len(codec.encode(points, lattice=mode, **settings)) for mode in ("beam", "cartesian")
        ]
        assert len(encoder.encode(points)) <= 1.05 * min(sizes)


def test_bench_measures_each_set_as_one_stream():
    moving_sweeps = (recordings.create_sweep(0, 16, 400, speed) for speed in (9, 9.2, 9.4))
    sweeps = [
        recordings.apply_layout(recordings.deskew_sweep(sweep), "rings") for sweep in moving_sweeps
    ]
    stream_sizes = [len(data) for data in map(codec.Encoder().encode, sweeps)]
    assert sum(stream_sizes) != sum(len(codec.encode(points)) for points in sweeps)
    readers = {str(index): partial(Cloud, points) for index, points in enumerate(sweeps)}
    rows = build_codec_table(BenchmarkDataset("drive", readers, {}, 10.0))
    (row,) = [row for row in rows if (row["codec"], row["keeps"]) == (CODEC_NAME, ALL_FIELDS)]
    assert row["Mbit/s"] == pytest.approx(8e-5 * np.mean(stream_sizes), rel=1e-9)


def test_keyframe_only_encoder_starts_no_motion_estimation_task(monkeypatch):
    task_names, submit = [], ThreadPool.submit
    monkeypatch.setattr(
        ThreadPool,
        "submit",
        lambda self, task, *args: task_names.append(task.__name__) or submit(self, task, *args),
    )
    for keyframe_interval in (1, 2):
        codec.encode(create_sweep(), keyframe_interval=keyframe_interval)
        assert ("select_reference" in task_names) == (keyframe_interval > 1)


@pytest.mark.filterwarnings("error")
def test_sensor_fit_accepts_degenerate_clouds_and_any_calibration():
    calibration, fit_count = None, 0
    for seed in range(30):
        points = generate_degenerate_cloud(np.random.default_rng(seed))
        xyz = extract_coordinates(points)
        if fit := fit_sensor_model(
            points, xyz, compute_valid_mask(xyz), FIT_TOLERANCE, calibration
        ):
            assert all(np.isfinite(values).all() for values in fit.sensor_model)
            calibration, fit_count = fit.calibration, fit_count + 1
    assert fit_count > 5


@pytest.mark.parametrize("weight", [1.0, 1e30])
def test_diverging_or_singular_pose_refinement_returns_a_finite_pose(weight):
    xyz = np.random.default_rng(0).normal(size=(3, 50))
    gradient = np.ones_like(xyz)
    residuals = Residuals(50 * xyz[0], np.full(50, weight), gradient, lambda values: values)
    with np.errstate(all="ignore"):
        result = refine_pose(IDENTITY_POSE, xyz, np.zeros(50), 1, lambda _: [residuals], 100)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", ">i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("limit_name", ["min", "max"])
@pytest.mark.filterwarnings("error")
def test_integer_extremes_as_missing_returns_keep_the_guarantee(dtype, limit_name):
    image, limits = create_sweep("ouster_xyz"), np.iinfo(dtype)
    scale = min(limits.max / 256, 1000)
    xyz = np.nan_to_num(extract_coordinates(image).T) * scale + (limits.min == 0) * 128 * scale
    points = create_cloud(xyz.clip(limits.min, limits.max), dtype).reshape(image.shape)
    points = points.astype([(axis, dtype) for axis in "xyz"])
    for axis in "xyz":
        points[axis][:, :60] = getattr(limits, limit_name)
    for max_error, lattice in itertools.product((0.02, 20), ("auto", "beam")):
        assert_round_trip(points, max_error, lattice=lattice)
