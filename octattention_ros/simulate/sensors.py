"""Scan patterns, and the measurement model of a moving sensor."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from octattention_ros.simulate.scan_curves import SCAN_CURVE_GENERATORS, generate_scan_curves
from octattention_ros.simulate.scene import Scene

SWEEP_SECONDS = 0.1


@dataclass(frozen=True)
class SimulatedSensor:
    """The rays of one sweep in the sensor's frame, as (beams, firings) arrays."""

    elevation: np.ndarray
    azimuth: np.ndarray
    origins: np.ndarray  # (beams, firings, 3)
    range_bias: np.ndarray  # (beams, 1): residual calibration error, in metres
    noise: float = 0.01  # standard deviation of the range, in metres
    range_step: float = 0.002
    max_range: float = 120.0
    dropout: float = 0.02  # base probability of a missing return
    has_scan_curves: bool = False  # whether it is a Livox or MEMS scanner

    @property
    def directions(self) -> np.ndarray:
        """The (beams, firings, 3) unit vectors of the rays."""
        cos_elevation = np.cos(self.elevation)
        x, y = cos_elevation * np.cos(self.azimuth), cos_elevation * np.sin(self.azimuth)
        return np.stack([x, y, np.sin(self.elevation)], axis=-1)


@dataclass(frozen=True)
class SimulatedSweep:
    """One sweep as (beams, firings) arrays. `xyz` and `ranges` are NaN for a missing return."""

    sensor: SimulatedSensor
    xyz: np.ndarray  # (beams, firings, 3)
    ranges: np.ndarray
    intensity: np.ndarray  # integers, 0 to 255
    seconds: np.ndarray  # since the start of the sweep


class _ScanPattern(NamedTuple):
    elevation: np.ndarray  # (beams, firings), radians
    azimuth: np.ndarray  # (beams, firings), radians
    origins: np.ndarray  # (beams, firings, 3), metres


def create_spinning_sensor(beam_count: int = 64, firing_count: int = 1024) -> SimulatedSensor:
    """Return a spinning sensor with evenly spaced beams, in ascending order of elevation."""
    head_azimuths = np.linspace(0, -2 * np.pi, firing_count, endpoint=False)
    azimuth, elevation = np.meshgrid(head_azimuths, np.radians(np.linspace(-22.5, 10, beam_count)))
    return SimulatedSensor(
        elevation, azimuth, np.zeros((beam_count, firing_count, 3)), np.zeros((beam_count, 1))
    )


def generate_curve_sensor(
    rng: np.random.Generator, kind: str, point_count: int = 24_000
) -> SimulatedSensor:
    """Return a scanner of a `kind` in SCAN_CURVE_GENERATORS, with about `point_count` rays."""
    angles = generate_scan_curves(rng, kind, point_count)
    origins, range_bias = np.zeros((*angles.shape, 3)), np.zeros((len(angles), 1))
    return SimulatedSensor(angles.imag, angles.real, origins, range_bias, has_scan_curves=True)


def generate_random_sensor(rng: np.random.Generator) -> SimulatedSensor:
    """Return a spinning, Livox, MEMS or tilting scanner with random specifications."""
    generate_rays = (_generate_spinning_rays, _generate_curve_rays, _generate_tilting_rays)[
        rng.choice(3, p=[0.8, 0.12, 0.08])
    ]
    elevation, azimuth, origins = generate_rays(rng)
    return SimulatedSensor(
        elevation,
        azimuth,
        origins,
        range_bias=rng.normal(0, rng.uniform(0, 0.015), (len(azimuth), 1)),
        noise=np.exp(rng.uniform(np.log(0.002), np.log(0.025))),
        range_step=float(rng.choice([0.001, 0.002, 0.004, 0.008])),
        max_range=rng.uniform(60, 200),
        dropout=rng.uniform(0, 0.35) ** 2,
        has_scan_curves=generate_rays is _generate_curve_rays,
    )


