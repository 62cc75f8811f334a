"""Rigid transforms, as 4×4 matrices."""

import codecs
import contextlib
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

_MATRIX_TOLERANCE = 1e-2  # allows for a matrix that was printed with few digits


def create_transform(
    rotation_vector: ArrayLike = (0, 0, 0), translation: ArrayLike = (0, 0, 0)
) -> np.ndarray:
    """Return the transform that applies `rotation_vector` (radians), then `translation`."""
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_rotvec(rotation_vector).as_matrix()
    transform[:3, 3] = translation
    return transform


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply the (4, 4) `transform` to the (n, 3) `points`."""
    return points @ transform[:3, :3].T + transform[:3, 3]


def change_origins(
    transform: np.ndarray, source_origin: np.ndarray, target_origin: np.ndarray
) -> np.ndarray:
    """Return `transform` for points relative to the (3,) `source_origin` and `target_origin`."""
    return (
        create_transform(translation=-target_origin)
        @ transform
        @ create_transform(translation=source_origin)
    )


def validate_transform(guess: ArrayLike | None) -> np.ndarray:
    """Validate the (4, 4) `guess` and return the nearest rigid transform; None is the identity."""
    if guess is None:
        return np.eye(4)
    try:
        matrix = np.asarray(guess, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the guess must be a 4×4 matrix of numbers: {error}") from error
    if matrix.shape != (4, 4):
        raise ValueError(f"the guess must be a 4×4 matrix, not of shape {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise ValueError(f"the guess must not contain NaN or infinity, got {matrix.tolist()}")
    if not np.allclose(matrix[3], (0, 0, 0, 1), atol=_MATRIX_TOLERANCE):
        raise ValueError(f"the guess must end in the row 0 0 0 1, not {matrix[3]}")
    rotation = matrix[:3, :3]
    if (deviation := np.abs(rotation.T @ rotation - np.eye(3)).max()) > _MATRIX_TOLERANCE:
        raise ValueError(
            "the guess is not rigid: it scales or shears;"
            f" max |RᵀR - I| must be at most {_MATRIX_TOLERANCE}, not {deviation:.3g}"
        )
    if (determinant := np.linalg.det(rotation)) < 0:
        raise ValueError(
            f"the guess is not rigid: it mirrors; its determinant must be 1, not {determinant:.3g}"
        )
    return create_transform(Rotation.from_matrix(rotation.copy()).as_rotvec(), matrix[:3, 3])


def read_transform(path: Path) -> np.ndarray:
    """Read a 3×4 or 4×4 transform from the lines of the text file `path` that are all numbers."""
    data, numbers = path.read_bytes(), []
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for line in data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines():
        with contextlib.suppress(ValueError):
            numbers += [float(token) for token in re.findall(r"""[^\s,;|\[\]"']+""", line)]
    if len(numbers) not in (12, 16):
        raise ValueError(
            f"{path} must contain 12 or 16 numbers with decimal points, not {len(numbers)}"
        )
    return validate_transform(np.reshape([*numbers, 0, 0, 0, 1][:16], (4, 4)))
