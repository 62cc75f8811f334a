"""The encoder settings that a desk requests, and the limits within which a robot accepts them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from octattention_ros.settings import require_choice, require_value

_BOX_NAMES = "keep_box", "remove_box"
REMOTE_SETTING_NAMES = (
    *("max_bitrate", "max_error", "error_limit", "sharp_within", "min_range", "max_range"),
    *_BOX_NAMES,
)
_MAX_REQUEST_LENGTH = 500  # characters; a request is one datagram

Limits = dict[str, tuple[float, float]]


def _split_items(parameter: str, text: Any) -> list[tuple[str, str, str]]:
    """Return (robot id or "", name, value) for each `[ROBOT:]NAME=VALUE` item of `text`."""
    expected = "none, or NAME=VALUE items with semicolons between them"
    require_value(isinstance(text, str), parameter, expected, text)
    items = []
    for item in filter(str.strip, [] if text == "none" else text.split(";")):
        key, separator, value = item.partition("=")
        require_value(bool(separator), parameter, expected, text)
        robot_id, _, name = map(str.strip, key.rpartition(":"))
        require_choice(f"a name in {parameter}", REMOTE_SETTING_NAMES, name)
        items.append((robot_id, name, value.strip()))
    return items


def _parse_numbers(name: str, text: str, separator: str, count: int, expected: str) -> list[float]:
    try:
        numbers = list(map(float, text.split(separator)))
    except ValueError:
        numbers = []
    require_value(len(numbers) == count and not any(map(math.isnan, numbers)), name, expected, text)
    return numbers


def parse_limits(text: object) -> Limits:
    """Parse `NAME=MINIMUM..MAXIMUM` items."""
    limits = {}
    for robot_id, name, value in _split_items("remote_limits", text):
        label, expected = f"{name} in remote_limits", "MINIMUM..MAXIMUM"
        minimum, maximum = _parse_numbers(label, value, "..", 2, expected)
        require_value(minimum <= maximum and not robot_id, label, expected, value)
        limits[name] = minimum, maximum
    return limits


def _parse_value(name: str, text: str) -> list[float]:
    if name not in _BOX_NAMES:
        return _parse_numbers(name, text, ",", 1, "a number")
    return [] if text == "none" else _parse_numbers(name, text, ",", 6, "six numbers or none")


def create_requests(text: object, robot_ids: tuple[str, ...]) -> dict[str, str]:
    """Return each robot's request, from `NAME=VALUE` and `ROBOT:NAME=VALUE` items."""
    values: dict[str, dict[str, str]] = {robot_id: {} for robot_id in robot_ids}
    for item_robot_id, name, value in sorted(
        _split_items("remote_settings", text), key=lambda item: bool(item[0])
    ):
        _parse_value(name, value)
        if item_robot_id:
            require_choice("a robot in remote_settings", robot_ids, item_robot_id)
        for robot_id in [item_robot_id] if item_robot_id else robot_ids:
            values[robot_id][name] = value
    requests = {
        robot_id: ";".join(map("=".join, items.items())) for robot_id, items in values.items()
    }
    is_valid = all(len(request.encode()) <= _MAX_REQUEST_LENGTH for request in requests.values())
    require_value(is_valid, "remote_settings", f"at most {_MAX_REQUEST_LENGTH} characters", text)
    return requests


def parse_request(text: str, limits: Limits) -> dict[str, Any]:
    """Return the values in `text`. Raise ValueError unless they are all within `limits`."""
    values: dict[str, Any] = {}
    for _, name, value in _split_items("remote_settings", text):
        if name not in limits:
            raise ValueError(f"the robot's remote_limits do not include {name}")
        numbers, (minimum, maximum) = _parse_value(name, value), limits[name]
        is_valid = all(minimum <= number <= maximum for number in numbers)
        require_value(is_valid, name, f"in the robot's limits, {minimum:g}..{maximum:g}", value)
        values[name] = (numbers or "none") if name in _BOX_NAMES else numbers[0]
    return values


class RequestArbiter:
    """Selects the most recent valid request of the connected desks.

    `validate` returns the values of a request, or raises ValueError. A refused request leaves its
    desk's previous one in effect.
    """

    def __init__(self, validate: Callable[[str], dict[str, Any]]) -> None:
        self._validate = validate
        self._requests: dict[int, str] = {}
        self._accepted: dict[int, dict[str, Any]] = {}  # by desk id, oldest first
        self.refusals: dict[str, str] = {}  # the reason, by request

    def select_values(self, requests: Mapping[int, str]) -> dict[str, Any]:
        """Return the values that apply, given the current request of each desk."""
        refusals = {text: why for text, why in self.refusals.items() if text in requests.values()}
        for desk_id, text in requests.items():
            if text and text != self._requests.get(desk_id):
                try:
                    values = self._validate(text)
                except ValueError as error:
                    refusals[text] = str(error)
                else:
                    self._accepted.pop(desk_id, None)
                    self._accepted[desk_id] = values
        self._accepted = {key: value for key, value in self._accepted.items() if requests.get(key)}
        self._requests, self.refusals = dict(requests), refusals
        return next(reversed(self._accepted.values()), {})
