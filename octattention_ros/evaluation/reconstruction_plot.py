"""Plots a top view of a sweep before and after coding."""

from typing import BinaryIO, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from octattention_ros.cloud import extract_valid_xyz


class _ColourScale(NamedTuple):
    label: str
    colour_map: str
    min_value: float
    max_value: float


def plot_reconstruction(
    file: BinaryIO,
    original: np.ndarray,
    decoded: np.ndarray,
    raw_bytes: int,
    frame_bytes: int,
    max_error: float,
) -> None:
    """Write a PNG of the structured arrays `original` and `decoded`, and of the error.

    A decoded point's error is its distance to the nearest original point. `max_error` is in metres.
    """
    original_xyz, decoded_xyz = extract_valid_xyz(original).T, extract_valid_xyz(decoded).T
    if not decoded_xyz.size:
        raise ValueError("the decoded sweep has no valid points to plot")
    errors_mm = 1000 * KDTree(original_xyz.T).query(decoded_xyz.T)[0]
    height_scale = _ColourScale("height (m)", "cool", *np.percentile(original_xyz[2], [2, 98]))
    error_scale = _ColourScale(
        "error (mm)", "magma", 0, max(1000 * max_error, errors_mm.max(), 1e-3)
    )
    panels = [
        (f"Before: {raw_bytes / 1000:,.0f} kB", original_xyz, original_xyz[2], height_scale),
        (f"After: {frame_bytes / 1000:,.0f} kB sent", decoded_xyz, decoded_xyz[2], height_scale),
        (f"Moved at most {errors_mm.max():.1f} mm", decoded_xyz, errors_mm, error_scale),
    ]
    centre = np.median(original_xyz[:2], axis=1)
    half_width = np.percentile(np.abs(original_xyz[:2].T - centre), 97) + 0.1

    figure = Figure(figsize=(15, 6.3), layout="constrained")
    for axes, (title, xyz, values, scale) in zip(figure.subplots(1, 3), panels, strict=True):
        markers = axes.scatter(*xyz[:2], s=0.7, c=values, lw=0, cmap=scale.colour_map)
        markers.set_clim(scale.min_value, scale.max_value)
        axes.set(title=title, aspect="equal", facecolor="#0b0b12")
        axes.set_xlim(centre[0] - half_width, centre[0] + half_width)
        axes.set_ylim(centre[1] - half_width, centre[1] + half_width)
        figure.colorbar(markers, location="bottom", label=scale.label, shrink=0.6, aspect=35)
    figure.savefig(file, format="png", dpi=100)
