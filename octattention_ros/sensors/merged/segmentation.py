"""Cuts a merged cloud where the origin of its rays changes."""

import itertools
from typing import NamedTuple

import numpy as np

from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.merged.boundaries import find_breaks, select_boundary
from octattention_ros.sensors.merged.ray_sampling import (
    MIN_MISS_DISTANCE,
    Rays,
    estimate_origin,
    refine_trajectory,
    sample_rays,
    score_origins,
    score_trajectory,
)
from octattention_ros.sensors.merged.rotation import estimate_scaled_axis, score_axis

MIN_SEGMENT_SIZE = 2048  # valid points
_MAX_POINT_COUNT = 1 << 21  # valid points; a larger cloud is a map
_RUN_SPACING, _MIN_RUN_SPACING = 64, 8  # points
_MAX_RUN_COUNT, _MAX_TRACKING_RUN_COUNT, _MAX_BOUNDARY_RUN_COUNT = 2048, 1024, 128
_MAX_BLOCK_COUNT, _MIN_BLOCK_RUN_COUNT = 64, 24  # each block gives one candidate origin
_SWITCH_COST = 30.0  # log-likelihood, at `_RUN_SPACING`
_MAX_BOUNDARY_LOSS = 40.0  # log-likelihood by which the runs may favour another break
_MAX_ENCLOSED_FRACTION = 0.2  # of a sensor's runs, that may seem to have another origin
_NO_ORIGIN_SCORE = -1.7  # of a run whose rays do not converge, as in a shuffled segment
_MIN_RELIABLE_SCORE = 0.5  # mean over a span's runs; a noisy sweep's false spans are all below 0
_MAX_COORDINATE = 1e4  # metres from the cloud's median
_WINDOW_SIZE = 3072  # points on each side of a switch, in which its exact index is searched
_TRAJECTORY_PHASES = np.linspace(-0.5, 0.5, 5)  # at which a run may see its sensor
_MISS_DISTANCES = [MIN_MISS_DISTANCE * factor for factor in (8, 4, 2, 1, 1)]
# Two spans are one sensor if a joint trajectory loses at most this, per run of the smaller span.
_MAX_JOINT_LOSS, _MAX_JOINT_LOSS_RATIO = 0.7, 0.15  # the ratio is to that span's mean score


class SensorSpan(NamedTuple):
    """The points of one sensor."""

    start: int  # index into the cloud of its first valid point
    stop: int  # one more than that of its last
    trajectory: np.ndarray  # (3, 3) its origin, the drift that deskewing causes, its scaled axis
    is_reliable: bool  # whether its rays converge on `trajectory`
    label: int  # the index of its trajectory among those that were given or found


class _RunSpan(NamedTuple):
    runs: slice
    trajectory: np.ndarray
    scores: np.ndarray  # (runs,)
    is_reliable: bool


