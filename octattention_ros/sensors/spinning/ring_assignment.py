"""Step 3 of the fit: assign each return to a ring (a laser), and score that assignment."""

from typing import Literal, NamedTuple

import numpy as np

from octattention_ros.cloud import gather_coordinates, get_field_names
from octattention_ros.codec.range_image.sensor_model import MAX_ROW_COUNT, TAU
from octattention_ros.jit import jit_kernel
from octattention_ros.sensors.spinning.azimuth_fit import (
    CellIndices,
    compute_azimuths_near,
    unwrap_azimuths,
)
from octattention_ros.sensors.spinning.cone_fit import fit_cones
from octattention_ros.sensors.spinning.firing_major import (
    cluster_rings_by_elevation,
    estimate_azimuth_offsets,
    estimate_return_offsets,
)
from octattention_ros.sensors.spinning.initial_pose import (
    compute_elevation_spread,
    find_return_pairs,
    fit_pair_elevations,
)
from octattention_ros.sensors.spinning.pose_refinement import (
    compute_radii,
    interpolate_near_times,
    refine_pose,
    transform_to_sensor_frame,
)
from octattention_ros.sensors.spinning.ring_major import (
    MAX_AZIMUTH_REVERSAL,
    CumulativeAzimuth,
    accumulate_azimuths,
    compute_seam_mask,
    refine_ring_boundaries,
)
from octattention_ros.sensors.spinning.robust_statistics import (
    compute_fit_cost,
    estimate_quantile,
    subsample_indices,
)
from octattention_ros.sensors.spinning.tracking_state import TrackingState

ACCEPTABLE_FIT_COST = 0.15  # bits per point: a search stops below this cost
MAX_FIT_COORDINATE = 1e7  # metres
_SAMPLE_SIZE = 4000


class RingSource(NamedTuple):
    """How ring indices are derived.

    - "period": from the point index, with `parameter` points per ring or per firing.
    - "field": from the field named `parameter`.
    - "geometry": from azimuth wraps if ring-major, else from elevations and return pairs.
    - "elevation": from elevations alone, for points in any order.
    """

    kind: Literal["period", "field", "geometry", "elevation"]
    parameter: str | int = 0


