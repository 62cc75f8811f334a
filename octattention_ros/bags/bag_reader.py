"""A bag on disk: one storage file, or a rosbag2 directory of them."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zstandard

from octattention_ros.bags import mcap_file, ros1_file, sqlite_file, zstd_file
from octattention_ros.bags.layout import list_bag_files, list_extra_paths, list_splits
from octattention_ros.bags.metadata import METADATA_FILE_NAME, parse_metadata_record, read_metadata
from octattention_ros.bags.records import Corruption, Message, Record, Topic

STORAGE_MODULES: dict[str, Any] = {"mcap": mcap_file, "sqlite3": sqlite_file, "ros1": ros1_file}
_MAGIC_BYTES = 16
_BLOCK_BYTES = 1 << 20


def detect_storage(path: Path) -> str | None:
    """Identify the storage format by its magic number, also inside zstd frames."""
    if zstd_file.is_compressed(path):
        prefix = zstd_file.read_prefix(path, _MAGIC_BYTES)
    else:
        with path.open("rb") as file:
            prefix = file.read(_MAGIC_BYTES)
    return next(
        (name for name, module in STORAGE_MODULES.items() if prefix.startswith(module.MAGIC)), None
    )


class BagReader:
    """Reads the bag at `path`. `read_errors` lists missing metadata and missing or empty splits."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.parent if path.name == METADATA_FILE_NAME else path
        self.is_directory, self.read_errors = path.is_dir(), list[str]()
        self._file_states = _get_file_states(path)
        self.metadata = read_metadata(path) if self.is_directory else {}
        if self.is_directory and not self.metadata:
            self.read_errors.append(
                f"its {METADATA_FILE_NAME} is missing or unreadable, as after a crash"
            )
        self._splits = list_splits(path, self.metadata) if self.is_directory else [path]
        self.files = []
        for split in self._splits:
            if self.is_directory and not split.is_file():
                self.read_errors.append(f"{split.name} is missing")
            elif self.is_directory and not _get_content_size(split):
                self.read_errors.append(f"{split.name} is empty")
            else:
                self.files.append(split)
        compression_format = self.metadata.get("compression_format") or "zstd"
        if compression_format != "zstd":
            raise ValueError(f"{path}: compression_format must be zstd, got {compression_format!r}")
        self.storage = self._identify_storage()

    def _identify_storage(self) -> str:
        storages = set(filter(None, map(detect_storage, self.files)))
        if not storages:  # the magic number may be corrupt while the records are intact
            suffixes = {zstd_file.strip_suffix(path).suffix.lower() for path in self.files}
            for name, module in STORAGE_MODULES.items():
                self.storage = name
                records = self._read_stored_records() if module.SUFFIX in suffixes else ()
                if any(isinstance(record, Message) for record in records):
                    return name
        if self.is_directory and not self.files:
            hint = "" if self.metadata else ", and no file is named as a split, such as NAME_0.mcap"
            causes = "; ".join(self.read_errors) or f"its {METADATA_FILE_NAME} lists no file"
            raise ValueError(f"{self.path} is not an MCAP, sqlite3 or ROS 1 bag: {causes}{hint}")
        if len(storages) != 1:
            raise ValueError(f"{self.path} is not an MCAP, sqlite3 or ROS 1 (version 2.0) bag")
        return storages.pop()

    def _read_stored_records(self) -> Iterator[Record]:
        """Yield the records of all files, without decompressing messages."""
        for path in self.files:
            with _open_storage(path, self.is_directory) as (uncompressed_path, _):
                yield from STORAGE_MODULES[self.storage].read_records(uncompressed_path)

    @functools.cached_property
    def _has_compressed_messages(self) -> bool:
        mode = self.metadata.get("compression_mode")
        for record in () if self.metadata else self._read_stored_records():
            mode = parse_metadata_record(record).get("compression_mode", mode)
            if isinstance(record, Message):
                has_magic = record.data.startswith(zstd_file.MAGIC)
                if not has_magic or record.topic.encoding == "cdr":
                    return has_magic
        return str(mode).lower() == "message"

    @property
    def compression_mode(self) -> str:
        """rosbag2's mode: "message", "file" or "". Without metadata, the content determines it."""
        if self._has_compressed_messages:
            return "message"
        is_declared = str(self.metadata.get("compression_mode")).lower() == "file"
        return "file" if is_declared or any(map(zstd_file.is_compressed, self.files)) else ""

    def has_changed(self) -> bool:
        """Return whether a file was added, removed or modified since the bag was opened."""
        return _get_file_states(self.path) != self._file_states

    def list_extra_files(self) -> list[Path]:
        """Return the entries of the bag's directory that are not part of the bag."""
        return list_extra_paths(self.path, self._splits) if self.is_directory else []

    def read_topics(self) -> list[Topic]:
        """Return the distinct topics of all files. A file without an index is scanned."""
        topics: list[Topic] = []
        for path in self.files:
            with _open_storage(path, self.is_directory) as (uncompressed_path, _):
                topics += STORAGE_MODULES[self.storage].read_topics(uncompressed_path) or [
                    record
                    for record in STORAGE_MODULES[self.storage].read_records(uncompressed_path)
                    if isinstance(record, Topic)
                ]
        return list(dict.fromkeys(topics))

    def detect_chunk_compression(self) -> str | None:
        """Return the algorithm of the first chunk, "" for none, or None if there is no chunk."""
        with _open_storage(self.files[0], self.is_directory) as (uncompressed_path, _):
            return STORAGE_MODULES[self.storage].detect_chunk_compression(uncompressed_path)

    def read_file(self, path: Path) -> Iterator[Record]:
        """Yield the records of `path`, which is one of `files`."""
        with _open_storage(path, self.is_directory) as (uncompressed_path, errors):
            yield from (Corruption(f"{path.name}: {error}") for error in errors)
            for record in STORAGE_MODULES[self.storage].read_records(uncompressed_path):
                if isinstance(record, Corruption):
                    yield Corruption(f"{path.name}: {record.description}")
                elif isinstance(record, Message):
                    yield self.decompress_message(record)
                else:
                    yield record

    def read_records(self) -> Iterator[Record]:
        """Yield a `Corruption` for each of `read_errors`, then the records of all files."""
        yield from map(Corruption, self.read_errors)
        for path in self.files:
            yield from self.read_file(path)

    def decompress_message(self, message: Message) -> Message | Corruption:
        """Return the stored `message` without rosbag2's per-message compression, if it has any."""
        # CDR data starts with a zero byte, so the zstd magic number is unambiguous in it.
        is_compressed = message.data.startswith(zstd_file.MAGIC) and (
            message.topic.encoding == "cdr" or self._has_compressed_messages
        )
        return _decompress_message(message) if is_compressed else message


