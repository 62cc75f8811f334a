"""The estimate of a spinning sensor."""

from dataclasses import dataclass, replace

import numpy as np

from octattention_ros.codec.encoder.lossless_sweep import LosslessSweep
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.range_image_quantisation import (
    build_lossless_partition,
    build_range_image_partition,
)
from octattention_ros.codec.encoder.sensor_estimate import OCTREE_COST, SensorEstimate
from octattention_ros.codec.partition import ReferenceFrame, find_partition
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.sensors.spinning.estimator import (
    FIT_TOLERANCE,
    apply_calibration,
    fit_sensor_model,
)
from octattention_ros.sensors.spinning.grid_assignment import SensorFit

# An exact fit is within both limits, or within the first with a nearly full row.
_MAX_EXACT_FIT_COST, _MAX_EXACT_CELLS_PER_POINT, _MIN_FULL_ROW_FRACTION = 0.5, 1.4, 0.85


def _compute_tolerance(sweep: SourceSweep) -> float:
    return min(FIT_TOLERANCE, sweep.settings.max_error / 8)


@dataclass(frozen=True, eq=False)
class SpinningEstimate(SensorEstimate):
    min_format_version = 1
    cells_per_leaf = 1.8

    sensor_fit: SensorFit

    @classmethod
    def fit(
        cls, sweep: SourceSweep, previous: "SpinningEstimate | None"
    ) -> "SpinningEstimate | None":
        calibration = previous.sensor_fit.calibration if previous else None
        fit = fit_sensor_model(
            sweep.cloud.points, sweep.xyz, sweep.valid_mask, _compute_tolerance(sweep), calibration
        )
        return cls(fit, is_cached=fit.is_cached) if fit else None

    @classmethod
    def fit_from_origin(
        cls, sweep: SourceSweep, trajectory: np.ndarray
    ) -> "SpinningEstimate | None":
        (origin, drift), tolerance = trajectory, _compute_tolerance(sweep)
        xyz = sweep.xyz - origin[:, None]
        fit = fit_sensor_model(sweep.cloud.points, xyz, sweep.valid_mask, tolerance, None, drift)
        if not fit:
            return None
        model, calibration = fit.sensor_model, fit.calibration
        offset = np.zeros_like(model.pose)
        offset[0, :3] = origin
        return cls(
            fit._replace(
                sensor_model=model._replace(pose=model.pose + offset),
                calibration=calibration._replace(pose=calibration.pose + offset),
            )
        )

    def track(self, sweep: SourceSweep) -> "SpinningEstimate | None":
        return self._apply_calibration(sweep, refits=False)

    def refit(self, sweep: SourceSweep) -> "SpinningEstimate | None":
        return self._apply_calibration(sweep, refits=True)

    def _apply_calibration(self, sweep: SourceSweep, refits: bool) -> "SpinningEstimate | None":
        tolerance, calibration = _compute_tolerance(sweep), self.sensor_fit.calibration
        fit = apply_calibration(
            sweep.cloud.points, sweep.xyz, sweep.valid_mask, tolerance, calibration, refits
        )
        return replace(self, sensor_fit=fit, is_cached=True) if fit else None

    def build_partitions(
        self, sweep: SourceSweep, reference: ReferenceFrame | None
    ) -> list[SensorPartition]:
        if isinstance(sweep, LosslessSweep):
            partition = build_lossless_partition(self.sensor_fit, sweep.xyz, sweep.valid_mask)
            return [partition] if partition else []
        source = find_partition(reference.partitions, RangeImagePartition) if reference else None
        partition = build_range_image_partition(
            self.sensor_fit,
            sweep.xyz,
            sweep.valid_mask,
            sweep.points.dtype,
            sweep.error_bound,
            source.range_step if source else 0.0,
        )
        return [partition] if partition else []

    @property
    def is_exact(self) -> bool:
        """Whether the fit has negligible residuals and no surplus columns."""
        has_point = self.sensor_fit.grid.point_indices >= 0
        is_dense = has_point.size <= _MAX_EXACT_CELLS_PER_POINT * np.count_nonzero(has_point)
        has_full_row = has_point.mean(axis=1).max() >= _MIN_FULL_ROW_FRACTION
        has_low_cost = self.sensor_fit.calibration.fit_cost_bits < _MAX_EXACT_FIT_COST
        return bool((is_dense or has_full_row) and has_low_cost)

    def estimate_cost(self, sweep: SourceSweep) -> float:
        point_indices, calibration = self.sensor_fit.grid.point_indices, self.sensor_fit.calibration
        point_count = max(int(np.count_nonzero(point_indices >= 0)), 1)
        fraction = min(point_count / sweep.valid_count, 1)
        cell_cost = calibration.fit_cost_bits + point_indices.size / point_count
        return fraction * cell_cost + (1 - fraction) * OCTREE_COST

    @property
    def is_optimal(self) -> bool:
        """A cloud that is no longer scrambled may fit an ordered calibration better."""
        return self.is_exact and not self.sensor_fit.calibration.is_unordered

    def confirm(self) -> "SpinningEstimate":
        """Only a stream's first search is repeated."""
        calibration = self.sensor_fit.calibration._replace(is_provisional=False)
        return replace(self, sensor_fit=self.sensor_fit._replace(calibration=calibration))
