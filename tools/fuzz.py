"""Fuzz one of the targets in test/fuzzing.py. Needs `pip install atheris`.

python tools/fuzz.py fast_frames -max_total_time=600 [libFuzzer's other options]
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

# Compile the kernels with bounds checks, into a separate cache.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ.setdefault("NUMBA_CACHE_DIR", f"{tempfile.gettempdir()}/octattention_fuzz_{os.getuid()}")
sys.path.append(str(Path(__file__).parents[1] / "test"))

from fuzzing import TARGETS, assert_bounds_checks_enabled
from numba.core.dispatcher import Dispatcher

from octattention_ros.codec.kernel_warmup import warm_up_kernels

_LIBFUZZER_OPTIONS = "-timeout=30", "-rss_limit_mb=2000", "-malloc_limit_mb=1000", "-len_control=0"


def main() -> None:
    target = TARGETS[sys.argv[1]]
    assert_bounds_checks_enabled()
    warm_up_kernels()
    target(b"")
    # numba cannot compile instrumented bytecode, so coverage excludes the kernels.
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if name.startswith("octattention_ros") else ():
            members = vars(value).values() if isinstance(value, type) else [value]
            for member in members:
                is_defined_here = (
                    getattr(member, "__module__", None) == name != "octattention_ros.simd"
                )
                if (
                    is_defined_here
                    and hasattr(member, "__code__")
                    and not isinstance(member, Dispatcher)
                ):
                    atheris.instrument_func(member)
    atheris.Setup([sys.argv[0], *_LIBFUZZER_OPTIONS, "-max_len=256", *sys.argv[2:]], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
