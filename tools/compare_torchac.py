"""Compare the size and speed of the range coder with torchac's, on the same binary decisions.

Requires `pip install torch torchac ninja`.
"""

import time

import numba
import numpy as np
import torch
import torchac

from octattention_ros.codec.entropy.range_coder import (
    RangeCoder,
    code_bit,
    create_range_decoder,
    create_range_encoder,
    finish_stream,
)

DECISION_COUNT = 1_000_000


@numba.njit(_nrt=False)
def code_bits(coder: RangeCoder, probabilities: np.ndarray, bits: np.ndarray) -> None:
    """Encode or decode `bits` in place, with their 16-bit `probabilities` of being 1."""
    for index in range(len(probabilities)):
        bits[index] = code_bit(coder, probabilities[index], bits[index] != 0)


def run_range_coder(probabilities: np.ndarray, bits: np.ndarray) -> tuple[bytes, np.ndarray, float]:
    """Return the stream of `bits`, the decoded bits, and the time at which encoding ended."""
    encoder, decoded = create_range_encoder(DECISION_COUNT), np.zeros_like(bits)
    code_bits(encoder, probabilities, bits)
    stream, encode_end_time = finish_stream(encoder), time.perf_counter()
    code_bits(create_range_decoder(stream), probabilities, decoded)
    return stream, decoded, encode_end_time


def run_torchac(probabilities: np.ndarray, bits: np.ndarray) -> tuple[bytes, np.ndarray, float]:
    """As `run_range_coder`, with torchac."""
    cdf = torch.zeros((DECISION_COUNT, 3), dtype=torch.int16)
    cdf[:, 1] = torch.from_numpy((65536 - probabilities).astype(np.int16))
    stream = torchac.encode_int16_normalized_cdf(cdf, torch.from_numpy(bits))
    encode_end_time = time.perf_counter()
    return stream, torchac.decode_int16_normalized_cdf(cdf, stream).numpy(), encode_end_time


def main() -> None:
    """Print the stream size and the time per decision of each coder."""
    rng = np.random.default_rng(0)
    probabilities = (65536 * rng.beta(0.3, 1.2, DECISION_COUNT)).astype(np.int32).clip(1, 65535)
    bits = (rng.random(DECISION_COUNT) < probabilities / 65536).astype(np.int16)
    entropy_bytes = -np.log2(np.where(bits, probabilities, 65536 - probabilities) / 65536).sum() / 8
    print(f"entropy: {entropy_bytes:.0f} bytes")
    for name, run_coder in (("range coder", run_range_coder), ("torchac", run_torchac)):
        run_coder(probabilities, bits)  # warm-up, which compiles the kernels
        start_time = time.perf_counter()
        stream, decoded, encode_end_time = run_coder(probabilities, bits)
        end_time = time.perf_counter()
        np.testing.assert_array_equal(decoded, bits)
        encode_ns, decode_ns = (
            np.diff([start_time, encode_end_time, end_time]) * 1e9 / DECISION_COUNT
        )
        print(
            f"{name}: {len(stream)} bytes, {encode_ns:.1f} ns to encode, {decode_ns:.1f} to decode"
        )


if __name__ == "__main__":
    main()
