"""Writes the sweeps of a bag as cloud files."""

import json
import os
import tempfile
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from octattention_ros import files
from octattention_ros.bags.bag_index import TimeRange
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.cloud_reader import iterate_sweeps
from octattention_ros.bags.records import Corruption
from octattention_ros.bags.sweep_decoding import RecordedSweep
from octattention_ros.files.export_formats import EXPORT_FORMATS, adapt_to_format
from octattention_ros.settings import DecoderSettings, require_choice

MANIFEST_NAME = "sweeps.jsonl"


@dataclass
class ExportReport:
    file_counts: Counter[str] = field(default_factory=Counter)  # by topic
    notes: list[str] = field(default_factory=list)  # what the format changed or cannot hold
    damage: list[str] = field(default_factory=list)  # input content that could not be read


def export_clouds(
    source: str | os.PathLike,
    output_directory: str | os.PathLike,
    *,
    topics: str | Iterable[str] | None = None,
    start: float | None = None,
    end: float | None = None,
    file_format: str = "pcd",
    overwrite: bool = False,
    progress: bool = False,
    **settings: Any,
) -> ExportReport:
    """Write each sweep of the bag `source` to `output_directory`/TOPIC/LOG_TIME.`file_format`.

    `topics`, `start`, `end` and `settings` are those of `clouds`. `overwrite` replaces files of the
    same names. Raise ValueError if no sweep is selected.
    """
    require_choice("file_format", EXPORT_FORMATS, file_format)
    bag, time_range, report = BagReader(Path(source)), TimeRange(start, end), ExportReport()
    files.check_paths_disjoint(bag.path, Path(output_directory))
    writer = _SweepWriter(Path(output_directory), file_format, overwrite)
    items = iterate_sweeps(bag, topics, time_range, DecoderSettings.from_mapping(settings))
    for item in tqdm(items, disable=not progress, unit=" sweeps", leave=False):
        if isinstance(item, Corruption):
            report.damage.append(item.description)
            continue
        notes = [f"{item.topic}: {note}" for note in writer.write_sweep(item)]
        report.notes += [note for note in notes if note not in report.notes]
        report.file_counts[item.topic] += 1
    writer.write_manifests()
    if not report.file_counts:
        limits = [
            f"{name}={value:g}" for name, value in time_range._asdict().items() if value is not None
        ]
        range_text = f" for {' and '.join(limits)}, in seconds from its first message" * bool(
            limits
        )
        cause = f": {report.damage[0]}" if report.damage else ""
        raise ValueError(f"{source} has no readable sweep{range_text}{cause}")
    return report


def _get_topic_directory(topic_name: str) -> Path:
    """Return a relative path. Dots are escaped, so that it has no `..` and no file's name."""
    segments = (os.fsencode(segment) for segment in topic_name.split("/") if segment)
    return Path(*(urllib.parse.quote(segment).replace(".", "%2E") for segment in segments))


class _SweepWriter:
    def __init__(self, output_directory: Path, file_format: str, overwrite: bool) -> None:
        self._output_directory, self._format = output_directory, file_format
        self._overwrite = overwrite
        self._manifests = defaultdict[Path, list[str]](list)  # JSON lines, by directory
        self._name_counts = Counter[tuple[Path, int]]()

    def write_sweep(self, sweep: RecordedSweep) -> list[str]:
        """Return what the format changed."""
        directory = self._output_directory / _get_topic_directory(sweep.topic)
        if directory not in self._manifests:
            directory.mkdir(parents=True, exist_ok=True)
            files.check_writable(directory / MANIFEST_NAME, self._overwrite)
        duplicate_count = self._name_counts[directory, sweep.log_time]
        self._name_counts[directory, sweep.log_time] += 1
        name = f"{sweep.log_time:019d}{f'_{duplicate_count:06d}' * bool(duplicate_count)}"
        files.check_writable(path := directory / f"{name}.{self._format}", self._overwrite)
        # `write_cloud` lists its output's directory, which must therefore stay small.
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
            staged_path = Path(staging_directory, path.name)
            try:
                cloud, notes = adapt_to_format(sweep.points, self._format)
                files.write_cloud(staged_path, cloud)
            except ValueError as error:
                raise ValueError(f"cannot write {path}: {error.__cause__ or error}") from error
            staged_path.replace(path)
        row = {"file": path.name, **sweep._asdict(), "points": cloud.points.size}
        self._manifests[directory].append(json.dumps(row) + "\n")
        return notes

    def write_manifests(self) -> None:
        for directory, lines in self._manifests.items():
            with files.open_atomic_output(directory / MANIFEST_NAME, self._overwrite) as file:
                file.write("".join(lines).encode())
