"""LZF decompression, for PCD files. No LZF library has wheels for every supported Python."""

import numpy as np

from octattention_ros.jit import jit_kernel

_MAX_EXPANSION = 88  # a back reference of 3 bytes yields at most 264


def decompress_lzf(data: bytes, output_size: int) -> np.ndarray:
    if output_size <= _MAX_EXPANSION * len(data):
        output = np.empty(output_size, np.uint8)
        if _decompress_into(np.frombuffer(data, np.uint8), output):
            return output
    raise ValueError(f"its compressed data is corrupt: it does not yield {output_size} bytes")


@jit_kernel
def _decompress_into(data: np.ndarray, output: np.ndarray) -> bool:
    """Return whether `data` is valid and fills `output` exactly."""
    read_index = write_index = 0
    while read_index + 1 < len(data):
        control = int(data[read_index])
        read_index += 1
        if control < 32:  # a literal run
            length = control + 1
            if read_index + length > len(data) or write_index + length > len(output):
                return False
            for index in range(length):
                output[write_index + index] = data[read_index + index]
            read_index += length
        else:  # a back reference, which may overlap its own output
            length = (control >> 5) + 2
            if length == 9:
                length += int(data[read_index])
                read_index += 1
            if read_index == len(data):
                return False
            distance = ((control & 31) << 8) + int(data[read_index]) + 1
            read_index += 1
            if distance > write_index or write_index + length > len(output):
                return False
            for index in range(write_index, write_index + length):
                output[index] = output[index - distance]
        write_index += length
    return read_index == len(data) and write_index == len(output)