def find_sensor_spans(
    xyz: np.ndarray, valid_mask: np.ndarray, trajectories: np.ndarray | None = None
) -> list[SensorSpan]:
    """Return the spans of the (3, n) `xyz`, or [] unless it has several sensors.

    With the (k, 3, 3) `trajectories` of the previous sweep, no others are searched for.
    """
    point_indices = np.flatnonzero(valid_mask)
    if not 2 * MIN_SEGMENT_SIZE <= len(point_indices) <= _MAX_POINT_COUNT:
        return []
    centre = np.median(xyz[:, point_indices[:: len(point_indices) // 256]], axis=1)
    points, shift = _centre_points(xyz, point_indices, centre), np.outer([1, 0, 0], centre)
    max_run_count = _MAX_RUN_COUNT if trajectories is None else _MAX_TRACKING_RUN_COUNT
    spacing = min(max(_RUN_SPACING, len(point_indices) // max_run_count), MIN_SEGMENT_SIZE // 4)
    rays = sample_rays(points, np.arange(0, len(point_indices), spacing))
    labeller = _RunLabeller(rays, spacing)

    if trajectories is None:
        if labeller.has_single_origin(-centre):
            return []
        breaks = find_breaks(points, range(len(point_indices)))
        candidates = labeller.search_trajectories(breaks)
        scores = labeller.score_trajectories(candidates)
    else:  # the breaks are needed only where the origin changes
        scores = labeller.score_trajectories(candidates := trajectories - shift)
        if not (windows := _list_windows(labeller.label_runs(scores, None)[0], spacing)):
            return []
        breaks = np.concatenate([find_breaks(points, window) for window in windows])
    run_bounds, labels = labeller.label_runs(scores, breaks)
    if len(labels) < 2:
        return []

    run_spans = [
        labeller.fit_span(slice(*pair), candidates[label], _MISS_DISTANCES[-2:])
        for pair, label in zip(itertools.pairwise(run_bounds), labels, strict=True)
    ]
    bounds, windows = [0], _list_windows(run_bounds, spacing)
    pairs = zip(windows, itertools.pairwise(run_spans), itertools.pairwise(labels), strict=True)
    for window, (earlier, later), label_pair in pairs:
        nearby_breaks = breaks[(breaks >= window.start) & (breaks < window.stop)]
        nearby_breaks = _filter_breaks(nearby_breaks, scores[:, label_pair], 0, spacing)
        if len(nearby_breaks) > 1:  # again, with closer runs
            first, last = nearby_breaks[[0, -1]]
            step = max((last - first) // _MAX_BOUNDARY_RUN_COUNT, _MIN_RUN_SPACING)
            close_runs = _RunLabeller(sample_rays(points, np.arange(first, last, step)), step)
            close_scores = close_runs.score_trajectories(
                np.array([earlier.trajectory, later.trajectory])
            )
            nearby_breaks = _filter_breaks(nearby_breaks, close_scores, first, step)
        origins = np.array([[1, 0.5, 0] @ earlier.trajectory, [1, -0.5, 0] @ later.trajectory])
        bounds.append(select_boundary(points, nearby_breaks, origins))
    bounds.append(len(point_indices))
    spans = [
        SensorSpan(
            int(point_indices[start]),
            int(point_indices[stop - 1]) + 1,
            span.trajectory + shift,
            span.is_reliable,
            label,
        )
        for (start, stop), span, label in zip(
            itertools.pairwise(bounds), run_spans, labels, strict=True
        )
    ]
    return spans if any(span.is_reliable for span in spans) else []


def _filter_breaks(breaks: np.ndarray, scores: np.ndarray, start: int, spacing: int) -> np.ndarray:
    """Return the likely `breaks`, given the (runs, 2) `scores` of the earlier and later sensor.

    The runs start at the point index `start`, and then every `spacing` points.
    """
    gains = np.cumsum(np.append(0, scores[:, 0] - scores[:, 1]))[-((start - breaks) // spacing)]
    return breaks[gains >= gains.max() - _MAX_BOUNDARY_LOSS]


def _list_windows(run_bounds: list[int], spacing: int) -> list[range]:
    """Return the point indices around each inner bound, at most to the middle of either span."""
    bounds = [run * spacing for run in run_bounds]
    middles = [(start + stop) // 2 for start, stop in itertools.pairwise(bounds)]
    return [
        range(max(bound - _WINDOW_SIZE, start), min(bound + _WINDOW_SIZE, stop))
        for bound, (start, stop) in zip(bounds[1:-1], itertools.pairwise(middles), strict=True)
    ]


@jit_kernel
def _centre_points(xyz: np.ndarray, point_indices: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the (3, n) float32 offsets of the points `point_indices` from `centre`, clipped."""
    points = np.empty((3, len(point_indices)), np.float32)
    for axis in range(3):
        for position, index in enumerate(point_indices):
            offset = xyz[axis, np.uint64(index)] - centre[axis]
            points[axis, position] = min(max(offset, -_MAX_COORDINATE), _MAX_COORDINATE)
    return points


class _RunLabeller(NamedTuple):
    """Assigns an origin to each run of `rays`. The runs start every `spacing` points."""

    rays: Rays
    spacing: int

    def has_single_origin(self, origin: np.ndarray) -> bool:
        """Return whether the runs converge on the (3,) `origin` throughout the cloud."""
        scores = score_origins(self.rays, origin[None])[:, 0]
        sums = np.cumsum(np.append(0, scores))
        window_size = MIN_SEGMENT_SIZE // self.spacing
        return bool((sums[window_size:] - sums[:-window_size]).min() > 0)

    def search_trajectories(self, breaks: np.ndarray) -> np.ndarray:
        """Return (k, 3, 3) trajectories: from blocks of runs, then from the spans of those."""
        run_count = self.rays.points.shape[1]
        block_count = min(_MAX_BLOCK_COUNT, run_count // _MIN_BLOCK_RUN_COUNT)
        bounds = np.linspace(0, run_count, block_count + 1).astype(int).tolist()
        origins, scores = np.empty((0, 3)), np.empty((run_count, 0))
        for _ in range(2):
            blocks = [self.rays.select_runs(slice(*pair)) for pair in itertools.pairwise(bounds)]
            new_origins = np.array(list(map(estimate_origin, blocks)))
            new_scores = score_origins(self.rays, new_origins)
            for column, (block, origin) in enumerate(zip(blocks, new_origins, strict=True)):
                new_scores[:, column] += score_axis(
                    self.rays, origin, estimate_scaled_axis(block, origin)
                )
            origins, scores = np.vstack([new_origins, origins]), np.hstack([new_scores, scores])
            bounds, labels = self.label_runs(scores, breaks)
            origins, scores = origins[labels], scores[:, labels]
        spans: list[_RunSpan] = []
        for pair, origin in zip(itertools.pairwise(bounds), origins, strict=True):
            span = self.fit_span(slice(*pair), np.array([origin, np.zeros(3)]), _MISS_DISTANCES)
            while spans and (joint_span := self._join_spans(spans[-1], span)):
                span = joint_span
                spans.pop()
            spans.append(span)
        return np.array([span.trajectory for span in spans])

    def fit_span(self, runs: slice, initial: np.ndarray, miss_distances: list[float]) -> _RunSpan:
        """Return the span of `runs`, with a trajectory refined from `initial`."""
        rays = self.rays.select_runs(runs)
        trajectory = refine_trajectory(rays, initial[:2], miss_distances)
        scores, axis = score_trajectory(rays, trajectory), estimate_scaled_axis(rays, trajectory[0])
        return _RunSpan(
            runs,
            np.vstack([trajectory, axis]),
            scores + score_axis(rays, trajectory[0], axis),
            bool(scores.mean() >= _MIN_RELIABLE_SCORE),
        )

    def _join_spans(self, earlier: _RunSpan, later: _RunSpan) -> _RunSpan | None:
        """Return two adjacent spans as one, or None unless one trajectory explains both."""
        initial = max(earlier, later, key=lambda span: span.scores.sum()).trajectory * [
            [1],
            [0],
            [0],
        ]
        joint = self.fit_span(slice(earlier.runs.start, later.runs.stop), initial, _MISS_DISTANCES)
        scores = min(earlier.scores, later.scores, key=len)
        max_loss = _MAX_JOINT_LOSS * len(scores) + _MAX_JOINT_LOSS_RATIO * max(scores.sum(), 0)
        losses = np.append(earlier.scores, later.scores) - joint.scores
        span_losses = np.add.reduceat(losses, [0, len(earlier.scores)])
        return joint if span_losses.clip(0).sum() <= max_loss else None

    def score_trajectories(self, trajectories: np.ndarray) -> np.ndarray:
        """Return the (runs, k) scores of the best position on each of the k `trajectories`."""
        origins = trajectories[:, 0] + _TRAJECTORY_PHASES[:, None, None] * trajectories[:, 1]
        scores = score_origins(self.rays, origins.reshape(-1, 3))
        axis_scores = [score_axis(self.rays, origin, axis) for origin, _, axis in trajectories]
        return scores.reshape(-1, *origins.shape[:2]).max(axis=1) + np.transpose(axis_scores)

    def label_runs(
        self, scores: np.ndarray, breaks: np.ndarray | None
    ) -> tuple[list[int], list[int]]:
        """Return the bounds of the spans of runs, and for each a column of the (runs, k) `scores`.

        A span starts next to one of the point indices `breaks`, or anywhere if that is None.
        One that fits no column gets the index of its own position.
        """
        column_count = scores.shape[1]
        switch_costs = np.full(len(scores) + 1, np.inf)
        allowed_runs = slice(None) if breaks is None else -(-breaks // self.spacing)
        switch_costs[allowed_runs] = _SWITCH_COST * _RUN_SPACING / self.spacing
        scores = np.column_stack([scores, np.full(len(scores), _NO_ORIGIN_SCORE)])
        path = _find_best_path(scores, switch_costs)
        starts = np.flatnonzero(np.diff(path, prepend=-1)).tolist()
        bounds: list[int] = []
        labels: list[int] = []
        for start, stop in itertools.pairwise([*starts, len(path)]):
            if labels[-1:] == [path[start]] or (stop - start) * self.spacing < MIN_SEGMENT_SIZE:
                continue
            is_resumed = labels[-2:-1] == [path[start]]  # but a sensor's points are consecutive
            if is_resumed and start - bounds[-1] < _MAX_ENCLOSED_FRACTION * (stop - bounds[-2]):
                del bounds[-1], labels[-1]
            else:
                bounds.append(start if bounds else 0)
                labels.append(int(path[start]))
        labels = [
            label if label < column_count else min(position, column_count - 1)
            for position, label in enumerate(labels)
        ]
        return [*(bounds or [0]), len(path)], labels or [0]


@jit_kernel
def _find_best_path(scores: np.ndarray, switch_costs: np.ndarray) -> np.ndarray:
    """The Viterbi algorithm: return the column of each row of `scores`."""
    row_count, column_count = scores.shape
    totals, sources = np.zeros(column_count), np.empty(scores.shape, np.int64)
    for row in range(row_count):
        best_column = totals.argmax()
        switch_total = totals[best_column] - switch_costs[row]
        for column in range(column_count):
            sources[row, column] = column if totals[column] >= switch_total else best_column
            totals[column] = max(totals[column], switch_total) + scores[row, column]
    path, column = np.empty(row_count, np.int64), int(totals.argmax())
    for row in range(row_count - 1, -1, -1):
        path[row], column = column, sources[row, column]
    return path
