"""Identifies bags, and the files of a rosbag2 directory that belong to its bag."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from octattention_ros import files
from octattention_ros.bags import zstd_file
from octattention_ros.bags.metadata import METADATA_FILE_NAME, METADATA_ROOT_KEY
from octattention_ros.bags.sqlite_file import list_log_paths

_BAG_NAME = re.compile(r".*\.(mcap|db3|bag|bag\.active)(\.zstd?)?", re.IGNORECASE | re.DOTALL)
_SPLIT_SUFFIX = r"\.(?P<storage>mcap|db3)(\.zstd?)?"
_TIMESTAMP = r"\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"
# rosbag2 puts the split index first since Lyrical, and last in earlier distributions.
_INDEX_FIRST = re.compile(rf"(?P<index>\d+)_(?P<name>.*)_{_TIMESTAMP}{_SPLIT_SUFFIX}", re.I)
_INDEX_LAST = re.compile(rf"(?P<name>.*)_(?P<index>\d+){_SPLIT_SUFFIX}", re.I)


class _SplitName(NamedTuple):
    recording: tuple[str, str]  # name and storage suffix
    split_index: int
    is_timestamped: bool


def _parse_split_name(path: Path) -> _SplitName | None:
    if not (match := _INDEX_FIRST.fullmatch(path.name) or _INDEX_LAST.fullmatch(path.name)):
        return None
    recording = match["name"], match["storage"].lower()
    return _SplitName(recording, int(match["index"]), match.re is _INDEX_FIRST)


def is_split(path: Path) -> bool:
    """Return whether `path` is a file with the name of one split of a recording."""
    return path.is_file() and _parse_split_name(path) is not None


def _list_variants(path: Path) -> list[Path]:
    """Return the compressed names of a storage file, then its uncompressed name."""
    uncompressed_path = zstd_file.strip_suffix(path)
    return [
        *(Path(f"{uncompressed_path}{suffix}") for suffix in zstd_file.SUFFIXES),
        uncompressed_path,
    ]


def _select_variant(path: Path) -> Path:
    return next((variant for variant in _list_variants(path) if variant.is_file()), path)


def list_declared_splits(directory: Path, bag_metadata: dict[str, Any]) -> list[Path]:
    """Return the splits that `bag_metadata` lists, preferring their compressed variants."""
    names = bag_metadata.get("relative_file_paths", [])
    return list(dict.fromkeys(_select_variant(directory / Path(name).name) for name in names))


def list_splits(directory: Path, bag_metadata: dict[str, Any]) -> list[Path]:
    """Return the declared splits, then the undeclared ones of the same recording by index."""
    declared_paths = list_declared_splits(directory, bag_metadata)
    names = {
        _select_variant(path): name
        for path in sorted(directory.iterdir())
        if path.is_file() and (name := _parse_split_name(path))
    }
    recordings = {
        name.recording for name in map(_parse_split_name, declared_paths or names) if name
    }
    if not declared_paths and len(recordings) > 1:
        raise ValueError(f"{directory} contains files of {len(recordings)} recordings, not one bag")
    paths = [path for path, name in names.items() if name.recording in recordings]
    paths.sort(key=lambda path: names[path].split_index)
    return list(dict.fromkeys(declared_paths + paths))


def list_extra_paths(directory: Path, splits: Iterable[Path]) -> list[Path]:
    """Return the entries of `directory` other than its metadata, `splits` and their side files."""
    bag_paths = {directory / METADATA_FILE_NAME}
    for split in splits:
        uncompressed_path = zstd_file.strip_suffix(split)
        bag_paths |= {split, uncompressed_path, *list_log_paths(uncompressed_path)}
    return [path for path in sorted(directory.iterdir()) if path not in bag_paths or path.is_dir()]


def is_bag(path: Path) -> bool:
    """Return whether `path` has a bag's suffix, or is the directory of one recording."""
    if not path.is_dir():
        return bool(_BAG_NAME.fullmatch(path.name))
    metadata_path = path / METADATA_FILE_NAME
    if metadata_path.is_file() and METADATA_ROOT_KEY.encode() in metadata_path.read_bytes():
        return True
    # A crashed recorder leaves the splits of one recording, and no metadata file.
    candidates = [entry for entry in path.iterdir() if entry.is_dir() or is_bag(entry)]
    names = [name for name in map(_parse_split_name, candidates) if name]
    if len(names) != len(candidates) or len({name.recording for name in names}) != 1:
        return False
    if len({name.split_index for name in names}) < len({*map(_select_variant, candidates)}):
        return False
    # Lyrical's circular logging deletes the oldest splits, so index 0 may be absent.
    return not any(map(Path.is_dir, candidates)) and any(
        name.split_index == 0 or name.is_timestamped for name in names
    )


def list_bag_files(path: Path) -> list[Path]:
    """Return every file that holds data of the bag or file at `path`."""
    if not path.is_dir():
        return [path, *(log for log in list_log_paths(path) if log.exists())]
    return list(files.walk_files(path))
