"""Selects the fields and points of a cloud that are to be encoded."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import Cloud, compute_valid_mask, extract_coordinates, get_field_names
from octattention_ros.codec.companding import ErrorBound, compute_distances
from octattention_ros.jit import jit_kernel
from octattention_ros.settings import AXES, EncoderSettings


class SourceSweep(NamedTuple):
    """The input of one encoding pass."""

    cloud: Cloud
    xyz: np.ndarray  # (3, n) float64 metres
    valid_mask: np.ndarray  # (n,) bool
    settings: EncoderSettings
    dropped_point_count: int = 0  # by rate control
    drop_distance: float = math.inf  # metres from which rate control dropped points

    @classmethod
    def from_cloud(cls, cloud: Cloud, settings: EncoderSettings) -> "SourceSweep":
        return cls(cloud, *_extract_points(cloud.points.reshape(-1)), settings)

    @classmethod
    def preprocess(cls, cloud: Cloud, settings: EncoderSettings) -> "SourceSweep":
        """Apply the field selection and the crops of `settings` to `cloud`."""
        if settings.kept_fields:
            cloud = cloud.select_fields(settings.kept_fields)
        field_names = get_field_names(cloud.points.dtype)
        missing_names = sorted(set(settings.tolerances) - set(field_names))
        if cloud.points.size and missing_names:
            raise ValueError(
                f"field_tolerance names {missing_names}, but the cloud has {list(field_names)}"
            )
        sweep = cls.from_cloud(cloud, settings)
        return sweep.drop_points(_compute_crop_mask(sweep.xyz, settings) & sweep.valid_mask)

    @property
    def points(self) -> np.ndarray:
        """(n,) structured array."""
        return self.cloud.points.reshape(-1)

    @property
    def valid_count(self) -> int:
        return int(np.count_nonzero(self.valid_mask))

    @property
    def error_bound(self) -> ErrorBound:
        return ErrorBound(self.settings.max_error, self.settings.sharp_within)

    def drop_points(self, drop_mask: np.ndarray) -> "SourceSweep":
        """Return the sweep without the points of the (n,) `drop_mask`."""
        if self.settings.keep_order and drop_mask.any():
            return SourceSweep.from_cloud(_remove_points(self.cloud, drop_mask), self.settings)
        # Only marked invalid, so that the sensor fit can still use the cloud's layout.
        return self._replace(valid_mask=self.valid_mask & ~drop_mask)

    def keep_nearest_points(self, point_fraction: float) -> "SourceSweep":
        """Return the sweep with only the nearest `point_fraction` of its valid points."""
        if point_fraction == 1 or not self.valid_mask.any():
            return self
        distances = compute_distances(self.xyz)
        threshold = float(np.quantile(distances[self.valid_mask], point_fraction, method="lower"))
        drop_mask = self.valid_mask & (distances >= threshold)
        return self.drop_points(drop_mask)._replace(
            dropped_point_count=int(np.count_nonzero(drop_mask)), drop_distance=threshold
        )


def _extract_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, n) float64 coordinates and the (n,) valid mask of the (n,) `points`."""
    if len(points) < 2 or any(points.dtype[axis] != np.float32 for axis in AXES):
        xyz = extract_coordinates(points)
        return xyz, compute_valid_mask(xyz)
    readonly_points = points.view()  # so that one compiled kernel serves every cloud
    readonly_points.flags.writeable = False
    return _extract_float32_points(*(readonly_points[axis] for axis in AXES))


@jit_kernel
def _extract_float32_points(
    x: np.ndarray, y: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`extract_coordinates` and `compute_valid_mask` in one pass over the points."""
    xyz, valid_mask = np.empty((3, len(x))), np.empty(len(x), np.bool_)
    for index in range(len(x)):
        xyz[0, index], xyz[1, index], xyz[2, index] = x[index], y[index], z[index]
        magnitude = abs(xyz[0, index]) + abs(xyz[1, index]) + abs(xyz[2, index])
        valid_mask[index] = (magnitude > 0) & (magnitude < np.inf)
    return xyz, valid_mask


def _compute_crop_mask(xyz: np.ndarray, settings: EncoderSettings) -> np.ndarray:
    """Return which of the (3, n) points the range limits and boxes of `settings` remove."""
    crop_mask = np.zeros(xyz.shape[1], bool)
    if settings.min_range or settings.max_range:
        distances = compute_distances(xyz)
        crop_mask |= (distances < settings.min_range) | (distances > (settings.max_range or np.inf))
    for box, keeps_inside in ((settings.keep_box, True), (settings.remove_box, False)):
        if isinstance(box, tuple):
            min_corner, max_corner = np.reshape(box, (2, 3, 1))
            crop_mask |= ((min_corner <= xyz) & (xyz <= max_corner)).all(axis=0) != keeps_inside
    return crop_mask


def _remove_points(cloud: Cloud, drop_mask: np.ndarray) -> Cloud:
    """Delete the points of `drop_mask`. In an organised cloud, make them invalid instead."""
    points = cloud.points
    if points.ndim == 1 or len(points) == 1:
        return replace(cloud, points=points.compress(~drop_mask, axis=-1))
    points = points.copy()
    invalid_value = np.nan if all(points.dtype[axis].kind == "f" for axis in AXES) else 0
    for axis in AXES:
        points[axis][drop_mask.reshape(points.shape)] = invalid_value
    return replace(cloud, points=points, is_dense=False)
