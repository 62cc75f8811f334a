"""Plots a top view of two clouds before and after registration."""

from typing import BinaryIO

import numpy as np
from matplotlib.figure import Figure

from octattention_ros.registration import Registration, prepare
from octattention_ros.registration.poses import transform_points, validate_transform


def plot_registration(
    file: BinaryIO,
    source: np.ndarray,
    target: np.ndarray,
    initial_transform: np.ndarray | None,
    result: Registration,
) -> None:
    """Write a PNG of `target` with `source` under `initial_transform` and under `result`."""
    source_xyz, target_xyz = (
        surface.points + surface.centre for surface in map(prepare, (source, target))
    )
    panels = {"Before": initial_transform, f"After: fitness {result.fitness:.2f}": result.transform}
    figure = Figure(figsize=(12, 6.3), layout="constrained")
    for axes, (title, transform) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        transformed_xyz = transform_points(source_xyz, validate_transform(transform))
        for name, points, colour in (
            ("target", target_xyz, "#35c4f0"),
            ("source", transformed_xyz, "#ffa23a"),
        ):
            axes.scatter(*points.T[:2], s=1.5, c=colour, lw=0, alpha=0.7, label=name)
        low, high = np.percentile(np.vstack([target_xyz, transformed_xyz])[:, :2], [2, 98], axis=0)
        limits = (low + high)[:, None] / 2 + np.array([-0.55, 0.55]) * ((high - low).max() or 1)
        axes.set(title=title, aspect="equal", facecolor="#0b0b12", xlim=limits[0], ylim=limits[1])
    axes.legend(markerscale=6, loc="upper right")
    figure.savefig(file, format="png", dpi=80)
