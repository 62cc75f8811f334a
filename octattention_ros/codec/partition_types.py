"""The registry of the sensor partition types."""

from octattention_ros.codec.depth_image.partition import DepthImagePartition
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.codec.scan_curves.partition import ScanCurvePartition

# By stored type number. Format 1 has only the first.
SENSOR_PARTITION_TYPES: dict[int, type[SensorPartition]] = {
    1: RangeImagePartition,
    2: ScanCurvePartition,
    3: DepthImagePartition,
}
