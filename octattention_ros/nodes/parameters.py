"""Parses parameter values and files from any editor, and detects misspelled names."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from octattention_ros.settings import EncoderSettings, find_closest_name, format_unknown_setting
from octattention_ros.topic_settings import format_topic_settings, parse_topic_settings
from octattention_ros.transport.settings import ReceiverSettings, SenderSettings

_SETTINGS_TYPES = SenderSettings, ReceiverSettings, EncoderSettings
PARAMETER_DEFAULTS = {
    field.name: field.default
    for settings_type in _SETTINGS_TYPES
    for field in dataclasses.fields(settings_type)
}
_MIN_NAME_SIMILARITY = 0.8
_ITEM_PARAMETERS = "topic_settings", "remote_limits", "remote_settings"


def parse_parameter_value(name: str, raw_value: Any) -> Any:
    """Convert text, or a list or mapping of text, for parameter `name`. Does not validate."""
    if name == "topic_settings" and isinstance(raw_value, dict):
        return format_topic_settings(parse_topic_settings(raw_value))
    if name in _ITEM_PARAMETERS and isinstance(raw_value, dict):
        items = raw_value.items()
        return ";".join(f"{key}={parse_parameter_value('keep_box', value)}" for key, value in items)
    if name in _ITEM_PARAMETERS and isinstance(raw_value, list):
        return ";".join(map(str, raw_value))
    # As one string, since ROS reads the y of [x, y, z] as true, and rejects [1, 1.5].
    if isinstance(raw_value, dict):
        return ",".join(f"{key}={value}" for key, value in raw_value.items())
    if isinstance(raw_value, list):
        return ",".join(map(str, raw_value))
    if name in PARAMETER_DEFAULTS and not isinstance(PARAMETER_DEFAULTS[name], int | float):
        return raw_value
    try:
        return int(raw_value) if raw_value.lstrip("-").isdigit() else float(raw_value)  # also 5e-3
    except ValueError:
        return yaml.safe_load(raw_value)


def find_misspelled_parameters(names: Iterable[str]) -> list[str]:
    """Return an error for each near miss in `names`. Other names may be for another node."""
    unknown_names = sorted(set(names).difference(PARAMETER_DEFAULTS))
    return [
        format_unknown_setting(name, PARAMETER_DEFAULTS)
        for name in unknown_names
        if find_closest_name(name, PARAMETER_DEFAULTS, _MIN_NAME_SIMILARITY)
    ]


def normalise_parameter_file(path: Path) -> str:
    """Return the parameter file at `path` as YAML that ROS's parser accepts."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).expandtabs(4)
        typed_tree, text_tree = (
            yaml.load(text, loader) for loader in (yaml.SafeLoader, yaml.BaseLoader)
        )
    except (UnicodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is not YAML: {error}") from error
    if not isinstance(typed_tree, dict) or PARAMETER_DEFAULTS.keys() & typed_tree.keys():
        typed_tree, text_tree = (
            {"/**": {"ros__parameters": tree or {}}} for tree in (typed_tree, text_tree)
        )
    sections = list(
        zip(_find_parameter_sections(typed_tree), _find_parameter_sections(text_tree), strict=True)
    )
    if not sections:
        raise ValueError(f"{path} has no settings under 'ros__parameters', with two underscores")
    for values, text_values in sections:
        values |= {
            name: parse_parameter_value(name, text_values[name])
            for name in PARAMETER_DEFAULTS.keys() & values.keys()
        }
    return yaml.safe_dump(typed_tree, sort_keys=False)


def _find_parameter_sections(tree: Any) -> Iterator[dict]:
    for key, child in tree.items() if isinstance(tree, dict) else ():
        yield from (
            [child]
            if key == "ros__parameters" and isinstance(child, dict)
            else _find_parameter_sections(child)
        )
