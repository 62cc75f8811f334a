"""Random access to a rosbag2 sqlite3 file, through its row IDs and its index on `timestamp`."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from octattention_ros.bags.file_index import IndexEntry
from octattention_ros.bags.records import Corruption, Message
from octattention_ros.bags.sqlite_file import (
    READ_ERRORS,
    list_log_paths,
    open_database,
    select_topics,
)

_MAX_INTEGER = (1 << 63) - 1


class SqliteIndex:
    """A `FileIndex`. The constructor raises one of READ_ERRORS for a corrupt database."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_database(path) as (database, _):
            self.topics = select_topics(database)
            # Each query reads one end of the index; min() and max() in one query would scan it.
            (start_time,) = database.execute("SELECT min(timestamp) FROM messages").fetchone()
            (end_time,) = database.execute("SELECT max(timestamp) FROM messages").fetchone()
            (page_count,) = database.execute("PRAGMA page_count").fetchone()
            (page_size,) = database.execute("PRAGMA page_size").fetchone()
        if page_count * page_size > path.stat().st_size:
            raise ValueError("the database is truncated")
        self.time_span = None if start_time is None else (int(start_time), int(end_time))

    def iterate_entries(
        self, channel_ids: Collection[int], log_times: range
    ) -> Iterator[IndexEntry | Corruption]:
        start, stop = (min(time, _MAX_INTEGER) for time in (log_times.start, log_times.stop))
        # Row order would read the whole range before the first entry.
        clause = f"timestamp >= {start:d} AND timestamp < {stop:d} ORDER BY timestamp, id"
        return self._select_entries(channel_ids, clause)

    def iterate_previous_entries(
        self, channel_ids: Collection[int], entry: IndexEntry | None
    ) -> Iterator[IndexEntry | Corruption]:
        row_id = entry.block if entry else _MAX_INTEGER
        return self._select_entries(channel_ids, f"id < {row_id:d} ORDER BY id DESC")

    def _select_entries(
        self, channel_ids: Collection[int], clause: str
    ) -> Iterator[IndexEntry | Corruption]:
        id_list = ",".join(f"{channel_id:d}" for channel_id in channel_ids)
        query = f"SELECT id, timestamp, topic_id FROM messages WHERE topic_id IN ({id_list})"
        with open_database(self._path) as (database, _):
            try:
                for row_id, log_time, topic_id in database.execute(f"{query} AND {clause}"):
                    yield IndexEntry(row_id, 0, int(log_time), topic_id)
            except READ_ERRORS as error:
                yield Corruption(f"{self._path.name}: its messages table is corrupt: {error}")

    def read_message(self, entry: IndexEntry) -> Message:
        with open_database(self._path) as (database, _):
            try:
                query = "SELECT data FROM messages WHERE id = ?"
                (data,) = database.execute(query, (entry.block,)).fetchone() or (None,)
                if not isinstance(data, bytes):
                    raise ValueError("it has no data")
            except READ_ERRORS as error:
                cause = f"{self._path.name}: row {entry.block} is corrupt: {error}"
                raise ValueError(cause) from error
        return Message(self.topics[entry.channel_id], entry.log_time, entry.log_time, 0, data)


def open_index(path: Path) -> SqliteIndex | None:
    """Return None if the database is corrupt, or has a log that must be applied to a copy."""
    if not any(log.exists() for log in list_log_paths(path)[:2]):
        with suppress(*READ_ERRORS):
            return SqliteIndex(path)
    return None
