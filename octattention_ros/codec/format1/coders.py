"""The `RangeImageCoder` and the two `OctreeCoder` types of format 1."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from octattention_ros.backends.interface import ContextNetwork
from octattention_ros.codec.format1.occupancy_coding import decode_occupancy, encode_occupancy
from octattention_ros.codec.format1.octree_inter_contexts import OctreeInterPredictor
from octattention_ros.codec.format1.range_coding import decode_ranges, encode_ranges
from octattention_ros.codec.format1.window_coding import (
    decode_occupancy_windows,
    encode_occupancy_windows,
)
from octattention_ros.codec.octree.coders import OctreeReference
from octattention_ros.codec.octree.parameters import OctreeParameters
from octattention_ros.codec.range_image.image import RangeImage
from octattention_ros.codec.range_image.inter_prediction import RangeInterPrediction
from octattention_ros.codec.syntax import LevelStreams
from octattention_ros.codec.thread_pool import ThreadPool
from octattention_ros.models.architecture import INTER_SUFFIX, SURFACE_NETWORK_NAME
from octattention_ros.models.paper import PaperNetwork

_RANGE_NETWORK_NAME, _OCTREE_NETWORK_NAME = "beam", "cartesian"


class ContextRangeImageCoder(NamedTuple):
    """Codes each row group of each level with one pass of a context network."""

    networks: Mapping[str, ContextNetwork]

    @property
    def supports_inter_coding(self) -> bool:
        return _RANGE_NETWORK_NAME + INTER_SUFFIX in self.networks

    def encode(
        self, range_image: RangeImage, prediction: RangeInterPrediction, thread_pool: ThreadPool
    ) -> LevelStreams:
        return encode_ranges(range_image, prediction, self._select_network(prediction), thread_pool)

    def decode(
        self,
        range_image: RangeImage,
        prediction: RangeInterPrediction,
        levels: LevelStreams,
        thread_pool: ThreadPool,
    ) -> None:
        network = self._select_network(prediction)
        decode_ranges(range_image, prediction, levels, network, thread_pool)

    def _select_network(self, prediction: RangeInterPrediction) -> ContextNetwork:
        name = _RANGE_NETWORK_NAME if prediction is None else _RANGE_NETWORK_NAME + INTER_SUFFIX
        if name not in self.networks:
            raise ValueError(f"its model has no {name} network")
        return self.networks[name]


class ContextOctreeCoder(NamedTuple):
    """Codes each node group of each level with one pass of a context network."""

    networks: Mapping[str, ContextNetwork]

    @property
    def supports_inter_coding(self) -> bool:
        return _OCTREE_NETWORK_NAME + INTER_SUFFIX in self.networks

    @property
    def supports_surface_mode(self) -> bool:
        return SURFACE_NETWORK_NAME in self.networks

    def encode(
        self,
        occupancy: list[np.ndarray],
        parameters: OctreeParameters,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> LevelStreams:
        network = self._select_network(parameters, reference)
        predictor = reference and OctreeInterPredictor(*reference, parameters)
        return encode_occupancy(occupancy, parameters, predictor, network, thread_pool)

    def decode(
        self,
        levels: LevelStreams,
        parameters: OctreeParameters,
        max_leaf_count: int,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> np.ndarray:
        network = self._select_network(parameters, reference)
        predictor = reference and OctreeInterPredictor(*reference, parameters)
        return decode_occupancy(levels, parameters, max_leaf_count, predictor, network, thread_pool)

    def _select_network(
        self, parameters: OctreeParameters, reference: OctreeReference | None
    ) -> ContextNetwork:
        if (name := _get_network_name(parameters, reference)) not in self.networks:
            raise ValueError(f"its model has no {name} network")
        return self.networks[name]


class WindowOctreeCoder(NamedTuple):
    """Codes each level in sliding windows with the OctAttention paper's network. Intra only."""

    network: PaperNetwork
    window_step: int  # nodes by which the encoder advances a window; 0 for the window size

    @property
    def supports_inter_coding(self) -> bool:
        return False

    @property
    def supports_surface_mode(self) -> bool:
        return False

    def encode(
        self,
        occupancy: list[np.ndarray],
        parameters: OctreeParameters,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> LevelStreams:
        network = self._select_network(parameters, reference)
        return encode_occupancy_windows(
            occupancy, parameters, network, self.window_step, thread_pool
        )

    def decode(
        self,
        levels: LevelStreams,
        parameters: OctreeParameters,
        max_leaf_count: int,
        reference: OctreeReference | None,
        thread_pool: ThreadPool,
    ) -> np.ndarray:
        network = self._select_network(parameters, reference)
        return decode_occupancy_windows(levels, parameters, max_leaf_count, network, thread_pool)

    def _select_network(
        self, parameters: OctreeParameters, reference: OctreeReference | None
    ) -> PaperNetwork:
        if (name := _get_network_name(parameters, reference)) != _OCTREE_NETWORK_NAME:
            raise ValueError(f"its model has no {name} network")
        return self.network


def _get_network_name(parameters: OctreeParameters, reference: OctreeReference | None) -> str:
    name = SURFACE_NETWORK_NAME if parameters.is_surface else _OCTREE_NETWORK_NAME
    return name if reference is None else name + INTER_SUFFIX
