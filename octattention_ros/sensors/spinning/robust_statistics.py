"""Robust regression, clustering and sampling that all steps of the fit use."""

from functools import lru_cache, partial

import numpy as np

from octattention_ros.codec.range_image.sensor_model import TAU
from octattention_ros.jit import jit_kernel


@jit_kernel
def fit_lines(
    groups: np.ndarray,
    group_count: int,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    ridge: float,
) -> np.ndarray:
    """Return (2, group_count): the weighted least-squares intercept and slope of `y` on `x`.

    `groups` (n,) holds each sample's group index. `ridge` regularises the slopes towards 0.
    """
    sums = np.zeros((group_count, 5))
    for point_index in range(len(groups)):
        group_sums, weight = sums[np.uint32(groups[point_index])], weights[point_index]
        group_sums[0] += weight
        group_sums[1] += weight * x[point_index]
        group_sums[2] += weight * y[point_index]
        group_sums[3] += weight * x[point_index] * x[point_index]
        group_sums[4] += weight * x[point_index] * y[point_index]
    lines = np.zeros((2, group_count))
    for group in range(group_count):
        weight, sum_x, sum_y, sum_xx, sum_xy = sums[group]
        if weight > 0:
            slope = (sum_xy - sum_x * sum_y / weight) / (
                sum_xx - sum_x * sum_x / weight + ridge * weight
            )
            lines[0, group], lines[1, group] = (sum_y - slope * sum_x) / weight, slope
    return lines


@jit_kernel
def compute_line_residuals(
    groups: np.ndarray, x: np.ndarray, y: np.ndarray, lines: np.ndarray
) -> np.ndarray:
    """Return the (n,) residuals of `y` from the (2, groups) `lines` of `fit_lines`."""
    residuals = np.empty(len(y))
    for point_index in range(len(y)):
        group = np.uint32(groups[point_index])
        residuals[point_index] = y[point_index] - lines[0, group] - lines[1, group] * x[point_index]
    return residuals


