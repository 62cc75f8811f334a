"""The permutation by which `std::sort` of libstdc++ scrambles a list that is already sorted.

Some drivers sort each sweep by a timestamp that all points of one packet share. The sort is
unstable but deterministic, so the sizes of those groups determine the resulting order.
"""

import numpy as np

from octattention_ros.jit import jit_helper, jit_kernel

_INSERTION_SORT_LENGTH = 16
_INDEX_BITS = 32
_INDEX_MASK = (1 << _INDEX_BITS) - 1


@jit_kernel
def compute_introsort_order(group_sizes: np.ndarray) -> np.ndarray:
    """Return, for each position after the sort, the int32 position of its item before the sort.

    `group_sizes` (groups,) are the positive int64 counts of consecutive items with equal keys.
    """
    group_starts, item_count = np.empty(len(group_sizes), np.int64), 0
    for group in range(len(group_sizes)):
        group_starts[group], item_count = item_count, item_count + group_sizes[group]
    items = np.empty(item_count, np.int64)  # the key, then the original position
    for group in range(len(group_sizes)):
        group_items = items[group_starts[group] :]
        for index in range(group_sizes[group]):
            group_items[index] = (group << _INDEX_BITS) + group_starts[group] + index

    max_depth = 0
    while item_count >> (max_depth // 2 + 1):
        max_depth += 2
    stack, stack_size = np.empty((max_depth + 2, 3), np.int64), 1
    stack[0, 0], stack[0, 1], stack[0, 2] = 0, item_count, max_depth
    while stack_size:
        stack_size -= 1
        start, end, depth = stack[stack_size, 0], stack[stack_size, 1], stack[stack_size, 2]
        while end - start > _INSERTION_SORT_LENGTH and depth:
            split, depth = start + _partition_items(items[start:end]), depth - 1
            stack[stack_size, 0], stack[stack_size, 1], stack[stack_size, 2] = split, end, depth
            stack_size, end = stack_size + 1, split

    order = np.empty(item_count, np.int32)  # the final insertion sort is stable
    for index in range(item_count):
        key = np.uint64(items[index] >> _INDEX_BITS)
        order[np.uint64(group_starts[key])] = items[index] & _INDEX_MASK
        group_starts[key] += 1
    return order


@jit_helper
def _partition_items(items: np.ndarray) -> int:
    """Partition `items` about the median of three keys; return the size of the lower part."""
    middle, last = len(items) // 2, len(items) - 1
    a, b, c = items[1] >> _INDEX_BITS, items[middle] >> _INDEX_BITS, items[last] >> _INDEX_BITS
    if a < b:
        pivot = middle if b < c else (last if a < c else 1)
    else:
        pivot = 1 if a < c else (last if b < c else middle)
    items[0], items[pivot] = items[pivot], items[0]
    min_equal, max_equal = items[0] & ~_INDEX_MASK, items[0] | _INDEX_MASK
    left, right, one = np.uint64(1), np.uint64(last), np.uint64(1)
    while True:
        while items[left] < min_equal:
            left += one
        while items[right] > max_equal:
            right -= one
        if left >= right:
            return np.int64(left)  # type: ignore[return-value]
        items[left], items[right] = items[right], items[left]
        left, right = left + one, right - one


@jit_kernel
def find_sorted_groups(columns: np.ndarray) -> np.ndarray:
    """Return the int64 sizes of the shortest runs of the int32 `columns` that ascend between runs.

    Each column of a run is below each column of the next. A column of -1 joins the current run.
    """
    suffix_minima, minimum = np.empty(len(columns), np.uint32), np.uint32(0xFFFFFFFF)
    for index in range(len(columns) - 1, -1, -1):
        suffix_minima[index] = minimum = min(minimum, np.uint32(columns[index]))
    sizes, group_count, start, maximum = np.empty(len(columns) + 1, np.int64), 0, 0, -1
    for index in range(len(columns)):
        if 0 <= maximum < suffix_minima[index] and columns[index] >= 0:
            sizes[group_count], group_count, start = index - start, group_count + 1, index
        maximum = max(maximum, columns[index])
    sizes[group_count] = len(columns) - start
    return sizes[: group_count + 1].copy()
