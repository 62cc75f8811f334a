"""Predicts an attribute plane from the same channel of the reference frame."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from octattention_ros.codec.attributes.quantisation import (
    AttributePlane,
    ChannelKey,
    QuantisationParameters,
)
from octattention_ros.codec.range_image.sensor_partition import SensorPartition


class AttributeInterPredictor:
    """Projects the planes of the partition `reference` onto the rays of `partition`."""

    def __init__(self, partition: SensorPartition, reference: SensorPartition) -> None:
        self._partition, self._reference = partition, reference

    def bind_channel(
        self, key: ChannelKey, quantisation: QuantisationParameters
    ) -> Callable[[int], np.ndarray] | None:
        """Return `PlaneContext.predict_plane` for the channel `key` with `quantisation`."""
        source = self._reference.attribute_planes.get(key)
        return partial(self._predict_plane, source, quantisation) if source else None

    @cached_property
    def _source_cells(self) -> np.ndarray:
        """For each cell, 1 + the flat index of the reference's cell on the same ray; 0 for none."""
        plane = next(iter(self._reference.attribute_planes.values())).values
        cells = np.arange(1, plane.size + 1, dtype=np.int32).reshape(plane.shape) | plane >> 31
        return self._partition.project_cells(self._reference, cells).astype(np.intp)

    def _predict_plane(
        self, source: AttributePlane, quantisation: QuantisationParameters, max_value: int
    ) -> np.ndarray:
        values = source.values.ravel()
        if source.quantisation._replace(residual=b"") != quantisation._replace(residual=b""):
            value_count = int(values.max(initial=0)) + 1
            if value_count < len(values):
                table = _requantise_values(
                    np.arange(value_count), source.quantisation, quantisation
                )
                values = table.clip(0, max_value).astype(np.int32).take(values, mode="clip")
            else:
                values = _requantise_values(values.clip(0), source.quantisation, quantisation)
        cells = np.zeros(len(values) + 1, np.int32)
        cells[1:] = values.clip(0, max_value)
        return cells.take(self._source_cells)


@np.errstate(all="ignore")
def _requantise_values(
    values: np.ndarray, source: QuantisationParameters, target: QuantisationParameters
) -> np.ndarray:
    """Return, as floats, the quantised values of `target` nearest to the `values` of `source`."""
    if source.palette_size:
        values = source.decode_palette().take(values, mode="clip")
    scale = np.float64(source.unit or 1.0) / np.float64(target.unit or 1.0)
    numbers = (values * float(source.stride) + float(source.offset)) * scale
    numbers = np.nan_to_num((numbers - float(target.offset)) / np.float64(target.stride))
    if not target.palette_size:
        return np.rint(numbers)
    palette = np.sort(target.decode_palette()).astype(float)
    return np.searchsorted((palette[1:] + palette[:-1]) / 2, numbers).astype(float)