@jit_kernel
def compute_group_means(
    groups: np.ndarray, group_count: int, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted mean of `values` in each group; NaN where the total weight is 0."""
    sums = np.zeros((group_count, 2))
    for point_index in range(len(groups)):
        sums[np.uint32(groups[point_index]), 0] += weights[point_index] * values[point_index]
        sums[np.uint32(groups[point_index]), 1] += weights[point_index]
    return sums[:, 0] / sums[:, 1]


@partial(jit_kernel, fastmath={"reassoc"})  # reassociation lets the sum vectorise
def compute_weighted_dot(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> float:
    """Return the sum of `left * right * weights`, each (n,)."""
    total = 0.0
    for point_index in range(len(weights)):
        total += left[point_index] * right[point_index] * weights[point_index]
    return total


def subsample_indices(item_count: int, sample_count: int) -> np.ndarray:
    """Return up to `sample_count` ascending indices below `item_count`.

    Golden-ratio jitter prevents aliasing with the firing pattern.
    """
    if item_count <= sample_count:
        return np.arange(item_count)
    return (_compute_strata(sample_count) * (item_count / sample_count)).astype(np.int64)


@lru_cache(maxsize=32)
def _compute_strata(sample_count: int) -> np.ndarray:
    strata = np.arange(sample_count)
    return strata + strata * 0.618034 % 1


def estimate_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the `fraction` quantile of a strided sample of `values`, or 0 if there are none.

    This takes about a tenth of the time of `np.quantile`.
    """
    if not len(values):
        return 0.0
    sample = values[:: len(values) // 1024 | 1].copy()
    sample.partition(rank := int(fraction * (len(sample) - 1)))
    return float(sample[rank])


def compute_cauchy_weights(residuals: np.ndarray, min_scale: float) -> np.ndarray:
    """Return Cauchy weights with a scale of twice the median |residual|, at least `min_scale`."""
    return 1 / (
        1 + np.square(residuals / max(2 * estimate_quantile(np.abs(residuals), 0.5), min_scale))
    )


def compute_fit_cost(residuals: np.ndarray, tolerance: float) -> float:
    """Return the approximate bits per point of `residuals` at `tolerance` (both in metres)."""
    return float(np.log2(1 + np.square(residuals / tolerance).clip(max=1e4)).mean() / 2)


def wrap_angles(angles: np.ndarray) -> np.ndarray:
    """Wrap `angles` to -π..π."""
    return angles - TAU * np.rint(angles / TAU)


def cluster_values(
    values: np.ndarray, width: float, max_deviation: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Group `values` into histogram modes about `width` wide.

    Return the centre of each cluster, in ascending order, and the cluster index of each value.
    Values are clipped to within `max_deviation` of their median.
    """
    median, bin_width = estimate_quantile(values, 0.5), width / 2
    min_value = max(values.min(), median - max_deviation)
    bin_count = int((min(values.max(), median + max_deviation) - min_value) / bin_width) + 1
    clusters, counts = _compute_histogram(values, min_value, bin_width, bin_count)
    centres = _merge_bins(_label_modes(counts), counts, clusters)
    return min_value + (centres + 0.5) * bin_width, clusters


@jit_kernel
def _compute_histogram(
    values: np.ndarray, min_value: float, bin_width: float, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 bin index of each of `values`, and the count of each bin."""
    bins, counts = np.empty(len(values), np.int32), np.zeros(bin_count, np.int32)
    for index in range(len(values)):
        position = (values[index] - min_value) * (1 / bin_width)
        bins[index] = min(position, bin_count - 1.0) if position > 0 else 0.0
    for index in range(len(values)):
        counts[np.uint32(bins[index])] += 1
    return bins, counts


@jit_kernel
def _merge_bins(bin_modes: np.ndarray, counts: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Replace `bins` by the ranks of their modes; return the mean bin of each nonempty mode."""
    sums = np.zeros((bin_modes[-1] + 1, 2), np.int64)
    for bin_index in range(len(counts)):
        mode = np.uint32(bin_modes[bin_index])
        sums[mode, 0] += counts[bin_index]
        sums[mode, 1] += counts[bin_index] * bin_index
    ranks, centres, cluster_count = np.empty(len(sums), np.int32), np.empty(len(sums)), 0
    for mode_index in range(len(sums)):
        ranks[mode_index] = cluster_count
        centres[cluster_count] = sums[mode_index, 1] / sums[mode_index, 0]
        cluster_count += sums[mode_index, 0] > 0
    for index in range(len(bins)):
        bins[index] = ranks[np.uint32(bin_modes[np.uint32(bins[index])])]
    return centres[:cluster_count]


@jit_kernel
def _label_modes(counts: np.ndarray) -> np.ndarray:
    """Return each bin's mode index. Modes are split at minima below half of both adjacent peaks."""
    smoothed_counts = np.zeros(len(counts) + 4, np.int32)
    for shift in range(5):  # a triangular filter
        shifted_counts, weight = smoothed_counts[shift:], 3 - abs(shift - 2)
        for index in range(len(counts)):
            shifted_counts[index] += weight * counts[index]
    density = smoothed_counts[2:-2]
    boundaries = np.zeros(len(density), np.int64)
    peak_density, minimum_index = 0, 0
    for index in range(len(density)):
        if 2 * density[minimum_index] < min(peak_density, density[index]):
            boundaries[minimum_index], peak_density, minimum_index = 1, density[index], index
        elif density[index] > peak_density:
            peak_density, minimum_index = density[index], index
        elif density[index] < density[minimum_index]:
            minimum_index = index
    return np.cumsum(boundaries)


def find_common_step(steps: np.ndarray, min_step: float) -> float:
    """Return the largest step above `min_step` that divides nearly all `steps`, or 0 if none."""
    median_step = estimate_quantile(steps, 0.5)
    steps = steps[(steps > 0.3 * median_step) & (steps < 4.5 * median_step)]
    if not len(steps):
        return 0.0
    median_step = (
        float(steps[np.abs(steps - median_step) <= min_step / 2].mean())
        if median_step in steps
        else median_step
    )
    if not (divisor := _find_divisor(steps / median_step, min(int(median_step / min_step), 64))):
        return 0.0
    return float(steps.sum() / np.rint(steps * (divisor / median_step)).sum())


@jit_kernel
def _find_divisor(ratios: np.ndarray, max_divisor: int) -> int:
    """Return the first factor up to `max_divisor` that makes nearly all `ratios` integers, or 0."""
    for divisor in range(1, max_divisor + 1):
        total_error = 0.0
        for index in range(len(ratios)):
            square = (ratios[index] * divisor - np.rint(ratios[index] * divisor)) ** 2
            total_error += 2 * (square * (12 - 32 * square))  # about 1 - cos(2π · distance)
            if total_error >= 0.17 * len(ratios):
                break
        else:
            return divisor
    return 0
