"""What `ros2 param describe` shows of each setting."""

import dataclasses
import sys

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor

from octattention_ros.settings import DEVICES, LATTICES, MAX_THREADS, MIN_WINDOW_STEP
from octattention_ros.transport.settings import (
    MAX_DOMAIN_ID,
    MAX_FORWARD_RATE,
    MAX_LOSS_FRACTION,
    MIN_FORWARD_RATE,
    MIN_MAX_BITRATE,
)
from octattention_ros.transport.zenoh_settings import ZenohSettings

_READ_ONLY_NAMES = "transport", "link_domain", "robot_id", *ZenohSettings.get_field_names()
_MAX_INTEGER = 2**62
# Any other number may be 0 or more.
_RANGES: dict[str, tuple[float, float]] = {
    "threads": (1, MAX_THREADS),
    "keyframe_interval": (1, _MAX_INTEGER),
    "queue_bytes": (1, _MAX_INTEGER),
    "link_domain": (-1, MAX_DOMAIN_ID),
    "assumed_loss": (0.0, MAX_LOSS_FRACTION),
    "max_parity": (0.0, MAX_LOSS_FRACTION),
    "forward_rate": (MIN_FORWARD_RATE, MAX_FORWARD_RATE),
}
_CONSTRAINTS = {
    "device": f"one of {', '.join(DEVICES)}",
    "lattice": f"one of {', '.join(LATTICES)}",
    "window_step": f"0, or {MIN_WINDOW_STEP} or more",
    "max_bitrate": f"{MIN_MAX_BITRATE} or more; or 0, with transport frames",
    "error_limit": "0, or max_error or more",
    "max_range": "0, or min_range or more",
}


def create_descriptor(field: dataclasses.Field) -> ParameterDescriptor:
    # Dynamic, so that `max_error: 0` and `fields: all` pass; the settings check types.
    descriptor = ParameterDescriptor(
        description=field.metadata["meaning"],
        additional_constraints=_CONSTRAINTS.get(field.name, ""),
        read_only=field.name in _READ_ONLY_NAMES,
        dynamic_typing=True,
    )
    if type(field.default) is int:
        minimum, maximum = _RANGES.get(field.name, (0, _MAX_INTEGER))
        descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum, step=1)]
    elif type(field.default) is float:
        minimum, maximum = _RANGES.get(field.name, (0.0, sys.float_info.max))
        descriptor.floating_point_range = [FloatingPointRange(from_value=minimum, to_value=maximum)]
    return descriptor
