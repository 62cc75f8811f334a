"""LiDAR odometry, as a consumer of sweeps whose results compression could change."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from octattention_ros.registration.methods import register
from octattention_ros.registration.surface import Surface, prepare

_KISS_ICP_MAX_RANGE = 100.0  # metres; its default
_KISS_ICP_VOXELS_PER_RANGE = 100  # as in its `load_config`


class Odometry(Protocol):
    def estimate_pose(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (4, 4) pose of the next (n, 3) sweep, in the frame of the first."""


class KissIcpOdometry:
    """KISS-ICP without deskewing. A `sensor_range` below 50 m scales its voxels down."""

    def __init__(self, sensor_range: float) -> None:
        try:
            from kiss_icp.config import KISSConfig
            from kiss_icp.kiss_icp import KissICP
        except ModuleNotFoundError as error:
            message = "--odometry kiss-icp needs the package kiss-icp: install it, or use icp"
            raise ModuleNotFoundError(message, name=error.name) from error
        max_range = min(2 * sensor_range, _KISS_ICP_MAX_RANGE)
        self._pipeline = KissICP(
            KISSConfig(
                data={"max_range": max_range, "deskew": False},
                mapping={"voxel_size": max_range / _KISS_ICP_VOXELS_PER_RANGE},
                registration={"max_num_threads": 1},  # for a reproducible order of sums
            )
        )

    def estimate_pose(self, xyz: np.ndarray) -> np.ndarray:
        points_in_range, _ = self._pipeline.register_frame(np.ascontiguousarray(xyz), np.empty(0))
        if not len(points_in_range):
            raise ValueError(
                f"KISS-ICP needs points within {self._pipeline.config.data.max_range:g} m of the"
                " origin, as in a sensor's frame; use --odometry icp or none"
            )
        return np.array(self._pipeline.last_pose)


class IcpOdometry:
    """Generalised ICP from each sweep to the previous one, starting from the previous motion."""

    def __init__(self, _sensor_range: float) -> None:
        self._pose, self._motion = np.eye(4), np.eye(4)
        self._previous_surface: Surface | None = None

    def estimate_pose(self, xyz: np.ndarray) -> np.ndarray:
        surface = prepare(xyz)
        if self._previous_surface is not None:
            self._motion = register(surface, self._previous_surface, "icp", self._motion).transform
            self._pose = self._pose @ self._motion
        self._previous_surface = surface
        return self._pose


ODOMETRY_CLASSES: dict[str, Callable[[float], Odometry]] = {
    "kiss-icp": KissIcpOdometry,
    "icp": IcpOdometry,
}
