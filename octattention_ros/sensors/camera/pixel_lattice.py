"""Recovers the pixels of a sample of points, from a cloud that lacks its invalid pixels.

The projected points form a distorted lattice. It is indexed around one seed, and then outwards,
by a smooth map that is fitted to the points indexed so far.
"""

import numpy as np

from octattention_ros.codec.depth_image.camera_model import list_powers
from octattention_ros.sensors.camera.model_fit import (
    append_ones,
    compute_lengths,
    compute_monomials,
    compute_quantile,
    create_basis,
    solve_least_squares,
)
from octattention_ros.sensors.camera.viewpoint import Viewpoint
from octattention_ros.sensors.spinning.robust_statistics import subsample_indices

_MAX_ERROR = 0.3  # pixels, beyond which a point has no pixel
_MIN_VIEW_COSINE = 0.25  # of the angle between a ray and the mean ray
_SEED_RADIUS, _MIN_SEED_COUNT = 4.5, 12  # pixels; points
_DISC_RADII, _DISC_POINT_COUNT = (12, 40, 120), 300
_DEGREE, _PRIOR_DECAY = 9, 0.4  # the ratio of the coefficients of successive degrees
_MIN_NOISE, _MAX_DEVIATION = 0.02, 0.1  # pixels
_MAX_GROWTH_COUNT = 40
_MIN_INLIER_FRACTION, _MIN_COVERAGE = 0.7, 0.35


def recover_pixels(
    xyz: np.ndarray, triple_indices: np.ndarray, viewpoint: Viewpoint
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return (k,) indices into the (3, n) `xyz` and their (k, 2) columns and rows, or None.

    `triple_indices` is a uniform sample of the points that are the middle of a regular triple.
    """
    sample = viewpoint.project_points(xyz[:, triple_indices].T)
    if viewpoint.is_orthographic:
        positions = create_basis(viewpoint.vector)[:2] @ xyz
    else:
        basis = create_basis(sample.mean(axis=0))
        if not compute_quantile(sample @ basis[2], 0.02) > _MIN_VIEW_COSINE:
            return None
        local_xyz = basis @ (xyz - viewpoint.vector[:, None])
        positions = local_xyz[:2] / local_xyz[2]
    sample_positions = positions[:, triple_indices].T
    distances = compute_lengths(sample_positions - np.median(sample_positions, axis=0))
    seed_candidates = triple_indices[np.argsort(distances)[:16]]
    steps = (positions[:, seed_candidates + 1] - positions[:, seed_candidates - 1]).T / 2
    column_step = np.median(steps, axis=0)
    seed_index = seed_candidates[compute_lengths(steps - column_step).argmin()]

    # In these positions the seed is at (0, 0), and the next column at (1, 0).
    rotation = np.array([column_step, [-column_step[1], column_step[0]]])
    positions = rotation / (column_step @ column_step) @ (positions - positions[:, [seed_index]])
    squared_radii = positions[0] ** 2 + positions[1] ** 2
    discs = [np.flatnonzero(squared_radii < radius**2) for radius in _DISC_RADII]
    seed_disc = discs[0][squared_radii[discs[0]] < _SEED_RADIUS**2][:_DISC_POINT_COUNT]
    if (seed_pixels := _index_seed_disc(positions[:, seed_disc].T, seed_disc > seed_index)) is None:
        return None
    samples = [disc[subsample_indices(len(disc), _DISC_POINT_COUNT)] for disc in discs]
    indices = np.concatenate([seed_disc, *samples, triple_indices])
    pixels = _grow_lattice(positions[:, indices].T, seed_pixels)
    has_pixel = np.isfinite(pixels[:, 0])
    if has_pixel[-len(triple_indices) :].mean() < _MIN_COVERAGE:
        return None
    return indices[has_pixel], pixels[has_pixel].astype(np.int64)


def _index_seed_disc(positions: np.ndarray, is_after_seed: np.ndarray) -> np.ndarray | None:
    """Return the (k, 2) pixels of the `positions` around the seed, or None if they are no lattice.

    The nearest point of another row gives the second lattice vector.
    """
    in_other_row = np.abs(positions[:, 1]) > 0.4
    if np.count_nonzero(in_other_row) < _MIN_SEED_COUNT:
        return None
    index = np.where(in_other_row, compute_lengths(positions), np.inf).argmin()
    row_step = positions[index] * (1 if is_after_seed[index] else -1)
    estimates, radii = positions @ np.linalg.inv([(1, 0), row_step]), compute_lengths(positions)
    for radius in (_SEED_RADIUS / 2, _SEED_RADIUS):  # a single step is too noisy for all
        design, is_inside = append_ones(positions), radii <= radius
        estimates = design @ solve_least_squares(design[is_inside], np.rint(estimates[is_inside]))
    pixels = np.rint(estimates)
    return (
        pixels if compute_quantile(compute_lengths(estimates - pixels), 0.75) < _MAX_ERROR else None
    )


def _grow_lattice(positions: np.ndarray, seed_pixels: np.ndarray) -> np.ndarray:
    """Return the (k, 2) pixels of the (k, 2) `positions`; NaN for those off the lattice.

    The first positions have `seed_pixels`. A Bayesian polynomial regression on the known pixels
    indexes each position at which its prediction is certain, and is then repeated.
    """
    scale = compute_quantile(compute_lengths(positions), 0.95)
    prior_deviations = scale * _PRIOR_DECAY ** np.add(*list_powers(_DEGREE))
    design = compute_monomials((positions / scale).clip(-4, 4), _DEGREE) * prior_deviations
    pixels, noise = np.full_like(positions, np.nan), _MAX_ERROR / 2
    pixels[: len(seed_pixels)], certain_count = seed_pixels, 0
    for _ in range(_MAX_GROWTH_COUNT):
        has_pixel = np.isfinite(pixels[:, 0])
        known_design = design[has_pixel] / noise
        precision = known_design.T @ known_design + np.eye(design.shape[1])
        whitened_design = design @ np.linalg.inv(np.linalg.cholesky(precision)).T
        estimates = whitened_design @ (whitened_design[has_pixel].T @ pixels[has_pixel]) / noise**2
        errors = compute_lengths(estimates - np.rint(estimates))
        is_certain = compute_lengths(whitened_design) < _MAX_DEVIATION
        has_pixel = is_certain & (errors < _MAX_ERROR)
        pixels = np.where(has_pixel[:, None], np.rint(estimates), np.nan)
        previous_count, certain_count = certain_count, int(is_certain.sum())
        if (
            certain_count <= previous_count
            or has_pixel.sum() < _MIN_INLIER_FRACTION * certain_count
        ):
            break
        noise = max(compute_quantile(errors[has_pixel], 0.7), _MIN_NOISE)
    return pixels
