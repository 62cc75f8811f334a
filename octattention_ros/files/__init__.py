"""Cloud file formats, selected by suffix. Each format's library is imported on first use."""

import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from octattention_ros.cloud import Cloud
from octattention_ros.files.atomic_output import (
    check_paths_disjoint,
    check_writable,
    is_staging_path,
    open_atomic_output,
    stage_output,
)

__all__ = [
    "check_paths_disjoint",
    "check_writable",
    "find_cloud_files",
    "get_rounding_error",
    "is_cloud_file",
    "is_staging_path",
    "open_atomic_output",
    "read_cloud",
    "select_cloud_files",
    "stage_output",
    "walk_files",
    "write_cloud",
]

_MODULE_NAMES = {
    ".pcd": "pcd",
    ".ply": "ply",
    ".bin": "raw",
    ".npy": "npy",
    ".las": "las",
    ".laz": "las",
}


def is_cloud_file(path: Path) -> bool:
    return path.suffix.lower() in _MODULE_NAMES


def _import_format_module(path: Path) -> ModuleType:
    if not is_cloud_file(path):
        raise ValueError(
            f"{path} is not a cloud file: its suffix must be one of {', '.join(_MODULE_NAMES)}"
        )
    return importlib.import_module(f"{__name__}.{_MODULE_NAMES[path.suffix.lower()]}")


def _get_options(path: Path, bin_layout: str | None) -> dict[str, str]:
    return {"layout": bin_layout} if bin_layout and path.suffix.lower() == ".bin" else {}


def read_cloud(path: Path, bin_layout: str | None = None) -> Cloud:
    """Read the cloud at `path`. `bin_layout` applies to `.bin` only; see `raw.parse_layout`."""
    reader = _import_format_module(path).read_cloud
    with path.open("rb") as file:
        try:
            return reader(file, path.name.lower(), **_get_options(path, bin_layout))
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def write_cloud(
    path: Path, cloud: Cloud, overwrite: bool = False, bin_layout: str | None = None
) -> None:
    """Write `cloud` to `path` atomically. Raise ValueError if the format cannot hold a field."""
    writer = _import_format_module(path).write_cloud
    if _is_from_las(cloud):
        from octattention_ros.files.las import restore_units

        cloud = restore_units(cloud)
    with open_atomic_output(path, overwrite) as file:
        try:
            writer(file, path.name.lower(), cloud, **_get_options(path, bin_layout))
        except ValueError as error:
            raise ValueError(f"cannot write {path}: {error}") from error


def _is_from_las(cloud: Cloud) -> bool:
    return any(key.startswith("las_") for key in cloud.metadata)


def get_rounding_error(cloud: Cloud) -> float:
    """Return how far, in metres, writing `cloud` in its source format can move a point."""
    if not _is_from_las(cloud):
        return 0.0
    from octattention_ros.files.las import get_las_rounding_error

    return get_las_rounding_error(cloud)


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield each non-directory under `directory`, sorted. Follow symbolic links, except cycles."""
    ancestors |= {directory.resolve()}
    for path in sorted(directory.iterdir()):
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from walk_files(path, ancestors)


def select_cloud_files(paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` of a directory tree that are clouds, and not hidden.

    Data sets also keep poses and labels in `.npy` files. So one is selected only if it has the
    shape of a cloud, and its directory has no cloud of another format.
    """
    from octattention_ros.files.npy import has_points

    candidates = [path for path in paths if is_cloud_file(path) and not path.name.startswith(".")]
    other_directories = {path.parent for path in candidates if path.suffix.lower() != ".npy"}
    return [
        path
        for path in candidates
        if path.suffix.lower() != ".npy"
        or (path.parent not in other_directories and path.is_file() and has_points(path))
    ]


def find_cloud_files(path: Path) -> list[list[Path]]:
    """Return the cloud files at or under `path`, sorted, as one list for each directory."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir():
        return [[path]]
    paths_by_directory: dict[Path, list[Path]] = {}
    for file_path in select_cloud_files(walk_files(path)):
        if file_path.is_file():
            paths_by_directory.setdefault(file_path.parent, []).append(file_path)
    if not paths_by_directory:
        raise ValueError(f"{path} contains no cloud files ({', '.join(_MODULE_NAMES)})")
    return list(paths_by_directory.values())
