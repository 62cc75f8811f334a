"""Estimates a pose without an initial transform, by the learned `hybrid` method.

That takes up to a second once torch is loaded. As a program, this module reads two pickled clouds
from stdin and writes their transform to stdout.
"""

import os
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from octattention_ros import registration
from octattention_ros.subprocesses import run_module

_TRANSFORM_BYTES = 4 * 4 * 8


def run_global_registration(source_xyz: np.ndarray, target_xyz: np.ndarray) -> np.ndarray:
    """Return the (4, 4) transform that aligns the (n, 3) `source_xyz` with `target_xyz`."""
    return registration.register(source_xyz, target_xyz, "hybrid").transform


def start_global_registration(source_xyz: np.ndarray, target_xyz: np.ndarray) -> Future[np.ndarray]:
    """Start `run_global_registration` in a subprocess.

    A thread would not do: importing torch blocks the other threads, and scipy fails on a partially
    imported torch.
    """

    def run_subprocess() -> np.ndarray:
        request = pickle.dumps((source_xyz, target_xyz))
        process = run_module(__name__, input=request, capture_output=True)
        if process.returncode:
            raise RuntimeError(process.stderr.decode(errors="replace")[-200:])
        return np.frombuffer(process.stdout[-_TRANSFORM_BYTES:]).reshape(4, 4)

    executor = ThreadPoolExecutor(1, "global_registration")
    future = executor.submit(run_subprocess)
    executor.shutdown(wait=False)
    return future


if __name__ == "__main__":
    os.nice(10)
    sys.stdout.buffer.write(run_global_registration(*pickle.load(sys.stdin.buffer)).tobytes())
