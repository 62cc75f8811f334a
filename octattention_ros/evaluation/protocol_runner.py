"""Encodes, decodes and measures one cloud with each codec under an evaluation protocol."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from octattention_ros import codec
from octattention_ros.cloud import Cloud, extract_coordinates, extract_valid_xyz
from octattention_ros.codec.verification import VerificationError
from octattention_ros.evaluation.baselines import BaselineCodec, create_gpcc_grid_codec
from octattention_ros.evaluation.metrics import DistortionReference, compute_psnr
from octattention_ros.evaluation.protocols import (
    EvaluationProtocol,
    QuantisationGrid,
    detect_voxel_grid,
)
from octattention_ros.evaluation.result_cache import ResultCache
from octattention_ros.evaluation.tables import Row
from octattention_ros.evaluation.timing import create_matching_decoder, time_round_trip
from octattention_ros.models.weights import load_weights

GPCC_NAME = "G-PCC"
# Relative margin, so that rounding neither shrinks a quantisation step nor fails an error bound.
_ROUNDING_MARGIN = 1e-6

EncoderKeywords = Mapping[str, Any]


class RoundTripResult(NamedTuple):
    """One codec's result on one cloud. The times are None if the codec did not run."""

    size: int  # bytes
    decoded: np.ndarray  # (n, 3)
    encode_ms: float | None = None
    decode_ms: float | None = None

    def to_row(self) -> Row:
        return {"bytes": self.size, "encode ms": self.encode_ms, "decode ms": self.decode_ms}


def _run_round_trip(
    bound_codec: BaselineCodec, translation: np.ndarray | float, scale: float = 1.0
) -> RoundTripResult:
    """Time `bound_codec`, whose input is (xyz - translation)·scale, and invert that mapping."""
    size, decoded, *times_ms = time_round_trip(bound_codec.encode, bound_codec.decode)
    return RoundTripResult(size, bound_codec.extract_xyz(decoded) / scale + translation, *times_ms)


def _create_octattention_codec(
    points: np.ndarray, max_error: float, settings: EncoderKeywords
) -> BaselineCodec:
    """Bind this codec to the structured array `points`, without point order."""
    encoder = codec.Encoder(**settings, max_error=max_error, keep_order=False)
    decoder = create_matching_decoder(encoder)
    return BaselineCodec(partial(encoder.encode, points), decoder.decode, extract_valid_xyz)


def _run_lossy(cloud: Cloud, grid: QuantisationGrid, settings: EncoderKeywords) -> RoundTripResult:
    """Code `cloud` at the error bound of `grid`; in octree mode, on the cells of `grid`."""
    if settings["lattice"] != "cartesian":  # the sensor fit needs the untransformed sweep
        return _run_round_trip(
            _create_octattention_codec(cloud.points, grid.max_error, settings), 0.0
        )
    # The codec rounds its step to four digits and centres a cell on the origin. Scale and translate
    # the cloud so that those cells coincide with the cells of `grid`.
    scale = float(f"{grid.step:.4g}") / grid.step
    points = Cloud.from_array((extract_valid_xyz(cloud.points) - grid.translation) * scale).points
    max_error = grid.max_error * scale * (1 + _ROUNDING_MARGIN)
    return _run_round_trip(
        _create_octattention_codec(points, max_error, settings), grid.translation, scale
    )


def _run_lossless(
    xyz: np.ndarray, grid: QuantisationGrid, settings: EncoderKeywords
) -> RoundTripResult:
    """Code the (n, 3) voxels `xyz` with an error bound of 0."""
    # The codec treats (0, 0, 0) as no return, so translate an object that has a voxel there.
    translation = 0.0 if xyz.any(axis=1).all() else grid.origin - grid.step
    points = Cloud.from_array(xyz - translation).points
    return _run_round_trip(_create_octattention_codec(points, 0.0, settings), translation)


