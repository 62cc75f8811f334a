"""Simulated depth cameras and elevation grids. Lengths are in metres."""

from typing import NamedTuple

import numpy as np

from octattention_ros.simulate.scene import Scene, generate_room, generate_street

COLOUR_POINT_DTYPE = np.dtype([(name, "<f4") for name in ("x", "y", "z", "rgb")])
# The optical frame has x to the right, y down and z forward. Its columns are in the body frame.
_OPTICAL_AXES = np.array([[0.0, 0.0, 1.0], [-1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])
_MAX_DEPTH = 12.0
_GRID_ALTITUDE = 30.0


class DepthCamera(NamedTuple):
    row_count: int = 480
    column_count: int = 640
    field_of_view: float = 1.2  # radians, horizontal
    radial_distortion: float = 0.0  # the relative change of a ray's slope at the image's side
    depth_step: float = 0.001  # 0 for continuous depths
    noise: float = 0.001  # standard deviation at a depth of 1 m; it grows with the depth's square
    dropout: float = 0.1  # the fraction of the image in patches without depth

    def compute_rays(self) -> np.ndarray:
        """Return the (rows, columns, 3) rays in the optical frame, with z = 1."""
        rows, columns = np.indices((self.row_count, self.column_count))
        s = (2 * columns + 1.3 - self.column_count) / self.column_count
        t = (2 * rows + 0.4 - self.row_count) / self.column_count
        scale = np.tan(self.field_of_view / 2) * (1 + self.radial_distortion * (s * s + t * t))
        return np.stack([s * scale, t * scale, np.ones_like(s)], axis=2)


def generate_random_camera(rng: np.random.Generator, max_column_count: int = 640) -> DepthCamera:
    """Return a camera like a structured-light, stereo, time-of-flight or simulated one."""
    column_count = int(rng.integers(max_column_count // 2, max_column_count + 1))
    return DepthCamera(
        row_count=int(column_count * rng.uniform(0.55, 1)),
        column_count=column_count,
        field_of_view=rng.uniform(0.8, 1.6),
        radial_distortion=float(rng.choice([0, rng.uniform(-0.05, 0.12)])),
        depth_step=float(rng.choice([0, 0.00025, 0.001, 0.001])),
        noise=rng.uniform(0.0001, 0.002),
        dropout=rng.uniform(0, 0.3),
    )


def simulate_depth_cloud(
    camera: DepthCamera,
    rng: np.random.Generator,
    scene: Scene | None = None,
    is_in_scene_frame: bool = False,
) -> np.ndarray:
    """Return an organised colour cloud from a random pose in `scene`, by default a random room.

    It is in the optical frame unless `is_in_scene_frame`. A pixel without depth is NaN.
    """
    scene, rays = scene or generate_room(rng), camera.compute_rays()
    rotation = _rotate_about(2, rng.uniform(0, 2 * np.pi)) @ _rotate_about(1, rng.uniform(0, 0.5))
    rotation, position = rotation @ _OPTICAL_AXES, np.array([0.1, -0.05, rng.uniform(0.4, 1.6)])
    ray_lengths = np.linalg.norm(rays, axis=2)
    directions = (rays / ray_lengths[..., None]).reshape(-1, 3) @ rotation.T
    ranges, albedo = scene.cast_rays(np.tile(position, (len(directions), 1)), directions, rng)
    depths = ranges.reshape(ray_lengths.shape) / ray_lengths
    depths[(depths > _MAX_DEPTH) | _generate_holes(depths.shape, camera.dropout, rng)] = np.nan
    depths += camera.noise * depths**2 * _generate_smooth_noise(depths.shape, 3, rng)
    if camera.depth_step:
        depths = np.rint(depths / camera.depth_step) * camera.depth_step
    xyz = rays * depths[..., None]
    return _create_cloud(xyz @ rotation.T + position if is_in_scene_frame else xyz, albedo, rng)


def simulate_elevation_grid(
    rng: np.random.Generator, shape: tuple[int, int] = (200, 200), resolution: float = 0.1
) -> np.ndarray:
    """Return the organised colour cloud of a random street from above; NaN in an unseen cell.

    As in a `grid_map`, x decreases with the column and y with the row.
    """
    rows, columns = np.indices(shape)
    x = rng.uniform(-20, 20) + (shape[1] / 2 - columns) * resolution
    y = rng.uniform(-2, 2) + (shape[0] / 2 - rows) * resolution
    origins = np.stack([x, y, np.full(shape, _GRID_ALTITUDE)], axis=2).reshape(-1, 3)
    directions = np.tile([1e-9, 1e-9, -1.0], (len(origins), 1))
    ranges, albedo = generate_street(rng).cast_rays(origins, directions, rng)
    heights = _GRID_ALTITUDE - ranges.reshape(shape) + rng.normal(0, 0.005, shape)
    xyz = np.stack([x, y, heights], axis=2)
    xyz[_generate_holes(shape, rng.uniform(0, 0.3), rng)] = np.nan
    return _create_cloud(xyz, albedo, rng)


def remove_invalid_pixels(cloud: np.ndarray) -> np.ndarray:
    """Return the flat cloud of the pixels that have a depth."""
    return cloud[np.isfinite(cloud["z"])]


def _rotate_about(axis: int, angle: float) -> np.ndarray:
    """Return the (3, 3) rotation by `angle` radians about the coordinate axis `axis`."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], axis, (0, 1))


def _generate_smooth_noise(
    shape: tuple[int, ...], wavelength: int, rng: np.random.Generator
) -> np.ndarray:
    """Return noise of unit variance that is correlated over about `wavelength` pixels."""
    frequencies = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    spectrum = np.fft.rfft2(rng.normal(size=shape)) * np.exp(-np.square(frequencies * wavelength))
    noise = np.fft.irfft2(spectrum, shape)
    return noise / noise.std()


def _generate_holes(
    shape: tuple[int, ...], fraction: float, rng: np.random.Generator
) -> np.ndarray:
    noise = _generate_smooth_noise(shape, max(shape) // 6, rng)
    return noise < np.quantile(noise, fraction)


def _create_cloud(xyz: np.ndarray, albedo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the cloud of the (rows, columns, 3) `xyz`, with a colour for each albedo."""
    shape = xyz.shape[:2]
    tints = 1 + 0.3 * np.sin(albedo.reshape(*shape, 1) * (37, 59, 83))
    brightness = albedo.reshape(shape) * (190 + 12 * _generate_smooth_noise(shape, 8, rng))
    channels = (brightness[..., None] * tints + rng.normal(0, 1, (*shape, 3))).clip(0, 255)
    cloud = np.empty(shape, COLOUR_POINT_DTYPE)
    cloud["x"], cloud["y"], cloud["z"] = xyz.transpose(2, 0, 1)
    cloud["rgb"] = (channels.astype(int) @ (1 << 16, 1 << 8, 1)).astype("<u4").view("<f4")
    return cloud
