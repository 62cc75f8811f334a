"""The estimate of a depth camera or an elevation grid."""

from dataclasses import dataclass

from octattention_ros.codec.encoder.depth_image_quantisation import build_depth_image_partition
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.sensor_estimate import SensorEstimate
from octattention_ros.codec.partition import ReferenceFrame
from octattention_ros.codec.range_image.sensor_partition import SensorPartition
from octattention_ros.sensors.camera.estimator import CameraEstimator, CameraFit
from octattention_ros.settings import AXES


@dataclass(frozen=True, eq=False)
class CameraEstimate(SensorEstimate):
    camera_fit: CameraFit

    @classmethod
    def fit(cls, sweep: SourceSweep, previous: "CameraEstimate | None") -> "CameraEstimate | None":
        """A camera that has only moved counts as cached, because the geometry mode still holds."""
        points, previous_fit = sweep.cloud.points, previous.camera_fit if previous else None
        if not points.size or any(points.dtype[axis].kind != "f" for axis in AXES):
            return None
        estimator = CameraEstimator(
            points.shape, sweep.xyz, sweep.valid_mask, sweep.settings.max_error
        )
        if not (fit := estimator.estimate(previous_fit)):
            return None
        is_cached = previous_fit is not None and (fit.is_exact or fit.model is previous_fit.model)
        return cls(fit, is_cached=is_cached)

    def build_partitions(
        self, sweep: SourceSweep, reference: ReferenceFrame | None
    ) -> list[SensorPartition]:
        partition = build_depth_image_partition(self.camera_fit, sweep)
        return [partition] if partition else []

    @property
    def is_exact(self) -> bool:
        return self.camera_fit.is_exact
