"""The `compile` subcommand."""

from argparse import Namespace
from typing import Any

from octattention_ros.cli.options import add_command
from octattention_ros.settings import require_value


def add_commands(commands: Any) -> None:
    summary = "Compile the codec's kernels now, so that no node or command waits for that later."
    parser = add_command(commands, run_compile, name="compile", summary=summary)
    parser.add_argument(
        "--models", nargs="+", help="shipped models or weights files (default: fast realtime)"
    )
    parser.add_argument(
        "--jobs", type=int, default=0, help="number of processes (default: one a core, up to 4)"
    )


def run_compile(args: Namespace) -> None:
    from octattention_ros.codec.kernel_warmup import DEFAULT_MODEL_NAMES, list_compilation_tasks
    from octattention_ros.codec.kernel_warmup.processes import compile_in_processes
    from octattention_ros.jit.cache import require_writable_cache
    from octattention_ros.models.weights import load_weights
    from octattention_ros.transport.reed_solomon import warm_up_reed_solomon

    require_value(args.jobs >= 0, "--jobs", "0 or more", args.jobs)
    require_writable_cache()
    for model in (models := args.models or DEFAULT_MODEL_NAMES):
        load_weights(model)  # raises ValueError before any process starts
    if not compile_in_processes([*list_compilation_tasks(models), warm_up_reed_solomon], args.jobs):
        raise ChildProcessError("a compiling process failed; if memory is short, try --jobs 1")
