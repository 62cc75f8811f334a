"""The parameter of an attribute plane that the encoder and training both derive from it."""

import numpy as np


def compute_default_value(plane: np.ndarray) -> int:
    """Return the mean of a sample of the positive values, or 1 if there is none."""
    sample = plane.ravel()[:: plane.size // 2048 | 1]
    return int(sample.clip(0).sum() // max(np.count_nonzero(sample > 0), 1)) or 1
