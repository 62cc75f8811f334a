"""The `octattention` command. Subcommands import their dependencies lazily, to start quickly."""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from octattention_ros.cli import (
    attention,
    bag,
    bench,
    compilation,
    frames,
    gpu,
    link,
    register,
    train,
    view,
)
from octattention_ros.settings import find_closest_name


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="octattention", description="Learned, bit-exact compression of LiDAR point clouds."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (frames, bag, view, link, bench, train, register, attention, compilation, gpu):
        module.add_commands(commands)
    args, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        option = unknown_arguments[0].partition("=")[0]
        closest_option = find_closest_name(option, args.parser._option_string_actions)
        hint = (
            f"; the nearest option is {closest_option}"
            if unknown_arguments[0].startswith("-")
            else ""
        )
        args.parser.error(f"unrecognised argument {unknown_arguments[0]}{hint}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    args = parse_arguments(argv)
    atexit.register(gc.freeze)  # the final collections would walk all of numba's objects
    try:
        exit_status = args.handler(args) or 0
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, which would print the error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except MemoryError:
        return _report_error("out of memory; split the input or run it with more memory")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except FileExistsError as error:
        return _report_error(f"{error}; --force replaces it")
    except ModuleNotFoundError as error:
        if error.__cause__:  # raised by this package, with the install step in its message
            return _report_error(str(error))
        return _report_error(
            f"this command needs the Python package {error.name}, which is not installed"
        )
    except OSError as error:
        return _report_error(
            f"{error.filename}: {error.strerror}" if error.filename else str(error)
        )
    except ValueError as error:
        return _report_error(str(error))


def _report_error(message: str) -> int:
    """Print `message` to stderr and return exit status 1."""
    print(f"octattention: {message}", file=sys.stderr)
    return 1
