"""rosbag2's sqlite3 files. rosbags' reader would normalise QoS and ignore a write-ahead log."""

import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from mcap.records import Attachment, Metadata
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Writer

from octattention_ros.bags.metadata import (
    METADATA_RECORD_KEY,
    METADATA_RECORD_NAME,
    format_metadata,
)
from octattention_ros.bags.records import QOS_KEY, TYPE_HASH_KEY, Corruption, Message, Record, Topic
from octattention_ros.bags.sqlite_recovery import Row, decode_text, recover_rows

MAGIC, SUFFIX = b"SQLite format 3\0", ".db3"
_TABLES = {"schema", "metadata", "topics", "message_definitions", "messages"}
READ_ERRORS = sqlite3.DatabaseError, ValueError, MemoryError


def list_log_paths(path: Path) -> list[Path]:
    """Return the write-ahead log, rollback journal and shared-memory file of a database."""
    return [Path(f"{path}{suffix}") for suffix in ("-wal", "-journal", "-shm")]


def detect_chunk_compression(_path: Path) -> None:
    """A database has no chunks."""


@contextmanager
def open_database(path: Path) -> Iterator[tuple[sqlite3.Connection, Path]]:
    """Yield a connection and its file, which is a temporary copy if a log has to be applied."""
    with ExitStack() as stack:
        uri = f"{path.absolute().as_uri()}?immutable=1"
        if logs := [log for log in list_log_paths(path)[:2] if log.exists()]:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for source in (path, *logs):
                shutil.copyfile(source, directory / source.name)
            uri = (path := directory / path.name).as_uri()
        try:
            database = stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
        except sqlite3.Error as error:
            raise OSError(f"cannot open {path}: {error}") from error
        database.text_factory = decode_text
        with suppress(*READ_ERRORS):
            database.execute("PRAGMA writable_schema = ON")  # or a truncated file is rejected
            if logs:
                database.execute("PRAGMA wal_checkpoint")
        yield database, path


