"""Runs the installed nodes as local processes, for the demo and the tests."""

import functools
import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import rclpy
from ament_index_python.packages import get_package_prefix
from rclpy.signals import SignalHandlerOptions

_PACKAGE = "octattention_ros"
_STOP_TIMEOUT_SECONDS = 30


@functools.cache
def _reserve_domain() -> tuple[int, socket.socket]:
    """Return an unused ROS domain id, and the socket whose name locks it until exit."""
    lock_socket = socket.socket(socket.AF_UNIX)
    for domain in range(60, 100):
        with suppress(OSError):
            lock_socket.bind(f"\0{_PACKAGE}_domain_{domain}")
            return domain, lock_socket
    raise ValueError("the ROS domains from 60 to 99 are all in use by other demos or tests")


def isolate_ros_domain() -> None:
    """Confine this process and its children to loopback and a reserved ROS domain."""
    os.environ["ROS_DOMAIN_ID"] = str(_reserve_domain()[0])
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    for variable in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
        os.environ.pop(variable, None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"


def initialise_interruptible_ros() -> None:
    """Initialise rclpy so that SIGINT and SIGTERM raise KeyboardInterrupt.

    rclpy's own handlers would shut the context down, and the next spin would fail.
    """
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def create_node_command(executable: str, parameters: Mapping[str, Any]) -> list[str]:
    """Return the command line of the installed `executable`, with ROS `parameters`."""
    command = [str(Path(get_package_prefix(_PACKAGE), "lib", _PACKAGE, executable)), "--ros-args"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    return command


@contextmanager
def run_node_process(
    executable: str,
    parameters: Mapping[str, Any],
    options: Sequence[str | Path] = (),
    log: IO | int | None = None,
) -> Iterator[subprocess.Popen]:
    """Run `executable` with ROS `parameters` and extra `options`, and stop it on exit."""
    command = create_node_command(executable, parameters)
    process = subprocess.Popen([*command, *options], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(_STOP_TIMEOUT_SECONDS)
        finally:
            process.kill()
