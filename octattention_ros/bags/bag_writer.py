"""Writes a bag with the splits, compression and metadata of another, and verifies it."""

import filecmp
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from mcap.records import Attachment, Metadata

from octattention_ros import files
from octattention_ros.bags import zstd_file
from octattention_ros.bags.bag_reader import STORAGE_MODULES, BagReader
from octattention_ros.bags.definitions import add_definition
from octattention_ros.bags.layout import list_bag_files
from octattention_ros.bags.mcap_file import McapWriter
from octattention_ros.bags.messages import is_cloud_topic
from octattention_ros.bags.metadata import (
    METADATA_FILE_NAME,
    METADATA_RECORD_KEY,
    METADATA_RECORD_NAME,
    METADATA_ROOT_KEY,
    build_metadata,
    format_metadata,
    parse_metadata_record,
)
from octattention_ros.bags.records import (
    BagStatistics,
    Message,
    Record,
    StorageWriter,
    Topic,
    TopicKey,
)
from octattention_ros.bags.ros1_file import Ros1BagWriter
from octattention_ros.bags.sqlite_file import SqliteWriter
from octattention_ros.settings import require_choice


class BagContainer(NamedTuple):
    name: str
    storage: str
    is_directory: bool


CONTAINERS = {
    container.name: container
    for container in (
        BagContainer("mcap", "mcap", False),
        BagContainer("db3", "sqlite3", False),
        BagContainer("ros1", "ros1", False),
        BagContainer("rosbag2-mcap", "mcap", True),
        BagContainer("rosbag2-sqlite3", "sqlite3", True),
    )
}
_WRITER_CLASSES: dict[str, Any] = {
    "mcap": McapWriter,
    "sqlite3": SqliteWriter,
    "ros1": Ros1BagWriter,
}
_STORAGE_BY_SUFFIX = {module.SUFFIX: name for name, module in STORAGE_MODULES.items()}
_NON_BAG_SUFFIXES = {
    *(".oct", ".xyz", ".pts", ".e57", ".obj", ".npz", ".csv", ".txt", ".json", ".yaml"),
    *(".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".lz4", ".7z"),
}


def _get_container(name: str) -> BagContainer:
    require_choice("container", tuple(CONTAINERS), name)
    return CONTAINERS[name]


def select_container(source: BagReader, target: Path, container_name: str | None) -> BagContainer:
    """Return the container `container_name`, or else the one that `target` or `source` implies.

    Raise ValueError if the suffix of `target` names a format that would not be written.
    """
    if container_name and _get_container(container_name).is_directory:
        return CONTAINERS[container_name]
    uncompressed_path = zstd_file.strip_suffix(target)
    suffix = uncompressed_path.suffix.lower()
    if files.is_cloud_file(uncompressed_path) or suffix in _NON_BAG_SUFFIXES:
        raise ValueError(
            f"{target}: the output is a bag, not a {suffix} file;"
            " name a directory, or a .mcap, .db3 or .bag file"
        )
    named_storage = _STORAGE_BY_SUFFIX.get(suffix)
    if container_name:
        if named_storage not in (None, CONTAINERS[container_name].storage):
            raise ValueError(
                f"{target}: container {container_name} does not match the suffix {suffix}"
            )
        return CONTAINERS[container_name]
    is_directory = source.is_directory and not named_storage and uncompressed_path == target
    key = named_storage or source.storage, is_directory
    if container := next((entry for entry in CONTAINERS.values() if entry[1:] == key), None):
        return container
    raise ValueError(f"{source.path}: a rosbag2 directory cannot hold ROS 1 bag files")


def rename_for_container(path: Path, container_name: str, is_directory: bool) -> Path:
    """Return the mirrored `path` of a bag with the suffix that `container_name` requires."""
    container = _get_container(container_name)
    suffix = "" if container.is_directory else STORAGE_MODULES[container.storage].SUFFIX
    if is_directory:
        return Path(f"{path}{suffix}")
    uncompressed_path = zstd_file.strip_suffix(path)
    if uncompressed_path.suffix.lower() == suffix:
        return path
    return uncompressed_path.with_suffix(
        suffix + path.suffix * bool(suffix and uncompressed_path != path)
    )


class BagWriter:
    """Writes a bag at `path` in `container`. `encodings` are those of the messages of `source`."""

    def __init__(
        self, source: BagReader, path: Path, container: BagContainer, encodings: set[str]
    ) -> None:
        self._source, self._path, self._encodings = source, path, encodings
        self._storage, self._is_directory = container.storage, container.is_directory
        self._compression_mode = source.compression_mode if self._is_directory else ""
        is_same_storage = source.storage == self._storage
        self._chunk_compression = source.detect_chunk_compression() if is_same_storage else None
        self._metadata = dict(source.metadata)
        self._file_statistics: dict[str, BagStatistics] = {}  # by file name
        self._defined_topics: dict[Topic, Topic] = {}
        self._attachment_count = 0
        self._empty_splits: list[str] = []
        if self._is_directory and "ros1" in encodings:
            raise ValueError(
                f"container {container.name} cannot hold ROS 1 messages; use ros1 or mcap"
            )
        if self._is_directory:
            path.mkdir()
        elif extra_paths := source.list_extra_files():
            raise ValueError(
                f"a single output file cannot hold {extra_paths[0]}, which is in the bag's"
                " directory; name a directory as the output"
            )

    @property
    def topics(self) -> list[Topic]:
        return [
            topic
            for statistics in self._file_statistics.values()
            for topic in statistics.topics.values()
        ]

    def write_file(self, source_path: Path, records: Iterable[Record]) -> None:
        """Write one storage file. In a directory, it is named after `source_path`."""
        storage, statistics = STORAGE_MODULES[self._storage], BagStatistics()
        path = final_path = self._path
        if self._is_directory:
            path = self._path / zstd_file.strip_suffix(source_path).with_suffix(storage.SUFFIX).name
            final_path = Path(f"{path}.zstd") if self._compression_mode == "file" else path
        else:
            path = zstd_file.strip_suffix(final_path)
        try:
            with closing(
                _WRITER_CLASSES[self._storage](path, self._encodings, self._chunk_compression)
            ) as writer:
                auxiliary_count = self._write_records(records, writer, statistics)
                has_metadata = self._is_directory or "version" in self._metadata
                writer.finish(
                    self._build_metadata({path.name: statistics}) if has_metadata else None
                )
        except sqlite3.Error as error:
            raise OSError(f"cannot write the bag: {error}") from error
        if final_path != path:
            zstd_file.compress_file(path, final_path)
            path.unlink()
        self._file_statistics[final_path.name] = statistics
        if not (statistics.topics or auxiliary_count):
            self._empty_splits.append(final_path.name)

    def _add_definition(self, topic: Topic, sample: bytes | None) -> Topic:
        if topic in self._defined_topics:
            return self._defined_topics[topic]
        defined_topic = add_definition(topic, self._metadata, sample)
        if sample is not None:
            self._defined_topics[topic] = defined_topic
        return defined_topic

    def _write_records(
        self, records: Iterable[Record], writer: StorageWriter, statistics: BagStatistics
    ) -> int:
        """Return the number of attachment and metadata records that were written."""
        topics_by_key: dict[TopicKey | Topic, Topic] = {}
        declared_topics: dict[Topic, Topic] = {}
        undefined_topics, auxiliary_count = [], 0

        def declare_topic(topic: Topic, sample: bytes | None = None) -> Topic:
            if topic not in declared_topics:
                defined_topic = self._add_definition(topic, sample)
                # Decoded clouds and clouds that were copied unchanged share one output topic.
                key = defined_topic.key if is_cloud_topic(defined_topic) else defined_topic
                if key not in topics_by_key:
                    try:
                        writer.add_topic(defined_topic)
                    except UnicodeEncodeError as error:
                        raise ValueError(
                            f"topic {topic.name!r}: {self._storage} requires UTF-8, got"
                            f" {error.object!r}"
                        ) from error
                    statistics.add(defined_topic)
                declared_topics[topic] = topics_by_key.setdefault(key, defined_topic)
            return declared_topics[topic]

        for record in records:
            if isinstance(record, Topic):
                if record.definition:
                    declare_topic(record)
                else:  # its first message identifies the definition
                    undefined_topics.append(record)
            elif isinstance(record, Message):
                record = record._replace(topic=declare_topic(record.topic, record.data))
                statistics.add(record)
                if self._compression_mode == "message":
                    record = record._replace(data=zstandard.compress(record.data))
                writer.add_message(record)
            elif isinstance(record, Attachment | Metadata) and not self._merge_metadata(record):
                writer.add_auxiliary_record(record)
                auxiliary_count += 1
                self._attachment_count += isinstance(record, Attachment)
        for topic in undefined_topics:
            declare_topic(topic)
        return auxiliary_count

    def _merge_metadata(self, record: Attachment | Metadata) -> bool:
        """Merge embedded bag metadata, and return whether the new metadata replaces `record`."""
        embedded = parse_metadata_record(record)
        self._metadata |= embedded | self._source.metadata
        if not isinstance(record, Metadata) or record.name != METADATA_RECORD_NAME:
            return False
        if record.metadata.keys() == {METADATA_RECORD_KEY} or "version" in embedded:
            return True
        return bool(embedded) and self._storage != "mcap"

    def _build_metadata(self, file_statistics: dict[str, BagStatistics]) -> dict[str, Any]:
        return build_metadata(
            self._metadata, file_statistics, self._storage, self._compression_mode
        )

    def finish(self) -> None:
        """In a directory, delete empty splits, copy the extra files and write `metadata.yaml`."""
        if not self._is_directory:
            return
        for name in self._empty_splits:
            if len(self._file_statistics) > 1:
                (self._path / name).unlink()
                del self._file_statistics[name]
        for path in self._source.list_extra_files():
            if (self._path / path.name).exists():
                raise ValueError(f"{path} has the name of one of the output's storage files")
            copy_path = shutil.copytree if path.is_dir() else shutil.copy2
            copy_path(path, self._path / path.name)
        document = {METADATA_ROOT_KEY: self._build_metadata(self._file_statistics)}
        (self._path / METADATA_FILE_NAME).write_text(format_metadata(document))

    def copy_source_if_smaller(self) -> None:
        """Replace a single-file output with its source if that is equivalent and smaller.

        This applies when no topic is converted, where only the chunk boundaries differ.
        """
        source = self._source
        if (
            not (self._is_directory or source.is_directory)
            and source.storage == self._storage != "sqlite3"
            and zstd_file.is_compressed(source.path) == zstd_file.is_compressed(self._path)
            and source.path.stat().st_size < self._path.stat().st_size
            and source.compression_mode != "message"
            and set(source.read_topics()) == set(self.topics)
        ):
            shutil.copyfile(source.path, self._path)

    def verify(self, expected_count: int) -> None:
        """Read the output back; raise OSError unless it has `expected_count` intact messages."""
        statistics, attachment_count = BagStatistics(), 0
        bag = BagReader(self._path)
        for record in bag.read_records():
            statistics.add(record)
            attachment_count += isinstance(record, Attachment)
        checksums = sum((entry.checksums for entry in self._file_statistics.values()), Counter())
        errors = list(statistics.read_errors)
        for path in bag.files:  # rosbag2 and zstd rely on the suffix, unlike `BagReader`
            if zstd_file.is_compressed(path) != (path != zstd_file.strip_suffix(path)):
                errors.append(f"the compression of {path.name} does not match its suffix")
        if statistics.message_count != expected_count:
            errors.append(f"expected {expected_count:,} messages, got {statistics.message_count:,}")
        if +statistics.checksums != checksums or attachment_count != self._attachment_count:
            errors.append("its checksums or attachments differ")
        for extra_path in self._source.list_extra_files():
            for path in list_bag_files(extra_path):
                copy_path = self._path / path.relative_to(self._source.path)
                if not filecmp.cmp(path, copy_path, shallow=False):
                    errors.append(f"the copy of {path} differs")
        if errors:
            raise OSError(f"the output failed verification: {errors[0]}")
