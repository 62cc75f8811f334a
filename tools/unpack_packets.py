"""Convert a directory of Ouster or Velodyne recordings to PCD files for `octattention train`.

Needs `pip install ouster-sdk velodyne-decoder`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import ouster.sdk
import velodyne_decoder

from octattention_ros import files
from octattention_ros.cloud import Cloud, pack_columns

_OUSTER_FIELDS = ("SIGNAL", "REFLECTIVITY", "NEAR_IR", "RANGE")


def read_ouster_sweeps(path: Path) -> Iterator[np.ndarray]:
    """Yield the sweeps of `path` as the ROS driver does: destaggered, with NaN for no return."""
    source = ouster.sdk.open_source(str(path))
    sensor = source.sensor_info[0]
    xyz_lookup = ouster.sdk.core.XYZLut(sensor)
    for frame in (frame for frames in source for frame in frames if frame is not None):
        ranges = frame.field("RANGE")
        xyz = np.where(ranges[..., None] > 0, xyz_lookup(ranges), np.nan).astype(np.float32)
        relative_times = frame.timestamp - frame.timestamp[frame.timestamp > 0].min()
        images = {
            **dict(zip("xyz", np.moveaxis(xyz, -1, 0), strict=True)),
            "t": np.broadcast_to(relative_times * (frame.timestamp > 0), ranges.shape).astype("u4"),
            **{name.lower(): frame.field(name) for name in _OUSTER_FIELDS if name in frame.fields},
        }
        columns = {
            name: ouster.sdk.core.destagger(sensor, image.copy()).ravel()
            for name, image in images.items()
        }
        yield pack_columns(columns).reshape(ranges.shape)


def read_velodyne_sweeps(path: Path) -> Iterator[np.ndarray]:
    """Yield the sweeps of the pcap file `path` as flat structured arrays."""
    for _, points in velodyne_decoder.read_pcap(str(path), as_pcl_structs=True):
        yield pack_columns(
            {name: points[name] for name in ("x", "y", "z", "intensity", "ring", "time")}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vendor", choices=["ouster", "velodyne"])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    read_sweeps = read_ouster_sweeps if args.vendor == "ouster" else read_velodyne_sweeps
    args.target.mkdir(parents=True)
    for path in [*args.source.glob("*.pcap"), *args.source.glob("*.osf")]:
        for index, points in enumerate(read_sweeps(path)):
            files.write_cloud(
                args.target / f"{path.stem}_{index}.pcd", Cloud(points), overwrite=False
            )


if __name__ == "__main__":
    main()