class CalibrationState(NamedTuple):
    """The sensor properties that the encoder caches from one sweep to the next."""

    ring_source: RingSource
    is_ring_major: bool  # whether the cloud lists one ring after another
    pose: np.ndarray
    is_seam_opposite: bool = False  # whether the sweep starts 180° from each ring's first point
    is_unordered: bool = False  # whether firings must be recovered from azimuths alone
    laser_offsets: np.ndarray | None = None  # (2, rings) offsets of an unordered cloud
    azimuth_offset_affects_time: bool | None = None
    offsets: np.ndarray | None = None  # (2, rows)
    column_count: int = 0  # the number of columns that `offsets` produced
    fit_cost_bits: float = 0.0
    is_provisional: bool = False  # from one search with a poor result; the next sweep searches too
    ring_start_azimuth: float = 0.0  # at which the rings of a flat ring-major cloud start
    has_leading_fragment: bool = False  # whether row 0 holds only returns before that azimuth
    is_refitted: bool = False  # whether a later sweep has had a complete fit since the search
    tracking_state: TrackingState | None = None

    @property
    def is_moving(self) -> bool:
        return bool(self.pose[1:].any())

    @property
    def speed(self) -> float:
        """Metres per revolution."""
        return float(np.linalg.norm(self.pose[1, :3]))

    def get_time_offsets(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the (n,) azimuth offsets of the sorted `rows`, if they do not affect the time."""
        if self.offsets is None or self.azimuth_offset_affects_time is not False:
            return None
        return self.offsets[0, rows] if self.offsets.shape[1] == rows[-1] + 1 else None


class RingAssignment(NamedTuple):
    """The ring and azimuth of each return under one calibration."""

    calibration: CalibrationState
    ring_indices: np.ndarray  # (returns,)
    unwrapped_azimuths: np.ndarray  # (returns,) azimuths, unwrapped in time
    column_indices: np.ndarray | None  # (returns,) columns, where the cloud's shape gives them
    azimuth_offsets: np.ndarray | None = None  # (returns,) subtracted to get firing times

    def compute_times(self, azimuths: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
        """Convert the `azimuths` of the returns `indices` (default: all) to firing times."""
        if self.azimuth_offsets is not None:
            azimuths = azimuths - (
                self.azimuth_offsets if indices is None else self.azimuth_offsets[indices]
            )
        unwrapped = self.unwrapped_azimuths
        if self.calibration.is_ring_major:  # a miscounted revolution must not move time 0
            first, last = estimate_quantile(unwrapped, 0.01), estimate_quantile(unwrapped, 0.99)
        else:
            first, last = unwrapped.min(), unwrapped.max()
        return (azimuths - (first + last) / 2) * (1 / TAU)


def _estimate_rings_from_elevations(sensor_xyz: np.ndarray) -> np.ndarray | None:
    """Cluster elevations into (n,) ring indices, with the noise level of the return pairs."""
    pairs = find_return_pairs(sensor_xyz)
    pair_xyz = sensor_xyz[:, pairs.point_indices]
    radial_offset = fit_pair_elevations(pairs, pair_xyz).radial_offset
    return cluster_rings_by_elevation(
        sensor_xyz, radial_offset, compute_elevation_spread(pairs, pair_xyz)
    )


@jit_kernel
def _divide_indices(indices: np.ndarray, period: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 quotients and remainders of the ascending `indices` by `period`."""
    quotients, remainders = np.empty(len(indices), np.int32), np.empty(len(indices), np.int32)
    quotient = multiple = 0
    for position in range(len(indices)):
        while indices[position] >= multiple + period:
            quotient, multiple = quotient + 1, multiple + period
        quotients[position], remainders[position] = quotient, indices[position] - multiple
    return quotients, remainders


class SweepReturns:
    """The usable returns of one sweep, and a fixed sample of them for the iterative fits."""

    def __init__(
        self, points: np.ndarray, xyz: np.ndarray, usable_mask: np.ndarray, tolerance: float
    ) -> None:
        self.points, self.tolerance = points, tolerance
        self.point_indices = np.flatnonzero(usable_mask)
        self.xyz = (
            xyz
            if len(self.point_indices) == len(usable_mask)
            else gather_coordinates(xyz, self.point_indices)
        )
        self.sample_indices = subsample_indices(len(self.point_indices), _SAMPLE_SIZE)

    def compute_periodic_cells(self, calibration: CalibrationState) -> CellIndices:
        """Return the cells for a `calibration` whose ring source is a period."""
        period = int(calibration.ring_source.parameter)
        period_indices, phases = _divide_indices(self.point_indices, period)
        period_count = -(-self.points.size // period)
        if calibration.is_ring_major:
            return CellIndices(period_indices, phases, (period_count, period))
        return CellIndices(phases, period_indices, (period, period_count))

    def get_ring_field(self, calibration: CalibrationState) -> np.ndarray | None:
        """Return the cloud's (n,) ring field, if `calibration` names one and it is a scalar."""
        kind, name = calibration.ring_source
        if kind != "field" or name not in get_field_names(self.points.dtype):
            return None
        values = self.points.reshape(-1)[str(name)]
        return values if values.ndim == 1 else None

    def assign_rings(self, calibration: CalibrationState) -> RingAssignment | None:
        """Assign rings by `calibration.ring_source`; return None if it does not apply."""
        if not np.abs(calibration.pose).max() < MAX_FIT_COORDINATE:
            return None
        kind, rings, columns = calibration.ring_source.kind, None, None
        stationary_pose = calibration.pose * [[1], [0], [0]]
        sensor_xyz = transform_to_sensor_frame(
            stationary_pose, self.xyz, np.zeros(len(self.point_indices))
        )
        if kind == "period":
            rings, columns, _ = self.compute_periodic_cells(calibration)
        elif kind == "field":
            if (ring_field := self.get_ring_field(calibration)) is None:
                return None
            values = ring_field[self.point_indices].astype(float)
            if not np.ptp(values) < 1 << 16:
                return None
            rings = (values - values.min()).astype(np.int32)
            rings = (np.cumsum(np.bincount(rings) > 0, dtype=np.int32) - 1)[rings]

        if columns is not None or not calibration.is_ring_major:
            azimuths = unwrap_azimuths(
                sensor_xyz, np.arange(sensor_xyz.shape[1]) if columns is None else columns
            )
            assignment = RingAssignment(calibration, self.point_indices, azimuths, columns)
            # A deskewed return has the time of its firing, whatever its laser's azimuth offset.
            needs_offsets = (
                calibration.is_moving
                and not calibration.azimuth_offset_affects_time
                and not calibration.is_ring_major
                and not calibration.is_unordered
            )
            sensor_azimuths = self.to_sensor_frame(assignment)[1] if needs_offsets else azimuths
            if kind == "elevation":
                rings = cluster_rings_by_elevation(sensor_xyz, 0.0, 0.0)
            elif rings is None:
                if needs_offsets:
                    offsets = estimate_return_offsets(sensor_azimuths)
                    assignment = assignment._replace(azimuth_offsets=offsets)
                rings = _estimate_rings_from_elevations(self.to_sensor_frame(assignment)[0])
            if rings is None or rings.max() >= MAX_ROW_COUNT:
                return None
            if needs_offsets:
                offsets = estimate_azimuth_offsets(rings, sensor_azimuths)
                assignment = assignment._replace(azimuth_offsets=offsets)
            return assignment._replace(ring_indices=rings)

        cumulative_azimuth = accumulate_azimuths(sensor_xyz, calibration.speed)
        if rings is None:
            rings = cumulative_azimuth.compute_ring_indices()
        else:
            rings = np.cumsum(np.diff(rings, prepend=rings[0]) != 0, dtype=np.int32)
        if rings[-1] >= MAX_ROW_COUNT:
            return None
        calibration = calibration._replace(
            ring_start_azimuth=cumulative_azimuth.start_azimuth,
            has_leading_fragment=bool(
                rings[-1] > 0 and cumulative_azimuth.angles[0] % TAU > TAU - MAX_AZIMUTH_REVERSAL
            ),
        )
        return self._assign_ring_major(calibration, rings, cumulative_azimuth)

    def _assign_ring_major(
        self,
        calibration: CalibrationState,
        rings: np.ndarray,
        cumulative_azimuth: CumulativeAzimuth,
    ) -> RingAssignment:
        """Refine the boundaries of the (n,) ring-major `rings` and unwrap azimuths at the seam."""

        def create_assignment(
            rings: np.ndarray, seam_costs: np.ndarray | None = None
        ) -> RingAssignment:
            ring_angles = cumulative_azimuth.compute_ring_angles(rings)
            if calibration.is_seam_opposite:
                ring_angles = ring_angles - TAU * compute_seam_mask(rings, ring_angles, seam_costs)
            azimuths = cumulative_azimuth.start_azimuth + cumulative_azimuth.direction * ring_angles
            return RingAssignment(
                calibration, rings, azimuths, None, calibration.get_time_offsets(rings)
            )

        assignment = create_assignment(rings)
        if calibration.is_moving:
            assignment = self.fit_pose(assignment, 2)
            calibration = assignment.calibration
        cones = fit_cones(
            rings[self.sample_indices],
            rings[-1] + 1,
            self.to_sensor_frame(assignment, self.sample_indices)[0],
        )[0]

        def get_sensor_xyz(indices: np.ndarray, candidate_rings: np.ndarray) -> np.ndarray:
            # Opposite the seam, the end of one ring and the start of the next are simultaneous.
            revolutions = (rings[indices] - candidate_rings) * (not calibration.is_seam_opposite)
            shifts = cumulative_azimuth.direction * TAU * revolutions
            return self.to_sensor_frame(assignment, indices, shifts)[0]

        if calibration.ring_source.kind == "geometry":
            rings = refine_ring_boundaries(rings, cones, get_sensor_xyz)
        if not (calibration.is_moving and calibration.is_seam_opposite):
            return create_assignment(rings)
        # After deskewing, the two ends of a ring overlap in azimuth. Use the distance to the cone
        # at each end's time to decide which end a return belongs to.
        seam_indices = np.flatnonzero(
            np.abs(assignment.compute_times(assignment.unwrapped_azimuths))
            > 0.5 - 2 * MAX_AZIMUTH_REVERSAL / TAU
        )
        xyz = self.xyz.take(seam_indices, axis=1)
        times = assignment.compute_times(
            self.to_sensor_frame(assignment, seam_indices)[1], seam_indices
        )
        end_times = [cumulative_azimuth.direction * end_time for end_time in (0.5, -0.5)]
        early_distances, late_distances = (
            cones.compute_distances(
                rings[seam_indices],
                transform_to_sensor_frame(calibration.pose, xyz, candidate_times),
            )
            for candidate_times in (end_time + (times % 1 - 0.5) for end_time in end_times)
        )
        seam_costs = np.zeros(len(rings))
        seam_costs[seam_indices] = (early_distances - late_distances).clip(
            -0.01, 0.01
        ) - 1e-4 * cumulative_azimuth.direction * np.sign(times)
        return create_assignment(rings, seam_costs)

    def to_sensor_frame(
        self,
        assignment: RingAssignment,
        indices: np.ndarray | None = None,
        azimuth_shifts: np.ndarray | float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sensor-frame coordinates and azimuths of the returns `indices` (default: all).

        For a moving sensor, time and azimuth depend on each other and are found by fixed-point
        iteration, from the assignment's azimuths plus the `azimuth_shifts` of `indices`.
        """
        xyz, azimuths, pose = self.xyz, assignment.unwrapped_azimuths, assignment.calibration.pose
        if indices is not None:
            xyz, azimuths = xyz.take(indices, axis=1), azimuths[indices] + azimuth_shifts
        sensor_xyz = xyz
        for _ in range(3 if assignment.calibration.is_moving else int(pose.any())):
            sensor_xyz = transform_to_sensor_frame(
                pose, xyz, assignment.compute_times(azimuths, indices)
            )
            azimuths = compute_azimuths_near(sensor_xyz, azimuths)
        calibration = assignment.calibration
        if indices is None and calibration.is_moving and not calibration.is_ring_major:
            times, inverse_radii = assignment.compute_times(azimuths), 1 / compute_radii(sensor_xyz)
            if (new_times := interpolate_near_times(pose, times, inverse_radii)) is not None:
                sensor_xyz = transform_to_sensor_frame(pose, xyz, new_times)
                azimuths = compute_azimuths_near(sensor_xyz, azimuths + TAU * (new_times - times))
        return sensor_xyz, azimuths

    def evaluate_fit_cost(self, assignment: RingAssignment) -> RingAssignment:
        """Return `assignment` with `fit_cost_bits` set from the cone residuals of the sample."""
        sensor_xyz = self.to_sensor_frame(assignment, self.sample_indices)[0]
        residuals = fit_cones(
            assignment.ring_indices[self.sample_indices],
            assignment.ring_indices.max() + 1,
            sensor_xyz,
        )[1].values
        fit_cost_bits = compute_fit_cost(residuals, self.tolerance)
        return assignment._replace(
            calibration=assignment.calibration._replace(fit_cost_bits=fit_cost_bits)
        )

    def fit_pose(self, assignment: RingAssignment, term_count: int) -> RingAssignment:
        """Refine the first `term_count` pose terms to minimise cone residuals; update the cost."""
        sample_indices = self.sample_indices[::2]
        rings = assignment.ring_indices[sample_indices]
        ring_count = assignment.ring_indices.max() + 1
        # The times depend on the motion, so a first estimate of the motion is iterated.
        for _ in range(1 if assignment.calibration.is_moving else term_count):
            pose = refine_pose(
                assignment.calibration.pose,
                self.xyz.take(sample_indices, axis=1),
                assignment.compute_times(
                    self.to_sensor_frame(assignment, sample_indices)[1], sample_indices
                ),
                term_count,
                lambda sensor_xyz: [fit_cones(rings, ring_count, sensor_xyz)[1]],
                10,
            )
            assignment = assignment._replace(calibration=assignment.calibration._replace(pose=pose))
        return self.evaluate_fit_cost(assignment)
