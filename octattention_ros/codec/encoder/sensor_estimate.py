"""The interface between the geometry mode decision and the estimator of one kind of sensor."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.partition import ReferenceFrame
from octattention_ros.codec.range_image.sensor_partition import SensorPartition

OCTREE_COST = 12.0  # on the scale of `estimate_cost`


@dataclass(frozen=True, eq=False)
class SensorEstimate(abc.ABC):
    """A sensor model that was fitted to one sweep. It is also the state for the next sweep."""

    min_format_version: ClassVar[int] = 2
    # How many cells cost as much as an octree's leaf, or 0 if no points are to be merged in leaves.
    cells_per_leaf: ClassVar[float] = 0.0

    is_cached: bool = field(default=False, kw_only=True)  # whether `fit` needed no search

    @classmethod
    @abc.abstractmethod
    def fit(cls, sweep: SourceSweep, previous: Any) -> "SensorEstimate | None":
        """Fit `sweep`, or return None if it is not from this kind of sensor.

        `previous` is the estimate of this class for the previous sweep, or None. Without it, a
        cheap test must reject most other sensors before any expensive search.
        """

    @classmethod
    def fit_from_origin(cls, sweep: SourceSweep, trajectory: np.ndarray) -> "SensorEstimate | None":
        """Search from `trajectory` (2, 3): the approximate origin and its drift, in metres."""
        return cls.fit(sweep, None)

    def track(self, sweep: SourceSweep) -> "SensorEstimate | None":
        """Apply this calibration to the next `sweep`. A type with a slow search must not run it."""
        return self.fit(sweep, self)

    def refit(self, sweep: SourceSweep) -> "SensorEstimate | None":
        """Like `track`, but slower and more thorough. Return None if this type has no such fit."""
        return None

    @abc.abstractmethod
    def build_partitions(
        self, sweep: SourceSweep, reference: ReferenceFrame | None
    ) -> list[SensorPartition]:
        """Return the partitions of the valid points that are verified to be within the bound."""

    @property
    @abc.abstractmethod
    def is_exact(self) -> bool:
        """Whether the residuals are negligible."""

    @property
    def is_conclusive(self) -> bool:
        """Whether no other kind of sensor can fit better, so that none need be tried."""
        return self.is_exact

    def estimate_cost(self, sweep: SourceSweep) -> float:
        """Return approximate bits per point of residuals and cells, for ranking estimates."""
        return 1.0 if self.is_conclusive else 4.5 if self.is_exact else 6.0

    @property
    def is_optimal(self) -> bool:
        """Whether a new search would not find a better estimate."""
        return self.is_exact

    @property
    def is_final(self) -> bool:
        """Whether a wide win over the octree needs no periodic trial."""
        return self.is_exact or self.is_optimal

    def confirm(self) -> "SensorEstimate":
        """Return the estimate to cache for a stream that has had a search before."""
        return self
