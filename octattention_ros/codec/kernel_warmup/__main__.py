"""A compiling process: runs each task from stdin, and then writes one byte to stdout."""

import gc
import os
import pickle
import queue
import sys
import threading

from octattention_ros.codec.kernel_warmup.processes import COLLECTION_THRESHOLD


def _receive_tasks(tasks: queue.SimpleQueue) -> None:
    """Exit at the end of stdin, even during a task: the parent has finished or was killed."""
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    gc.set_threshold(COLLECTION_THRESHOLD)
    results = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library writes to `results`
    tasks: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_receive_tasks, args=[tasks], daemon=True).start()
    while True:
        tasks.get()()
        os.write(results, b".")


if __name__ == "__main__":
    main()