def _list_tables(database: sqlite3.Connection) -> set[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return {name for (name,) in database.execute(query)}


def _select_rows(database: sqlite3.Connection, table: str) -> list[Row]:
    if table not in _list_tables(database):
        return []
    rows = database.execute(f"SELECT * FROM {table}").fetchall()
    if not all(isinstance(value, str | int) for row in rows for value in row):
        raise ValueError(f"the table {table} has a corrupt row")
    return rows


def _build_topics(topic_rows: list[Row], definition_rows: list[Row]) -> dict[int, Topic]:
    definitions = {
        type_name: (definition.encode(errors="surrogateescape"), encoding)
        for _, type_name, encoding, definition, *_ in definition_rows
    }
    topics_by_id: dict[int, Topic] = {}
    for row in topic_rows:
        # Older schemas lack the last two columns.
        topic_id, name, type_name, encoding, qos, type_hash = (*row, "", "")[:6]
        definition, definition_encoding = definitions.get(type_name, (b"", ""))
        metadata = (QOS_KEY, qos), (TYPE_HASH_KEY, type_hash)
        topics_by_id[int(topic_id)] = Topic(
            name, type_name, encoding, definition, definition_encoding, metadata
        )
    return topics_by_id


def select_topics(database: sqlite3.Connection) -> dict[int, Topic]:
    tables = "topics", "message_definitions"
    return _build_topics(*(_select_rows(database, table) for table in tables))


def read_topics(path: Path) -> list[Topic]:
    """Return the topics, or none if their tables are corrupt."""
    with open_database(path) as (database, _), suppress(*READ_ERRORS):
        return list(select_topics(database).values())
    return []


def _is_message_row(row: Row) -> bool:
    return tuple(map(type, row)) == (int, int, int, bytes)


def _recover_topics(path: Path) -> dict[int, Topic]:
    """Identify the rows of both tables by their column types and values."""
    rows = [
        row
        for row in recover_rows(path, lambda types: set(types) == {str})
        if len(row) in (4, 5, 6)
    ]
    definition_encodings = "ros2msg", "ros2idl", "unknown", ""
    return _build_topics(
        [row for row in rows if row[2] not in definition_encodings],
        [row for row in rows if row[2] in definition_encodings],
    )


def _read_message_rows(database: sqlite3.Connection, path: Path) -> Iterator[Any]:
    """Yield (id, topic_id, timestamp, data) in order. After an error, scan the file's pages."""
    last_id = -1
    try:
        for row in database.execute(
            "SELECT id, topic_id, timestamp, data FROM messages ORDER BY id"
        ):
            if not _is_message_row(row) or row[0] <= last_id:
                raise ValueError("a row is corrupt")
            last_id = row[0]
            yield row
    except READ_ERRORS as error:
        yield Corruption(f"it is truncated or corrupt after row {max(last_id, 0)}: {error}")
        rows = recover_rows(path, lambda types: types == [int, int, bytes])
        yield from (row for row in rows if row[0] > last_id)


def read_records(path: Path) -> Iterator[Record]:
    """Yield the topics, the embedded metadata, the messages by row ID, and any `Corruption`."""
    with open_database(path) as (database, database_path):
        try:
            topics_by_id = select_topics(database)
        except READ_ERRORS as error:
            yield Corruption(f"its topic tables are truncated or corrupt: {error}")
            topics_by_id = _recover_topics(database_path)
        yield from topics_by_id.values()
        try:
            for *_, text in _select_rows(database, "metadata")[-1:]:
                yield Metadata(METADATA_RECORD_NAME, {METADATA_RECORD_KEY: text})
            for table in sorted(_list_tables(database) - _TABLES):
                yield Corruption(
                    f"the table {table!r} is not part of rosbag2's schema and is not read"
                )
        except READ_ERRORS as error:
            yield Corruption(f"its metadata table is truncated or corrupt: {error}")
        undefined_counts = Counter[int]()
        for row in _read_message_rows(database, database_path):
            if isinstance(row, Corruption):
                yield row
            elif row[1] in topics_by_id:
                yield Message(topics_by_id[row[1]], row[2], row[2], 0, row[3])
            else:
                undefined_counts[row[1]] += 1
        for topic_id, count in undefined_counts.items():
            yield Corruption(f"{count:,} messages have topic_id {topic_id}, whose row is lost")


class SqliteWriter:
    def __init__(self, path: Path, _encodings: set[str], _compression: str | None) -> None:
        self._database = sqlite3.connect(path)
        # The file is staged until it is complete, so it needs no journal.
        self._database.executescript(f"PRAGMA journal_mode = OFF; {Sqlite3Writer.SQLITE_SCHEMA}")
        self._topic_ids: dict[Topic, int] = {}

    def add_topic(self, topic: Topic) -> None:
        if topic.encoding == "ros1":
            raise ValueError(f"a sqlite3 bag cannot hold the ROS 1 messages of {topic.name}")
        type_hash = topic.get_metadata(TYPE_HASH_KEY)
        is_defined = any(
            added_topic.type == topic.type and added_topic.definition
            for added_topic in self._topic_ids
        )
        if topic.definition and not is_defined:
            self._database.execute(  # the cast keeps a definition that is not UTF-8
                "INSERT INTO message_definitions VALUES (NULL, ?, ?, CAST(? AS TEXT), ?)",
                (topic.type, topic.definition_encoding, topic.definition, type_hash),
            )
        self._topic_ids[topic] = len(self._topic_ids) + 1
        self._insert_row(
            "topics", self._topic_ids[topic], *topic[:3], topic.get_metadata(QOS_KEY), type_hash
        )

    def add_message(self, message: Message) -> None:
        self._insert_row(
            "messages", None, self._topic_ids[message.topic], message.log_time, message.data
        )

    def add_auxiliary_record(self, record: Attachment | Metadata) -> None:
        raise ValueError(f"a sqlite3 bag cannot hold the MCAP record {record.name!r}")

    def finish(self, bag_metadata: dict | None) -> None:
        if bag_metadata:
            text = format_metadata(bag_metadata)
            self._insert_row("metadata", None, bag_metadata["version"], text)
        self._database.commit()

    def close(self) -> None:
        self._database.close()

    def _insert_row(self, table: str, *values: object) -> None:
        self._database.execute(
            f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values
        )
