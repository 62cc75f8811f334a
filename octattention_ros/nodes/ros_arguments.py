"""Reads a node's command line before the node exists."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from octattention_ros.nodes.parameters import normalise_parameter_file


def normalise_arguments(arguments: Sequence[str], directory: Path) -> list[str]:
    """Return `arguments` with each parameter file replaced by a normalised copy in `directory`."""
    normalised = list(arguments)
    for index, (option, path) in enumerate(itertools.pairwise(arguments), 1):
        if option == "--params-file":
            (copy := directory / f"{index}.yaml").write_text(normalise_parameter_file(Path(path)))
            normalised[index] = str(copy)
    return normalised


def read_parameter_sections(path: Path) -> dict[str, dict[str, Any]]:
    """Return a parameter file's values by absolute node name or wildcard, such as `/**`."""
    return dict(_flatten_sections(yaml.safe_load(normalise_parameter_file(path)), ""))


def _flatten_sections(tree: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, child in tree.items() if isinstance(tree, dict) else ():
        if key != "ros__parameters":
            yield from _flatten_sections(child, f"{prefix}/{str(key).strip('/')}")
        elif isinstance(child, dict):
            yield prefix, child


def configures_link(arguments: Sequence[str]) -> bool:
    """Whether any parameter in `arguments`, for any node, sets up a link over DDS."""
    assignments: list[tuple[str, Any]] = []
    for option, operand in itertools.pairwise(arguments):
        if option == "--params-file":
            for values in read_parameter_sections(Path(operand)).values():
                assignments += values.items()
        elif option in ("-p", "--param"):
            name, _, value = operand.partition(":=")
            assignments.append((name.rpartition(":")[2], value.strip("'\" ")))
    if any(
        name in ("zenoh_connect", "zenoh_listen") and value not in ("none", "")
        for name, value in assignments
    ):
        return False
    return any(
        (name, value) == ("transport", "packets")
        or (name == "link_domain" and not str(value).startswith("-"))
        for name, value in assignments
    )
