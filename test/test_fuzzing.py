"""Short, seeded runs of the fuzz targets. `tools/fuzz.py` runs them with coverage guidance."""

import os
import pickle
import subprocess
import sys

import fuzzing
import pytest
from fuzzing import load_seed_streams, run_seeds


@pytest.mark.parametrize(
    ("target", "run_count"),
    [("link_reports", 100), ("weights_files", 60), ("format1_weights_files", 40)],
)
def test_mutated_input_is_rejected_or_harmless(target, run_count):
    run_seeds(target, run_count)


def test_mutated_input_keeps_decoder_kernels_in_bounds(cache):
    # numba reads these on import, and its cache key omits them: hence a subprocess with its own
    # cache. It compiles only the kernels that the targets call.
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_OPT": "1",
        "NUMBA_CACHE_DIR": str(cache.mkdir("bounds_checked_kernels")),
    }
    seed_streams = {name: load_seed_streams(name) for name in ("fast_format1", "paper", "realtime")}
    run_counts = "format1_frames=750", "paper_frames=12", "realtime_frames=1500", "link_packets=200"
    command = [sys.executable, "-Werror::RuntimeWarning", fuzzing.__file__, *run_counts]
    process = subprocess.run(
        command, env=environment, input=pickle.dumps(seed_streams), capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
