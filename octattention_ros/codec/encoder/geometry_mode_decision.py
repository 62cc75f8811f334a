"""Decides the geometry mode of each sweep, and reuses the decision while it remains valid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from octattention_ros.codec.container import SectionType, get_section_rank, sum_section_sizes
from octattention_ros.codec.encoder.frame_encoding import (
    AttributeModes,
    EncodedFrame,
    EncodingContext,
    encode_frame,
)
from octattention_ros.codec.encoder.lossless_sweep import LosslessSweep
from octattention_ros.codec.encoder.merged_estimate import MergedEstimate
from octattention_ros.codec.encoder.octree_quantisation import build_octree_partition
from octattention_ros.codec.encoder.octree_thinning import thin_octree
from octattention_ros.codec.encoder.point_sequence_encoding import encode_sequence_if_smaller
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.encoder.progressive_encoding import find_dense_points
from octattention_ros.codec.encoder.sensor_estimate import SensorEstimate
from octattention_ros.codec.encoder.sensor_estimators import SENSOR_ESTIMATE_TYPES, fit_sensors
from octattention_ros.codec.header import get_attribute_names
from octattention_ros.codec.octree.partition import OctreePartition
from octattention_ros.codec.partition import InterReference, Partition
from octattention_ros.codec.range_image.partition import RangeImagePartition
from octattention_ros.stage_timers import time_stage

# Waits for motion estimation, and returns the reference, or None for a keyframe.
DeferredReference = Callable[[], InterReference | None]
# One sensor in its own frame fails the test for a merged cloud in milliseconds.
_ESTIMATE_TYPES: list[type[SensorEstimate]] = [
    SENSOR_ESTIMATE_TYPES[0],
    MergedEstimate,
    *SENSOR_ESTIMATE_TYPES[1:],
]
_FRAMES_PER_DECISION = 32
_MAX_SEARCH_INTERVAL = 32  # decisions, for a stream that fits no sensor
_MAX_QUANTISATION_RATIO = 1.5  # by which rate control may change max_error or the point fraction
# A progressive frame takes the better mode, so after a narrow win the ratio is smaller. It is the
# size ratio of the two modes to this power, since the octree's size falls faster with max_error.
_MIN_QUANTISATION_RATIO, _CROSSOVER_EXPONENT = 1.05, 3
_MIN_STREAM_QUANTISATION_RATIO = 1.25  # for later sweeps, whose budgets and sizes fluctuate
_MAX_COST_RATIO = 1.2  # by which the geometry cost may differ from that of the decision
_MIN_COST_RATIO = 1.03  # below which two costs or sizes count as equal
_MAX_SETTLED_COST_RATIO = 1.6  # replaces _MAX_COST_RATIO while a decision is settled
# The octree seldom does better than this, so a smaller range-image frame wins without a trial.
_MIN_BITS_PER_NODE, _MIN_ORDER_BITS_PER_LEAF = 1.5, 1.0


class _Candidate(NamedTuple):
    """A sweep in one geometry mode."""

    frame: EncodedFrame
    estimate: SensorEstimate | None  # None for the octree
    unused_estimate: SensorEstimate | None = None  # one that gave no partition

    @property
    def size(self) -> int:
        return sum_section_sizes(self.frame.sections)


@dataclass
class _Decision:
    estimate: SensorEstimate | None  # None if the mode is the octree
    attribute_modes: AttributeModes
    quantisation: tuple[float, float]  # see `_get_quantisation`
    # Geometry bytes per valid point at which the decision held, by whether the frame is a keyframe.
    costs: dict[bool, list[float]]
    max_cost_ratio: float  # above which the other mode or a new calibration may be smaller
    remaining_frame_count: int
    # Whether a final fit won by a wide margin. The geometry mode then needs no periodic trial.
    is_settled: bool
    max_quantisation_ratio: float = _MAX_QUANTISATION_RATIO
    rejected_estimate: SensorEstimate | None = None  # larger than the octree; starts the next trial

    def advance_frame(self) -> None:
        """Count a sweep. A settled decision expires one attribute mode per sweep, then restarts."""
        self.remaining_frame_count -= 1
        self.max_quantisation_ratio = max(
            self.max_quantisation_ratio, _MIN_STREAM_QUANTISATION_RATIO
        )
        if self.is_settled and self.remaining_frame_count <= 0:
            names, index = list(self.attribute_modes), -self.remaining_frame_count
            if index < len(names):
                self.attribute_modes = {
                    name: self.attribute_modes[name] for name in names if name != names[index]
                }
            if index + 1 >= len(names):
                self.remaining_frame_count = _FRAMES_PER_DECISION

    def compute_quantisation_ratio(self, sweep: SourceSweep) -> float:
        """Return the largest factor by which rate control has moved since the decision."""
        value_pairs = zip(self.quantisation, _get_quantisation(sweep), strict=True)
        return max(max(pair) / min(pair) for pair in value_pairs)

    def validate_cost(self, sweep: SourceSweep, frame: EncodedFrame) -> bool:
        """Return whether `frame` costs about what the frame of the decision did."""
        cost, slack = _compute_cost(sweep, frame), self.compute_quantisation_ratio(sweep) ** 2
        if self.is_settled:
            slack *= _MAX_SETTLED_COST_RATIO / _MAX_COST_RATIO
        if frame.is_keyframe:
            reference_costs = self.costs.setdefault(True, [cost])
            min_cost = min(reference_costs) / (_MAX_COST_RATIO * slack)
        else:  # the cost varies with the motion, up to about that of a keyframe
            reference_costs, min_cost = list(map(max, self.costs.values())), 0.0
        return min_cost <= cost <= max(reference_costs, default=cost) * self.max_cost_ratio * slack


class _CandidateEncoder(NamedTuple):
    """Encodes one sweep in any geometry mode."""

    sweep: SourceSweep
    get_reference: DeferredReference
    context: EncodingContext

    @property
    def sensor_sweep(self) -> SourceSweep | None:
        """The input of the estimators, or None if the frame can have no sensor partition."""
        settings, model = self.sweep.settings, self.context.entropy_model
        allows_sensors = self.context.allows_sensors and settings.lattice != "cartesian"
        if not allows_sensors or RangeImagePartition not in model.geometry_coders:
            return None
        if settings.progressive and model.format_version == 1:  # it has no coarse points
            return None
        if settings.max_error > 0:
            return self.sweep
        return LosslessSweep.from_sweep(self.sweep) if model.format_version > 1 else None

    @property
    def merges_points(self) -> bool:
        """Whether a point may be dropped wherever another decoded point is within its bound."""
        settings = self.sweep.settings
        return settings.progressive and settings.max_error > 0 and not settings.keep_order

    def fit_sensors(self, previous: SensorEstimate | None) -> list[SensorEstimate]:
        """Return the estimates that fit the sweep, starting from `previous`."""
        if not (sweep := self.sensor_sweep):
            return []
        version = self.context.entropy_model.format_version
        types = [item for item in _ESTIMATE_TYPES if item.min_format_version <= version]
        with time_stage("fit"):
            return fit_sensors(sweep, types, previous)

    def encode(
        self, estimate: SensorEstimate | None, attribute_modes: AttributeModes
    ) -> _Candidate:
        """Code the points on the rays of `estimate` as sensor partitions, the rest as an octree."""
        partitions = self._build_sensor_partitions(estimate) if estimate else []
        estimates = (estimate, None) if partitions else (None, estimate)
        if octree := self._build_octree(partitions):
            partitions.append(octree)
        return _Candidate(self._encode_partitions(partitions, attribute_modes), *estimates)

    def encode_each(self, estimates: list[SensorEstimate]) -> list[_Candidate]:
        """Return one candidate for each of `estimates`, or else the octree."""
        return [self.encode(estimate, {}) for estimate in estimates] or [self.encode(None, {})]

    def encode_octree_if_competitive(self, candidate: _Candidate) -> _Candidate | None:
        """Code all points as an octree, unless the settings or a size estimate rule that out."""
        if not candidate.estimate or self.sweep.settings.lattice != "auto":
            return None
        if not self.sweep.settings.max_error:  # the alternative may be exact points
            return self.encode(None, {})
        octree = self._build_octree([])
        if not octree or candidate.size <= _estimate_min_size(octree, candidate.frame):
            return None
        return _Candidate(self._encode_partitions([octree], {}), None)

    def _encode_partitions(
        self, partitions: list[Partition], attribute_modes: AttributeModes
    ) -> EncodedFrame:
        reference = self.get_reference()
        frame = encode_frame(self.sweep, partitions, attribute_modes, reference, self.context)
        return encode_sequence_if_smaller(self.sweep, frame, self.context)

    def _build_sensor_partitions(self, estimate: SensorEstimate) -> list[Partition]:
        """Return the partitions of `estimate`, except those with too many cells for the cloud."""
        sweep, reference = self.sensor_sweep or self.sweep, self.get_reference()
        with time_stage("tree"):
            if self.merges_points and estimate.cells_per_leaf:
                is_dense = find_dense_points(sweep, estimate.cells_per_leaf)
                sweep = sweep._replace(valid_mask=sweep.valid_mask & ~is_dense)
            partitions = estimate.build_partitions(sweep, reference.frame if reference else None)
        if sweep.valid_count < self.sweep.valid_count and get_attribute_names(sweep.points.dtype):
            # With an explicit segment, the attributes of the octree get a segment of their own.
            indices = range(len(sweep.points))
            partitions = [replace(item, segment=item.segment or indices) for item in partitions]
        return [
            partition
            for partition in partitions
            if partition.fits_point_count(
                len(partition.segment or sweep.points)
                if sweep.settings.keep_order
                else len(partition.point_indices)
            )
        ]

    def _build_octree(self, partitions: list[Partition]) -> OctreePartition | None:
        """Return the octree of the valid points outside `partitions`, or None if it is empty."""
        sweep, is_remaining = self.sweep, self.sweep.valid_mask.copy()
        if sum(len(partition.point_indices) for partition in partitions) == sweep.valid_count:
            return None
        for partition in partitions:
            is_remaining[partition.cloud_indices] = False
        with time_stage("tree"):
            bound = sweep.error_bound
            octree = build_octree_partition(sweep.points, sweep.xyz, is_remaining, bound)
            if octree and self.merges_points:
                return thin_octree(octree, sweep.xyz, bound.max_error)
            return octree


class GeometryModeSelector:
    """Encodes sweeps that have one layout and similar statistics; see `state_cache`."""

    def __init__(self) -> None:
        self._decision: _Decision | None = None
        self._previous_frame_used_octree = False
        self._failure_count = 0  # consecutive periodic searches that failed or were skipped

    def start_frame(self) -> None:
        """Call once for each sweep. Rate control may then call `encode_sweep` several times."""
        if self._decision:
            self._decision.advance_frame()
            self._previous_frame_used_octree = not self._decision.estimate

    def discard_costs(self) -> None:
        """Keep the decision and its calibration, but measure its costs again, for a new model."""
        if self._decision:
            self._decision.costs.clear()

    def encode_sweep(
        self, sweep: SourceSweep, get_reference: DeferredReference, context: EncodingContext
    ) -> EncodedFrame:
        """Encode `sweep` with the cached decision if it is valid, else with a new decision."""
        encoder, decision = _CandidateEncoder(sweep, get_reference, context), self._decision
        previous = decision.estimate if decision else None
        if source := (previous or decision.rejected_estimate) if decision else None:
            self._failure_count = 0
        if (
            not decision
            or decision.compute_quantisation_ratio(sweep) > decision.max_quantisation_ratio
        ):
            return self._decide_mode(encoder, encoder.encode_each(encoder.fit_sensors(source)))

        is_expired = decision.remaining_frame_count <= 0 and not decision.is_settled
        needs_fit = previous or is_expired or sweep.settings.lattice == "beam"
        if needs_fit and not source:
            needs_fit = self._count_periodic_search()
        if is_expired and decision.rejected_estimate:
            return self._decide_mode(encoder, encoder.encode_each(encoder.fit_sensors(source)))
        estimates = encoder.fit_sensors(previous) if needs_fit else []
        estimate = estimates[0] if estimates else None
        has_searched = needs_fit and not (estimate and estimate.is_cached)
        if has_searched and (estimate or previous or is_expired):
            return self._decide_mode(encoder, encoder.encode_each(estimates))

        cached_candidate = encoder.encode(estimate, {} if is_expired else decision.attribute_modes)
        is_same_mode = bool(cached_candidate.estimate) == bool(previous)
        if not (is_same_mode and decision.validate_cost(sweep, cached_candidate.frame)):
            is_optimal = estimate and estimate.is_optimal
            needs_search = not (has_searched or (is_same_mode and is_optimal))
            new_estimates = encoder.fit_sensors(decision.rejected_estimate) if needs_search else []
            candidates = [encoder.encode(item, {}) for item in new_estimates]
            frame = self._decide_mode(encoder, [*candidates, cached_candidate])
            new_size = sum_section_sizes(frame.sections)
            if not is_expired and cached_candidate.size <= _MIN_COST_RATIO * new_size:
                self._inherit_costs(decision)
            return frame
        if is_expired:
            return self._decide_mode(encoder, [cached_candidate])
        decision.estimate = cached_candidate.estimate
        decision.attribute_modes = cached_candidate.frame.attribute_modes
        return cached_candidate.frame

    def _count_periodic_search(self) -> bool:
        """Return whether to search a stream that fits no sensor. The interval doubles each time."""
        self._failure_count += 1
        return (
            self._failure_count.bit_count() == 1 or self._failure_count % _MAX_SEARCH_INTERVAL == 0
        )

    def _inherit_costs(self, previous: _Decision) -> None:
        """Accept the costs of `previous` too, until it expires: replacing it gained nothing."""
        if decision := self._decision:
            for is_keyframe, costs in previous.costs.items():
                decision.costs.setdefault(is_keyframe, []).extend(costs)
            decision.remaining_frame_count = min(
                decision.remaining_frame_count, previous.remaining_frame_count
            )

    def _decide_mode(
        self, encoder: _CandidateEncoder, candidates: list[_Candidate]
    ) -> EncodedFrame:
        """Return the smallest of `candidates` and the octree frame, and cache its decision."""
        sweep = encoder.sweep
        range_images = [candidate for candidate in candidates if candidate.estimate]
        octree = next((candidate for candidate in candidates if not candidate.estimate), None)
        best = min(range_images or candidates, key=lambda candidate: candidate.size)
        octree = octree or encoder.encode_octree_if_competitive(best)
        max_cost_ratio, sensor_candidate = _MAX_COST_RATIO, best
        if octree and range_images and sweep.settings.lattice == "auto":
            if octree.size <= best.size:
                best = octree
            else:
                margin = (octree.size - best.size) / _compute_geometry_size(best.frame)
                max_cost_ratio = min(max(1 + margin, _MIN_COST_RATIO), _MAX_COST_RATIO)

        # A search can fail on a single sweep, so the octree must win on two consecutive sweeps.
        is_provisional = bool(encoder.sensor_sweep) and not (
            best.estimate or self._previous_frame_used_octree
        )
        costs = {best.frame.is_keyframe: [_compute_cost(sweep, best.frame)]}
        estimate = best.estimate
        rejected_estimate = sensor_candidate.estimate or candidates[0].unused_estimate
        self._decision = _Decision(
            estimate.confirm() if estimate and self._decision else estimate,
            best.frame.attribute_modes,
            _get_quantisation(sweep),
            costs,
            max_cost_ratio,
            1 if is_provisional else _FRAMES_PER_DECISION,
            bool(estimate and max_cost_ratio == _MAX_COST_RATIO and estimate.is_final),
            rejected_estimate=None if estimate else rejected_estimate,
        )
        if sweep.settings.progressive and octree and sensor_candidate.estimate:
            ratio = (
                max(octree.size, sensor_candidate.size) / min(octree.size, sensor_candidate.size)
            ) ** _CROSSOVER_EXPONENT
            self._decision.max_quantisation_ratio = min(
                max(ratio, _MIN_QUANTISATION_RATIO), _MAX_QUANTISATION_RATIO
            )
        return best.frame


def _get_quantisation(sweep: SourceSweep) -> tuple[float, float]:
    """Return what rate control varies: `max_error` and the point fraction, both above 0."""
    point_count = sweep.valid_count + 1
    point_fraction = point_count / (point_count + sweep.dropped_point_count)
    return max(sweep.settings.max_error, 1e-300), point_fraction


def _estimate_min_size(octree: OctreePartition, range_image_frame: EncodedFrame) -> float:
    """Return a likely lower bound, in bytes, on the frame that codes the same sweep in `octree`."""
    header, leaf_count = range_image_frame.header, octree.leaf_cells.shape[1]
    order_bits = _MIN_ORDER_BITS_PER_LEAF * leaf_count * header.keep_order
    geometry_bits = _MIN_BITS_PER_NODE * sum(map(len, octree.occupancy)) + order_bits
    total_size = sum_section_sizes(range_image_frame.sections)
    non_geometry_size = total_size - _compute_geometry_size(range_image_frame)
    # Without keep_order, the octree stores the fields of only one point in each leaf.
    stored_fraction = 1.0 if header.keep_order else leaf_count / len(octree.point_indices)
    return geometry_bits / 8 + stored_fraction * non_geometry_size


def _compute_geometry_size(frame: EncodedFrame) -> int:
    """Return the bytes of the coordinates and the point order."""
    end_rank = get_section_rank(SectionType.EXACT_POINTS)
    return sum_section_sizes(
        section for section in frame.sections[1:] if get_section_rank(section[0]) < end_rank
    )


def _compute_cost(sweep: SourceSweep, frame: EncodedFrame) -> float:
    """Return the geometry bytes per valid point."""
    return _compute_geometry_size(frame) / max(sweep.valid_count, 1)
