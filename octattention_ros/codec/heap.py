"""Keeps the memory of a sweep's temporary arrays in the process, to avoid page faults."""

import numpy as np

_BLOCK_BYTES = 30 << 20  # glibc adapts its thresholds to freed blocks of up to 32 MiB


def raise_heap_thresholds() -> None:
    """Allocate and free one large block, without touching its pages.

    glibc then serves smaller blocks from the heap, and keeps up to twice this size when they are
    freed. Otherwise it returns megabytes to the kernel after each sweep. See mallopt(3).
    """
    np.empty(_BLOCK_BYTES, np.uint8)
