"""With numba's bounds checks enabled, traced lane code rejects accesses outside its arrays."""

import numba
import numpy as np
import pytest

from octattention_ros.lanes import LANE_COUNT, trace_lanes

ARRAY_SIZE = 40


def load_element(ops, values, index):
    return values[index]


def store_element(ops, values, index):
    values[index] = values[0]


def load_lanes(ops, values, index):
    return ops.get_lane(values.load(index), 0)


def store_lanes(ops, values, index):
    values.store(index, ops.broadcast(7))


def gather_lanes(ops, values, index):
    indices = ops.broadcast([0] * (LANE_COUNT - 1) + [1]) * index
    return ops.get_lane(values.gather(indices), 0)


def compile_access(access, boundscheck):
    traced_access = trace_lanes(access)
    return numba.njit(boundscheck=boundscheck)(lambda values, index: traced_access(values, index))


@pytest.mark.parametrize(
    ("access", "element_count"),
    [
        (load_element, 1),
        (store_element, 1),
        (load_lanes, LANE_COUNT),
        (store_lanes, LANE_COUNT),
        (gather_lanes, 1),
    ],
)
def test_bounds_check_rejects_overrun_by_one_element(access, element_count):
    kernel = compile_access(access, boundscheck=True)
    values = np.zeros(ARRAY_SIZE + 2, np.int32)[1:-1]
    last_index = ARRAY_SIZE - element_count
    for index in (0, last_index):
        kernel(values, index)
    for index in (-1, last_index + 1):
        with pytest.raises(IndexError, match="Buffer"):
            kernel(values, index)


def test_no_bounds_check_is_emitted_by_default():
    values = np.arange(ARRAY_SIZE + 1, dtype=np.int32)
    assert compile_access(load_element, boundscheck=False)(values[:-1], ARRAY_SIZE) == ARRAY_SIZE
