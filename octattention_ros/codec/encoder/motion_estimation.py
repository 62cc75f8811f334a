"""Estimates the pose between consecutive sweeps, in the platform's floating-point arithmetic.

An incorrect pose increases the size of a frame, but never its error.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from octattention_ros import registration
from octattention_ros.codec.encoder.global_registration import (
    run_global_registration,
    start_global_registration,
)
from octattention_ros.codec.motion_compensation import QuantisedPose, quantise_pose
from octattention_ros.registration import COARSE_POINT_COUNT, TRUSTED, Surface
from octattention_ros.registration.gicp_library import import_small_gicp
from octattention_ros.registration.icp import align_coarse_to_fine
from octattention_ros.registration.poses import change_origins, transform_points, validate_transform

_LOG = logging.getLogger(__name__)
_INITIAL_SEARCH_BACKOFF_FRAMES = 50  # doubled after each global registration that fails
_FITNESS_CHECK_INTERVAL = 10  # frames
# Consecutive ICP failures before a live search, whose result is too late for a single failure.
_MIN_LIVE_FAILURE_COUNT = 3
# A sensor is stationary while its points move less than this many metres per sweep, and the
# inter/intra cost ratio is below this value. It is then registered once in this many frames.
_MAX_STATIONARY_DISPLACEMENT = 0.01
_MAX_STATIONARY_COST_RATIO = 0.8
_STATIONARY_CHECK_INTERVAL = 30


@functools.cache
def _check_registration_library() -> bool:
    """Return whether small_gicp is installed, and log one warning for the process if it is not."""
    try:
        import_small_gicp()
    except ModuleNotFoundError as error:
        _LOG.warning("inter frames assume a stationary sensor, because %s", error)
        return False
    return True


class MotionEstimator:
    """Registers each sweep with its reference, and skips that while the sensor is stationary."""

    def __init__(self, use_global_registration: bool) -> None:
        self._odometry = Odometry(use_global_registration)
        self._get_reference_surface: Callable[[], Surface | None] = lambda: None
        self._get_current_surface: Callable[[], Surface | None] = lambda: None
        self._pose, self._frames_to_skip = quantise_pose(np.eye(4)), 0
        self._can_register = _check_registration_library()

    def submit_sweep(self, xyz: np.ndarray, cost_ratio: float) -> None:
        """Set the (3, n) points of the current sweep. `cost_ratio` is the last inter/intra cost."""
        if not self._can_register:
            return
        self._get_current_surface = functools.cache(functools.partial(prepare_surface, xyz))
        has_low_cost = cost_ratio < _MAX_STATIONARY_COST_RATIO
        self._frames_to_skip = max(self._frames_to_skip - 1, 0) if has_low_cost else 0
        if not self._frames_to_skip:
            self._get_current_surface()  # also for a keyframe, so that no frame prepares two

    def estimate_pose(self, is_live: bool, is_tracking: bool) -> tuple[QuantisedPose, bool]:
        """Return the pose from the reference to the current sweep; see `Odometry.estimate_pose`."""
        if self._frames_to_skip or not self._can_register:
            return self._pose, True
        source, target = self._get_reference_surface(), self._get_current_surface()
        self._pose, is_reliable = self._odometry.estimate_pose(
            source, target, is_live=is_live, is_tracking=is_tracking
        )
        if (
            is_reliable
            and target
            and self._odometry.measure_displacement(target) < _MAX_STATIONARY_DISPLACEMENT
        ):
            self._frames_to_skip = _STATIONARY_CHECK_INTERVAL
        return self._pose, is_reliable

    def advance_reference(self) -> None:
        """Make the current sweep the reference."""
        self._get_reference_surface = self._get_current_surface


class Odometry:
    """ICP from the previous motion, with optional global registration if its fitness is low."""

    def __init__(self, use_global_registration: bool) -> None:
        self._use_global_registration = use_global_registration
        self._motion = np.eye(4)
        self._failure_count = self._tracked_frame_count = 0  # both consecutive
        self._frames_until_search, self._search_backoff_frames = 0, _INITIAL_SEARCH_BACKOFF_FRAMES
        self._pending_search: Future[np.ndarray] | None = None

    def estimate_pose(
        self,
        source: Surface | None,
        target: Surface | None,
        *,
        is_live: bool,
        is_tracking: bool = False,
    ) -> tuple[QuantisedPose, bool]:
        """Return the pose that aligns `source` with `target`, and whether it is reliable.

        With `is_live`, global registration runs in the background, for a later call to use. With
        `is_tracking`, the previous motion was good, and fitness is only evaluated periodically.
        """
        self._frames_until_search -= 1
        if source is None or target is None:
            return quantise_pose(np.eye(4)), False
        is_tracking = is_tracking and not self._failure_count
        self._tracked_frame_count = self._tracked_frame_count + 1 if is_tracking else 0
        if self._tracked_frame_count % _FITNESS_CHECK_INTERVAL:
            initial_transform = change_origins(self._motion, source.centre, target.centre)
            transform = align_coarse_to_fine(source, target, initial_transform)
            transform = change_origins(transform, -source.centre, -target.centre)
            self._motion = validate_transform(transform)
            return quantise_pose(self._motion, source.centre), True
        results = []
        for initial_transform in self._generate_initial_transforms(source, target, is_live):
            results.append(registration.register(source, target, "icp", initial_transform))
            if is_reliable := results[-1].fitness >= TRUSTED:
                break
        transform = max(results, key=lambda result: result.fitness).transform
        if is_reliable:
            self._motion, self._failure_count = transform, 0
            self._pending_search, self._search_backoff_frames = None, _INITIAL_SEARCH_BACKOFF_FRAMES
        else:
            self._motion, self._failure_count = np.eye(4), self._failure_count + 1
        return quantise_pose(transform, source.centre), is_reliable

    def measure_displacement(self, surface: Surface) -> float:
        """Return the median distance in metres by which the last motion moves `surface`."""
        points = surface.points[::16] + surface.centre
        displacements = transform_points(points, self._motion) - points
        return float(np.median(np.linalg.norm(displacements, axis=1)))

    def _generate_initial_transforms(
        self, source: Surface, target: Surface, is_live: bool
    ) -> Iterator[np.ndarray]:
        """Yield the previous motion, the identity, and the result of any global registration."""
        yield self._motion
        if not np.array_equal(self._motion, np.eye(4)):
            yield np.eye(4)
        try:
            if self._pending_search and self._pending_search.done():
                search, self._pending_search = self._pending_search, None
                yield search.result()
            elif self._is_search_due(is_live):
                self._frames_until_search = self._search_backoff_frames
                self._search_backoff_frames *= 2
                clouds = source.points + source.centre, target.points + target.centre
                if is_live:
                    self._pending_search = start_global_registration(*clouds)
                else:
                    yield run_global_registration(*clouds)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            warnings.warn(f"global registration failed: {error!r}", RuntimeWarning, 2)

    def _is_search_due(self, is_live: bool) -> bool:
        return (
            self._use_global_registration
            and (not is_live or self._failure_count >= _MIN_LIVE_FAILURE_COUNT)
            and self._frames_until_search <= 0
            and not self._pending_search
        )


def prepare_surface(xyz: np.ndarray) -> Surface | None:
    """Return the surface of the (3, n) `xyz`, or None if the points are too few or coincident."""
    try:
        return registration.prepare(xyz.T, COARSE_POINT_COUNT)
    except ValueError:
        return None
