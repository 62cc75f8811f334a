"""Scan patterns whose lasers follow curves: Livox's prisms and mirrors, and MEMS rasters.

Each generator returns (lasers, firings) complex angles, azimuth + i·elevation, in radians.
"""

from collections.abc import Callable

import numpy as np

_ANGLE_STEP = np.radians(0.01)  # of the angles in these sensors' packets


def _compute_firing_times(laser_count: int, point_count: int) -> np.ndarray:
    """Return the (lasers, firings) times, in firings, of lasers that fire in turn."""
    firings = np.arange(point_count // laser_count)
    return firings + np.arange(laser_count)[:, None] / laser_count


def _compute_laser_positions(laser_count: int) -> np.ndarray:
    """Return (lasers, 1) evenly spaced positions around 0."""
    return np.arange(laser_count)[:, None] - (laser_count - 1) / 2


def _generate_phases(rng: np.random.Generator, times: np.ndarray, period: float) -> np.ndarray:
    return 2 * np.pi * (times / period + rng.random())


def _generate_rosette(rng: np.random.Generator, point_count: int) -> np.ndarray:
    """Two counter-rotating prisms, as in the Mid-40, Mid-70, Avia and Tele-15."""
    laser_count = int(rng.choice([1, 6, 6]))
    times = _compute_firing_times(laser_count, point_count)
    period, radius = rng.uniform(300, 900), rng.uniform(0.13, 0.65)
    rosette = np.exp(1j * _generate_phases(rng, times, period))
    rosette += np.exp(-1j * _generate_phases(rng, times, period / rng.uniform(0.55, 0.95)))
    spacing = 1j * rng.uniform(0.003, 0.008) * (1 + 0.1 * radius * rosette**2)  # with distortion
    return rosette * radius / 2 + spacing * _compute_laser_positions(laser_count)


def _generate_rotating_array(rng: np.random.Generator, point_count: int) -> np.ndarray:
    """A rotating mirror behind a prism, which also rotates the four lasers, as in the Mid-360."""
    times = _compute_firing_times(4, point_count)
    azimuths = _generate_phases(rng, times, rng.uniform(260, 290))
    prism_phases = _generate_phases(rng, times, rng.uniform(4500, 5500))
    elevations = 0.39 + 0.45 * np.sin(prism_phases) + 0.02 * np.sin(azimuths + prism_phases)
    spacing = rng.uniform(0.025, 0.035) * np.exp(1j * (azimuths + rng.uniform(0, 2 * np.pi)))
    return azimuths + 1j * elevations + spacing * _compute_laser_positions(4)


def _generate_multi_line(rng: np.random.Generator, point_count: int) -> np.ndarray:
    """Six stacked lasers that oscillate horizontally and drift, as in the Horizon and HAP."""
    times = _compute_firing_times(6, point_count)
    if rng.random() < 0.5:  # the lasers fire more often in a region of interest
        firings = np.arange(times.shape[1] + 1)
        intervals = np.where(firings % rng.integers(400, 700) < 140, 0.75, 1.0)
        times = np.interp(times, firings, intervals.cumsum())
    fast_phases = _generate_phases(rng, times, rng.uniform(300, 700))
    drift_phases = _generate_phases(rng, times, rng.uniform(2e3, 5e3))
    drift = rng.uniform(0.08, 0.17) * np.exp(1j * drift_phases)
    azimuths = rng.uniform(0.55, 0.85) * np.sin(fast_phases)
    # The lasers return along a lower line, and the prisms tilt their stack.
    line = azimuths + 1j * rng.uniform(0.01, 0.06) * np.tanh(3 * np.cos(fast_phases))
    tilts = rng.uniform(0, 0.3) * np.sin(fast_phases + drift_phases)
    spacing = 1j * rng.uniform(0.005, 0.02) * np.exp(1j * tilts)
    firing_order = [0, 2, 4, 1, 3, 5] if rng.random() < 0.5 else list(range(6))
    return line + drift + spacing * _compute_laser_positions(6)[firing_order]


def _generate_mems_raster(rng: np.random.Generator, point_count: int) -> np.ndarray:
    """Five zones side by side that one mirror scans line by line, as in the RoboSense M1."""
    line_length = int(rng.integers(100, 150))
    lines, columns = np.divmod(np.arange(point_count // 5), line_length)
    positions = 2 * columns / (line_length - 1) - 1
    if rng.random() < 0.7:  # the mirror scans in both directions
        positions *= 1 - 2 * (lines % 2)
    linearity = rng.uniform(0.1, 1.0)
    azimuths = 0.22 * np.sin(linearity * positions) / np.sin(linearity)
    elevations = 0.2 - rng.uniform(0.003, 0.004) * (lines + columns / line_length)
    zones = _compute_laser_positions(5)
    # The oblique incidence on the mirror shears and bends each zone.
    distortion = zones * (0.12j * azimuths + 0.05 * elevations) + 0.15j * azimuths**2
    alignment = rng.normal(0, 0.005, (5, 1)) + 1j * (rng.normal(0, 0.005, (5, 1)) + 0.01 * zones**2)
    return azimuths + 1j * elevations + 0.42 * zones + distortion + alignment


SCAN_CURVE_GENERATORS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "rosette": _generate_rosette,
    "rotating_array": _generate_rotating_array,
    "multi_line": _generate_multi_line,
    "mems_raster": _generate_mems_raster,
}


def generate_scan_curves(rng: np.random.Generator, kind: str, point_count: int) -> np.ndarray:
    """Return the rounded angles of about `point_count` rays of `SCAN_CURVE_GENERATORS[kind]`."""
    return np.round(SCAN_CURVE_GENERATORS[kind](rng, point_count) / _ANGLE_STEP) * _ANGLE_STEP
