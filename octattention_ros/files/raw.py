"""Headerless records. The default layouts are KITTI's `.bin` and nuScenes' `.pcd.bin`."""

import re
from typing import BinaryIO

import numpy as np

from octattention_ros.cloud import Cloud, get_field_names
from octattention_ros.settings import AXES

_LAYOUT_KEY = "bin_layout"
_LAYOUT_HINT = (
    "give its layout to encode, as in --bin-layout x,y,z,intensity,ring:u2,time:f8. For any other"
    " command, convert the file losslessly first: `octattention encode FILE.bin FILE.oct"
    " --max-error 0 --bin-layout FIELDS`, then `octattention decode FILE.oct FILE.pcd`"
)
_MAX_COLUMN_COUNT = 16
_SAMPLE_SIZE = 1 << 16


def parse_layout(layout: str) -> np.dtype:
    """Parse `name[:type],...` into a packed little-endian dtype. The default type is f4."""
    fields = []
    for entry in layout.split(","):
        match = re.fullmatch(r"\s*([^:\s]+)\s*(?::\s*([iu][1248]|f[248])\s*)?", entry)
        if not match:
            raise ValueError(
                "each entry of --bin-layout must be NAME or NAME:TYPE, where TYPE is i1 to i8,"
                f" u1 to u8, f2, f4 or f8; got {entry!r}"
            )
        fields.append((match[1], f"<{match[2] or 'f4'}"))
    names = [name for name, _ in fields]
    if len(set(names)) != len(names) or not set(AXES) <= set(names):
        raise ValueError(f"--bin-layout must have x, y and z, and no name twice; got {layout!r}")
    return np.dtype(fields)


def _get_default_layout(name: str) -> str:
    return "x,y,z,intensity,ring" if name.endswith(".pcd.bin") else "x,y,z,intensity"


def read_cloud(file: BinaryIO, name: str, layout: str | None = None) -> Cloud:
    data, dtype = file.read(), parse_layout(layout or _get_default_layout(name))
    if len(data) % dtype.itemsize:
        raise ValueError(
            f"its size of {len(data)} bytes is not a multiple of the record size {dtype.itemsize}"
            f" ({layout or _get_default_layout(name)}); {_LAYOUT_HINT}"
        )
    if layout:
        return Cloud(np.frombuffer(data, dtype), metadata={_LAYOUT_KEY: layout.encode()})
    if mismatch := _detect_layout_mismatch(np.frombuffer(data, "<f4"), len(get_field_names(dtype))):
        raise ValueError(
            f"it does not look like float32 {_get_default_layout(name)}: {mismatch}; {_LAYOUT_HINT}"
        )
    return Cloud(np.frombuffer(data, dtype))


def _detect_layout_mismatch(values: np.ndarray, column_count: int) -> str | None:
    """Return the evidence, if any, that `values` are not rows of `column_count` float32."""
    rows = values.reshape(-1, column_count)
    rows = np.where(np.isfinite(rows), rows, 0)
    # Organised clouds have long runs without returns, so sample the block with the most returns.
    blocks = np.array_split(rows, len(values) // _SAMPLE_SIZE + 1)
    sample = max(blocks, key=np.count_nonzero).astype(np.float64)
    if not sample.any():
        return None
    magnitudes = np.abs(sample[:, :3])
    if np.mean((magnitudes > 1e12) | ((magnitudes > 0) & (magnitudes < 1e-30))) > 0.01:
        return "its coordinates have magnitudes above 1e12 or below 1e-30"
    # Grouping by the true column count explains at least as much variance as by any non-multiple.
    flat = sample.ravel()
    features = [np.searchsorted(np.sort(key), key) / len(key) for key in (flat, np.abs(flat))]
    features.append(flat == np.rint(flat))
    default_score = _compute_explained_variance(features, column_count)
    best_count, best_score = column_count, default_score
    for count in range(3, _MAX_COLUMN_COUNT + 1):
        if len(values) % count:
            continue
        if count % column_count:
            score = _compute_explained_variance(features, count)
            if score > best_score + 0.02 + 6 * count / len(flat):  # a margin for sampling noise
                best_count, best_score = count, score
        elif best_count == column_count and _has_row_period(sample, count // column_count):
            best_count = count
    return None if best_count == column_count else f"its values repeat in {best_count} columns"


def _compute_explained_variance(features: list[np.ndarray], column_count: int) -> float:
    """Sum, over `features`, the fraction of the variance that lies between the columns."""
    score = 0.0
    for feature in features:
        table = feature[: len(feature) // column_count * column_count].reshape(-1, column_count)
        if table.size and (variance := table.var()):
            score += table.mean(axis=0).var() / variance
    return score


def _has_row_period(rows: np.ndarray, period: int) -> bool:
    """Return whether x or y has different statistics in the phases of `period` consecutive rows."""
    for axis in range(2):
        phases = [np.abs(rows[phase::period, axis]) for phase in range(period)]
        phases = [values[values > 0] for values in phases if np.count_nonzero(values) >= 32]
        medians = [np.median(values) for values in phases]
        integer_fractions = [np.mean(values == np.rint(values)) for values in phases]
        if phases and (max(medians) > 8 * min(medians) or np.ptp(integer_fractions) > 0.9):
            return True
    return False


def write_cloud(file: BinaryIO, name: str, cloud: Cloud, layout: str | None = None) -> None:
    layout = layout or cloud.metadata.get(_LAYOUT_KEY, b"").decode() or _get_default_layout(name)
    points, dtype = cloud.pack_points(), parse_layout(layout)
    has_same_names = get_field_names(points.dtype) == get_field_names(dtype)
    if not ((has_same_names or cloud.is_unstructured_array) and np.can_cast(points.dtype, dtype)):
        raise ValueError(
            f"the layout of {name} is {layout}, but the cloud has {points.dtype};"
            " give --bin-layout, or try .pcd"
        )
    file.write(points.astype(dtype).tobytes())
