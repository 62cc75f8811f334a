"""A partition is the set of a frame's points that one geometry mode codes.

A frame has sensor partitions, each in its own segment of the cloud, and then an octree. Format 1
allows one sensor partition. The octree is inter-predicted, and attributes follow its scan order,
only if there is no sensor partition. Points in no partition are stored exactly.
"""

import abc
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from octattention_ros.codec.container import Section, SectionPayloads, SectionType
from octattention_ros.codec.header import FrameHeader
from octattention_ros.codec.motion_compensation import QuantisedPose
from octattention_ros.codec.scan_orders import (
    ScanOrder,
    ScanOrderCache,
    create_sequential_scan_order,
)
from octattention_ros.codec.thread_pool import ThreadPool

_FRAME_HASH_BYTES = 8
PartitionT = TypeVar("PartitionT", bound="Partition")


class DecodingContext(NamedTuple):
    """What every decoding step of one frame reads."""

    payloads: SectionPayloads
    header: FrameHeader
    thread_pool: ThreadPool


@dataclass(frozen=True, eq=False)
class Partition(abc.ABC):
    """The base of the partition types. A `coder` is the entropy model's coder for that type."""

    geometry_section_type: ClassVar[SectionType]
    needs_coder: ClassVar[bool] = True

    sensor_model: Any  # maps the partition's cells to rays; None for the octree
    point_indices: np.ndarray  # (n,) indices into `segment`
    reconstructed_xyz: list[np.ndarray]  # (n,) decoded x, y and z, in the cloud's types
    segment: range | None = field(default=None, kw_only=True)  # None for the complete cloud

    @property
    def cloud_indices(self) -> np.ndarray:
        """(n,) indices into the flattened cloud."""
        return self.point_indices + self.segment.start if self.segment else self.point_indices

    @classmethod
    @abc.abstractmethod
    def accepts_reference(cls, frame: "ReferenceFrame") -> bool:
        """Return whether a partition of this type can be predicted from `frame`."""

    @abc.abstractmethod
    def encode_geometry(
        self, coder: Any, reference: "InterReference | None", thread_pool: ThreadPool
    ) -> tuple[list[Section], "Partition"]:
        """Return the sections that depend on `reference`, and this partition as it is decoded."""

    @abc.abstractmethod
    def encode_side_information(self, header: FrameHeader) -> list[Section]:
        """Return the sections that do not depend on a reference: point order and residuals."""

    @classmethod
    @abc.abstractmethod
    def decode_coarse(
        cls, context: DecodingContext, coder: Any, reference: "InterReference | None"
    ) -> list[np.ndarray]:
        """Return x, y and z of the unordered points that the available geometry levels hold."""

    @abc.abstractmethod
    def create_scan_order(self, scan_type: int, header: FrameHeader) -> ScanOrder:
        """Return the attribute scan order over all points of the cloud of `header`."""

    @abc.abstractmethod
    def reorder_points(self) -> tuple["Partition", np.ndarray]:
        """Renumber the points from 0, in the order that costs no bits.

        Return the new partition, and the former index of each of its points in that order.
        """


@dataclass(frozen=True)
class ReferenceFrame:
    """A decoded frame that the next frame may reference. Derived arrays are computed on demand."""

    frame_hash: bytes
    partitions: Sequence[Partition]

    @cached_property
    def xyz(self) -> np.ndarray:
        """(3, n) float64 coordinates of the points of all partitions, in partition order."""
        coordinates = [partition.reconstructed_xyz for partition in self.partitions]
        return np.concatenate([np.empty((3, 0)), *coordinates], axis=1)


class InterReference(NamedTuple):
    """The reference of a partition, and the pose that transforms its points to the new frame."""

    frame: ReferenceFrame
    pose: QuantisedPose


def compute_frame_hash(data: bytes) -> bytes:
    """Return the identifier of the frame `data`. Through its reference hash, it covers the GOP."""
    return hashlib.blake2b(data, digest_size=_FRAME_HASH_BYTES).digest()


def find_partition(
    partitions: Sequence[Partition], partition_type: type[PartitionT]
) -> PartitionT | None:
    """Return the first of `partitions` that has `partition_type`, or None."""
    return next((item for item in partitions if isinstance(item, partition_type)), None)


def create_scan_orders(partitions: Sequence[Partition], header: FrameHeader) -> ScanOrderCache:
    """Return the scan orders of the primary partition, or the cloud's order if there is none."""
    if not partitions:
        return ScanOrderCache(lambda _: create_sequential_scan_order(header))
    return ScanOrderCache(lambda scan_type: partitions[0].create_scan_order(scan_type, header))
