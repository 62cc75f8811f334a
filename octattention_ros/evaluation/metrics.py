"""Distortion metrics as defined by MPEG's pc_error, and the Bjøntegaard delta rate."""

import math
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial import KDTree

_NORMAL_NEIGHBOUR_COUNT = 12  # points that a normal is fitted to, including the point itself


class Distortion(NamedTuple):
    """Nearest-neighbour errors between two clouds."""

    point_to_point: float  # D1: the mean squared distance to the nearest point
    point_to_plane: float  # D2: the mean squared distance along that point's normal
    chamfer: float  # the mean distance
    hausdorff: float  # the largest distance


def fit_normals(neighbours: np.ndarray) -> np.ndarray:
    """Return the (n, 3) unit normals of the least-squares planes of (n, k, 3) `neighbours`."""
    offsets = neighbours - neighbours.mean(axis=1, keepdims=True)
    return np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)[1][:, :, 0]


class DistortionReference:
    """An original (n, 3) cloud with its KD-tree and normals, for comparison with decoded clouds."""

    def __init__(self, xyz: np.ndarray) -> None:
        self._xyz, self._tree = xyz, KDTree(xyz)
        neighbour_count = min(_NORMAL_NEIGHBOUR_COUNT, len(xyz))
        normals = fit_normals(xyz[self._tree.query(xyz, range(1, neighbour_count + 1))[1]])
        # Orient the normals towards the sensor, so that they do not cancel when averaged.
        self.normals = np.where((normals * xyz).sum(axis=1, keepdims=True) > 0, -normals, normals)

    def measure_distortion(self, decoded: np.ndarray) -> Distortion:
        """Return each metric of (m, 3) `decoded`, as the maximum over the two directions."""
        nearest_decoded = KDTree(decoded).query(self._xyz)[1]
        nearest_original = self._tree.query(decoded)[1]
        # A decoded point's normal is the mean normal of the original points that map to it.
        normal_sums = np.stack(
            [np.bincount(nearest_decoded, component) for component in self.normals.T], axis=1
        )
        normals = normal_sums[nearest_decoded] / np.bincount(nearest_decoded)[nearest_decoded, None]
        forward = _compute_directed_distortion(self._xyz - decoded[nearest_decoded], normals)
        backward = _compute_directed_distortion(
            decoded - self._xyz[nearest_original], self.normals[nearest_original]
        )
        return Distortion(*np.maximum(forward, backward).tolist())


def _compute_directed_distortion(errors: np.ndarray, normals: np.ndarray) -> Distortion:
    """Return the metrics of (n, 3) error vectors, with the (n, 3) `normals` for D2."""
    distances, plane_distances = np.linalg.norm(errors, axis=1), (errors * normals).sum(axis=1)
    return Distortion(
        np.mean(distances**2), np.mean(plane_distances**2), distances.mean(), distances.max()
    )


def compute_psnr(squared_error: float, peak: float) -> float:
    """Return the PSNR in dB. `peak` is per axis, and `squared_error` is summed over three axes."""
    return 10 * math.log10(3 * peak**2 / squared_error) if squared_error else math.inf


def compute_bd_rate(anchor_curve: np.ndarray, test_curve: np.ndarray) -> float | None:
    """Return the Bjøntegaard delta rate between two (n, 2) curves of rate and PSNR.

    -0.25 means 25% fewer bits than `anchor_curve`. Return None if the PSNR ranges do not overlap.
    """
    splines = []
    for curve in (anchor_curve, test_curve):
        rates, psnrs = curve[np.isfinite(curve[:, 1])].T
        psnrs, order = np.unique(psnrs, return_index=True)
        if len(psnrs) < 2:
            return None
        splines.append(PchipInterpolator(psnrs, np.log(rates[order])))
    min_psnr = max(spline.x[0] for spline in splines)
    max_psnr = min(spline.x[-1] for spline in splines)
    if max_psnr <= min_psnr:
        return None
    anchor_area, test_area = (spline.integrate(min_psnr, max_psnr) for spline in splines)
    return math.expm1((test_area - anchor_area) / (max_psnr - min_psnr))
