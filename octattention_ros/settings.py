"""Codec settings and their validation, shared by the Python API, the CLI and ROS parameters."""

import contextlib
import difflib
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

AXES = ("x", "y", "z")
DEVICES = ("auto", "cpu", "cuda")
LATTICES = ("auto", "cartesian", "beam")
MAX_THREADS = 256
MIN_WINDOW_STEP = 64  # decoding time is proportional to window length / window_step


def define_setting(default: Any, help_text: str) -> Any:
    """Return a dataclass field with a `default` value and `help_text` in its metadata."""
    return field(default=default, metadata={"meaning": help_text})


def require_value(is_valid: bool, name: str, expected: str, value: object) -> None:
    """Unless `is_valid`, raise a ValueError that states `name`, `expected` and `value`."""
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def require_choice(name: str, choices: tuple[str, ...], value: object) -> None:
    """Raise ValueError unless the `value` of the parameter `name` is one of `choices`."""
    require_value(value in choices, name, f"one of {', '.join(choices)}", value)


def is_number(value: object, number_type: type = numbers.Real) -> bool:
    """Return whether `value` is an instance of `number_type` and not a bool."""
    return isinstance(value, number_type) and not isinstance(value, bool)


def find_closest_name(
    name: str, known_names: Iterable[str], min_similarity: float = 0.0
) -> str | None:
    """Return the known name most similar to `name`, or None if below `min_similarity` (0..1)."""
    return next(iter(difflib.get_close_matches(name.lower(), known_names, 1, min_similarity)), None)


def format_unknown_setting(name: str, known_names: Iterable[str]) -> str:
    """Return the error message for the unknown setting `name`, with the closest known name."""
    return f"there is no setting {name!r}; the nearest is {find_closest_name(name, known_names)!r}"


def parse_name_list(name: str, value: object) -> tuple[str, ...]:
    """Parse `value`, a list or a comma-separated string, into distinct names.

    `name` identifies the parameter in error messages.
    """
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    names = list(items) if isinstance(items, Iterable) else []
    is_valid = bool(names) and all(isinstance(item, str) and item for item in names)
    require_value(is_valid, name, "a list of names", value)
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class RelativeTolerance:
    """An error bound in proportion to the magnitude of each original value."""

    percent: float

    def __str__(self) -> str:
        return f"{self.percent}%"


Tolerance = float | RelativeTolerance  # a float is an absolute bound


def _parse_tolerances(value: object) -> dict[str, Tolerance]:
    """Parse a mapping, or `name=number` items in a list or a comma-separated string.

    A number that is followed by a percent sign is a relative bound.
    """
    expected = "field names with numbers or percentages of 0 or more, such as intensity=2 or t=5%"
    if value is None or value in ("none", ""):
        return {}
    if isinstance(value, Mapping):
        items = list(value.items())
    else:
        pairs = [item.rpartition("=") for item in parse_name_list("field_tolerance", value)]
        items = [(name.strip(), text) for name, _, text in pairs]
    tolerances: dict[str, Tolerance] = {}
    for name, number in items:
        is_relative = isinstance(number, str) and number.strip().endswith("%")
        if is_relative or not isinstance(value, Mapping):
            with contextlib.suppress(ValueError):
                number = float(number.strip().removesuffix("%"))
        is_valid = isinstance(name, str) and name and is_number(number) and 0 <= number < math.inf
        require_value(bool(is_valid), "field_tolerance", expected, value)
        require_value(
            name not in AXES, "field_tolerance", "for other fields than x, y and z", value
        )
        tolerances[name] = RelativeTolerance(number) if is_relative and number else float(number)
    return tolerances


def _parse_box(name: str, value: Any) -> tuple[float, ...] | str:
    """Parse six numbers from a list or a comma-separated string; return "none" if unset."""
    if value is None or (isinstance(value, str) and value in ("none", "")):
        return "none"
    try:
        corners = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        corners = ()
    is_valid = len(corners) == 6 and all(corners[axis] <= corners[3 + axis] for axis in range(3))
    require_value(is_valid, name, "the minimum x, y, z and then the maximum x, y, z", value)
    return corners


SettingsT = TypeVar("SettingsT", bound="Settings")


