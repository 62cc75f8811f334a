"""Loads or compiles the kernels of the steady-state path, which no first sweep calls."""

import numpy as np

from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.sensors.spinning.estimator import FIT_TOLERANCE, fit_sensor_model
from octattention_ros.sensors.spinning.ring_assignment import RingSource, SweepReturns
from octattention_ros.sensors.spinning.tracking import track_sensor_model
from octattention_ros.sensors.spinning.zero_range_returns import find_zero_range_returns


@np.errstate(all="ignore")
def warm_up_tracking_kernels(points: np.ndarray) -> None:
    """Track `points`, a (rings, firings) sweep with the field `ring`, as each kind of layout."""
    xyz = extract_coordinates(points)
    valid_mask = compute_valid_mask(xyz)
    fit = fit_sensor_model(points, xyz, valid_mask, FIT_TOLERANCE, None)
    if not (fit and (state := fit.calibration.tracking_state)):
        raise ValueError(f"no sensor model fits the points of shape {points.shape}")
    pose = fit.calibration.pose.copy()
    pose[1, 0] = 0.01
    layout = state.layout._replace(ring_values=np.arange(len(points), dtype=float))
    calibration = fit.calibration._replace(
        pose=pose, azimuth_offset_affects_time=True, tracking_state=state._replace(layout=layout)
    )
    for variant in (
        calibration,
        calibration._replace(ring_source=RingSource("geometry")),
        calibration._replace(ring_source=RingSource("geometry"), is_ring_major=False),
        calibration._replace(
            ring_source=RingSource("field", "ring"), is_ring_major=False, is_unordered=True
        ),
    ):
        ordered_points = points if variant.is_ring_major else points.T.copy()
        xyz = extract_coordinates(ordered_points)
        track_sensor_model(SweepReturns(ordered_points, xyz, valid_mask, FIT_TOLERANCE), variant)
    find_zero_range_returns(np.ones_like(xyz), valid_mask)
