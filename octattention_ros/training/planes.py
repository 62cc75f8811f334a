"""The plane networks of format 2 as tasks for the training loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from octattention_ros.models.dense_weights import get_stored_name
from octattention_ros.models.plane_network import ARCHITECTURES
from octattention_ros.models.plane_slice import PlaneSlice
from octattention_ros.training import plane_sampling
from octattention_ros.training.augmentation import AugmentationConfig
from octattention_ros.training.plane_examples import (
    PlaneExamples,
    SampledTiles,
    concatenate_tiles,
    extract_plane_examples,
    sample_tiles,
)
from octattention_ros.training.plane_model import TrainablePlaneModel
from octattention_ros.training.sources import TrainingDataset

_CELLS_PER_CLOUD = 50_000
_MAX_EMPTY_SAMPLES = 100
_SLICE_SAMPLERS: dict[str, Callable[..., list[PlaneSlice]]] = {
    "beam": plane_sampling.sample_range_slices,
    "beam_inter": plane_sampling.sample_inter_range_slices,
    "attribute": plane_sampling.sample_attribute_slices,
    "attribute_inter": functools.partial(plane_sampling.sample_attribute_slices, is_inter=True),
}


@dataclass(frozen=True)
class PlaneTask:
    architecture_index: int
    hidden_widths: tuple[int, ...]
    dataset: TrainingDataset = TrainingDataset()
    augmentation: AugmentationConfig = AugmentationConfig()
    buffer_size: int = 4_096_000
    batch_size = 4096
    loss_unit = "bits a cell"

    @property
    def name(self) -> str:
        return get_stored_name(ARCHITECTURES[self.architecture_index].network_name)

    def create_model(self) -> TrainablePlaneModel:
        return TrainablePlaneModel(self.architecture_index, self.hidden_widths)

    def sample_examples(self, count: int, rng: np.random.Generator) -> SampledTiles:
        """Return tiles that hold at least `count` examples."""
        parts, empty_count = [], 0
        while count > 0:
            slices = _SLICE_SAMPLERS[self.name](self.dataset, self.augmentation, rng)
            cell_count = sum(np.count_nonzero(s.planes[0][s.rows] > 0) for s in slices)
            empty_count = 0 if cell_count else empty_count + 1
            if empty_count > _MAX_EMPTY_SAMPLES:
                raise ValueError(
                    f"{_MAX_EMPTY_SAMPLES} clouds in a row gave no {self.name} examples"
                )
            fraction = _CELLS_PER_CLOUD / max(cell_count, 1)
            for plane_slice in slices:
                tiles, example_count = sample_tiles(plane_slice, fraction, rng)
                parts.append(tiles)
                count -= example_count
        return concatenate_tiles(parts)

    def extract_examples(self, sample: SampledTiles, device: str) -> PlaneExamples:
        return extract_plane_examples(ARCHITECTURES[self.architecture_index], sample, device)
