"""Atomic output: a file or directory is staged beside its destination, then renamed."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_STAGING_PREFIX = ".octattention-draft-"


def check_paths_disjoint(source: Path, target: Path) -> None:
    """Raise ValueError if writing `target` could modify `source`."""
    source_path, target_path = source.resolve(), target.resolve()
    is_linked = target.exists() and target.samefile(source)
    if (
        is_linked
        or source_path.is_relative_to(target_path)
        or target_path.is_relative_to(source_path)
    ):
        raise ValueError(
            f"the output {target} must not be, contain or lie inside the input {source}"
        )


def check_writable(path: Path, overwrite: bool, allow_directory: bool = False) -> None:
    """Raise FileExistsError if `path` exists without `overwrite`, ValueError if it is unusable."""
    if not path.parent.is_dir():
        raise ValueError(f"the output directory {path.parent} does not exist")
    if path.exists() and not (path.is_file() or (allow_directory and path.is_dir())):
        raise ValueError(f"{path} is not a regular file")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists already")


def is_staging_path(path: Path) -> bool:
    return any(part.startswith(_STAGING_PREFIX) for part in path.parts)


@contextmanager
def stage_output(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and move that to `path` on success."""
    check_writable(path, overwrite, allow_directory=True)
    prefix = f"{_STAGING_PREFIX}{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}-"
    # Delete the staging directories of killed processes, whose locks have been released.
    for stale_directory in path.parent.glob(f"{prefix}*"):
        with suppress(OSError), (stale_directory / "lock").open("r+b") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(stale_directory)
    with (
        tempfile.TemporaryDirectory(
            prefix=prefix, dir=path.parent, ignore_cleanup_errors=True
        ) as staging_directory,
        Path(staging_directory, "lock").open("wb") as lock_file,
    ):
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield (staged_path := Path(staging_directory, "new"))
        for output_path in (
            [*staged_path.rglob("*"), staged_path] if staged_path.is_dir() else [staged_path]
        ):
            _sync_to_disk(output_path)
        check_writable(path, overwrite, allow_directory=True)  # it may have been created since
        if path.exists() and (path.is_dir() or staged_path.is_dir()):
            path.rename(Path(staging_directory, "old"))
        staged_path.replace(path)
        _sync_to_disk(path.parent)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def open_atomic_output(path: Path, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a new binary file, which replaces `path` on success."""
    check_writable(path, overwrite)
    with stage_output(path, overwrite) as staged_path, staged_path.open("x+b") as file:
        yield file