def _generate_spinning_rays(rng: np.random.Generator) -> _ScanPattern:
    """Return the pattern of a spinning sensor with random laser calibration."""
    beam_count = rng.choice([16, 32, 32, 40, 64, 64, 64, 128])
    firing_count = rng.integers(900, 2300)
    uniform_positions = np.linspace(-1, 1, beam_count)
    cubic_weight = rng.choice([0, rng.uniform(0, 0.8)])  # concentrates beams near the horizon
    beam_positions = (1 - cubic_weight) * uniform_positions + cubic_weight * uniform_positions**3
    elevation_degrees = np.interp(
        beam_positions, [-1, 0, 1], [-rng.uniform(15, 35), -4, rng.uniform(1, 25)]
    )
    elevation_degrees += rng.normal(0, rng.uniform(0, 0.05), beam_count)
    head_azimuths, elevation = np.meshgrid(
        np.linspace(0, -2 * np.pi, firing_count, endpoint=False), np.radians(elevation_degrees)
    )
    azimuth = head_azimuths + rng.uniform(-0.07, 0.07, (beam_count, 1)) * rng.integers(2)
    # Each laser has a radial, a horizontal and a vertical offset from the axis.
    offsets = rng.normal(0, 0.015, (3, beam_count, 1)) * rng.integers(2, size=(3, 1, 1))
    radial, horizontal, vertical = offsets + rng.uniform(0, [0.04, 0, 0.2])[
        :, None, None
    ] * rng.integers(2)
    x = radial * np.cos(head_azimuths) - horizontal * np.sin(head_azimuths)
    y = radial * np.sin(head_azimuths) + horizontal * np.cos(head_azimuths)
    return _ScanPattern(elevation, azimuth, np.stack(np.broadcast_arrays(x, y, vertical), axis=-1))


def _generate_curve_rays(rng: np.random.Generator) -> _ScanPattern:
    """Return the pattern of a random kind of Livox or MEMS scanner."""
    kind = str(rng.choice(list(SCAN_CURVE_GENERATORS)))
    angles = generate_scan_curves(rng, kind, int(rng.integers(20_000, 80_000)))
    return _ScanPattern(angles.imag, angles.real, np.zeros((*angles.shape, 3)))


def _generate_tilting_rays(rng: np.random.Generator) -> _ScanPattern:
    """Return the pattern of a vertical line scanner on a turntable."""
    line_count, samples_per_line = rng.integers(150, 500, 2)
    azimuth, elevation = np.meshgrid(
        np.linspace(-np.pi, np.pi, line_count),
        np.linspace(-rng.uniform(0.6, 1.3), 1.5, samples_per_line),
    )
    return _ScanPattern(elevation, azimuth, np.zeros((*azimuth.shape, 3)))


def simulate_sweep(
    scene: Scene,
    sensor: SimulatedSensor,
    rng: np.random.Generator,
    position: tuple[float, float, float] = (0.0, 0.0, 1.8),
    speed: float = 0.0,
) -> SimulatedSweep:
    """Simulate a sweep that starts at `position` and moves along x at `speed` m/s.

    The points are in the sensor frame and are not deskewed.
    """
    shape, directions = sensor.azimuth.shape, sensor.directions
    seconds = np.broadcast_to(np.linspace(0, SWEEP_SECONDS, shape[1], endpoint=False), shape)
    origins = sensor.origins + position + seconds[..., None] * (speed, 0, 0)
    hits = scene.cast_rays(origins.reshape(-1, 3), directions.reshape(-1, 3), rng)
    distance, albedo = (values.reshape(shape) for values in hits)

    relative_range = np.minimum(distance / sensor.max_range, 1)
    noise = rng.normal(0, sensor.noise, shape) * (1.3 - albedo + relative_range)
    ranges = np.round((distance + sensor.range_bias + noise) / sensor.range_step)
    ranges *= sensor.range_step
    # The dropout probability increases with range and decreases with albedo.
    is_dropped = rng.random(shape) < sensor.dropout * (1.5 - albedo) + relative_range**2 / np.sqrt(
        albedo
    )
    ranges[is_dropped | (ranges < 0.3)] = np.nan
    intensity = np.round(255 * albedo * (1 - relative_range / 2) + rng.normal(0, 3, shape)).clip(
        0, 255
    )
    xyz = sensor.origins + directions * ranges[..., None]
    return SimulatedSweep(sensor, xyz, ranges, np.where(np.isnan(ranges), 0, intensity), seconds)
