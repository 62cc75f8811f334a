"""Starts the installed nodes from a fork server that has already loaded the codec's kernels.

Loading them takes longer than most tests. `node_preload` is what the server imports.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import AbstractContextManager

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", "node_preload"])


def _run_script(command, environment, log_path):
    os.environ.clear()
    os.environ.update(environment)
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


class ForkedNode(AbstractContextManager):
    """The part of `subprocess.Popen` that tests use. It stops the node on exit."""

    def __init__(self, command, log_path):
        arguments = list(map(str, command)), dict(os.environ), log_path
        self._process = _CONTEXT.Process(target=_run_script, args=arguments)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout_seconds=None):
        self._process.join(timeout_seconds)
        assert self.poll() is not None, f"the node still runs after {timeout_seconds} s"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __exit__(self, *_):
        self.send_signal(signal.SIGINT)
        try:
            self.wait(30)
        finally:
            self.kill()
