"""Combines the messages of a topic whose publishers each send a part of its state, such as TF."""

import functools
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

TF_TYPE, DIAGNOSTICS_TYPE = "tf2_msgs/msg/TFMessage", "diagnostic_msgs/msg/DiagnosticArray"
# By message type: the field that lists the entries, and the field that identifies an entry.
_ENTRY_FIELDS = {TF_TYPE: ("transforms", "child_frame_id"), DIAGNOSTICS_TYPE: ("status", "name")}
_MAX_ENTRY_COUNT = 1024


@functools.cache
def _load_typestore() -> Any:
    return get_typestore(Stores.LATEST)


def deserialise_message(type_name: str, data: bytes) -> Any:
    """Parse the CDR `data` of a standard ROS message type, without ROS."""
    try:
        return _load_typestore().deserialize_cdr(data, type_name)
    except (SerdeError, KeyError) as error:
        raise ValueError(f"cannot parse {len(data)} bytes as {type_name}: {error}") from error


class MessageMerger:
    """Keeps the newest of each transform or diagnostic status, or else the newest message."""

    def __init__(self) -> None:
        self._type_name, self._entries = "", dict[str, Any]()
        self._newest: Any = b""

    def add(self, type_name: str, data: bytes) -> None:
        newest, entries = data, self._entries if type_name == self._type_name else {}
        if type_name in _ENTRY_FIELDS:
            list_name, key_name = _ENTRY_FIELDS[type_name]
            newest = deserialise_message(type_name, data)
            entries = entries | {
                getattr(entry, key_name): entry for entry in getattr(newest, list_name)
            }
            if len(entries) > _MAX_ENTRY_COUNT:
                raise ValueError(f"{list_name} must have at most {_MAX_ENTRY_COUNT} entries")
        self._type_name, self._newest, self._entries = type_name, newest, entries

    def take_message(self, keeps_entries: bool) -> bytes:
        """Return the CDR of what has been added. Later messages repeat it if `keeps_entries`."""
        if self._type_name not in _ENTRY_FIELDS:
            return self._newest
        setattr(self._newest, _ENTRY_FIELDS[self._type_name][0], list(self._entries.values()))
        if not keeps_entries:
            self._entries = {}
        return bytes(_load_typestore().serialize_cdr(self._newest, self._type_name))
