"""Runs one of this package's modules in a new process."""

import os
import subprocess
import sys
from typing import Any


def run_module(
    module_name: str, *arguments: str | os.PathLike, **options: Any
) -> subprocess.CompletedProcess:
    """Run `python -m module_name arguments`; `options` are passed to `subprocess.run`."""
    command = [sys.executable, "-m", module_name, *arguments]
    return subprocess.run(command, env=_create_environment(), **options)


def start_module(module_name: str, **options: Any) -> subprocess.Popen:
    """Start `python -m module_name`; `options` are passed to `subprocess.Popen`."""
    command = [sys.executable, "-m", module_name]
    return subprocess.Popen(command, env=_create_environment(), **options)


def _create_environment() -> dict[str, str]:
    """Give a child this process's `sys.path`. By default, `-m` searches the working directory."""
    return os.environ | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
