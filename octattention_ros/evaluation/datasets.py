"""Finds and reads test clouds: SemanticKITTI, 8i and MVUB as published, or any directory."""

import re
from pathlib import Path

import numpy as np

from octattention_ros import files
from octattention_ros.cloud import Cloud, extract_coordinates, pack_columns
from octattention_ros.settings import AXES

_TEST_SEQUENCES = range(11, 22)
_TRAINING_SUBJECT = re.compile(r"longdress|soldier|(andrew|david|sarah)(9|10)?")
_MVUB_SUBJECT = re.compile(r"(andrew|david|sarah|phil|ricardo)(9|10)?")


def _get_kitti_sequence(directory: Path) -> str:
    """Return "11" for SemanticKITTI's `11/velodyne` or `11/voxels`, and "" for other layouts."""
    is_kitti = directory.name in ("velodyne", "voxels") and re.fullmatch(
        r"\d\d", directory.parent.name
    )
    return directory.parent.name if is_kitti else ""


def _get_subject_name(directory: Path) -> str:
    """Return the subject of 8i's `loot/Ply` or MVUB's `phil9/ply`, and "" for other layouts."""
    return directory.parent.name.lower() if directory.name.lower() == "ply" else ""


def _is_test_directory(directory: Path) -> bool:
    """Return False for the paper's training data, and for `voxels`, whose files are not clouds."""
    if sequence := _get_kitti_sequence(directory):
        return directory.name == "velodyne" and int(sequence) in _TEST_SEQUENCES
    return not _TRAINING_SUBJECT.fullmatch(_get_subject_name(directory))


def find_test_clouds(path: Path, max_count: int | None = None) -> dict[str, dict[str, Path]]:
    """Return the cloud files under `path`, by set name and then by file name.

    At most `max_count` evenly spaced files are taken from each directory. The paper's training data
    is excluded, unless `path` is such a file or its immediate directory.
    """
    sets: dict[str, dict[str, Path]] = {}
    for paths in files.find_cloud_files(path):
        directory = paths[0].absolute().parent
        if path not in (paths[0], paths[0].parent) and not _is_test_directory(directory):
            continue
        count = min(max_count or len(paths), len(paths))
        selected_paths = [paths[index * len(paths) // count] for index in range(count)]
        if sequence := _get_kitti_sequence(directory):
            set_name, prefix = "semantickitti", f"{sequence}_"
        else:
            set_name, prefix = _get_subject_name(directory) or directory.name, ""
        if prefix + selected_paths[0].name in sets.get(set_name, ()) or (
            set_name in sets and not sequence
        ):
            set_name = str(directory)
        sets.setdefault(set_name, {}).update({prefix + file.name: file for file in selected_paths})
    if not sets:
        raise ValueError(
            f"{path} holds only training data; the test sets are SemanticKITTI's sequences 11 to"
            " 21, 8i's loot and redandblack, and MVUB's phil and ricardo"
        )
    return sets


def read_test_cloud(path: Path) -> Cloud:
    """Read x, y and z from `path`. MVUB is rotated to 8i's orientation, as in the paper's code."""
    cloud = files.read_cloud(path).select_fields(AXES)
    if not _MVUB_SUBJECT.fullmatch(_get_subject_name(path.absolute().parent)):
        return cloud
    x, y, z = extract_coordinates(cloud.points).astype(np.float32)
    return Cloud(pack_columns({"x": x, "y": z, "z": y.max(initial=0) - y}))
