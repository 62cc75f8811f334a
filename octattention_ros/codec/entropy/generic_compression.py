"""Lossless compression of numeric arrays that have no dedicated model."""

import math

import numpy as np
import zstandard
from pcodec import ChunkConfig
from pcodec.standalone import simple_compress, simple_decompress_into

_CONSTANT, _PCODEC, _ZSTANDARD = b"c", b"p", b"z"
_PCODEC_CONFIG, _PCODEC_METADATA_BYTES = ChunkConfig(enable_8_bit=True), 256
_SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH = 4, 1024


def compress_array(values: np.ndarray, allows_constant: bool = False) -> bytes:
    """Return the smaller of the pcodec and zstandard encodings of `values`, after a method tag.

    pcodec is better on noisy values, and zstandard on repeating patterns. With `allows_constant`,
    which needs format 2, values that all have the same bits are stored once.
    """
    flat_values = as_native_flat_array(values.T)  # planar: one component after another
    bits = flat_values.view(f"u{flat_values.itemsize}")
    if allows_constant and len(bits) and (bits == bits[0]).all():
        return _CONSTANT + bits[:1].tobytes()
    zstandard_data = _ZSTANDARD + zstandard.compress(flat_values.data, level=1)
    if allows_constant and _estimate_min_pcodec_size(flat_values) > len(zstandard_data):
        return zstandard_data
    return min(_PCODEC + simple_compress(flat_values, _PCODEC_CONFIG), zstandard_data, key=len)


def _estimate_min_pcodec_size(values: np.ndarray) -> float:
    """Return a likely lower bound in bytes, from a few runs: pcodec is slower than zstandard."""
    if len(values) < 8 * _SAMPLE_RUN_COUNT * _SAMPLE_RUN_LENGTH:
        return 0
    runs = np.array_split(values, _SAMPLE_RUN_COUNT)
    sample = np.concatenate([run[len(run) // 2 :][:_SAMPLE_RUN_LENGTH] for run in runs])
    sample_size = len(simple_compress(sample, _PCODEC_CONFIG)) - _PCODEC_METADATA_BYTES
    return sample_size * len(values) / len(sample) / 2


def decompress_array(data: bytes, dtype: np.dtype, point_count: int) -> np.ndarray:
    """Decode (point_count, *dtype.shape) values. The allocation is independent of `data`."""
    flat_values = as_native_flat_array(
        np.empty(point_count * math.prod(dtype.shape), dtype.base.newbyteorder("="))
    )
    method_tag, body = data[:1], data[1:]
    try:
        if method_tag == _CONSTANT:
            if is_complete := len(body) == flat_values.itemsize:
                flat_values.view(f"u{len(body)}")[:] = np.frombuffer(body, f"<u{len(body)}")
        elif method_tag == _PCODEC:
            progress = simple_decompress_into(body, flat_values)
            is_complete = progress.finished and progress.n_processed == len(flat_values)
        elif method_tag == _ZSTANDARD:
            reader = zstandard.ZstdDecompressor().stream_reader(body)
            is_complete = reader.readinto(
                flat_values.view(np.uint8).data
            ) == flat_values.nbytes and not reader.read(1)
        else:
            raise ValueError(
                f"compressed array: method tag must be b'c', b'p' or b'z', got {method_tag!r}"
            )
    except (RuntimeError, zstandard.ZstdError) as error:
        raise ValueError(str(error)) from error
    if not is_complete:
        raise ValueError(
            f"compressed array of {len(data)} bytes must hold exactly {len(flat_values)} values"
        )
    return flat_values.view(dtype.base.newbyteorder("=")).reshape(*dtype.shape[::-1], point_count).T


def as_native_flat_array(values: np.ndarray) -> np.ndarray:
    """Return `values` flat, contiguous and in native byte order; booleans as uint8."""
    flat_values = np.require(values, values.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
    return flat_values.view(np.uint8) if flat_values.dtype.kind == "b" else flat_values