def _run_gpcc(xyz: np.ndarray, grid: QuantisationGrid, listed_size: int | None) -> RoundTripResult:
    """Return G-PCC's result on (n, 3) `xyz`: the smaller of direct coding off and on.

    G-PCC codes the cells of `grid` losslessly, so with a `listed_size` it need not run.
    """
    if listed_size:
        return RoundTripResult(listed_size, grid.compute_cell_centres(xyz))
    results = (
        _run_round_trip(
            create_gpcc_grid_codec(xyz - grid.origin, grid.step, direct_coding), grid.origin
        )
        for direct_coding in (False, True)
    )
    return min(results, key=lambda result: result.size)


class CodecComparison(NamedTuple):
    """Configurations of this codec, compared with G-PCC if it has a listed size or `tmc3`."""

    settings_by_name: Mapping[str, EncoderKeywords]
    result_cache: ResultCache

    def evaluate_lossy(
        self, cloud: Cloud, protocol: EvaluationProtocol, gpcc_sizes: Mapping[int, int | None]
    ) -> Iterator[Row]:
        """Yield a row for each codec, at each depth that is a key of `gpcc_sizes`."""
        if not len(xyz := extract_valid_xyz(cloud.points)):
            raise ValueError("the cloud has no valid points to measure")
        get_reference = functools.cache(partial(DistortionReference, xyz))

        def measure_quality(grid: QuantisationGrid, name: str, decoded: np.ndarray) -> Row:
            distortion = get_reference().measure_distortion(decoded)
            limit = grid.max_error * (1 + _ROUNDING_MARGIN) + _ROUNDING_MARGIN * np.abs(xyz).max()
            if distortion.hausdorff > limit:
                raise VerificationError(
                    f"{name}: the error must be at most {grid.max_error} m,"
                    f" got {distortion.hausdorff} m"
                )
            return {
                "D1 dB": compute_psnr(distortion.point_to_point, grid.peak),
                "D2 dB": compute_psnr(distortion.point_to_plane, grid.peak),
                "chamfer": distortion.chamfer / grid.unit,
            }

        for depth, gpcc_size in gpcc_sizes.items():
            grid = protocol.create_grid(xyz, depth)
            run_codec = partial(_run_lossy, cloud, grid)
            for row in self._measure_codecs(
                xyz, grid, gpcc_size, run_codec, partial(measure_quality, grid)
            ):
                yield {"depth": depth, **row}

    def evaluate_lossless(self, cloud: Cloud, gpcc_size: int | None) -> Iterator[Row]:
        """Yield a row for each codec on the voxelised object `cloud`."""
        if not len(xyz := extract_coordinates(cloud.points).T):
            raise ValueError("the cloud has no points to measure")
        grid = detect_voxel_grid(xyz)

        def verify_voxels(name: str, decoded: np.ndarray) -> Row:
            if not np.array_equal(np.unique(decoded, axis=0), np.unique(xyz, axis=0)):
                raise VerificationError(f"{name}: the decoded voxels differ from the input")
            return {}

        return self._measure_codecs(
            xyz, grid, gpcc_size, partial(_run_lossless, xyz, grid), verify_voxels
        )

    def _measure_codecs(
        self,
        xyz: np.ndarray,
        grid: QuantisationGrid,
        gpcc_size: int | None,
        run_codec: Callable[[EncoderKeywords], RoundTripResult],
        evaluate_output: Callable[[str, np.ndarray], Row],
    ) -> Iterator[Row]:
        """Yield G-PCC's row and then one for each configuration, through `result_cache`."""
        input_key = f"{hashlib.sha256(xyz.tobytes()).hexdigest()[:16]} {grid.step} {grid.peak}"

        def get_row(name: str, codec_key: object, run: Callable[[], RoundTripResult]) -> Row:
            def measure_row() -> Row:
                return (result := run()).to_row() | evaluate_output(name, result.decoded)

            row = self.result_cache.get_or_measure(f"{input_key} {codec_key}", measure_row)
            return {"codec": name, "points": len(xyz), **row}

        if gpcc_size or shutil.which("tmc3"):
            yield get_row(
                GPCC_NAME, f"{GPCC_NAME} {gpcc_size}", partial(_run_gpcc, xyz, grid, gpcc_size)
            )
        for name, settings in self.settings_by_name.items():
            codec_key = {**settings, "model": load_weights(settings["model"]).id.hex()}
            yield get_row(name, codec_key, partial(run_codec, settings))