def _get_file_states(path: Path) -> dict[Path, tuple[int, int]]:
    """Return the size and modification time of each file of the bag at `path`."""
    statuses = {file: file.stat() for file in list_bag_files(path) if file.exists()}
    return {file: (status.st_size, status.st_mtime_ns) for file, status in statuses.items()}


def _get_content_size(split: Path) -> int:
    return max(
        path.stat().st_size for path in (split, zstd_file.strip_suffix(split)) if path.is_file()
    )


def _decompress_message(message: Message) -> Message | Corruption:
    decompressor = zstandard.ZstdDecompressor().decompressobj()
    try:
        data = decompressor.decompress(message.data)
    except zstandard.ZstdError as error:
        return Corruption(f"a message on {message.topic.name} cannot be decompressed: {error}")
    if not decompressor.eof:
        return Corruption(f"a compressed message on {message.topic.name} is truncated")
    return message._replace(data=data)


def _has_common_content(first_path: Path, second_path: Path) -> bool:
    """Return whether the shorter of the two files is a prefix of the longer one."""
    with first_path.open("rb") as first_file, second_path.open("rb") as second_file:
        while first_block := first_file.read(_BLOCK_BYTES):
            if not first_block.startswith(second_file.read(len(first_block))):
                return False
    return True


@contextmanager
def _open_storage(path: Path, use_uncompressed_copy: bool) -> Iterator[tuple[Path, list[str]]]:
    """Yield the path of the uncompressed content, and the decompression errors.

    rosbag2 leaves an uncompressed copy beside a compressed split after playback or a crash. Either
    file may be incomplete, so `use_uncompressed_copy` selects the one with more content.
    """
    copy_path = zstd_file.strip_suffix(path)
    if not zstd_file.is_compressed(path) and (copy_path == path or detect_storage(path)):
        yield path, []
        return
    with tempfile.NamedTemporaryFile() as temporary_file:
        errors = zstd_file.decompress_file(path, temporary_file.file)
        uncompressed_path = Path(temporary_file.name)
        if use_uncompressed_copy and copy_path != path and copy_path.is_file():
            is_consistent = _has_common_content(uncompressed_path, copy_path)
            if (
                is_consistent or errors
            ) and copy_path.stat().st_size >= uncompressed_path.stat().st_size:
                uncompressed_path, errors = copy_path, [] if is_consistent else errors
            elif not is_consistent:
                errors.append(f"{copy_path.name} has different content, which is not converted")
        yield uncompressed_path, errors
