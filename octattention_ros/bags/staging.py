"""Writes a bag under its final name in a temporary directory, and replaces nothing but a bag."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from octattention_ros import files
from octattention_ros.bags.bag_reader import BagReader, detect_storage
from octattention_ros.bags.layout import is_bag, list_declared_splits, list_extra_paths, list_splits
from octattention_ros.bags.metadata import METADATA_FILE_NAME, read_metadata
from octattention_ros.bags.sqlite_file import list_log_paths


def _is_redundant_copy(path: Path, original: Path) -> bool:
    """Return whether `original` has all the content of the file or directory at `path`."""
    if path.is_symlink():
        return False
    if path.is_dir():
        return original.is_dir() and all(
            _is_redundant_copy(entry, original / entry.name) for entry in path.iterdir()
        )
    return original.is_file() and filecmp.cmp(path, original, shallow=False)


def _check_replaceable(source: BagReader, target: Path) -> None:
    """Raise ValueError if replacing `target` would delete anything that is not part of its bag."""
    if target.is_file() and not (is_bag(target) or detect_storage(target)):
        raise ValueError(f"{target} is not a bag, so it is not replaced")
    if not target.is_dir():
        return
    if not is_bag(target):
        raise ValueError(f"{target} is a directory but not a bag, so it is not replaced")
    bag_metadata = read_metadata(target)
    splits = list_declared_splits(target, bag_metadata) or list_splits(target, {})
    extra_paths = list_extra_paths(target, splits)
    metadata_path = target / METADATA_FILE_NAME
    if not bag_metadata and metadata_path.is_file() and metadata_path.stat().st_size:
        extra_paths.append(metadata_path)
    # The new output gets copies of these, so an identical file in `target` is not lost.
    originals = {path.name: path for path in source.list_extra_files()}
    filecmp.clear_cache()
    for path in extra_paths:
        if path.name not in originals or not _is_redundant_copy(path, originals[path.name]):
            raise ValueError(f"{target} is not replaced, because {path} is not part of its bag")


@contextmanager
def stage_bag(source: BagReader, target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the name of `target`, and move it to `target` on success."""
    # Any of the input's files may be a symbolic link into `target`.
    for path in [source.path, *source.files, *source.list_extra_files()]:
        files.check_paths_disjoint(path, target)
    # SQLite would apply the log of an earlier database to the new one.
    logs = [log for log in list_log_paths(target) if os.path.lexists(log)]
    if logs and not target.is_file():
        raise ValueError(f"{logs[0]} exists and would corrupt {target}; remove it first")
    if overwrite:
        _check_replaceable(source, target)
    with files.stage_output(target, overwrite) as temporary_path:
        staging_directory = temporary_path.with_name("staged")
        staging_directory.mkdir()
        yield (staged_path := staging_directory / target.name)
        staged_path.rename(temporary_path)
        if overwrite:
            _check_replaceable(source, target)  # files may have been added during the conversion
            for log in logs:
                log.unlink(missing_ok=True)
