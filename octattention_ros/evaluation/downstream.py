"""How much compression changes odometry and surface normals, beside plain rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from octattention_ros import codec
from octattention_ros.cloud import Cloud, extract_valid_xyz
from octattention_ros.codec.container import SECTION_LABELS, SectionType
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.evaluation.comparison import CODEC_NAME
from octattention_ros.evaluation.metrics import fit_normals
from octattention_ros.evaluation.odometry import ODOMETRY_CLASSES, Odometry
from octattention_ros.evaluation.tables import BenchmarkDataset, Row
from octattention_ros.evaluation.timing import create_matching_decoder
from octattention_ros.settings import EncoderSettings

_NEIGHBOUR_COUNT = 30  # of a normal; Open3D's default
_SAMPLE_COUNT = 2000  # normals in each sweep
_ROUNDING_NAME = "rounding"


def round_coordinates(xyz: np.ndarray, max_error: float) -> np.ndarray:
    """Round (n, 3) `xyz` to the coarsest cubic grid that moves no point beyond `max_error`."""
    step = 2 * max_error / math.sqrt(3)
    return np.rint(xyz / step) * step if step else xyz


def estimate_normals(xyz: np.ndarray, query_xyz: np.ndarray) -> np.ndarray:
    """Return the (m, 3) unit normals of the (n, 3) cloud `xyz` around the (m, 3) `query_xyz`."""
    ranks = range(1, min(_NEIGHBOUR_COUNT, len(xyz)) + 1)
    return fit_normals(xyz[KDTree(xyz, balanced_tree=False).query(query_xyz, ranks)[1]])


def compute_normal_angles(normals: np.ndarray, other_normals: np.ndarray) -> np.ndarray:
    """Return the (m,) angles in degrees, from 0 to 90, between two sets of unoriented normals."""
    sines = np.linalg.norm(np.cross(normals, other_normals), axis=1)
    return np.degrees(np.arctan2(sines, np.abs((normals * other_normals).sum(axis=1))))


def compare_trajectories(reference_poses: np.ndarray, poses: np.ndarray) -> Row:
    """Return the differences between two (n, 4, 4) trajectories with n of 2 or more."""
    reference_motions, motions = (
        np.linalg.inv(trajectory[:-1]) @ trajectory[1:] for trajectory in (reference_poses, poses)
    )
    differences = np.linalg.inv(reference_motions) @ motions  # (n - 1, 4, 4)
    translations = np.linalg.norm(differences[:, :3, 3], axis=1)
    angles = np.degrees(Rotation.from_matrix(differences[:, :3, :3]).magnitude())
    return {
        "path m": float(np.linalg.norm(reference_motions[:, :3, 3], axis=1).sum()),
        "step mm": 1000 * math.sqrt(np.mean(translations**2)),
        "step deg": math.sqrt(np.mean(angles**2)),
        "end mm": 1000 * float(np.linalg.norm(poses[-1, :3, 3] - reference_poses[-1, :3, 3])),
    }


@dataclass
class _Variant:
    """One lossy copy of a stream, and the results on it so far. No `encoder` means rounding."""

    max_error: float
    encoder: codec.Encoder | None
    odometry: Odometry | None = None
    poses: list[np.ndarray] = field(default_factory=list)
    normal_angles: list[np.ndarray] = field(default_factory=list)
    frame_bytes: int = 0
    attribute_bytes: int = 0

    def reconstruct_points(self, cloud: Cloud, xyz: np.ndarray) -> np.ndarray:
        """Return the (m, 3) points after compression. `xyz` is `cloud` after its crops."""
        if not self.encoder:
            return round_coordinates(xyz, self.max_error)
        frame, label_prefix = self.encoder.encode(cloud), SECTION_LABELS[SectionType.ATTRIBUTE]
        self.frame_bytes += len(frame)
        sections = codec.info(frame).sections
        self.attribute_bytes += sum(
            size for name, size in sections if name.startswith(label_prefix)
        )
        return extract_valid_xyz(create_matching_decoder(self.encoder).decode_cloud(frame).points)

    def build_row(self, point_count: int, reference_poses: list[np.ndarray]) -> Row:
        row: Row = {
            "codec": CODEC_NAME if self.encoder else _ROUNDING_NAME,
            "error m": self.max_error,
        }
        byte_counts = {
            "xyz bits": self.frame_bytes - self.attribute_bytes,
            "field bits": self.attribute_bytes,
        }
        row |= {
            name: 8 * count / point_count if self.encoder else None
            for name, count in byte_counts.items()
        }
        median, p95 = np.percentile(np.concatenate(self.normal_angles), [50, 95]).tolist()
        row |= {"normal deg": median, "normal p95": p95}
        if len(self.poses) > 1:
            row |= compare_trajectories(np.array(reference_poses), np.array(self.poses))
        return row


def _create_encoder(settings: dict[str, Any], max_error: float) -> codec.Encoder:
    error_limit = settings["error_limit"] and max(settings["error_limit"], max_error)
    return codec.Encoder(**settings | {"max_error": max_error, "error_limit": error_limit})


def build_downstream_table(
    dataset: BenchmarkDataset, bounds: Sequence[float], odometry_name: str
) -> list[Row]:
    """Return the `downstream` rows of `dataset`: this codec and rounding, at each of `bounds`.

    `odometry_name` is a key of ODOMETRY_CLASSES, or "none".
    """
    variants = [
        _Variant(max_error, encoder)
        for max_error in bounds
        for encoder in (_create_encoder(dataset.settings, max_error), None)
    ]
    crop_settings = replace(EncoderSettings(**dataset.settings), keep_order=True)
    create_odometry = ODOMETRY_CLASSES.get(odometry_name) if len(dataset.readers) > 1 else None
    reference_odometry, reference_poses = None, []
    point_count, rng = 0, np.random.default_rng(0)
    for name, cloud in zip(dataset.readers, dataset.read_clouds(), strict=True):
        xyz = extract_valid_xyz(SourceSweep.preprocess(cloud, crop_settings).cloud.points)
        if not len(xyz):
            raise ValueError(f"{dataset.name}/{name} has no points within the crop settings")
        if create_odometry and not reference_odometry:
            sensor_range = float(np.linalg.norm(xyz, axis=1).max())
            reference_odometry = create_odometry(sensor_range)
            for variant in variants:
                variant.odometry = create_odometry(sensor_range)
        if reference_odometry:
            reference_poses.append(reference_odometry.estimate_pose(xyz))
        point_count += len(xyz)
        query_xyz = rng.choice(xyz, min(_SAMPLE_COUNT, len(xyz)), replace=False)
        reference_normals = estimate_normals(xyz, query_xyz)
        for variant in variants:
            decoded_xyz = variant.reconstruct_points(cloud, xyz)
            normals = estimate_normals(decoded_xyz, query_xyz)
            variant.normal_angles.append(compute_normal_angles(reference_normals, normals))
            if variant.odometry:
                variant.poses.append(variant.odometry.estimate_pose(decoded_xyz))
    return [
        {"set": dataset.name, **variant.build_row(point_count, reference_poses)}
        | ({"odometry": odometry_name} if variant.odometry else {})
        for variant in variants
    ]
