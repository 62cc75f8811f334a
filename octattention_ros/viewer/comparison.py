"""Measures the position error of each point against the original cloud."""

import numpy as np

from octattention_ros.cloud import (
    compute_valid_mask,
    extract_coordinates,
    get_field_names,
    pack_columns,
)
from octattention_ros.viewer.events import Sweep

ERROR_FIELD = "position_error"


def add_error_field(sweep: Sweep, original_points: np.ndarray) -> Sweep:
    """Return `sweep` with ERROR_FIELD: metres from the original, or NaN for an invalid point.

    If a complete frame kept every point in order, that is the distance from the point's own
    original. Otherwise it is the distance from the nearest valid one.
    """
    from scipy.spatial import KDTree  # imported here because it is slow to load

    xyz, original_xyz = extract_coordinates(sweep.points), extract_coordinates(original_points)
    is_valid, is_original_valid = compute_valid_mask(xyz), compute_valid_mask(original_xyz)
    errors, info = np.full(sweep.points.size, np.nan, np.float32), sweep.frame_info
    is_ordered = info is not None and info.complete and info.layout.keep_order
    with np.errstate(over="ignore"):
        if is_ordered and np.array_equal(is_valid, is_original_valid):
            errors[is_valid] = np.linalg.norm(xyz[:, is_valid] - original_xyz[:, is_valid], axis=0)
        else:
            errors[is_valid] = KDTree(original_xyz.T[is_original_valid]).query(xyz.T[is_valid])[0]
    flat_points = sweep.points.reshape(-1)
    columns = {name: flat_points[name] for name in get_field_names(flat_points.dtype)}
    points = pack_columns(columns | {ERROR_FIELD: errors})
    return sweep._replace(points=points.reshape(sweep.points.shape))
