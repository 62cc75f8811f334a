"""Fits a `CameraModel` to points whose pixels are known. Points are (n, 3), in metres."""

from typing import NamedTuple

import numpy as np

from octattention_ros.codec.depth_image.camera_model import (
    MAX_DISTORTION_DEGREE,
    CameraModel,
    list_powers,
)

_DEGREES = (1, 3, 5, 7, 9, MAX_DISTORTION_DEGREE - 1)
_MIN_POINTS_PER_TERM, _MAX_TRIMMING_COUNT = 8, 3
_MAX_PINHOLE_ERROR = 0.06  # median, in image coordinates; a wide-angle lens has about 0.03
_TARGET_ERROR_FRACTION, _TARGET_PIXEL_ERROR = 0.2, 0.2  # at which the degree suffices
_MAX_MEDIAN_ERROR_FRACTION, _MAX_MEDIAN_PIXEL_ERROR = 0.7, 0.25  # at which a fit is accepted
_MIN_IMPROVEMENT = 0.85  # the error ratio by which a higher degree must win
_MIN_ALIGNED_COSINE = 0.995
_MIN_AXES_VOLUME = 0.1  # 1 for orthogonal axes
_ORIGIN_ITERATION_COUNT, _MIN_ORIGIN_STEP = 4, 1e-3  # metres


class PixelSample(NamedTuple):
    points: np.ndarray  # (n, 3)
    pixels: np.ndarray  # (n, 2) column and row
    image_size: np.ndarray  # (2,) column count and row count

    @property
    def image_coordinates(self) -> np.ndarray:
        """(n, 2) s and t."""
        return (2 * self.pixels + 1 - self.image_size) / self.image_size


class ModelFit(NamedTuple):
    model: CameraModel
    depths: np.ndarray  # (n,) metres
    errors: np.ndarray  # (n,) metres between each point and its ray
    pixel_errors: np.ndarray  # (n,) the same, in pixels

    def compute_cost(self, max_error: float) -> float:
        """Return the size of the errors, relative to a size that costs no bits."""
        return max(
            compute_quantile(self.errors, 0.98) / (_TARGET_ERROR_FRACTION * max_error),
            compute_quantile(self.pixel_errors, 0.75) / _TARGET_PIXEL_ERROR,
        )

    def is_acceptable(self, max_error: float) -> bool:
        unit_axes = self.model.axes / compute_lengths(self.model.axes)[:, None]
        return (
            abs(np.linalg.det(unit_axes)) > _MIN_AXES_VOLUME
            and compute_quantile(self.errors, 0.5) < _MAX_MEDIAN_ERROR_FRACTION * max_error
            and compute_quantile(self.pixel_errors, 0.5) < _MAX_MEDIAN_PIXEL_ERROR
        )


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the `fraction` quantile of the nonempty `values`. NaN counts as the largest value."""
    index = int(fraction * (len(values) - 1))
    return float(np.partition(values, index)[index])


def compute_lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the (n,) Euclidean lengths of the (n, k) `vectors`."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def append_ones(values: np.ndarray) -> np.ndarray:
    """Return the (n, k + 1) homogeneous form of the (n, k) `values`."""
    return np.column_stack([values, np.ones(len(values))])


def compute_monomials(coordinates: np.ndarray, degree: int) -> np.ndarray:
    """Return the (n, terms) values of the terms of `list_powers` at the (n, 2) `coordinates`."""
    s_values, t_values = (np.vander(values, degree + 1, True) for values in coordinates.T)
    s_powers, t_powers = list_powers(degree)
    return s_values[:, s_powers] * t_values[:, t_powers]


def solve_least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the least-squares solution, with 0 in the directions that the data leave open."""
    gram = design.T @ design
    ridge = 1e-14 * np.trace(gram) + 1e-300
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), design.T @ targets)


def create_basis(depth_axis: np.ndarray) -> np.ndarray:
    """Return (3, 3) orthonormal rows, of which the last is parallel to `depth_axis`."""
    depth_axis = depth_axis / np.linalg.norm(depth_axis)
    first_axis = np.eye(3)[np.abs(depth_axis).argmin()]
    first_axis = first_axis - (first_axis @ depth_axis) * depth_axis
    first_axis /= np.linalg.norm(first_axis)
    return np.array([first_axis, np.cross(depth_axis, first_axis), depth_axis])


