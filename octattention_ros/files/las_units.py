"""The length in metres of one unit of a LAS file's x, y and z.

The codec's bound holds if no length is underestimated, so of conflicting ones the largest is used.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from octattention_ros.files.las_container import LasContainer

_WKT_KEYS = ((b"LASF_Projection", 2112), (b"liblas", 2112))
_GEO_KEY_DIRECTORY, _GEO_DOUBLES = (b"LASF_Projection", 34735), (b"LASF_Projection", 34736)
# GeoTIFF key IDs
_MODEL_TYPE, _GEODETIC_CRS, _PROJECTED_CRS, _VERTICAL_CRS = 1024, 2048, 3072, 4096
_GEOCENTRIC_UNIT, _ANGULAR_UNIT, _PROJECTED_UNIT, _VERTICAL_UNIT = 2052, 2054, 3076, 4099
_PROJECTION_METHOD = 3075
_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL = 2, 3
_MAX_CURVATURE_RADIUS = 6_400_500.0  # metres, of any Earth ellipsoid


class Unit(NamedTuple):
    kind: str  # "horizontal" or "vertical", in metres; "angular", in radians
    size: float


_DEGREE = Unit("angular", math.radians(1))


def compute_metres_per_unit(container: LasContainer, xyz: np.ndarray) -> np.ndarray:
    """Return (3,) factors for coordinates within the (3, 2) bounds `xyz`."""
    if not xyz.size:
        return np.ones(3)
    records = {vlr.key: vlr.data for vlr in [*container.vlrs, *container.get_evlrs()]}
    units = [unit for key in _WKT_KEYS for unit in _parse_wkt(records.get(key, b""))]
    units += _parse_geo_keys(records.get(_GEO_KEY_DIRECTORY, b""), records.get(_GEO_DOUBLES, b""))
    units = [unit for unit in units if 0 < unit.size < math.inf]
    scales = np.abs(container["scales"])
    if scales[:2].max() <= min(1e-5, scales[2] / 99):  # degrees, even if no record says so
        units.append(_DEGREE)
    # An undeclared vertical unit is either the horizontal one or the metre.
    horizontal = [unit.size for unit in units if unit.kind == "horizontal"]
    vertical = [unit.size for unit in units if unit.kind == "vertical"] or [1.0, *horizontal]
    factors = np.array([*[max(horizontal, default=1.0)] * 2, max(vertical)])
    for radians in (unit.size for unit in units if unit.kind == "angular"):
        angles = np.abs(xyz[:2]) * radians
        if angles.max() > 1.01 * math.tau:  # projected coordinates with a geographic label
            continue
        radius = _MAX_CURVATURE_RADIUS + max(xyz[2].max() * factors[2], 0)
        is_latitude = angles[1].max() <= math.pi / 2  # else the writer swapped the axes
        min_latitude = angles[1].min() if xyz[1].prod() > 0 else 0.0
        parallel_ratio = min(math.cos(min_latitude) + 1e-3, 1) if is_latitude else 1
        factors[:2] = np.maximum(factors[:2], radius * radians * np.array([parallel_ratio, 1]))
    return factors


def _parse_wkt(record: bytes) -> list[Unit]:
    text = record.partition(b"\0")[0].decode(errors="replace").strip()
    units = _get_crs_units(text) if text else []
    # PROJ rejects some writers' WKT. Treating feet as metres keeps the bound, but degrees do not.
    if not units and re.search("GEOG", text, re.IGNORECASE) and "PROJC" not in text.upper():
        return [_DEGREE]
    return units


def _get_crs_units(definition: str) -> list[Unit]:
    import pyproj

    units = []
    with suppress(pyproj.exceptions.CRSError):
        crs = pyproj.CRS(definition)
        for index, axis in enumerate(crs.axis_info):
            is_vertical = index == 2 or axis.direction in ("up", "down")
            horizontal_kind = "angular" if crs.is_geographic else "horizontal"
            kind = "vertical" if is_vertical else horizontal_kind
            units.append(Unit(kind, axis.unit_conversion_factor))
    return units


def _parse_geo_keys(directory: bytes, doubles: bytes) -> Iterator[Unit]:
    keys: dict[int, float] = {}
    for key, location, _, value in struct.iter_unpack("<4H", directory[8 : len(directory) & ~7]):
        if location == 0 and value:
            keys[key] = value
        elif location == _GEO_DOUBLES[1] and 8 * value + 8 <= len(doubles):
            keys[key] = struct.unpack_from("<d", doubles, 8 * value)[0]
    model = keys.get(_MODEL_TYPE)
    is_projected = _PROJECTED_CRS in keys or _PROJECTION_METHOD in keys
    has_angles = _GEODETIC_CRS in keys or _ANGULAR_UNIT in keys
    if model == _GEOCENTRIC_MODEL:
        yield from _get_key_units(keys, "horizontal", _GEOCENTRIC_UNIT, _GEODETIC_CRS)
    elif model == _GEOGRAPHIC_MODEL or (has_angles and not is_projected):
        yield from _get_key_units(keys, "angular", _ANGULAR_UNIT, _GEODETIC_CRS) or [_DEGREE]
    yield from _get_key_units(keys, "horizontal", _PROJECTED_UNIT, _PROJECTED_CRS)
    yield from _get_key_units(keys, "vertical", _VERTICAL_UNIT, _VERTICAL_CRS)


def _get_key_units(keys: dict[int, float], kind: str, unit_key: int, crs_key: int) -> list[Unit]:
    """An explicit unit overrides that of the CRS. A user-defined unit's size is the next key."""
    if unit_key in keys:
        from pyproj.database import get_units_map

        category = "angular" if kind == "angular" else "linear"
        for unit in get_units_map("EPSG", category).values():
            if unit.code == str(keys[unit_key]) and unit.conv_factor:
                return [Unit(kind, unit.conv_factor)]
        if unit_key + 1 in keys:
            return [Unit(kind, keys[unit_key + 1])]
    units = _get_crs_units(f"EPSG:{keys[crs_key]}") if crs_key in keys else []
    return [unit for unit in units if (unit.kind == "vertical") == (kind == "vertical")]
