"""The entropy model of a weights file: its format version, and the coders that use its networks.

This is the boundary to the back ends. Code outside the coders passes complete partitions and
channels, and never calls a network.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from octattention_ros.backends.interface import PlaneNetwork
from octattention_ros.backends.selection import LoadedModel
from octattention_ros.codec.format1.coders import (
    ContextOctreeCoder,
    ContextRangeImageCoder,
    WindowOctreeCoder,
)
from octattention_ros.codec.octree.coders import DenseOctreeCoder
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import Partition
from octattention_ros.codec.partition_types import SENSOR_PARTITION_TYPES
from octattention_ros.codec.planes.range_coding import PlaneRangeImageCoder
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.models.weights import ModelFamily


class EntropyModel(NamedTuple):
    model_id: bytes
    format_version: int  # of the frames that are coded with this model
    geometry_coders: Mapping[type[Partition], Any]  # a `RangeImageCoder`, an `OctreeCoder`
    attribute_networks: Mapping[str, PlaneNetwork] = {}  # by name; none in format 1

    def get_coder(self, partition_type: type[Partition]) -> Any:
        """Return the coder of `partition_type`. Raise ValueError if the model has none."""
        if not partition_type.needs_coder:
            return None
        if partition_type not in self.geometry_coders:
            raise ValueError(
                f"model {self.model_id.hex()} has no coder for {partition_type.__name__}"
            )
        return self.geometry_coders[partition_type]


def _create_context_model(model: LoadedModel, window_step: int) -> EntropyModel:
    coders: dict[type[Partition], Any] = {
        RangeImagePartition: ContextRangeImageCoder(model.networks),
        OctreePartition: ContextOctreeCoder(model.networks),
    }
    return EntropyModel(model.id, 1, coders)


def _create_paper_model(model: LoadedModel, window_step: int) -> EntropyModel:
    coder = WindowOctreeCoder(model.networks["cartesian"], window_step)
    return EntropyModel(model.id, 1, {OctreePartition: coder})


def _create_dense_model(model: LoadedModel, window_step: int) -> EntropyModel:
    networks = model.networks
    plane_coder = PlaneRangeImageCoder(networks["beam"], networks["beam_inter"])
    coders: dict[type[Partition], Any] = {
        **dict.fromkeys(SENSOR_PARTITION_TYPES.values(), plane_coder),
        OctreePartition: DenseOctreeCoder(
            networks["cartesian"], networks["cartesian_inter"], networks.get("cartesian_surface")
        ),
    }
    attribute_networks = {name: networks[name] for name in ("attribute", "attribute_inter")}
    return EntropyModel(model.id, 2, coders, attribute_networks)


_ENTROPY_MODEL_FACTORIES: dict[ModelFamily, Callable[[LoadedModel, int], EntropyModel]] = {
    ModelFamily.CONTEXT: _create_context_model,
    ModelFamily.PAPER: _create_paper_model,
    ModelFamily.DENSE: _create_dense_model,
}


def create_entropy_model(model: LoadedModel, window_step: int = 0) -> EntropyModel:
    """Return the entropy model over the networks of `model`. This is cheap enough for each frame.

    `window_step` is the encoder setting of that name; a decoder reads it from the frame.
    """
    return _ENTROPY_MODEL_FACTORIES[model.weights.family](model, window_step)
