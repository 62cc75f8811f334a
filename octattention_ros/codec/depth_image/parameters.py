"""The parameters of a depth image, including its quantised camera model, with their syntax."""

import math
from typing import NamedTuple

import numpy as np

from octattention_ros.codec.depth_image.camera_model import (
    MAX_DISTORTION_DEGREE,
    MAX_IMAGE_SIDE,
    MAX_PIXELS_PER_POINT,
    CameraModel,
    is_valid_image_size,
    list_powers,
)
from octattention_ros.codec.entropy.context_quantisation import quantise_log_size
from octattention_ros.codec.entropy.delta_coding import decode_deltas, encode_deltas
from octattention_ros.codec.list_syntax import ListSyntax
from octattention_ros.codec.range_image.image import (
    ANGLE_BITS,
    MAX_RANGE_BIN,
    NEIGHBOUR_ROW_OFFSETS,
    NO_RETURN,
    ROW_GROUP_PATTERN,
    UNKNOWN_RANGE,
    RangeImage,
)

POSE_DTYPE = np.dtype([("axes", "<f4", (3, 3)), ("origin", "<f8", 3)])
MAX_PIXEL_PITCH = 1 << ANGLE_BITS
MAX_MAGNITUDE = 2.0**60  # of each float, so that no float64 product overflows

_PARAMETERS_SYNTAX = ListSyntax(
    "depth image parameters",
    row_count=int,
    column_count=int,
    is_orthographic=bool,
    pose=bytes,
    pixel_pitch=int,
    range_step=float,
    distortion_degree=int,
    distortion_unit=float,
    depth_count=int,
    depth_unit=float,
    tables=bytes,
)


class DepthImageParameters(NamedTuple):
    row_count: int
    column_count: int
    is_orthographic: bool
    pose: bytes  # one `POSE_DTYPE` value, without trailing zero bytes
    # The typical spacings of the rays and of the depths. They are only context for the networks.
    pixel_pitch: int  # in units of 2^-ANGLE_BITS rad
    range_step: float  # metres
    distortion_degree: int
    distortion_unit: float
    distortion_terms: np.ndarray  # (2, terms) int64 in the order of `list_powers`
    depth_unit: float  # metres
    depth_table: np.ndarray  # (depths,) int64: the depth of the bins from 1 on, in `depth_unit`

    def decode_camera_model(self) -> CameraModel:
        """Dequantise the pose and the distortion. Raise ValueError if the pose is invalid."""
        pose = np.frombuffer(self.pose.ljust(POSE_DTYPE.itemsize, b"\0"), POSE_DTYPE, 1)[0]
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            origin, axes = pose["origin"].astype(float), pose["axes"].astype(float)
        for name, values in (("origin", origin), ("axes", axes)):
            if not (np.abs(values) < MAX_MAGNITUDE).all():
                raise ValueError(f"{name} must be within ±{MAX_MAGNITUDE:g}, got {values.tolist()}")
        degree = self.distortion_degree
        s_powers, t_powers = list_powers(degree)
        distortion = np.zeros((2, degree + 1, degree + 1))
        distortion[:, s_powers, t_powers] = self.distortion_terms * self.distortion_unit
        return CameraModel(
            self.row_count, self.column_count, self.is_orthographic, origin, axes, distortion
        )

    def decode_depths(self) -> np.ndarray:
        """Return the depth of each bin in metres. Bin 0 has no return."""
        return np.append(0, self.depth_table) * self.depth_unit

    def create_empty_range_image(self) -> RangeImage:
        """Create the range image with NO_RETURN at each pixel."""
        rows = np.arange(self.row_count)
        ranges = np.full((self.row_count + 1, self.column_count), NO_RETURN, np.int32)
        ranges[-1] = UNKNOWN_RANGE
        neighbour_rows = rows[:, None] + NEIGHBOUR_ROW_OFFSETS
        neighbour_rows[(neighbour_rows < 0) | (neighbour_rows >= len(rows))] = len(rows)
        return RangeImage(
            ranges=ranges,
            column_shifts=np.zeros_like(rows),
            azimuths=np.arange(self.column_count) * self.pixel_pitch,
            elevations=(self.row_count // 2 - rows) * self.pixel_pitch,
            azimuth_offsets=np.zeros_like(rows),
            neighbour_rows=neighbour_rows,
            row_groups=np.append(np.resize(ROW_GROUP_PATTERN, len(rows)), 0),
            cell_size=quantise_log_size(self.range_step),
        )


def serialise_depth_image_parameters(parameters: DepthImageParameters) -> bytes:
    """Return the payload that stores `parameters`."""
    return _PARAMETERS_SYNTAX.serialise(
        row_count=parameters.row_count,
        column_count=parameters.column_count,
        is_orthographic=parameters.is_orthographic,
        pose=parameters.pose,
        pixel_pitch=parameters.pixel_pitch,
        range_step=parameters.range_step,
        distortion_degree=parameters.distortion_degree,
        distortion_unit=parameters.distortion_unit,
        depth_count=len(parameters.depth_table),
        depth_unit=parameters.depth_unit,
        tables=encode_deltas(parameters.distortion_terms.ravel(), parameters.depth_table),
    )


def parse_depth_image_parameters(payload: bytes, point_count: int) -> DepthImageParameters:
    """Return the parameters in `payload`. Raise ValueError if invalid for `point_count` points."""
    entries = vars(_PARAMETERS_SYNTAX.parse(payload))
    if not is_valid_image_size(entries["row_count"], entries["column_count"], point_count):
        raise ValueError(
            f"a depth image must have 1..{MAX_IMAGE_SIDE} rows and columns and at most"
            f" {MAX_PIXELS_PER_POINT * point_count} pixels for {point_count} points,"
            f" got {entries['row_count']} x {entries['column_count']}"
        )
    limits = {
        "pixel_pitch": (1, MAX_PIXEL_PITCH),
        "distortion_degree": (0, MAX_DISTORTION_DEGREE),
        "depth_count": (1, min(MAX_RANGE_BIN, point_count)),
        **dict.fromkeys(
            ("range_step", "distortion_unit", "depth_unit"), (1 / MAX_MAGNITUDE, MAX_MAGNITUDE)
        ),
    }
    for name, (minimum, maximum) in limits.items():
        if not minimum <= entries[name] <= maximum:
            raise ValueError(f"{name} must be in {minimum}..{maximum}, got {entries[name]}")
    if len(entries["pose"]) > POSE_DTYPE.itemsize:
        raise ValueError(
            f"pose must have at most {POSE_DTYPE.itemsize} bytes, got {len(entries['pose'])}"
        )
    term_count = math.comb(entries["distortion_degree"] + 2, 2)
    terms, depth_table = decode_deltas(
        entries.pop("tables"), 2 * term_count, entries.pop("depth_count")
    )
    return DepthImageParameters(
        **entries, distortion_terms=terms.reshape(2, term_count), depth_table=depth_table
    )
