"""Maps the fields of a cloud to colours, as 0xRRGGBBAA integers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octattention_ros.cloud import get_field_names
from octattention_ros.viewer.comparison import ERROR_FIELD

RGB_FIELD, HEIGHT_FIELD, ALL_FIELDS = "rgb", "z", "all"
_PACKED_FIELDS = "rgb", "rgba"
_CHANNEL_FIELDS = ("red", "green", "blue"), ("r", "g", "b")
_INTENSITY_FIELDS = "intensity", "scalar_intensity", "reflectivity", "reflectance"
_RANGE_PERCENTILES = 1, 99
_MAX_SAMPLE_COUNT = 10_000  # for the percentiles
_GRADIENT_STOPS = [(70, 90, 255), (0, 200, 235), (70, 230, 100), (250, 220, 50), (250, 50, 40)]
_NON_FINITE_COLOUR = 0x808080FF


class Colouring(NamedTuple):
    colours: np.ndarray  # (n,) uint32
    value_range: tuple[float, float] | None  # the values of blue and red; None for RGB


def _pack_channels(channels: np.ndarray) -> np.ndarray:
    """Return the (3, n) `channels`, each in 0..255, as (n,) opaque colours."""
    red, green, blue = channels.astype(np.uint32)
    return red << 24 | green << 16 | blue << 8 | 0xFF


_GRADIENT = _pack_channels(
    np.array(
        [
            np.interp(np.linspace(0, len(stops) - 1, 256), range(len(stops)), stops)
            for stops in np.transpose(_GRADIENT_STOPS)
        ]
    )
)


def _find_rgb_fields(dtype: np.dtype) -> Sequence[str]:
    """Return the name of a packed colour field, the names of three channels, or no name."""
    names = get_field_names(dtype)
    for name in _PACKED_FIELDS:
        if name in names and not dtype[name].shape and dtype[name].itemsize == 4:
            return [name]
    return next((channels for channels in _CHANNEL_FIELDS if set(channels) <= set(names)), ())


def list_colour_fields(dtype: np.dtype) -> list[str]:
    """Return the names that `compute_colouring` accepts for points of `dtype`."""
    # PCL names its padding "_".
    names = [name for name in get_field_names(dtype) if name.partition("\0")[0] != "_"]
    return list(dict.fromkeys([RGB_FIELD, *names] if _find_rgb_fields(dtype) else names))


def select_default_fields(points: np.ndarray) -> list[str]:
    """Return the measured error if there is one, the most informative attribute, and z."""
    available_names = list_colour_fields(points.dtype)
    # Some drivers and file formats fill a field that the sensor lacks with zeros.
    attribute_names = [
        name
        for name in (RGB_FIELD, *_INTENSITY_FIELDS)
        if name in available_names and np.ptp(compute_colouring(points, name).colours)
    ]
    error_names = [ERROR_FIELD] if ERROR_FIELD in available_names else []
    return [*error_names, *attribute_names[:1], HEIGHT_FIELD]


def compute_colouring(points: np.ndarray, name: str) -> Colouring:
    """Colour the (n,) structured `points`, n > 0, by `name` from `list_colour_fields`."""
    rgb_names = _find_rgb_fields(points.dtype)
    if rgb_names and (name == RGB_FIELD or [name] == rgb_names):
        return Colouring(_extract_rgb(points, rgb_names), None)
    values = _extract_values(points, name)
    is_finite = np.isfinite(values)
    low, high = _compute_value_range(values[is_finite], name)
    with np.errstate(all="ignore"):
        fractions = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    colours = _GRADIENT[np.rint(fractions * (len(_GRADIENT) - 1)).astype(np.intp)]
    colours[~is_finite] = _NON_FINITE_COLOUR
    return Colouring(colours, (low, high))


def _extract_values(points: np.ndarray, name: str) -> np.ndarray:
    """Return the field `name`, or the first element of an array field, as (n,) float64."""
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        return points[name].reshape(len(points), -1)[:, 0].astype(float)


def _compute_value_range(values: np.ndarray, name: str) -> tuple[float, float]:
    if not len(values):
        return 0.0, 0.0
    if name == ERROR_FIELD:
        return 0.0, float(values.max())
    # A random sample, because a stride could select a single ring.
    sample = np.random.default_rng(0).choice(values, _MAX_SAMPLE_COUNT)
    with np.errstate(all="ignore"):
        low, high = np.percentile(sample, _RANGE_PERCENTILES)
    if not low < high:  # a mostly constant field, such as a flag
        low, high = values.min(), values.max()
    return float(low), float(high)


def _extract_rgb(points: np.ndarray, names: Sequence[str]) -> np.ndarray:
    if len(names) == 1:  # the bits are 0xAARRGGBB, whatever the declared type
        packed = points[names[0]]
        return packed.view(packed.dtype.byteorder + "u4").astype(np.uint32) << 8 | 0xFF
    channels = np.nan_to_num([_extract_values(points, name) for name in names], posinf=0)
    if points.dtype[names[0]].kind == "f" and channels.max() <= 1:
        channels *= 255
    elif channels.max() > 255:  # LAS specifies 16 bits, but many files hold 8
        channels /= 256
    return _pack_channels(channels.clip(0, 255))
