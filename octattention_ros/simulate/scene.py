"""Random streets and rooms, and a ray caster. Lengths are in metres; the ground is at z = 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from octattention_ros.jit import jit_kernel

BOX, CYLINDER, ELLIPSOID = 0, 1, 2
# `depth` is the mean distance that a ray penetrates the solid; it is large for foliage.
SOLID_DTYPE = np.dtype(
    [
        ("shape", "i8"),
        ("centre", "f8", 3),
        ("half_size", "f8", 3),
        ("yaw", "f8"),
        ("depth", "f8"),
        ("albedo", "f8"),
    ]
)
_RAYS_PER_BUNDLE = 256


class _Solid(NamedTuple):
    """One record of SOLID_DTYPE."""

    shape: int
    centre: ArrayLike  # (3,)
    half_size: np.ndarray  # (3,)
    yaw: float
    depth: float
    albedo: float


@dataclass(frozen=True)
class Scene:
    """A set of solids on an uneven ground plane."""

    solids: np.ndarray  # (s,) SOLID_DTYPE
    ground_waves: np.ndarray  # (w, 4): wave number along x and y, phase, height

    def cast_rays(
        self, origins: np.ndarray, directions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n,) range (inf for no hit) and albedo of the rays, each given as (n, 3)."""
        # Rays are bundled by azimuth, so that most solids are culled for an entire bundle.
        order = np.argsort(np.arctan2(directions[:, 1], directions[:, 0]))
        penetration_factors = rng.exponential(size=len(order))
        ranges, albedo = np.empty((2, len(order)))
        ranges[order], albedo[order] = _cast_sorted_rays(
            self.solids, self.ground_waves, origins[order], directions[order], penetration_factors
        )
        return ranges, albedo


