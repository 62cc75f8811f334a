"""Point layouts of real drivers: fields, offsets, shape, order and invalid returns."""

from dataclasses import dataclass

import numpy as np

from octattention_ros.simulate.sensors import SWEEP_SECONDS, SimulatedSweep

_START_UNIX_TIME = 1_700_000_000


@dataclass(frozen=True)
class DriverLayout:
    """How one driver arranges a sweep in a PointCloud2."""

    fields: str  # after x, y, z, each as name:type@offset
    point_step: int
    ring_major: bool = False
    organised: bool = False
    no_return: float | None = None  # the coordinate value of a missing return; None omits it
    ticks_per_second: float = 1  # the unit of `timestamp`

    @property
    def dtype(self) -> np.dtype:
        description = f"x:f4@0 y:f4@4 z:f4@8 {self.fields}"
        field_specs = (field.replace("@", ":").split(":") for field in description.split())
        names, formats, offsets = zip(*field_specs, strict=True)
        layout = {"names": names, "formats": formats, "offsets": list(map(int, offsets))}
        return np.dtype({**layout, "itemsize": self.point_step})  # type: ignore[call-overload]


_VELODYNE_FIELDS = "intensity:f4@12 ring:u2@16 time:f4@18"
_TIMESTAMPED_FIELDS = "intensity:f4@12 ring:u2@16 timestamp:f8@18"
_OUSTER_NATIVE_FIELDS = "t:u4@16 ring:u2@20 range:u4@24"
_ORGANISED_RING_MAJOR = (True, True, np.nan)  # ring_major, organised, no_return

DRIVERS = {
    "velodyne": DriverLayout(_VELODYNE_FIELDS, 22, organised=True, no_return=np.nan),
    "velodyne_flat": DriverLayout(_VELODYNE_FIELDS, 22),
    "ouster": DriverLayout(
        "intensity:f4@16 t:u4@20 reflectivity:u2@24 ring:u2@26 ambient:u2@28 range:u4@32",
        48,
        *_ORGANISED_RING_MAJOR,
    ),
    "ouster_native": DriverLayout(
        f"{_OUSTER_NATIVE_FIELDS} signal:u2@28 reflectivity:u1@30 flags:u1@31"
        " near_ir:u2@32 window:u1@34",
        48,
        *_ORGANISED_RING_MAJOR,
    ),
    "ouster_dual": DriverLayout(
        f"{_OUSTER_NATIVE_FIELDS} signal:u2@28 reflectivity:u1@30 near_ir:u2@32"
        " flags:u1@34 window:u1@35",
        48,
        *_ORGANISED_RING_MAJOR,
    ),
    "ouster_legacy": DriverLayout(
        f"{_OUSTER_NATIVE_FIELDS} signal:u2@28 near_ir:u2@30 reflectivity:u1@32 flags:u1@33",
        48,
        *_ORGANISED_RING_MAJOR,
    ),
    "ouster_low_data": DriverLayout(
        f"{_OUSTER_NATIVE_FIELDS} reflectivity:u1@28 near_ir:u2@30 flags:u1@32",
        48,
        *_ORGANISED_RING_MAJOR,
    ),
    "ouster_xyzir": DriverLayout("intensity:f4@16 ring:u2@20", 32, *_ORGANISED_RING_MAJOR),
    "ouster_xyzi": DriverLayout("intensity:f4@16", 32, *_ORGANISED_RING_MAJOR),
    "ouster_xyz": DriverLayout("", 16, *_ORGANISED_RING_MAJOR),
    "livox": DriverLayout(
        "intensity:f4@12 tag:u1@16 line:u1@17 timestamp:f8@18",
        26,
        no_return=0,
        ticks_per_second=1e9,
    ),
    "hesai": DriverLayout(_TIMESTAMPED_FIELDS, 26, no_return=0),
    "robosense": DriverLayout("intensity:f4@12", 16, organised=True, no_return=np.nan),
    "robosense_xyzirt": DriverLayout(_TIMESTAMPED_FIELDS, 26, organised=True, no_return=np.nan),
    "nebula": DriverLayout(
        "intensity:u1@12 return_type:u1@13 channel:u2@14 azimuth:f4@16 elevation:f4@20"
        " distance:f4@24 time_stamp:u4@28",
        32,
    ),
    "realsense": DriverLayout("rgb:f4@16", 20, ring_major=True),
    "realsense_ordered": DriverLayout(
        "rgb:f4@16", 20, ring_major=True, organised=True, no_return=0
    ),
    "zed": DriverLayout("rgb:f4@12", 16, *_ORGANISED_RING_MAJOR),
    "gazebo": DriverLayout("intensity:f4@16 ring:u2@24", 32, True, True, np.inf),
    "gazebo_packed": DriverLayout("intensity:f4@12 ring:u2@16", 18, True, True, np.inf),
}


def apply_driver_layout(sweep: SimulatedSweep, driver: DriverLayout) -> np.ndarray:
    """Return `sweep` as the structured array that `driver` would publish."""
    is_missing = np.isnan(sweep.ranges)
    ranges, ring = np.nan_to_num(sweep.ranges), np.arange(len(is_missing))[:, None]
    fill_values = np.copysign(driver.no_return or 0.0, sweep.sensor.directions)
    xyz = np.where(
        is_missing[..., None], fill_values if driver.no_return == np.inf else abs(fill_values), 0
    )
    xyz[~is_missing] = sweep.xyz[~is_missing]
    field_values = {
        **dict(zip("xyz", np.moveaxis(xyz, -1, 0), strict=True)),
        **dict.fromkeys(["intensity", "signal", "reflectivity"], sweep.intensity),
        **dict.fromkeys(["ambient", "near_ir"], 300 + 2 * sweep.intensity),
        **dict.fromkeys(["ring", "channel", "line"], ring),
        **dict.fromkeys(["t", "time_stamp"], sweep.seconds * 1e9),
        **dict.fromkeys(["flags", "window", "tag", "return_type"], ~is_missing),
        "time": sweep.seconds - SWEEP_SECONDS,
        "timestamp": (_START_UNIX_TIME + sweep.seconds) * driver.ticks_per_second,
        "range": np.round(ranges * 1000),
        "distance": ranges,
        "azimuth": sweep.sensor.azimuth,
        "elevation": sweep.sensor.elevation,
        # Opaque grey. As floats, many of these bit patterns are NaNs.
        "rgb": (sweep.intensity.astype("u4") * 0x010101 | 0xFF000000).view("f4"),
    }
    axes = (0, 1) if driver.ring_major else (1, 0)
    is_published = (~is_missing | (driver.no_return is not None)).transpose(axes)
    points = np.zeros(np.count_nonzero(is_published), driver.dtype)
    for name in points.dtype.names or ():
        points[name] = np.broadcast_to(field_values[name], is_missing.shape).transpose(axes)[
            is_published
        ]
    return points.reshape(is_published.shape) if driver.organised else points
