import array

import numpy as np
import pytest
from sensor_msgs.msg import PointCloud2, PointField
from support import create_cloud, create_sweep

from octattention_ros import codec, pointcloud2
from octattention_ros.cloud import Cloud
from octattention_ros.codec.verification import verify_reconstruction


def create_field(name, offset, datatype=PointField.FLOAT32, count=1):
    return PointField(name=name, offset=offset, datatype=datatype, count=count)


XYZ_FIELDS = [create_field("x", 0), create_field("y", 4), create_field("z", 8)]


def create_message(data=bytes(96), **overrides):
    layout = {"height": 2, "width": 3, "point_step": 16, "row_step": 48, "fields": XYZ_FIELDS}
    return PointCloud2(data=array.array("B", data), **layout | overrides)


def round_trip_message(original, **settings):
    data = codec.encode(pointcloud2.from_message(original), **settings)
    return pointcloud2.to_message(codec.Decoder().decode_cloud(data), PointCloud2, PointField)


RANDOM_BYTES = np.random.default_rng(0).bytes(96)
BIG_ENDIAN_BYTES = np.arange(1, 25, dtype=">f4").tobytes()
EDGE_CASE_MESSAGES = {
    "big-endian": create_message(
        BIG_ENDIAN_BYTES,
        is_bigendian=True,
        is_dense=True,
        fields=[*XYZ_FIELDS, create_field("i", 12)],
    ),
    "padded rows": create_message(
        BIG_ENDIAN_BYTES[:48] + bytes(5) + BIG_ENDIAN_BYTES[48:] + bytes(5),
        row_step=53,
        fields=[*XYZ_FIELDS, create_field("i", 12)],
    ),
    "several values": create_message(
        RANDOM_BYTES, fields=[*XYZ_FIELDS, create_field("rgba", 12, PointField.UINT8, 4)]
    ),
    "fields out of order": create_message(
        RANDOM_BYTES, fields=[create_field("i", 12), *XYZ_FIELDS[::-1]]
    ),
    "repeated names": create_message(
        RANDOM_BYTES, fields=[*XYZ_FIELDS, create_field("_", 12, 2, 2), create_field("_", 14, 2, 2)]
    ),
    "empty": create_message(b"", width=0, height=1, row_step=0),
    "blank": PointCloud2(),
}


@pytest.mark.parametrize("name", EDGE_CASE_MESSAGES)
def test_edge_case_message_round_trips_losslessly(name):
    assert round_trip_message(EDGE_CASE_MESSAGES[name], max_error=0) == EDGE_CASE_MESSAGES[name]


def test_from_message_reads_big_endian_values():
    points = pointcloud2.from_message(EDGE_CASE_MESSAGES["big-endian"]).points
    assert points[1, 0].tolist() == (13, 14, 15, 16)


def test_zero_row_step_and_count_are_corrected():
    decoded = round_trip_message(
        create_message(row_step=0, fields=[create_field("x", 0, count=0), *XYZ_FIELDS[1:]])
    )
    assert (decoded.row_step, decoded.fields[0].count) == (48, 1)


@pytest.mark.parametrize(
    ("invalid_message", "error_pattern"),
    [
        (create_message(bytes(95)), "data has 95 bytes"),
        (create_message(bytes(100)), "row_step 48"),
        (create_message(fields=XYZ_FIELDS[:2]), "no z"),
        (create_message(fields=[*XYZ_FIELDS, create_field("t", 14)]), "'t' at offset 14 overruns"),
        (create_message(fields=[*XYZ_FIELDS, create_field("t", 12, count=2**32 - 1)]), "overruns"),
        (create_message(fields=[*XYZ_FIELDS, create_field("t", 10)]), "'z' and 't' overlap"),
        (
            create_message(fields=[*XYZ_FIELDS, create_field("t", 12, datatype=77)]),
            "unknown datatype 77",
        ),
        (create_message(height=2**31, width=2**31), "past the limit"),
    ],
)
def test_from_message_rejects_malformed_message(invalid_message, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        pointcloud2.from_message(invalid_message)


def test_to_message_rejects_unsupported_dtype():
    with pytest.raises(ValueError, match="cannot hold"):
        pointcloud2.to_message(Cloud(create_cloud([1, 2, 3], "f2")), PointCloud2, PointField)


def test_round_trip_is_compatible_with_sensor_msgs_py():
    point_cloud2 = pytest.importorskip("sensor_msgs_py.point_cloud2", reason="it comes with ROS")
    header = PointCloud2().header
    points = create_sweep("velodyne_flat")
    fields = [
        *XYZ_FIELDS,
        create_field("intensity", 12),
        create_field("ring", 16, PointField.UINT16),
        create_field("time", 18),
    ]
    xyz = [[1.0, 2.0, 3.0], [-4.0, 5.5, 0.25]]
    for message, expected in [
        (point_cloud2.create_cloud(header, fields, points), points),
        (point_cloud2.create_cloud_xyz32(header, xyz), create_cloud(xyz)),
    ]:
        decoded_points = point_cloud2.read_points(round_trip_message(message))
        assert 0 < verify_reconstruction(expected, decoded_points, 0.02) <= 0.02
