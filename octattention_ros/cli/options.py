"""Subcommand registration, and the options that are generated from the settings classes."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from octattention_ros.settings import Settings


def add_command(
    commands: Any,
    handler: Callable[[argparse.Namespace], int | None],
    *,
    name: str,
    summary: str,
) -> argparse.ArgumentParser:
    """Add the subcommand `name`, with the help text `summary`, and return its parser.

    `handler` takes the parsed arguments and returns the exit status, or None for 0.
    """
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler, parser=parser, command_name=name)
    return parser


def add_setting_options(parser: argparse.ArgumentParser, settings_class: type[Settings]) -> None:
    """Add an option to `parser` for each field of `settings_class`."""
    for setting in dataclasses.fields(settings_class):
        value_options: dict[str, Any] = {
            "type": str if isinstance(setting.default, str) else parse_number
        }
        if isinstance(setting.default, bool):
            value_options = {"action": argparse.BooleanOptionalAction}
        help_text = setting.metadata["meaning"].replace("%", "%%") + " (default: %(default)s)"
        parser.add_argument(
            f"--{_to_option_name(setting.name)}",
            default=setting.default,
            help=help_text,
            **value_options,
        )


def parse_number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


parse_number.__name__ = "number"  # argparse prints this name: "invalid number value"


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace an existing output")


def extract_settings(args: argparse.Namespace, settings_class: type[Settings]) -> dict[str, Any]:
    """Return the values in `args` of the fields of `settings_class`."""
    return {entry.name: getattr(args, entry.name) for entry in dataclasses.fields(settings_class)}


def format_setting_arguments(values: dict[str, Any], settings_class: type[Settings]) -> list[str]:
    """Return the arguments that set the fields of `settings_class` to `values`."""
    values_by_option = {
        _to_option_name(entry.name): values[entry.name]
        for entry in dataclasses.fields(settings_class)
    }
    return [
        f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag}={value}"
        for flag, value in values_by_option.items()
    ]


def _to_option_name(name: str) -> str:
    return name.replace("_", "-")
