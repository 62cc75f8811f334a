"""Step 2 of the fit: search for the pose and ring source that put each ring on a cone.

A hypothesis is a `CalibrationState`. Hypotheses are generated in order of computational cost.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from octattention_ros.cloud import get_field_names
from octattention_ros.codec.range_image.sensor_model import MAX_ROW_COUNT, TAU
from octattention_ros.sensors.spinning.azimuth_fit import compute_azimuths_near, unwrap_azimuths
from octattention_ros.sensors.spinning.initial_pose import (
    ReturnPairs,
    compute_elevation_spread,
    estimate_axis,
    estimate_initial_pose,
    find_return_pairs,
    fit_pair_elevations,
)
from octattention_ros.sensors.spinning.pose_refinement import (
    IDENTITY_POSE,
    Residuals,
    compute_radii,
    create_upright_pose,
    refine_pose,
    transform_to_sensor_frame,
)
from octattention_ros.sensors.spinning.ring_assignment import (
    ACCEPTABLE_FIT_COST,
    CalibrationState,
    RingAssignment,
    RingSource,
    SweepReturns,
)
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile, wrap_angles
from octattention_ros.settings import AXES

_MAX_FIT_COST = 4.5  # bits per point
_PAIR_MOTION_ITERATION_COUNT = 3
_MIN_DRIFT = 0.2  # metres: a smaller estimate may be noise
_MAX_POSE_CHANGE = 4.0  # metres
_MAX_UNORDERED_FIT_COST = 1.0  # bits per point: above this, skip the search for unordered firings


class HypothesisSearch:
    """Generates and evaluates calibration hypotheses for one sweep."""

    def __init__(self, sweep: SweepReturns, drift: np.ndarray | None = None) -> None:
        self._sweep, self._drift = sweep, drift
        self._candidate_poses = [IDENTITY_POSE]  # extended by `search_ordered`

    def _select_best_assignment(
        self, hypotheses: Iterable[CalibrationState]
    ) -> RingAssignment | None:
        """Evaluate `hypotheses` until one has an acceptable fit cost; return the best assignment.

        A later hypothesis replaces an earlier one only if its cost is significantly lower.
        """
        best = None
        for calibration in hypotheses:
            if assignment := self._sweep.assign_rings(calibration):
                assignment = self._fit_minimal_pose(assignment)
                if (
                    best is None
                    or assignment.calibration.fit_cost_bits
                    < 0.7 * best.calibration.fit_cost_bits - 0.05
                ):
                    best = assignment
                if best.calibration.fit_cost_bits < ACCEPTABLE_FIT_COST:
                    break
        return best

    def search_unordered(
        self, ordered_assignments: list[RingAssignment]
    ) -> Iterator[RingAssignment]:
        """Yield assignments for a cloud in which sorting has disturbed the firing order.

        `ordered_assignments` is the result of `search_ordered`.
        """
        if any(
            item.calibration.is_ring_major
            and item.calibration.fit_cost_bits < _MAX_UNORDERED_FIT_COST
            for item in ordered_assignments
        ):
            return
        best = next(
            (
                assignment
                for assignment in ordered_assignments
                if assignment.column_indices is None and not assignment.calibration.is_ring_major
            ),
            None,
        )
        if not (best and best.calibration.fit_cost_bits < ACCEPTABLE_FIT_COST):
            best = self._select_best_assignment(
                CalibrationState(ring_source, False, pose)
                for pose in self._candidate_poses
                for ring_source in (*self._find_ring_fields(pose), RingSource("elevation"))
            )
            if not (best and best.calibration.fit_cost_bits < _MAX_UNORDERED_FIT_COST):
                return
            yield best
        yield best._replace(calibration=best.calibration._replace(is_unordered=True))

    def search_ordered(self) -> list[RingAssignment]:
        """Return the plausible assignments for a cloud in ring-major or firing-major order."""
        best = self._select_best_assignment(self._generate_hypotheses())
        assignments = [best] if best else []
        if best and best.column_indices is None and best.calibration.is_ring_major:
            assignments = [
                self._assign_with_seam(best.calibration, is_seam_opposite) or best
                for is_seam_opposite in (False, True)
            ]
        min_cost = min(
            (assignment.calibration.fit_cost_bits for assignment in assignments), default=0
        )
        return [
            assignment
            for assignment in assignments
            if assignment.calibration.fit_cost_bits < min(_MAX_FIT_COST, min_cost + 1)
        ]

    def _assign_with_seam(
        self, calibration: CalibrationState, is_seam_opposite: bool
    ) -> RingAssignment | None:
        """Assign rings with the seam at the start of each ring, or half a revolution from it."""
        assignment = self._sweep.assign_rings(
            calibration._replace(is_seam_opposite=is_seam_opposite)
        )
        assignment = assignment and self._fit_minimal_pose(assignment)
        # refine ring boundaries using the motion
        if assignment and assignment.calibration.is_moving:
            reassignment = self._sweep.assign_rings(assignment.calibration)
            return min(
                assignment,
                self._sweep.fit_pose(reassignment or assignment, 2),
                key=lambda candidate: candidate.calibration.fit_cost_bits,
            )
        return assignment

    def _generate_hypotheses(self) -> Iterator[CalibrationState]:
        """Yield hypotheses for the identity pose, then a stationary pose, then a moving sensor."""
        pairs = find_return_pairs(self._sweep.xyz)
        pair_xyz = self._sweep.xyz[:, pairs.point_indices]
        times = np.zeros(len(pairs.point_indices))
        is_ring_major = pairs.is_ring_major

        def compute_spread(pose: np.ndarray) -> float:
            return compute_elevation_spread(pairs, transform_to_sensor_frame(pose, pair_xyz, times))

        def compute_residuals(sensor_xyz: np.ndarray) -> list[Residuals]:
            return [fit_pair_elevations(pairs, sensor_xyz).residuals]

        def refine_on_pairs(pose: np.ndarray, term_count: int) -> np.ndarray:
            refined_pose = refine_pose(
                pose, pair_xyz, times, term_count, compute_residuals, 12, estimate_height=True
            )
            # Reject divergence: from a distant origin, all pairs have equal elevations.
            return (
                refined_pose
                if np.abs(refined_pose - pose).max() < _MAX_POSE_CHANGE
                else pose.copy()
            )

        def generate_for_pose(pose: np.ndarray) -> Iterator[CalibrationState]:
            sensor_xyz = transform_to_sensor_frame(pose, pair_xyz, times)
            azimuth_steps = np.abs(
                wrap_angles(pairs.compute_differences(np.arctan2(sensor_xyz[1], sensor_xyz[0])))
            )
            # The sensor rotates about this z axis only if azimuth changes more than elevation.
            if compute_spread(pose) < estimate_quantile(azimuth_steps, 0.5) / 2:
                for ring_source in self._generate_ring_sources(pairs):
                    yield CalibrationState(ring_source, is_ring_major, pose)

        def refine_best_start(start_poses: Iterable[np.ndarray]) -> np.ndarray:
            return min((refine_on_pairs(pose, 1) for pose in start_poses), key=compute_spread)

        def list_origin_poses(drift: np.ndarray) -> np.ndarray:
            axis = estimate_axis(pairs, pair_xyz - np.outer(drift, times))
            poses = np.array([IDENTITY_POSE, create_upright_pose(np.zeros(3), axis)])
            poses[:, 1, :3] = drift
            return poses

        if self._drift is None:
            yield from generate_for_pose(IDENTITY_POSE)
            initial_pose = estimate_initial_pose(pairs, pair_xyz)
            # The last is upright, as most sensors are.
            pose = refine_best_start(
                (IDENTITY_POSE, initial_pose, initial_pose * [1, 1, 1, 0, 0, 0])
            )
        else:
            pose = refine_best_start(list_origin_poses(np.zeros(3)))
        self._candidate_poses.append(pose)
        yield from generate_for_pose(pose)
        if not is_ring_major:  # clustering by elevation needs the motion before any cone is fitted
            times = pairs.point_indices / len(self._sweep.point_indices) - 0.5
            if self._drift is not None and np.linalg.norm(self._drift) > _MIN_DRIFT:
                pose = min(
                    pose, refine_best_start(list_origin_poses(self._drift)), key=compute_spread
                )
            pose, sensor_xyz = (
                refine_on_pairs(pose, 2),
                transform_to_sensor_frame(pose, pair_xyz, times),
            )
            azimuths = unwrap_azimuths(sensor_xyz, pairs.point_indices)
            pose[1] /= np.polyfit(times, azimuths / TAU, 1)[0]
            # Missing returns make the index a coarse measure of time; the azimuth is a finer one.
            for _ in range(_PAIR_MOTION_ITERATION_COUNT):
                times = (azimuths - (azimuths.min() + azimuths.max()) / 2) / TAU
                pose = refine_on_pairs(pose, 2)
                sensor_xyz = transform_to_sensor_frame(pose, pair_xyz, times)
                azimuths = compute_azimuths_near(sensor_xyz, azimuths)
            for ring_source in self._generate_ring_sources(pairs):
                yield CalibrationState(ring_source, is_ring_major, pose)

    def _find_ring_fields(self, pose: np.ndarray) -> Iterator[RingSource]:
        """Yield the fields that may be ring indices: each value has one elevation under `pose`."""
        cloud_indices = self._sweep.point_indices[self._sweep.sample_indices]
        sensor_xyz = transform_to_sensor_frame(
            pose, self._sweep.xyz[:, self._sweep.sample_indices], np.zeros(len(cloud_indices))
        )
        elevations = np.arctan2(sensor_xyz[2], compute_radii(sensor_xyz))
        for name in get_field_names(self._sweep.points.dtype):
            values = self._sweep.points.reshape(-1)[name][cloud_indices]
            if (
                name not in AXES
                and values.ndim == 1
                and 1 < np.ptp(values.astype(float)) < MAX_ROW_COUNT
            ):
                sorted_elevations = elevations[np.argsort(values, kind="stable")]
                if (
                    estimate_quantile(np.abs(np.diff(sorted_elevations)), 0.8)
                    < elevations.std() / 20
                ):
                    yield RingSource("field", name)

    def _generate_ring_sources(self, pairs: ReturnPairs) -> Iterator[RingSource]:
        """Yield the ring sources that are consistent with `pairs`, cheapest first."""
        # Indices into the complete cloud, so that lags include invalid points.
        cloud_indices = self._sweep.point_indices[pairs.point_indices]
        lags = pairs.compute_differences(cloud_indices)
        if self._sweep.points.ndim == 2 and min(self._sweep.points.shape) > 1:
            yield RingSource("period", self._sweep.points.shape[1])
        common_lags = np.flatnonzero(np.bincount(lags)[2:] > len(lags) / 8) + 2
        if pairs.lag > 1 and len(common_lags) and np.mean(lags % common_lags[0] == 0) > 0.6:
            yield RingSource("period", int(common_lags[0]))
        for name in get_field_names(self._sweep.points.dtype):
            values = self._sweep.points.reshape(-1)[name][cloud_indices]
            if name not in AXES and values.ndim == 1 and np.ptp(values.astype(float)) > 1:
                earlier, later = pairs.split_values(values)
                if np.mean(earlier == later) > 0.6:
                    yield RingSource("field", name)
        yield RingSource("geometry")

    def _fit_minimal_pose(self, assignment: RingAssignment) -> RingAssignment:
        """Add a stationary pose, then a velocity, where each reduces the fit cost by over 10%."""
        best = self._sweep.evaluate_fit_cost(assignment)
        for term_count in (1, 2):
            if best.calibration.fit_cost_bits > ACCEPTABLE_FIT_COST:
                refined = self._sweep.fit_pose(best, term_count)
                if refined.calibration.fit_cost_bits < 0.9 * best.calibration.fit_cost_bits:
                    best = refined
        return best