def fit_projection(vectors: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the (3, k) projective map from (n, k) `vectors` to (n, 2) `coordinates`.

    This is the direct linear transform. The last row gives most vectors a positive value.
    """
    zeros = np.zeros_like(vectors)
    equations = np.block(
        [
            [vectors, zeros, -coordinates[:, :1] * vectors],
            [zeros, vectors, -coordinates[:, 1:] * vectors],
        ]
    )
    projection = np.linalg.eigh(equations.T @ equations)[1][:, 0].reshape(3, -1)
    return projection if (vectors @ projection[2]).sum() > 0 else -projection


def apply_projection(projection: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the (n, 2) images of the (n, k) `vectors` under the (3, k) `projection`."""
    images = vectors @ projection.T
    return images[:, :2] / images[:, 2:]


def _mask_inliers(errors: np.ndarray) -> np.ndarray:
    return errors <= 4 * compute_quantile(errors, 0.8)


def fit_orthographic_model(sample: PixelSample, depth_axis: np.ndarray) -> ModelFit:
    """Return the model of an elevation grid whose heights lie along `depth_axis`."""
    basis, centroid = create_basis(depth_axis), sample.points.mean(axis=0)
    positions = (sample.points - centroid) @ basis[:2].T
    design, is_inlier = append_ones(sample.image_coordinates), np.ones(len(positions), bool)
    for _ in range(2):
        affine_map = solve_least_squares(design[is_inlier], positions[is_inlier])
        is_inlier = _mask_inliers(compute_lengths(positions - design @ affine_map))
    s_axis, t_axis, centre = affine_map @ basis[:2]
    origin = centroid + centre - (centroid @ basis[2]) * basis[2]
    axes = np.array([s_axis, t_axis, basis[2]])
    return measure_model(_create_model(sample, True, origin, axes, np.zeros((2, 1, 1))), sample)


def measure_model(model: CameraModel, sample: PixelSample) -> ModelFit:
    """Return `model` with the errors of the points of `sample`."""
    coordinates, degree = sample.image_coordinates, model.distortion.shape[1] - 1
    if degree:
        terms = model.distortion.transpose(1, 2, 0)[list_powers(degree)]
        coordinates += compute_monomials(coordinates, degree) @ terms
    offsets, vectors = coordinates @ model.axes[:2], sample.points - model.origin
    if model.is_orthographic:
        vectors, directions = vectors - offsets, np.broadcast_to(model.axes[2], offsets.shape)
    else:
        directions = offsets + model.axes[2]
    depths = np.einsum("ij,ij->i", vectors, directions) / np.square(compute_lengths(directions))
    errors = compute_lengths(vectors - depths[:, None] * directions)
    pixel_sizes = compute_pixel_pitch(model) * (1 if model.is_orthographic else np.abs(depths))
    return ModelFit(model, depths, errors, errors / pixel_sizes)


def compute_pixel_pitch(model: CameraModel) -> float:
    """Return the least distance between adjacent rays at a depth of 1 m, without distortion."""
    spacings = 2 * compute_lengths(model.axes[:2]) / (model.column_count, model.row_count)
    return float(spacings.min())


def _create_model(
    sample: PixelSample,
    is_orthographic: bool,
    origin: np.ndarray,
    axes: np.ndarray,
    distortion: np.ndarray,
) -> CameraModel:
    column_count, row_count = map(int, sample.image_size)
    return CameraModel(row_count, column_count, is_orthographic, origin, axes, distortion)


def fit_perspective_model(
    sample: PixelSample, origin: np.ndarray, max_error: float, is_origin_fixed: bool
) -> ModelFit | None:
    """Return the model of the lowest sufficient degree, starting from a camera at `origin`.

    Return None if the points are far from the rays of any pinhole there.
    """
    coordinates, offsets = sample.image_coordinates, sample.points - origin
    directions = offsets / (compute_lengths(offsets)[:, None] + 1e-300)
    is_inlier = np.ones(len(offsets), bool)
    for _ in range(2):
        projection = fit_projection(directions[is_inlier], coordinates[is_inlier])
        errors = compute_lengths(apply_projection(projection, directions) - coordinates)
        if not compute_quantile(errors, 0.5) < _MAX_PINHOLE_ERROR:
            return None
        is_inlier = _mask_inliers(errors) & (directions @ projection[2] > 0)
    if not is_inlier.any():
        return None
    depth_axis = projection[2] / np.linalg.norm(projection[2])
    best_fit, best_cost, failure_count = None, np.inf, 0
    for degree in _DEGREES:
        if _MIN_POINTS_PER_TERM * len(list_powers(degree)[0]) > np.count_nonzero(is_inlier):
            break
        # Distortion biases the axis. A driver's depths lie along an axis of its frame.
        if degree > 1 and np.abs(depth_axis).max() > _MIN_ALIGNED_COSINE:
            depth_axis = np.rint(depth_axis)
        for _ in range(_MAX_TRIMMING_COUNT):
            fit = _fit_polynomial(sample, is_inlier, origin, depth_axis, degree, is_origin_fixed)
            was_inlier = is_inlier
            is_inlier = _mask_inliers(fit.pixel_errors) | _mask_inliers(fit.errors)
            if not (was_inlier & ~is_inlier).any():
                break
        if (cost := fit.compute_cost(max_error)) < _MIN_IMPROVEMENT * best_cost:
            best_fit, best_cost, origin = fit, cost, fit.model.origin
        else:
            failure_count += 1
        if best_cost <= 1 or failure_count == 2:
            break
    return best_fit


def _fit_polynomial(
    sample: PixelSample,
    is_inlier: np.ndarray,
    origin: np.ndarray,
    depth_axis: np.ndarray,
    degree: int,
    is_origin_fixed: bool,
) -> ModelFit:
    """Fit the rays' slopes against `depth_axis`, and the origin by variable projection."""
    basis, coordinates = create_basis(depth_axis), sample.image_coordinates
    monomials, is_converged = compute_monomials(coordinates, degree), is_origin_fixed
    for iteration in range(_ORIGIN_ITERATION_COUNT + 1):
        local_points = (sample.points - origin) @ basis.T
        depths = local_points[:, 2:]
        slopes = np.nan_to_num(local_points[:, :2] / depths)
        # The weights limit the influence of the farthest points.
        weights = np.minimum(1, compute_quantile(np.abs(depths[:, 0]), 0.9) / np.abs(depths))
        design = (monomials * depths * weights)[is_inlier]
        targets = (append_ones(np.hstack([local_points[:, :2], slopes])) * weights)[is_inlier]
        solution = solve_least_squares(design, targets)
        if is_converged or iteration == _ORIGIN_ITERATION_COUNT:
            break
        x, y, x_slopes, y_slopes, ones = (targets - design @ solution).T
        jacobian = np.block([[ones, 0 * ones], [0 * ones, ones], [-x_slopes, -y_slopes]]).T
        step = solve_least_squares(jacobian, np.concatenate([x, y])) @ basis
        origin, is_converged = origin + step, bool(np.abs(step).max() < _MIN_ORIGIN_STEP)

    # Split the polynomial into its affine part, which gives the axes, and the distortion.
    fitted_slopes = monomials @ solution[:, :2]
    affine_map = solve_least_squares(append_ones(coordinates), fitted_slopes)
    distortion = np.zeros((degree + 1, degree + 1, 2))
    distortion[list_powers(degree)] = solution[:, :2]
    distortion[(1, 0, 0), (0, 1, 0)] -= affine_map
    distortion = (distortion @ np.linalg.inv(affine_map[:2])).transpose(2, 0, 1).copy()
    axes = affine_map @ basis[:2]
    axes[2] += basis[2]
    model = _create_model(
        sample, False, origin, axes, distortion if degree > 1 else np.zeros((2, 1, 1))
    )
    return measure_model(model, sample)


def estimate_origin(sample: PixelSample) -> np.ndarray:
    """Return the centre of the best pinhole. For coplanar points it is arbitrary."""
    centroid = sample.points.mean(axis=0)
    scale = compute_quantile(compute_lengths(sample.points - centroid), 0.8)
    vectors, coordinates = append_ones((sample.points - centroid) / scale), sample.image_coordinates
    projection = fit_projection(vectors, coordinates)
    is_inlier = _mask_inliers(compute_lengths(apply_projection(projection, vectors) - coordinates))
    projection = fit_projection(vectors[is_inlier], coordinates[is_inlier])
    return centroid - scale * solve_least_squares(projection[:, :3], projection[:, 3])