@dataclass(frozen=True)
class Settings:
    """Base class of settings. A field's name is also its CLI flag and its ROS parameter."""

    @classmethod
    def get_field_names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def from_mapping(cls: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
        """Create settings from `values`. An unknown key raises ValueError."""
        if unknown_names := sorted(set(values).difference(cls.get_field_names())):
            raise ValueError(format_unknown_setting(unknown_names[0], cls.get_field_names()))
        return cls(**values)

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _validate_quantity(self, name: str, unit: str) -> None:
        """Require the field `name` to be a finite number of 0 or more, and store it as a float."""
        value = getattr(self, name)
        is_valid = is_number(value) and 0 <= value < math.inf
        require_value(is_valid, name, f"a number of {unit}, 0 or more", value)
        self._set_field(name, float(value))

    def _validate_integer(self, name: str, minimum: int, maximum: float = math.inf) -> None:
        """Require the field `name` to be an integer in `minimum`..`maximum`; store it as an int."""
        value = getattr(self, name)
        is_valid = (
            is_number(value) and minimum <= value <= min(maximum, 2**62) and value == int(value)
        )
        bounds = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        require_value(is_valid, name, f"an integer {bounds}", value)
        self._set_field(name, int(value))

    def _validate_boolean(self, name: str) -> None:
        require_value(
            isinstance(getattr(self, name), bool), name, "true or false", getattr(self, name)
        )


@dataclass(frozen=True)
class DecoderSettings(Settings):
    """Settings that both the encoder and the decoder use."""

    model: str | os.PathLike = define_setting(
        "fast", "entropy model: realtime, fast, best, paper, or the path of a weights file"
    )
    device: str = define_setting("auto", "auto, cpu or cuda; does not affect the output")
    threads: int = define_setting(2, "maximum number of CPU threads; does not affect the output")

    def __post_init__(self) -> None:
        require_value(
            isinstance(self.model, str | os.PathLike), "model", "a name or path", self.model
        )
        require_choice("device", DEVICES, self.device)
        self._validate_integer("threads", 1, MAX_THREADS)


@dataclass(frozen=True)
class EncoderSettings(DecoderSettings):
    """Encoder settings. Construction validates each value and converts it to canonical form."""

    max_error: float = define_setting(
        0.02, "maximum position error of a point, in metres; 0 is lossless"
    )
    fields: str | Iterable[str] | None = define_setting("all", "the fields to keep, such as x,y,z")
    keep_order: bool = define_setting(
        True, "false codes the valid points as an unordered set and merges points in the same cell"
    )
    field_tolerance: str | Mapping[str, float | str] | None = define_setting(
        "none", "maximum error of each named field, such as intensity=5%,time=1e-6"
    )
    lattice: str = define_setting(
        "auto", "geometry mode: auto (smaller output), cartesian (octree) or beam (range image)"
    )
    keyframe_interval: int = define_setting(
        1, "maximum distance between keyframes, in frames; inter frames need the previous frame"
    )
    global_registration: bool = define_setting(
        False, "in inter coding, use the learned hybrid registration when ICP fails; needs torch"
    )
    window_step: int = define_setting(
        0, "paper model only: nodes coded per window (N0); smaller is slower; 0 for a full window"
    )
    max_bytes: int | None = define_setting(
        0, "maximum frame size in bytes, met by increasing the error; 0 for no limit"
    )
    progressive: bool = define_setting(
        False, "start each frame with a coarse layer that has an error bound, in any geometry mode"
    )
    error_limit: float = define_setting(
        0.0, "error in metres above which rate control drops the farthest points; 0 for no limit"
    )
    sharp_within: float = define_setting(
        0.0, "range in metres beyond which the error bound is proportional to range; 0 disables"
    )
    min_range: float = define_setting(0.0, "remove points below this range, in metres")
    max_range: float = define_setting(
        0.0, "remove points beyond this range, in metres; 0 for no limit"
    )
    keep_box: str | Iterable[float] | None = define_setting(
        "none", "remove points outside this box: minimum x,y,z, then maximum x,y,z"
    )
    remove_box: str | Iterable[float] | None = define_setting(
        "none", "remove points inside this box, such as returns from the robot's body"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("lattice", LATTICES, self.lattice)
        self._validate_boolean("keep_order")
        self._validate_boolean("progressive")
        self._validate_boolean("global_registration")
        tolerances = _parse_tolerances(self.field_tolerance)
        tolerance_text = ",".join(f"{name}={value}" for name, value in tolerances.items())
        self._set_field("field_tolerance", tolerance_text or "none")
        names = parse_name_list("fields", "all" if self.fields is None else self.fields)
        is_valid = names == ("all",) or set(AXES) <= set(names)
        require_value(is_valid, "fields", "'all' or a list that has x, y and z", self.fields)
        self._set_field("fields", names)

        self._set_field("max_bytes", 0 if self.max_bytes is None else self.max_bytes)
        self._validate_integer("max_bytes", 0)
        self._validate_integer("keyframe_interval", 1)
        self._validate_integer("window_step", MIN_WINDOW_STEP if self.window_step else 0)
        for name in ("max_error", "error_limit", "sharp_within", "min_range", "max_range"):
            self._validate_quantity(name, "metres")
        for name, lower_bound_name in (("error_limit", "max_error"), ("max_range", "min_range")):
            value = getattr(self, name)
            require_value(
                not 0 < value < getattr(self, lower_bound_name),
                name,
                f"0, or {lower_bound_name} or more",
                value,
            )
        for name in ("keep_box", "remove_box"):
            self._set_field(name, _parse_box(name, getattr(self, name)))

    @property
    def tolerances(self) -> dict[str, Tolerance]:
        """The maximum error of each field named in `field_tolerance`."""
        return _parse_tolerances(self.field_tolerance)

    @property
    def kept_fields(self) -> tuple[str, ...] | None:
        """The names of the fields to encode, or None for all fields."""
        return None if self.fields == ("all",) else tuple(self.fields or ())
