"""The launch files' arguments and their translation to parameters. Does not import `launch`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from octattention_ros.nodes.dds_profile import get_config_path
from octattention_ros.nodes.parameters import PARAMETER_DEFAULTS, parse_parameter_value
from octattention_ros.nodes.ros_arguments import read_parameter_sections
from octattention_ros.settings import Settings, require_choice

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class LaunchArgument(NamedTuple):
    default: str
    description: str


def _format_default(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(value) if isinstance(value, tuple) else str(value)


def list_launch_arguments(
    role: str, settings_types: Sequence[type[Settings]]
) -> dict[str, LaunchArgument]:
    arguments = {
        f"{role}_config": LaunchArgument("", "a YAML parameter file"),
        "teleop": LaunchArgument("false", "true starts from config/teleop.yaml"),
        "namespace": LaunchArgument("", "the node's namespace"),
        "name": LaunchArgument(f"{role}_node", "the node's name"),
        "use_sim_time": LaunchArgument("false", "whether to take the time from /clock"),
    }
    if role == "encoder":
        arguments["record"] = LaunchArgument(
            "", "a new directory for a bag of all but the raw clouds"
        )
    return arguments | {
        field.name: LaunchArgument(_format_default(field.default), field.metadata["meaning"])
        for settings_type in settings_types
        for field in dataclasses.fields(settings_type)
    }


def parse_boolean(name: str, values: Mapping[str, str]) -> bool:
    text = values.get(name, "false").lower()
    require_choice(name, tuple(_BOOLEANS), text)
    return _BOOLEANS[text]


def choose_node_name(role: str, namespace: str, used_full_names: Collection[str]) -> str:
    """Return the default name, with a number if `used_full_names` has it in `namespace`."""
    name, number = f"{role}_node", 1
    while f"{namespace}/{name}" in used_full_names:
        number += 1
        name = f"{role}_node_{number}"
    return name


def collect_parameters(
    role: str, values: Mapping[str, str], full_name: str
) -> list[str | dict[str, Any]]:
    """Return the parameter files and overrides for the given arguments, by rising precedence."""
    sources: list[str | dict[str, Any]] = []
    if parse_boolean("teleop", values):
        sources.append(str(get_config_path("teleop.yaml")))
    if config := values.get(f"{role}_config"):
        path = Path(config).expanduser()
        if not path.is_file():  # launch_ros would only warn
            raise ValueError(f"{role}_config {config!r} is not a file")
        sources.append(str(path))
        sections = read_parameter_sections(path)
        if full_name not in sections:  # ROS would ignore the sections for the default name
            namespace = full_name.rpartition("/")[0]
            for prefix in ("/**", "", namespace):
                section = sections.get(f"{prefix}/{role}_node", {})
                known_names = section.keys() & {*PARAMETER_DEFAULTS, "use_sim_time"}
                sources.append({name: section[name] for name in known_names})
    overrides = {
        name: parse_parameter_value(
            name, yaml.load(text, yaml.BaseLoader) if text.startswith(("[", "{")) else text
        )
        for name, text in values.items()
        if name in PARAMETER_DEFAULTS
    }
    if "use_sim_time" in values:
        overrides["use_sim_time"] = parse_boolean("use_sim_time", values)
    return list(filter(None, [*sources, overrides]))
