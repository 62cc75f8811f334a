"""The syntax of MessagePack lists and tagged maps, declared apart from any in-memory type."""

from types import SimpleNamespace

import msgpack

_MIN_OPTIONAL_TAG = 64


class ListSyntax:
    """The names, types and order of a stored list's entries. Changing any changes the format."""

    def __init__(self, structure_name: str, /, **entry_types: type) -> None:
        """`structure_name` is for error messages. A nested list has the entry type `tuple`."""
        self._structure_name, self._entry_types = structure_name, entry_types
        self.entry_names = list(entry_types)

    def to_list(self, **entries: object) -> list[object]:
        """Return the values of `entries`, which must name each entry, in stored order."""
        if entries.keys() != self._entry_types.keys():
            raise TypeError(f"expected the entries {list(self._entry_types)}, got {list(entries)}")
        return [entries[name] for name in self._entry_types]

    def serialise(self, **entries: object) -> bytes:
        """Return the payload that stores `entries`."""
        return msgpack.packb(self.to_list(**entries))

    def from_list(self, values: object) -> SimpleNamespace:
        """Return the unpacked list `values` by entry name. Raise ValueError if it is invalid."""
        if not isinstance(values, tuple):
            raise ValueError(f"{self._structure_name} must be a list, got {type(values).__name__}")
        if len(values) != len(self._entry_types):
            raise ValueError(
                f"{self._structure_name} must have {len(self._entry_types)} entries,"
                f" got {len(values)}"
            )
        for (name, entry_type), value in zip(self._entry_types.items(), values, strict=True):
            if type(value) is not entry_type:
                raise ValueError(
                    f"{self._structure_name}: {name} must be of type {entry_type.__name__},"
                    f" got {type(value).__name__}"
                )
        return SimpleNamespace(**dict(zip(self._entry_types, values, strict=True)))

    def parse(self, payload: bytes) -> SimpleNamespace:
        """Return the entries of `payload` by name. Raise ValueError if it is invalid."""
        return self.from_list(msgpack.unpackb(payload, use_list=False))


class TaggedSyntax:
    """The entries of a `ListSyntax` as a map, whose keys are their positions in the list.

    An entry that equals its default is omitted. A reader ignores unknown tags from 64 on, and
    rejects lower ones, so a later release can add entries of either kind.
    """

    def __init__(self, list_syntax: ListSyntax, /, **defaults: object) -> None:
        self._list_syntax = list_syntax
        self._defaults = [defaults.get(name) for name in list_syntax.entry_names]

    @staticmethod
    def unpack(payload: bytes) -> object:
        """Return the MessagePack object in `payload`, whose maps may have tags as keys."""
        try:
            return msgpack.unpackb(payload, use_list=False, strict_map_key=False)
        except TypeError as error:  # a key that is itself a map
            raise ValueError(f"a map has an invalid key: {error}") from error

    def to_map(self, **entries: object) -> dict[int, object]:
        """Return the values of `entries`, which must name each entry, by tag."""
        values = enumerate(self._list_syntax.to_list(**entries))
        return {tag: value for tag, value in values if value != self._defaults[tag]}

    def serialise(self, **entries: object) -> bytes:
        """Return the payload that stores `entries`."""
        return msgpack.packb(self.to_map(**entries))

    def parse(self, payload: bytes) -> SimpleNamespace:
        """Return the entries of `payload` by name. Raise ValueError if it is invalid."""
        return self.from_map(self.unpack(payload))

    def from_map(self, values: object) -> SimpleNamespace:
        """Return the unpacked map `values` by entry name. Raise ValueError if it is invalid."""
        if not isinstance(values, dict):
            raise ValueError(f"tagged entries must be a map, got {type(values).__name__}")
        for tag in values:
            if type(tag) is not int or tag < 0 or len(self._defaults) <= tag < _MIN_OPTIONAL_TAG:
                raise ValueError(
                    f"a tag must be in 0..{len(self._defaults) - 1} or at least"
                    f" {_MIN_OPTIONAL_TAG}, got {tag!r}"
                )
        return self._list_syntax.from_list(
            tuple(values.get(tag, default) for tag, default in enumerate(self._defaults))
        )
