"""Finds the camera of a cloud and the pixel of each point, from the cloud alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.depth_image.camera_model import CameraModel, is_valid_image_size
from octattention_ros.sensors.camera.model_fit import (
    ModelFit,
    PixelSample,
    compute_lengths,
    compute_quantile,
    estimate_origin,
    fit_orthographic_model,
    fit_perspective_model,
    measure_model,
)
from octattention_ros.sensors.camera.pixel_assignment import (
    NO_PIXEL,
    PixelLocator,
    assign_cells,
    locate_pixels,
)
from octattention_ros.sensors.camera.pixel_lattice import recover_pixels
from octattention_ros.sensors.camera.viewpoint import (
    Viewpoint,
    estimate_viewpoints,
    locate_plane_viewpoint,
)
from octattention_ros.sensors.spinning.robust_statistics import subsample_indices

_MIN_POINT_COUNT, _MIN_IMAGE_SIDE = 256, 8
_FIT_SAMPLE_SIZE, _CHECK_SAMPLE_SIZE = 2048, 384
_MAX_DISTANCE_RATIO = 100  # to the median, beyond which a point is left out of the fit
_MAX_EXACT_COST = 3.0  # see `ModelFit.compute_cost`
_MAX_COST_RATIO = 1.5  # by which a cached model's cost may exceed that of its fit
_MAX_STEP_RATIO = 0.2  # the median step between consecutive points, over the cloud's radius
_MIN_REGULAR_FRACTION = 0.4  # of the triples of consecutive points
_MIN_ASSIGNED_FRACTION, _MIN_EXACT_ASSIGNED_FRACTION = 0.7, 0.98
_MAX_OUTSIDE_FRACTION = 2e-4  # of the points, above which the image is enlarged
_MAX_REFIT_COUNT, _MAX_LATTICE_RETRY_COUNT = 3, 2
_MAX_VIEWPOINT_ERROR = 0.001  # metres
_FRAME_ORIGIN = Viewpoint(False, np.zeros(3))
_VERTICAL_VIEWPOINT = Viewpoint(True, np.array([0.0, 0.0, 1.0]))


class CameraFit(NamedTuple):
    model: CameraModel
    cell_point_indices: np.ndarray  # (rows, columns) int32; -1 for a pixel without a point
    locator: PixelLocator | None  # None if the cloud has a point for each pixel, in order
    cost: float  # of `model`, on the cloud that it was fitted to
    assigned_fraction: float  # of the valid points, that have a pixel
    typical_depth: float  # metres
    depth_spread: float  # metres: the magnitude of most depths, or their range in a grid

    @property
    def is_exact(self) -> bool:
        is_complete = self.assigned_fraction >= _MIN_EXACT_ASSIGNED_FRACTION
        return is_complete and self.cost <= _MAX_EXACT_COST


class CameraEstimator(NamedTuple):
    """The estimation steps for one cloud."""

    shape: tuple[int, ...]  # of the cloud
    xyz: np.ndarray  # (3, n) float64
    valid_mask: np.ndarray  # (n,)
    max_error: float  # metres

    def estimate(self, previous: CameraFit | None) -> CameraFit | None:
        """Return the fit, which reuses `previous` if that holds, or None if there is no camera."""
        if np.count_nonzero(self.valid_mask) < _MIN_POINT_COUNT:
            return None
        try:
            with np.errstate(all="ignore"):
                if previous and (fit := self._track_camera(previous)):
                    return fit
                if len(self.shape) == 2 and min(self.shape) >= _MIN_IMAGE_SIDE:
                    return self._fit_organised_cloud(self.shape[1])
                return self._fit_flat_cloud()
        except np.linalg.LinAlgError:  # collinear or coincident points, which define no camera
            return None

    def _allows_image(self, image_size: np.ndarray) -> bool:
        column_count, row_count = map(int, image_size)
        return is_valid_image_size(row_count, column_count, len(self.valid_mask))

    def _sample_valid_indices(self, sample_size: int) -> np.ndarray:
        indices = subsample_indices(len(self.valid_mask), sample_size)
        if 2 * np.count_nonzero(is_valid := self.valid_mask[indices]) >= len(indices):
            return indices[is_valid]
        indices = np.flatnonzero(self.valid_mask)
        return indices[subsample_indices(len(indices), sample_size)]

    def _create_sample(
        self, indices: np.ndarray, pixels: np.ndarray, image_size: np.ndarray
    ) -> PixelSample:
        """Leave out distant outliers, and the missing returns that a transform has made valid."""
        points = self.xyz.take(indices, axis=1).T
        is_distinct = (points != self.xyz.take(indices - 1, axis=1).T).any(axis=1)
        distances = compute_lengths(points - np.sort(points, axis=0)[len(points) // 2])
        is_kept = is_distinct & (distances < _MAX_DISTANCE_RATIO * compute_quantile(distances, 0.7))
        if 4 * np.count_nonzero(is_kept) < len(points):
            return PixelSample(points, pixels, image_size)
        return PixelSample(points[is_kept], pixels[is_kept], image_size)

    def _sample_organised_cloud(self, column_count: int, sample_size: int) -> PixelSample:
        indices = self._sample_valid_indices(sample_size)
        pixels = np.column_stack(np.divmod(indices, column_count)[::-1])
        image_size = np.array([column_count, len(self.valid_mask) // column_count])
        return self._create_sample(indices, pixels, image_size)

    def _sample_located_points(
        self, pixels: np.ndarray, image_size: np.ndarray, sample_size: int
    ) -> PixelSample | None:
        """`pixels` is from `locate_pixels`. Return None if too few points have one."""
        indices = self._sample_valid_indices(sample_size)
        if (is_located := pixels[0, indices] != NO_PIXEL).mean() < _MIN_ASSIGNED_FRACTION:
            return None
        return self._create_sample(indices[is_located], pixels.T[indices[is_located]], image_size)

    def _track_camera(self, previous: CameraFit) -> CameraFit | None:
        """Return the fit with the model of `previous`, or None if it no longer holds."""
        model = previous.model
        if previous.locator:
            fit = self._assign_pixels(previous, _MAX_REFIT_COUNT)
            min_fraction = _MIN_EXACT_ASSIGNED_FRACTION * previous.assigned_fraction
            return fit if fit and fit.assigned_fraction >= min_fraction else None
        if model.row_count * model.column_count != len(self.valid_mask):
            return None
        sample = self._sample_organised_cloud(model.column_count, _CHECK_SAMPLE_SIZE)
        if self._is_model_valid(previous, sample):
            return previous
        return self._fit_organised_cloud(model.column_count)

    def _is_model_valid(self, fit: CameraFit, sample: PixelSample) -> bool:
        cost = measure_model(fit.model, sample).compute_cost(self.max_error)
        return cost <= _MAX_COST_RATIO * max(fit.cost, 1)

    def _sample_triples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (k,) middle indices of three consecutive valid points, and those (3, k, 3)."""
        indices = self._sample_valid_indices(_FIT_SAMPLE_SIZE).clip(1, len(self.valid_mask) - 2)
        triple_indices = indices + np.array([[-1], [0], [1]])
        triple_indices = triple_indices[:, self.valid_mask[triple_indices].all(axis=0)]
        return triple_indices[1], self.xyz.T[triple_indices]

    def _fit_model(self, sample: PixelSample, viewpoint: Viewpoint) -> ModelFit | None:
        if viewpoint.is_orthographic:
            fit: ModelFit | None = fit_orthographic_model(sample, viewpoint.vector)
        else:
            is_fixed = not viewpoint.vector.any()
            fit = fit_perspective_model(sample, viewpoint.vector, self.max_error, is_fixed)
        return fit if fit and fit.is_acceptable(self.max_error) else None

    def _create_fit(self, fit: ModelFit, is_organised: bool) -> CameraFit:
        """The pixels of a cloud that is not organised are left for `_assign_pixels`."""
        model, typical_depth = fit.model, compute_quantile(fit.depths, 0.5)
        cell_count = model.row_count * model.column_count if is_organised else 0
        return CameraFit(
            model,
            np.arange(cell_count, dtype=np.int32).reshape(-1, model.column_count),
            None if is_organised else PixelLocator.from_model(model),
            fit.compute_cost(self.max_error),
            1.0,
            typical_depth,
            compute_quantile(np.abs(fit.depths - model.is_orthographic * typical_depth), 0.9),
        )

    def _fit_organised_cloud(self, column_count: int) -> CameraFit | None:
        point_count = len(self.valid_mask)
        if not is_valid_image_size(point_count // column_count, column_count, point_count):
            return None
        sample = self._sample_organised_cloud(column_count, _FIT_SAMPLE_SIZE)
        fits = []
        for viewpoint in self._list_organised_viewpoints(sample):
            if model_fit := self._fit_model(sample, viewpoint):
                fits.append(self._create_fit(model_fit, is_organised=True))
                if fits[-1].cost <= 1:
                    break
        return min(fits, key=lambda fit: fit.cost, default=None)

    def _list_organised_viewpoints(self, sample: PixelSample) -> Iterator[Viewpoint]:
        yield _VERTICAL_VIEWPOINT
        yield _FRAME_ORIGIN
        yield Viewpoint(False, estimate_origin(sample))
        yield from estimate_viewpoints(self._sample_triples()[1])
        yield locate_plane_viewpoint(sample.points)

    def _fit_flat_cloud(self) -> CameraFit | None:
        indices, triples = self._sample_triples()
        if len(indices) < _MIN_POINT_COUNT // 4:
            return None
        radius = compute_quantile(compute_lengths(triples[1] - triples[1].mean(axis=0)), 0.5)
        step = compute_quantile(compute_lengths(triples[1] - triples[0]), 0.5)
        if not 0 < step < _MAX_STEP_RATIO * radius:
            return None
        fits = []
        for viewpoint in _list_flat_viewpoints(triples):
            if fit := self._fit_lattice(indices, triples, viewpoint, _MAX_LATTICE_RETRY_COUNT):
                fits.append(fit)
                if fit.is_exact:
                    return fit
        return max(fits, key=lambda fit: fit.assigned_fraction, default=None)

    def _fit_lattice(
        self,
        middle_indices: np.ndarray,
        triples: np.ndarray,
        viewpoint: Viewpoint,
        retry_count: int,
    ) -> CameraFit | None:
        """Fit the camera of a flat cloud, up to `retry_count` more times from a better position."""
        if (is_regular := viewpoint.mask_regular_triples(triples)).mean() < _MIN_REGULAR_FRACTION:
            return None
        if not (lattice := recover_pixels(self.xyz, middle_indices[is_regular], viewpoint)):
            return None
        indices, pixels = lattice
        pixels = pixels - pixels.min(axis=0)
        if column_count := _detect_column_count(indices, pixels, len(self.valid_mask)):
            return self._fit_organised_cloud(column_count)
        image_size = pixels.max(axis=0) + 1
        if not self._allows_image(image_size):
            return None
        sample = self._create_sample(indices, pixels, image_size)
        if not (model_fit := self._fit_model(sample, viewpoint)):
            return None
        model = model_fit.model
        shift = 0 if model.is_orthographic else np.linalg.norm(model.origin - viewpoint.vector)
        if retry_count and shift > _MAX_VIEWPOINT_ERROR:
            new_viewpoint = Viewpoint(False, model.origin)
            return self._fit_lattice(middle_indices, triples, new_viewpoint, retry_count - 1)
        fit = self._create_fit(model_fit, is_organised=False)
        return self._assign_pixels(fit, _MAX_REFIT_COUNT)

    def _assign_pixels(self, fit: CameraFit, refit_count: int) -> CameraFit | None:
        """Give each point its pixel. Enlarge the image, up to `refit_count` times, to hold them."""
        model, valid_count = fit.model, np.count_nonzero(self.valid_mask)
        image_size = np.array([model.column_count, model.row_count])
        if not self._allows_image(image_size):
            return None
        pixels = locate_pixels(fit.locator, self.xyz, self.valid_mask)
        sample = self._sample_located_points(pixels, image_size, _CHECK_SAMPLE_SIZE)
        if not sample:
            return None
        cell_point_indices, outside_count = assign_cells(
            pixels, model.row_count, model.column_count
        )
        assigned_count = int(np.count_nonzero(cell_point_indices >= 0))
        # Where noise leaves points between pixels, it also puts some outside the image.
        noisy_count = valid_count - assigned_count - outside_count
        max_outside_count = int(_MAX_OUTSIDE_FRACTION * valid_count + noisy_count / 4)
        is_valid = outside_count <= max_outside_count
        if refit_count and not (is_valid and self._is_model_valid(fit, sample)):
            new_fit = self._refit_model(fit, pixels, max_outside_count // 4)
            if new_fit and (new_fit := self._assign_pixels(new_fit, refit_count - 1)):
                return new_fit
        assigned_fraction = assigned_count / valid_count
        if assigned_fraction < _MIN_ASSIGNED_FRACTION:
            return None
        return fit._replace(
            cell_point_indices=cell_point_indices, assigned_fraction=float(assigned_fraction)
        )

    def _refit_model(self, fit: CameraFit, pixels: np.ndarray, rank: int) -> CameraFit | None:
        """Fit an image that holds that of `fit`, and all but `rank` of `pixels` on each side."""
        model, located_pixels = fit.model, pixels.compress(pixels[0] != NO_PIXEL, axis=1)
        rank = min(rank, located_pixels.shape[1] // 8)
        extremes = np.partition(located_pixels, (rank, -1 - rank), axis=1)
        start = np.minimum(extremes[:, rank], 0)
        image_size = (
            np.maximum(extremes[:, -1 - rank] + 1, (model.column_count, model.row_count)) - start
        )
        if not self._allows_image(image_size):
            return None
        if not (sample := self._sample_located_points(pixels, image_size, _FIT_SAMPLE_SIZE)):
            return None
        sample = sample._replace(pixels=sample.pixels - start)
        vector = model.axes[2] if model.is_orthographic else model.origin
        model_fit = self._fit_model(sample, Viewpoint(model.is_orthographic, vector))
        return self._create_fit(model_fit, is_organised=False) if model_fit else None


def _list_flat_viewpoints(triples: np.ndarray) -> Iterator[Viewpoint]:
    yield _FRAME_ORIGIN
    yield _VERTICAL_VIEWPOINT
    yield from estimate_viewpoints(triples)
    yield locate_plane_viewpoint(triples[1])


def _detect_column_count(indices: np.ndarray, pixels: np.ndarray, point_count: int) -> int:
    """Return the width of an image that was flattened with all its pixels, or else 0."""
    first, last = indices.argmin(), indices.argmax()
    row_starts, rows = indices - pixels[:, 0], pixels[:, 1]
    column_count = int((row_starts[last] - row_starts[first]) // max(rows[last] - rows[first], 1))
    if column_count < _MIN_IMAGE_SIDE or point_count % column_count:
        return 0
    return column_count if np.ptp(row_starts - column_count * rows) == 0 else 0