class _SceneBuilder:
    """Accumulates the solids of a random scene."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.solids: list[_Solid] = []

    def add_solid(
        self,
        shape: int,
        base: Sequence[float],
        size: Sequence[float],
        yaw: float = 0.0,
        depth: float = 0.0,
    ) -> None:
        """Add a solid of random albedo. `base` is the (x, y, z) centre of its bottom face."""
        centre = (base[0], base[1], base[2] + size[2] / 2)
        albedo = self.rng.uniform(0.1, 0.9)
        self.solids.append(_Solid(shape, centre, np.array(size) / 2, yaw, depth, albedo))

    def add_car(self, x: float, y: float) -> None:
        uniform = self.rng.uniform
        length, width, yaw = uniform(3.6, 5.2), uniform(1.6, 2.0), self.rng.normal(0, 0.08)
        self.add_solid(BOX, (x, y, 0.25), (length * 0.92, width * 0.94, 0.55), yaw, depth=0.01)
        self.add_solid(ELLIPSOID, (x, y, 0.2), (length * 1.1, width * 1.1, 0.9), yaw)
        self.add_solid(
            ELLIPSOID, (x - 0.2, y, 0.3), (length * 0.7, width, uniform(1.1, 1.6)), yaw, 0.03
        )
        for length_fraction in (-0.3, 0.3):
            for width_fraction in (-0.45, 0.45):
                self.add_solid(
                    ELLIPSOID,
                    (x + length_fraction * length, y + width_fraction * width, 0),
                    (0.65, 0.3, 0.65),
                )

    def add_tree(self, x: float, y: float) -> None:
        uniform = self.rng.uniform
        trunk_diameter, height, crown_diameter = uniform(0.15, 0.6), uniform(1.5, 4), uniform(2, 6)
        self.add_solid(
            CYLINDER, (x, y, 0), (trunk_diameter, trunk_diameter, height + 1), depth=0.005
        )
        for _ in range(3):
            dx, dy, dz = self.rng.normal(0, crown_diameter / 5, 3)
            size = tuple(crown_diameter * uniform(0.5, 1, 3))
            self.add_solid(ELLIPSOID, (x + dx, y + dy, height + dz), size, depth=uniform(0.2, 1.5))

    def add_building(self, x: float, facade_y: float, length: float) -> None:
        uniform, side = self.rng.uniform, np.sign(facade_y)
        height = uniform(3, 18)
        self.add_solid(
            BOX, (x, facade_y + side * 5, 0), (length, 10, height), depth=uniform(0, 0.01)
        )
        pillar_depth = uniform(0.1, 0.7)
        for pillar_x in np.arange(x - length / 2, x + length / 2, uniform(2, 7)):
            self.add_solid(BOX, (pillar_x, facade_y, 0), (uniform(0.3, 1.5), pillar_depth, height))
        self.add_solid(BOX, (x, facade_y, uniform(2, 3)), (length, 2 * pillar_depth, 0.3))

    def add_roadside(self, kerb_y: float) -> None:
        """Add the pavement, buildings, cars and vegetation on the side of the road at `kerb_y`."""
        rng, uniform, side = self.rng, self.rng.uniform, np.sign(kerb_y)
        pavement_width = uniform(1.5, 8)
        building_density = uniform(0.2, 1.2)
        vegetation_density = uniform(0, 1)
        self.add_solid(
            BOX,
            (0, kerb_y + side * pavement_width / 2, -1),
            (400, pavement_width, uniform(1.08, 1.18)),
        )
        if rng.random() < vegetation_density:
            lawn_y = kerb_y + side * (pavement_width * uniform(0, 1) + 30)
            self.add_solid(
                BOX, (0, lawn_y, -1), (400, 60, uniform(1.15, 1.35)), depth=uniform(0.03, 0.3)
            )
        x = -110.0
        while x < 130:
            length = uniform(6, 30)
            if rng.random() < building_density:
                self.add_building(
                    x + length / 2, kerb_y + side * (pavement_width + uniform(0, 8)), length
                )
            if rng.random() < 0.4:  # a hedge, fence or wall
                size = (length, uniform(0.1, 1.2), uniform(0.6, 2.2))
                base = (x + length / 2, kerb_y + side * pavement_width, 0)
                self.add_solid(BOX, base, size, depth=float(rng.choice([0, 0.05, 0.15, 0.4])))
            x += length + rng.exponential(4)
        for x in np.arange(-70, 90, 6.0)[rng.random(27) < uniform(0, 0.8)]:
            self.add_car(x + uniform(-0.4, 0.4), kerb_y - side * 1.1)
        for x in uniform(-80, 100, int(40 * vegetation_density)):
            self.add_tree(x, kerb_y + side * (1 + rng.exponential(8)))
        for x in uniform(-50, 70, int(40 * vegetation_density)):
            bush_base = (x, kerb_y + side * (2 + rng.exponential(6)), -0.3)
            self.add_solid(
                ELLIPSOID, bush_base, tuple(uniform(0.7, 3, 3)), depth=uniform(0.05, 0.4)
            )
        for x in uniform(-60, 80, 16):  # poles, bins and people
            width, height = [(0.1, 3), (0.2, 7), (0.6, 1), (0.45, 1.75)][rng.integers(4)]
            base = (x, kerb_y + side * uniform(0.3, pavement_width), 0)
            self.add_solid(CYLINDER, base, (width, width, height), depth=0.03 * width)

    def build_scene(self, roughness: float) -> Scene:
        """Return the scene, with ground waves whose amplitudes are proportional to `roughness`."""
        wavelengths = np.geomspace(0.4, 90, 8)
        wave_directions, phase = self.rng.uniform(0, 2 * np.pi, (2, 8))
        wave_numbers = (
            2 * np.pi / wavelengths * np.array([np.cos(wave_directions), np.sin(wave_directions)])
        )
        amplitudes = roughness * wavelengths**0.7 * self.rng.uniform(0, 1, 8)
        return Scene(
            np.array(self.solids, SOLID_DTYPE), np.column_stack([*wave_numbers, phase, amplitudes])
        )


def generate_street(rng: np.random.Generator) -> Scene:
    """Return a random street along x, with no obstacles in the lane at y = 0."""
    builder = _SceneBuilder(rng)
    for side in (-1, 1):
        builder.add_roadside(side * rng.uniform(3.5, 10))
    return builder.build_scene(roughness=rng.uniform(0.001, 0.006))


def generate_room(rng: np.random.Generator) -> Scene:
    """Return a random room around the origin, with walls, a ceiling and furniture."""
    builder, uniform = _SceneBuilder(rng), rng.uniform
    wall_distances, height = uniform(2, 12, (2, 2)), uniform(2.4, 5)
    builder.add_solid(BOX, (0, 0, height), (60, 60, 0.2))
    for side, (x, y) in zip((-1, 1), wall_distances, strict=True):
        builder.add_solid(BOX, (side * x, 0, 0), (0.2, 60, height))
        builder.add_solid(BOX, (0, side * y, 0), (60, 0.2, height))
    for x, y in uniform(-wall_distances[0], wall_distances[1], (rng.integers(10, 90), 2)):
        size = uniform(0.2, 1.3, 3) ** 2
        if np.hypot(x, y) > 0.5 + size[:2].max():
            base = (x, y, float(rng.choice([0, 0, 0.7, uniform(0, height)])))
            shape = int(rng.choice([BOX, BOX, CYLINDER, ELLIPSOID]))
            builder.add_solid(shape, base, tuple(size), float(rng.choice([0, uniform(0, np.pi)])))
    return builder.build_scene(roughness=0.0002)


@jit_kernel
def _intersect_solid(
    solid: np.void, origin: np.ndarray, direction: np.ndarray
) -> tuple[float, float]:
    """Return the ranges at which a ray enters and exits `solid`; entry > exit if it does not."""
    cos, sin, half_size = np.cos(solid["yaw"]), np.sin(solid["yaw"]), solid["half_size"]
    x, y = origin[0] - solid["centre"][0], origin[1] - solid["centre"][1]
    z, dx, dy, dz = origin[2] - solid["centre"][2], direction[0], direction[1], direction[2]
    # In these coordinates the solid is the unit cube, cylinder or ball.
    start = (
        (cos * x + sin * y) / half_size[0],
        (cos * y - sin * x) / half_size[1],
        z / half_size[2],
    )
    step = (
        (cos * dx + sin * dy) / half_size[0],
        (cos * dy - sin * dx) / half_size[1],
        dz / half_size[2],
    )
    curved_axis_count = (0, 2, 3)[solid["shape"]]
    entry_range, exit_range, a, b, c = 0.0, np.inf, 0.0, 0.0, -1.0
    for axis in range(3):
        if axis < curved_axis_count:
            a, b, c = a + step[axis] ** 2, b + start[axis] * step[axis], c + start[axis] ** 2
        else:
            low, high = (-1 - start[axis]) / step[axis], (1 - start[axis]) / step[axis]
            entry_range = max(entry_range, min(low, high))
            exit_range = min(exit_range, max(low, high))
    if curved_axis_count:
        if b * b <= a * c:
            return 1.0, 0.0
        root = np.sqrt(b * b - a * c)
        entry_range, exit_range = max(entry_range, (-b - root) / a), min(exit_range, (root - b) / a)
    return entry_range, exit_range


@jit_kernel
def _intersect_ground(waves: np.ndarray, origin: np.ndarray, direction: np.ndarray) -> float:
    """Return the range at which a ray intersects the ground, or inf if it does not."""
    if direction[2] > -0.005:
        return np.inf
    # The amplitudes are small, so evaluate the waves where the ray intersects z = 0.
    plane_range = -origin[2] / direction[2]
    x, y = origin[0] + plane_range * direction[0], origin[1] + plane_range * direction[1]
    height = 0.0
    for wave in waves:
        height += wave[3] * np.sin(wave[0] * x + wave[1] * y + wave[2])
    return max(plane_range + height / direction[2], 0.0)


@jit_kernel
def _cast_sorted_rays(
    solids: np.ndarray,
    waves: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
    penetration_factors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) range and albedo of the nearest hit of each ray, sorted by azimuth."""
    ray_count = len(origins)
    ranges, albedo = np.empty(ray_count), np.full(ray_count, 0.15)
    for ray in range(ray_count):
        ranges[ray] = _intersect_ground(waves, origins[ray], directions[ray])
    for bundle_start in range(0, ray_count, _RAYS_PER_BUNDLE):
        bundle_end = min(bundle_start + _RAYS_PER_BUNDLE, ray_count)
        azimuths = np.arctan2(
            directions[bundle_start:bundle_end, 1], directions[bundle_start:bundle_end, 0]
        )
        centre_azimuth = (azimuths[0] + azimuths[-1]) / 2
        half_angle = (azimuths[-1] - azimuths[0]) / 2
        origin_margin = 2 * np.abs(origins[bundle_start:bundle_end] - origins[bundle_start]).max()
        for solid in solids:
            x = solid["centre"][0] - origins[bundle_start, 0]
            y = solid["centre"][1] - origins[bundle_start, 1]
            radius = np.hypot(solid["half_size"][0], solid["half_size"][1]) + origin_margin
            distance = np.hypot(x, y)
            azimuth_difference = abs(
                (np.arctan2(y, x) - centre_azimuth + np.pi) % (2 * np.pi) - np.pi
            )
            if distance > radius and azimuth_difference > half_angle + np.arcsin(radius / distance):
                continue
            for ray in range(bundle_start, bundle_end):
                entry_range, exit_range = _intersect_solid(solid, origins[ray], directions[ray])
                hit_range = entry_range + solid["depth"] * penetration_factors[ray]
                if entry_range > 0 and hit_range < min(exit_range, ranges[ray]):
                    ranges[ray], albedo[ray] = hit_range, solid["albedo"]
    return ranges, albedo
