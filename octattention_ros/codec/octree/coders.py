"""The interface of an entropy coder for a complete octree, and format 2's implementation."""

from typing import NamedTuple, Protocol

import numpy as np

from octattention_ros.backends.interface import OctreeNetwork
from octattention_ros.codec.motion_compensation import QuantisedPose
from octattention_ros.codec.octree.level_coding import decode_octree_levels, encode_octree_levels
from octattention_ros.codec.octree.node_sets import ReferenceTrees, build_reference_trees
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.syntax import LevelStreams
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.architecture import SURFACE_NETWORK_NAME
from octattention_ros.stage_timers import time_stage


class OctreeReference(NamedTuple):
    xyz: np.ndarray  # (3, n) float64 points of the reference frame
    pose: QuantisedPose


class OctreeCoder(Protocol):
    """`reference` is None for intra coding."""

    @property
    def supports_inter_coding(self) -> bool: ...

    @property
    def supports_surface_mode(self) -> bool:
        """Whether `parameters.is_surface` may be set in intra coding."""

    def encode(
        self,
        occupancy: list[np.ndarray],
        parameters: OctreeParameters,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> LevelStreams:
        """Return the streams that code `occupancy`: the uint8 symbols of each level, root first."""

    def decode(
        self,
        levels: LevelStreams,
        parameters: OctreeParameters,
        max_leaf_count: int,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> np.ndarray:
        """Return the (3, n) cells below the last of `levels`, in Morton order.

        Raise ValueError if a level has more than `max_leaf_count` nodes.
        """


class DenseOctreeCoder(NamedTuple):
    """The coder of format 2: two 16-way symbols for each node, in tiles of 16 nodes."""

    intra_network: OctreeNetwork
    inter_network: OctreeNetwork
    surface_network: OctreeNetwork | None

    @property
    def supports_inter_coding(self) -> bool:
        return True

    @property
    def supports_surface_mode(self) -> bool:
        return self.surface_network is not None

    def encode(
        self,
        occupancy: list[np.ndarray],
        parameters: OctreeParameters,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> LevelStreams:
        trees, network = self._select_inputs(parameters, reference)
        with time_stage("network"):
            return encode_octree_levels(occupancy, parameters, trees, network, thread_pool)

    def decode(
        self,
        levels: LevelStreams,
        parameters: OctreeParameters,
        max_leaf_count: int,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> np.ndarray:
        trees, network = self._select_inputs(parameters, reference)
        with time_stage("network"):
            return decode_octree_levels(
                levels, parameters, max_leaf_count, trees, network, thread_pool
            )

    def _select_inputs(
        self, parameters: OctreeParameters, reference: OctreeReference | None
    ) -> tuple[ReferenceTrees | None, OctreeNetwork]:
        if parameters.is_surface:
            if self.surface_network is None or reference is not None:
                raise ValueError(f"its model has no {SURFACE_NETWORK_NAME} network for this frame")
            return None, self.surface_network
        if reference is None:
            return None, self.intra_network
        return build_reference_trees(*reference, parameters), self.inter_network
