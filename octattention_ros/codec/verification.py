"""Verifies the reconstruction guarantee, by comparing a decoded cloud with its original."""

import math
from collections.abc import Mapping

import numpy as np

from octattention_ros.cloud import (
    Cloud,
    compute_valid_mask,
    extract_coordinates,
    extract_valid_xyz,
    get_field_names,
)
from octattention_ros.codec.companding import compute_distances
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.frame_info import info
from octattention_ros.settings import AXES, EncoderSettings, RelativeTolerance, Tolerance


class VerificationError(ValueError):
    """A decoded cloud violates the reconstruction guarantee."""


def _verify_errors(
    errors: np.ndarray, xyz: np.ndarray, max_error: float, sharp_within: float
) -> float:
    """Return the largest of `errors`, in metres, or raise if it exceeds `max_error`.

    Each error is first divided by the growth of the bound at its point of the (3, n) `xyz`.
    """
    if sharp_within:
        errors = errors / np.maximum(np.linalg.norm(xyz, axis=0) / sharp_within, 1)
    if not (largest_error := float(errors.max(initial=0))) <= max_error:
        raise VerificationError(
            f"a point moved {largest_error} m, which exceeds max_error of {max_error} m"
        )
    return largest_error


def _is_within_tolerance(original: np.ndarray, decoded: np.ndarray, tolerance: Tolerance) -> bool:
    wide_type = float if original.dtype.kind == "f" else object  # Python integers cannot overflow
    with np.errstate(all="ignore"):
        original, decoded = original.astype(wide_type), decoded.astype(wide_type)
        is_equal = (original == decoded) | ((original != original) & (decoded != decoded))
        max_errors: float | np.ndarray
        if isinstance(tolerance, RelativeTolerance):
            is_finite = np.abs(original) < math.inf
            max_errors = np.where(is_finite, np.abs(original), 0) * (tolerance.percent / 100)
        else:
            max_errors = tolerance
        return bool((is_equal | (np.abs(decoded - original) <= max_errors)).all())


def verify_reconstruction(
    original: np.ndarray,
    decoded: np.ndarray,
    max_error: float,
    tolerances: Mapping[str, Tolerance] | None = None,
    sharp_within: float = 0.0,
) -> float:
    """Compare two structured arrays point by point, and return the largest error in metres.

    Raise VerificationError unless each valid point is within the error bound, each field of
    `tolerances` is within its tolerance, and all other values are bit-identical.
    """
    if (decoded.dtype, decoded.shape) != (original.dtype, original.shape):
        raise VerificationError(
            f"the layout changed from {original.shape} of {original.dtype}"
            f" to {decoded.shape} of {decoded.dtype}"
        )
    original, decoded = original.reshape(-1), decoded.reshape(-1)
    original_xyz, decoded_xyz = extract_coordinates(original), extract_coordinates(decoded)
    valid_mask = compute_valid_mask(original_xyz)
    if (has_changed := compute_valid_mask(decoded_xyz) != valid_mask).any():
        raise VerificationError(f"the validity of point {has_changed.argmax()} changed")
    for name in get_field_names(original.dtype):
        if tolerances and (tolerance := tolerances.get(name)):
            if not _is_within_tolerance(original[name], decoded[name], tolerance):
                raise VerificationError(
                    f"field {name!r} changed by more than its tolerance of {tolerance}"
                )
            continue
        lossless_rows = ~valid_mask if name in AXES and max_error else slice(None)
        if decoded[name][lossless_rows].tobytes() != original[name][lossless_rows].tobytes():
            raise VerificationError(f"field {name!r} changed, but must be lossless")
    original_xyz = original_xyz.compress(valid_mask, axis=1)
    errors = np.linalg.norm(decoded_xyz.compress(valid_mask, axis=1) - original_xyz, axis=0)
    return _verify_errors(errors, original_xyz, max_error, sharp_within)


def verify_unordered_reconstruction(
    original: np.ndarray, decoded: np.ndarray, max_error: float, sharp_within: float = 0.0
) -> float:
    """Compare two clouds as point sets, and return their Hausdorff distance in metres.

    Raise VerificationError unless each valid point is within the bound of one of the other cloud.
    """
    from scipy.spatial import KDTree  # imported here because it is slow to load

    original_xyz, decoded_xyz = extract_valid_xyz(original), extract_valid_xyz(decoded)
    if invalid_count := decoded.size - len(decoded_xyz):
        raise VerificationError(f"expected 0 invalid decoded points, got {invalid_count}")
    errors = np.concatenate(
        [KDTree(decoded_xyz).query(original_xyz)[0], KDTree(original_xyz).query(decoded_xyz)[0]]
    )
    # A decoded point has the bound of its original, which may be slightly farther from the sensor.
    scaled_xyz = decoded_xyz * (1 + 2 * max_error / (sharp_within or math.inf))
    return _verify_errors(errors, np.vstack([original_xyz, scaled_xyz]).T, max_error, sharp_within)


def verify_frame(
    cloud: Cloud, data: bytes, decoded: np.ndarray, settings: EncoderSettings
) -> float:
    """Verify `decoded` against the input `cloud`, and return the largest error in metres.

    This allows for the preprocessing in `settings`, and for the error bound and dropped points
    that rate control recorded in the frame `data`.
    """
    header, expected = info(data).layout, SourceSweep.preprocess(cloud, settings)
    if not settings.max_bytes and header.max_error != settings.max_error:
        raise VerificationError(
            f"the frame's max_error must be {settings.max_error}, got {header.max_error}"
        )
    if header.given_up:
        is_dropped = expected.valid_mask & (compute_distances(expected.xyz) >= header.reach)
        expected = expected.drop_points(is_dropped)
    max_error, sharp_within = header.max_error, settings.sharp_within
    if settings.keep_order:
        return verify_reconstruction(
            expected.cloud.points, decoded, max_error, settings.tolerances, sharp_within
        )
    return verify_unordered_reconstruction(
        expected.points[expected.valid_mask], decoded, max_error, sharp_within
    )
