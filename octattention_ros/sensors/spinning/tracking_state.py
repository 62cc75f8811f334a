"""What the steady-state path caches from a complete fit: the calibration and the row layout."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.range_image.sensor_model import TAU, PointGrid, SpinningSensorModel
from octattention_ros.sensors.spinning.cone_fit import RingCones
from octattention_ros.sensors.spinning.firing_major import MAX_ECHO_COUNT
from octattention_ros.sensors.spinning.ring_major import drop_echo_steps
from octattention_ros.sensors.spinning.robust_statistics import estimate_quantile

_MIN_AZIMUTH_STEP = TAU / 16384


class RowLayout(NamedTuple):
    """The rings and rows of a sensor. Rings are numbered in the order of their rows."""

    ring_rows: np.ndarray  # (rings, MAX_ECHO_COUNT) int32 row of each echo, or -1
    ring_values: np.ndarray  # (rings,) values of the ring field; empty without one
    column_count: int
    azimuth_step: float  # between returns of one ring; negative for clockwise rotation

    @property
    def direction(self) -> float:
        """1 for anticlockwise rotation, else -1."""
        return 1.0 if self.azimuth_step > 0 else -1.0


class TrackingState(NamedTuple):
    layout: RowLayout
    cones: RingCones  # of each row
    offsets: np.ndarray  # (2, rows)
    complete_fit_cost: float  # bits per point, of the last complete fit
    row_fit_cost: float  # bits per point, when `cones` and `offsets` were last fitted


def create_tracking_state(
    sensor_model: SpinningSensorModel,
    grid: PointGrid,
    row_rings: np.ndarray,
    ring_field: np.ndarray | None,
    fit_cost_bits: float,
) -> TrackingState:
    """Return the state for the sweeps after a complete fit.

    `row_rings` (rows,) holds each row's ring index, and `ring_field` (n,) the cloud's ring field.
    """
    has_point = grid.point_indices >= 0
    row_sizes = np.count_nonzero(has_point, axis=1)
    rows_by_ring: dict[int, list[int]] = {}
    for row in np.argsort(-row_sizes, kind="stable").tolist():  # first echoes are the most frequent
        rows_by_ring.setdefault(int(row_rings[row]), []).append(row)
    ring_rows = np.array(
        sorted((rows + [-1] * MAX_ECHO_COUNT)[:MAX_ECHO_COUNT] for rows in rows_by_ring.values()),
        np.int32,
    )
    ring_values = np.empty(0)
    if ring_field is not None:
        ring_values = ring_field[grid.point_indices.max(axis=1)[ring_rows[:, 0]]].astype(float)

    azimuths = sensor_model.azimuth
    direction = 1.0 if azimuths[-1] >= azimuths[0] else -1.0
    steps = np.abs(np.diff(azimuths[has_point[row_sizes.argmax()]]))
    step = max(estimate_quantile(drop_echo_steps(steps), 0.4), _MIN_AZIMUTH_STEP)
    return TrackingState(
        RowLayout(ring_rows, ring_values, len(azimuths), direction * step),
        RingCones(sensor_model.vertical_offset, np.tan(sensor_model.elevation)),
        np.array([sensor_model.azimuth_offset, sensor_model.horizontal_offset]),
        fit_cost_bits,
        fit_cost_bits,
    )
