"""Codec settings that differ between the topics of one node or bag."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from octattention_ros.settings import (
    AXES,
    DecoderSettings,
    EncoderSettings,
    format_unknown_setting,
    require_value,
)

_ITEM_PATTERN = re.compile(r"\s*([^\s:=]+)\s*:\s*(\w[\w-]*)\s*=\s*(.*?)\s*", re.DOTALL)
_EXPECTED_SYNTAX = "TOPIC:NAME=VALUE items with semicolons between them, as /livox:max_error=0.05"
_BOOLEANS = {"true": True, "false": False}

TopicSettings = dict[str, dict[str, Any]]  # by topic and then by setting name


def parse_topic_settings(value: object) -> TopicSettings:
    """Parse `TOPIC:NAME=VALUE` items in a string or a list, or a mapping of mappings.

    Raise ValueError for invalid syntax or names. `apply_topic_settings` validates the values.
    """
    if value is None or value in ("none", ""):
        return {}
    if isinstance(value, Mapping):
        is_valid = all(isinstance(values, Mapping) for values in value.values())
        require_value(is_valid, "topic_settings", "a mapping of settings for each topic", value)
        items = [(topic, *item) for topic, values in value.items() for item in values.items()]
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        parts = [part for text in texts for part in str(text).split(";") if part.strip()]
        matches = [_ITEM_PATTERN.fullmatch(part) for part in parts]
        require_value(all(matches), "topic_settings", _EXPECTED_SYNTAX, value)
        items = [match.groups() for match in matches if match]
    topic_settings: TopicSettings = {}
    for topic, raw_name, raw_value in items:
        name = str(raw_name).replace("-", "_")
        if name in DecoderSettings.get_field_names():
            raise ValueError(f"topic_settings of {topic}: {name} applies to all topics")
        topic_settings.setdefault(topic, {})[name] = parse_setting_value(name, raw_value)
    return topic_settings


def parse_setting_value(name: str, value: Any) -> Any:
    """Convert `value`, if it is text, to the type of the encoder setting `name`."""
    if name not in (known_names := EncoderSettings.get_field_names()):
        raise ValueError(format_unknown_setting(name, known_names))
    default = getattr(EncoderSettings, name)
    if not isinstance(value, str) or isinstance(default, str):
        return value
    if isinstance(default, bool):
        return _BOOLEANS.get(value.lower(), value)
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {value!r}") from None


def format_topic_settings(topic_settings: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the string that `parse_topic_settings` parses to `topic_settings`."""

    def format_value(value: Any) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{key}={item}" for key, item in value.items())
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    items = [
        f"{topic}:{name}={format_value(value)}"
        for topic, values in topic_settings.items()
        for name, value in values.items()
    ]
    return ";".join(items) or "none"


def apply_topic_settings(
    settings: EncoderSettings, topic_settings: TopicSettings, topics: Iterable[str]
) -> dict[str, EncoderSettings]:
    """Return the settings of each of `topics`: `settings`, with its `topic_settings` applied.

    Raise ValueError for an invalid value, or if `topic_settings` names another topic.
    """
    settings_by_topic = dict.fromkeys(topics, settings)
    for topic, values in topic_settings.items():
        if topic not in settings_by_topic:
            raise ValueError(
                f"topic_settings names {topic!r}, but the topics are {list(settings_by_topic)}"
            )
        try:
            settings_by_topic[topic] = dataclasses.replace(settings, **values)
        except ValueError as error:
            raise ValueError(f"topic_settings of {topic}: {error}") from error
    return settings_by_topic


@functools.lru_cache(64)
def omit_missing_fields(
    settings: EncoderSettings, field_names: tuple[str, ...]
) -> tuple[EncoderSettings, tuple[str, ...]]:
    """Return `settings` for a cloud with `field_names`, and the named fields that it lacks.

    An encoder rejects a cloud that lacks a field in `fields` or `field_tolerance`, but settings
    that several topics share may name the fields of any of them.
    """
    named_fields = dict.fromkeys([*(settings.kept_fields or ()), *settings.tolerances])
    missing_names = tuple(name for name in named_fields if name not in (*AXES, *field_names))
    kept_fields = [name for name in settings.kept_fields or () if name not in missing_names]
    tolerances = [
        f"{name}={tolerance}"
        for name, tolerance in settings.tolerances.items()
        if name in (kept_fields or field_names)
    ]
    restricted_settings = dataclasses.replace(
        settings, fields=kept_fields or "all", field_tolerance=",".join(tolerances)
    )
    return restricted_settings, missing_names
