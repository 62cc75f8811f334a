"""Starts a node, and stops it on SIGINT or SIGTERM."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NoReturn

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from octattention_ros.nodes.dds_profile import apply_profile, find_user_profile
from octattention_ros.nodes.ros_arguments import configures_link, normalise_arguments

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_POLL_SECONDS = 0.1
_CLEANUP_TIMEOUT_SECONDS = 0.7


def install_exit_handlers() -> None:
    """Exit with status 0 and no traceback on a stop signal. For the imports before `run`."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))


def _is_compiling() -> bool:
    """Whether any thread is inside numba's compiler."""
    for innermost_frame in sys._current_frames().values():
        frame = innermost_frame
        while frame.f_back:
            if frame.f_globals.get("__name__") == "numba.core.compiler_lock":
                return True
            frame = frame.f_back
    return False


class _SignalMonitor:
    """Requests an orderly stop, or exits the process if startup or a compilation would delay it.

    Python runs signal handlers between bytecodes of the main thread, and one LLVM call can take
    seconds. So a thread waits on the wakeup descriptor, which is written immediately.
    """

    def __init__(self, node: Node, temporary_directory: Path) -> None:
        self.is_starting, self.is_stop_requested = True, False
        self._node, self._temporary_directory = node, temporary_directory
        self._wakeup_reader, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer)
        # rclpy's own handlers would shut ROS down under a worker that is about to publish.
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._monitor_signals, name="signals", daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        self.is_stop_requested = True
        if self.is_starting:
            threading.Event().wait()  # suspends the constructor while _abort() destroys its node

    def _monitor_signals(self) -> None:
        while os.read(self._wakeup_reader, 1)[0] not in _STOP_SIGNALS:
            pass
        while not (self.is_starting or _is_compiling()):
            time.sleep(_POLL_SECONDS)
        self._abort()

    def _abort(self) -> NoReturn:
        threading.Timer(_CLEANUP_TIMEOUT_SECONDS, os._exit, [0]).start()
        print("stopping during startup or kernel compilation", file=sys.stderr, flush=True)
        shutil.rmtree(self._temporary_directory, ignore_errors=True)
        if self.is_starting:
            # Releases the participant's shared memory. The node may be only partly initialised.
            with contextlib.suppress(AttributeError):
                Node.destroy_node(self._node)
        os._exit(0)


def run_node(node_class: type[Node], publishes_clouds: bool = True) -> None:
    """Spin a node until a stop signal. `publishes_clouds` selects its DDS transport settings."""
    node = object.__new__(node_class)  # so that the monitor has it during __init__
    try:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            monitor = _SignalMonitor(node, directory)
            uses_link = configures_link(sys.argv)
            user_profile = find_user_profile()
            apply_profile(directory, publishes_clouds, uses_link)
            rclpy.init(
                args=normalise_arguments(sys.argv, directory),
                signal_handler_options=SignalHandlerOptions.NO,
            )
            node_class.__init__(node)
    except (ValueError, OSError) as error:
        sys.exit(f"cannot start: {error}")
    monitor.is_starting = False
    if uses_link and user_profile:
        node.get_logger().warning(
            f"the DDS profile {user_profile} replaces the link's lease duration and datagram size "
            "limit; docs/launch.md lists the settings to add to it"
        )
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    try:
        while not monitor.is_stop_requested:
            executor.spin_once(timeout_sec=_POLL_SECONDS)
    finally:
        executor.shutdown()
        node.destroy_node()
        rclpy.shutdown()
