"""The kernel cache, and the processes that fill it."""

import functools
import os
import subprocess
import sys

import pytest

from octattention_ros.codec.kernel_warmup.processes import compile_in_processes
from octattention_ros.jit import cache
from octattention_ros.jit.cache import compute_source_checksum

SOURCES = {
    "kernels.py": "from octattention_ros.package import (\n    direct as renamed,\n)\n",
    "package/__init__.py": "",
    "package/direct.py": "from octattention_ros.transitive import FIRST, SECOND\n",
    "transitive.py": "from octattention_ros import kernels, subpackage\n",
    "subpackage/__init__.py": "",
    "package/unrelated.py": "from octattention_ros import kernels\n",
}


@pytest.mark.parametrize(
    ("changed_file", "is_imported"),
    [
        ("kernels.py", True),
        ("package/direct.py", True),
        ("transitive.py", True),
        ("subpackage/__init__.py", True),
        ("package/unrelated.py", False),
    ],
)
def test_source_checksum_depends_on_transitive_imports_only(
    changed_file, is_imported, tmp_path, monkeypatch
):
    def compute_checksum(package_directory, sources):
        for name, source in sources.items():
            (package_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (package_directory / name).write_text(source)
        monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", package_directory)
        return compute_source_checksum(str(package_directory / "kernels.py"))

    changed_sources = SOURCES | {changed_file: SOURCES[changed_file] + "LIMIT = 1\n"}
    original_checksum = compute_checksum(tmp_path / "original", SOURCES)
    changed_checksum = compute_checksum(tmp_path / "changed", changed_sources)
    assert (changed_checksum != original_checksum) == is_imported


KERNEL_PROGRAM = """
import sys
import numpy as np
from octattention_ros.jit import jit_helper, jit_kernel
from octattention_ros.jit.cache import on_first_cache_miss

@jit_helper
def double_value(value):
    return 2 * value

@jit_kernel
def find_largest(values):
    return double_value(values.max())

@jit_kernel
def increment_largest(values):
    return find_largest(values) + 1

with on_first_cache_miss(lambda: print("miss")):
    for name in sys.argv[1:]:
        print(globals()[name](np.arange(4)))
print(len(find_largest.stats.cache_misses), "numba.np.arraymath" in sys.modules)
"""


def test_processes_compile_a_kernel_once_and_link_it_from_the_cache(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL_PROGRAM)

    def start_program(*kernel_names):
        command = [sys.executable, tmp_path / "kernels.py", *kernel_names]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def read_output(process):
        return process.communicate()[0].split()

    processes = [start_program("find_largest") for _ in range(2)]
    outputs = sorted(read_output(process)[-3:] for process in processes)
    assert outputs == [["6", "0", "False"], ["6", "1", "True"]]
    output = read_output(start_program("find_largest", "increment_largest"))
    assert output == ["6", "miss", "7", "0", "True"]


ON_DEMAND_PROGRAM = """
import functools
import os
import time
from octattention_ros.codec.kernel_warmup import compile_on_demand
from octattention_ros.jit import jit_loop

@jit_loop
def increment_value(value):
    return value + 1

with compile_on_demand(functools.partial(os.mkdir, "background")):
    print(increment_value(1))
    while len(os.sched_getaffinity(0)) > 1 and not os.path.exists("background"):
        time.sleep(0.05)
"""


def test_first_cache_miss_shows_progress_and_starts_the_background_task(tmp_path):
    (tmp_path / "program.py").write_text(ON_DEMAND_PROGRAM)
    process = subprocess.run(
        [sys.executable, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.returncode, process.stdout) == (0, "2\n")
    assert ": 1 functions" in process.stderr.splitlines()[-1]


def test_compiling_processes_run_each_task_and_report_progress(tmp_path, capsys):
    tasks = [functools.partial(os.mkdir, tmp_path / name) for name in "abc"]
    assert compile_in_processes(tasks, process_count=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
    assert "3 of 3 steps" in capsys.readouterr().err.splitlines()[-1]
    assert not compile_in_processes(tasks, process_count=1)  # the directories exist


def test_warmup_loads_every_kernel_that_simulated_streams_call(tmp_path):
    program = """
import itertools
import sys
from numba.core.dispatcher import Dispatcher
from octattention_ros import codec, simulate
from octattention_ros.codec.kernel_warmup import warm_up_kernels

def list_signatures():
    return {
        (name, kernel_name, signature)
        for name, module in list(sys.modules.items())
        if name.startswith(("octattention_ros.codec", "octattention_ros.sensors"))
        for kernel_name, kernel in vars(module).items()
        if isinstance(kernel, Dispatcher) and kernel.targetoptions.get("nogil")
        for signature in kernel.signatures
    }

warm_up_kernels(models=["realtime"])
signatures = list_signatures()
for driver, lattice in [("velodyne_flat", "auto"), ("ouster", "auto"), ("hesai", "cartesian")]:
    encoder = codec.Encoder(model="realtime", lattice=lattice, keyframe_interval=3)
    decoder = codec.Decoder(model="realtime")
    for points in itertools.islice(simulate.drive(driver, 32, 1024), 3):
        decoder.decode(encoder.encode(points))
assert len(signatures) > 100
assert list_signatures() == signatures, list_signatures() - signatures
"""
    command = [sys.executable, "-c", program]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
