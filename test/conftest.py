import os

import pytest
from hypothesis import settings
from support import SHARED_DATA, create_sweep

# On a loaded machine, torch's threads spin-wait for each other, which adds minutes.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# These start first, in this order, so that the parallel workers finish at about the same time.
SLOWEST_MODULES = [
    "test_fuzzing",
    "test_teleop",
    "test_nodes",
    "test_node_delivery",
    "test_training",
    "test_real_data",
    "test_inter",
    "test_format2_conformance",
    "test_encoder_state",
    "test_bags",
    "test_attributes",
    "test_merged_clouds",
    "test_launch",
    "test_sensor_fit",
    "test_paper",
    "test_exactness",
    "test_packets",
    "test_evaluation",
    "test_registration",
    "test_cli",
]


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"real sweeps are not shipped, and {SHARED_DATA} does not exist")
    return SHARED_DATA


@pytest.fixture(scope="session")
def large_sweep():
    """A sweep whose octree levels have several tiles."""
    return create_sweep("velodyne_flat", beams=64, firings=1500)


@pytest.fixture
def harness(tmp_path):
    from node_harness import NodeHarness  # a local import: codec tests run without ROS

    with NodeHarness(tmp_path) as node_harness:
        yield node_harness
