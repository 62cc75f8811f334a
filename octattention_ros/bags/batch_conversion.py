"""Converts a directory of bags, one bag per task, locally or on a Dask cluster."""

import filecmp
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from octattention_ros import files
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.bag_writer import rename_for_container
from octattention_ros.bags.conversion import ConversionReport
from octattention_ros.bags.layout import is_bag
from octattention_ros.bags.receipts import (
    RECEIPT_DIRECTORY_NAME,
    Receipt,
    get_receipt_path,
    hash_files,
    is_extended_by,
    read_receipt,
    write_receipt,
)
from octattention_ros.bags.sqlite_file import SUFFIX, list_log_paths


class ConversionTask(NamedTuple):
    """The conversion that is applied to each bag."""

    convert: Callable[..., ConversionReport]  # takes source, target, container and overwrite
    is_complete: Callable[[ConversionReport], bool]
    options: dict[str, Any]  # that determine the output's content, less default settings
    container: str | None
    overwrite: bool
    receipt_directory: Path


class UnconvertedInput(NamedTuple):
    """An input that was copied or skipped, and whether its output has all of its content."""

    reason: str
    is_complete: bool = True


ConversionOutcome = ConversionReport | UnconvertedInput | Exception


def iterate_inputs(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield each bag under `directory`, each file outside a bag, and each empty directory.

    Follow symbolic links, except those to `directory` or to one of its resolved `ancestors`.
    """
    ancestors |= {directory.resolve()}
    paths = sorted(directory.iterdir())
    databases = [path for path in paths if path.suffix.lower() == SUFFIX and path.is_file()]
    logs = {log for database in databases for log in list_log_paths(database)}
    for path in paths:
        if (
            path in logs
            or path.name == RECEIPT_DIRECTORY_NAME
            or files.is_staging_path(Path(path.name))
        ):
            continue
        if not path.is_dir() or is_bag(path):
            yield path
        elif path.resolve() not in ancestors:
            yield from list(iterate_inputs(path, ancestors)) or [path]


def map_targets(source: Path, target: Path, container: str | None) -> dict[Path, Path]:
    """Return the output path of each entry of the archive `source`."""
    sources: dict[Path, Path] = {}
    for path in iterate_inputs(source):
        output_path = target / path.relative_to(source)
        if container and is_bag(path):
            output_path = rename_for_container(output_path, container, path.is_dir())
        if sources.setdefault(output_path, path) != path:
            raise ValueError(f"{sources[output_path]} and {path} both map to {output_path}")
    return {path: output_path for output_path, path in sources.items()}


def _copy_file(source: Path, target: Path, overwrite: bool) -> UnconvertedInput:
    filecmp.clear_cache()
    if target.is_file() and filecmp.cmp(source, target, shallow=False):
        return UnconvertedInput("skipped: the output is up to date")
    if target.is_file() and not overwrite:
        raise ValueError(f"{target} exists and differs from its input; --force replaces it")
    files.check_writable(target, overwrite)
    with files.stage_output(target, overwrite) as temporary_path:
        shutil.copy2(source, temporary_path)
    return UnconvertedInput("copied: it is not a bag")


def _convert_bag(
    task: ConversionTask, source: Path, target: Path
) -> ConversionReport | UnconvertedInput:
    """Convert `source` and write a receipt, unless the receipt of `target` is still valid."""
    receipt_path = get_receipt_path(task.receipt_directory, target)
    input_hash, overwrite = hash_files(source), task.overwrite
    if target.is_dir() and not any(target.iterdir()):
        target.rmdir()
    elif target.exists() and not overwrite:
        receipt = read_receipt(receipt_path)
        if not receipt or receipt.output_hash != hash_files(target):
            cause = "was modified" if receipt else "has no record of its input"
        elif receipt.options != task.options:
            cause = "was converted with other options"
        elif receipt.input_hash == input_hash:
            detail = "" if receipt.is_complete else ", but lacks part of its input"
            return UnconvertedInput(
                f"skipped: the output is up to date{detail}", receipt.is_complete
            )
        elif not is_extended_by(receipt, BagReader(source)):
            cause = "has messages that are no longer in its input"
        else:
            cause, overwrite = "", True
        if cause:
            raise ValueError(f"{target} exists and {cause}; delete it, or pass --force")
    # The name of a mirrored directory, such as `drive.bag`, does not select a container.
    container = task.container or (
        f"rosbag2-{BagReader(source).storage}" if source.is_dir() else None
    )
    report = task.convert(source, target, container=container, overwrite=overwrite)
    receipt = Receipt(
        input_hash,
        hash_files(target),
        report.input_message_count,
        report.input_digest,
        task.options,
        task.is_complete(report),
    )
    write_receipt(receipt_path, receipt)
    return report


def _process_entry(task: ConversionTask, source: Path, target: Path) -> ConversionOutcome:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        files.check_paths_disjoint(source, target)
        if is_bag(source):
            return _convert_bag(task, source, target)
        if source.is_dir():
            target.mkdir(exist_ok=True)
            return UnconvertedInput("mirrored: it is an empty directory")
        return _copy_file(source, target, task.overwrite)
    except (ValueError, OSError) as error:
        return error


def convert_bags(
    task: ConversionTask, targets: dict[Path, Path], scheduler: str | None
) -> Iterator[tuple[Path, ConversionOutcome]]:
    """Apply `task` to each source and target in `targets`; yield each source with its outcome.

    `scheduler` is the address of a Dask cluster, whose workers must have the same paths mounted.
    """
    process_entry = partial(_process_entry, task)
    if not scheduler:
        yield from ((source, process_entry(source, target)) for source, target in targets.items())
        return
    from distributed import Client, as_completed

    with Client(scheduler) as client:
        sources = {
            client.submit(process_entry, source.absolute(), target.absolute(), pure=False): source
            for source, target in targets.items()
        }
        for future in as_completed(sources):
            yield sources[future], future.exception() or future.result()


def find_bags_and_cloud_files(path: Path) -> tuple[list[Path], list[list[Path]]]:
    """Return the bags at or under `path`, and its cloud files as one list for each directory."""
    input_paths = list(iterate_inputs(path)) if path.is_dir() and not is_bag(path) else [path]
    bag_paths = list(filter(is_bag, input_paths))
    if bag_paths and not files.select_cloud_files(input_paths):
        return bag_paths, []
    return bag_paths, files.find_cloud_files(path)
