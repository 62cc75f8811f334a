"""The registry of the sensor estimators, and the search over them."""

from collections.abc import Sequence

from octattention_ros.codec.encoder.camera_estimate import CameraEstimate
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.scan_curve_estimate import ScanCurveEstimate
from octattention_ros.codec.encoder.sensor_estimate import SensorEstimate
from octattention_ros.codec.encoder.spinning_estimate import SpinningEstimate

# In search order: those that reject another sensor cheaply come first.
SENSOR_ESTIMATE_TYPES: tuple[type[SensorEstimate], ...] = (
    CameraEstimate,
    SpinningEstimate,
    ScanCurveEstimate,
)  # fmt: skip


def fit_sensors(
    sweep: SourceSweep,
    estimate_types: Sequence[type[SensorEstimate]],
    previous: SensorEstimate | None,
) -> list[SensorEstimate]:
    """Return the estimate from `previous` if it still holds, or else those of a search.

    The search tries the type of `previous` and then `estimate_types`, until one is conclusive.
    """
    estimates = []
    for estimate_type in sorted(estimate_types, key=lambda item: item is not type(previous)):
        state = previous if estimate_type is type(previous) else None
        if estimate := estimate_type.fit(sweep, state):
            estimates.append(estimate)
            if estimate.is_cached or estimate.is_conclusive:
                break
    return estimates
