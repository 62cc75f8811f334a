"""Selects each frame's type. A GOP (group of pictures) is a keyframe and its inter frames."""

from typing import NamedTuple

from octattention_ros.codec.container import SectionType, sum_section_sizes
from octattention_ros.codec.encoder.frame_encoding import EncodedFrame, EncodingContext
from octattention_ros.codec.encoder.preprocessing import SourceSweep
from octattention_ros.codec.partition import InterReference, ReferenceFrame, compute_frame_hash
from octattention_ros.settings import EncoderSettings

_MAX_CLEAR_GAIN_RATIO = 0.98  # inter/intra cost ratio below which no intra trial is needed
_MIN_INTRA_TRIAL_INTERVAL = 4  # frames; an intra trial doubles a frame's encoding time
_MAX_ERROR_RATIO = 1.05  # by which max_error may exceed that of the intra cost
# If the point counts of a sweep and its reference differ by more, registration is slow and fails.
_MAX_POINT_COUNT_RATIO = 2.0


class _IntraCost(NamedTuple):
    max_error: float  # metres
    bytes_per_point: float


class GopController:
    """Holds the reference frame of one stream, and decides between intra and inter coding."""

    def __init__(self, settings: EncoderSettings) -> None:
        self._keyframe_interval, self._motion_estimator = settings.keyframe_interval, None
        if settings.keyframe_interval > 1:
            # Imported here, because the registration libraries are slow to load.
            from octattention_ros.codec.encoder.motion_estimation import MotionEstimator

            self._motion_estimator = MotionEstimator(settings.global_registration)
        self._reference_frame: ReferenceFrame | None = None
        self._gop_length = self._frames_since_intra_trial = 0
        self._intra_cost: _IntraCost | None = None  # of the last intra encoding, while it applies
        self._cost_ratio = 1.0  # inter/intra, of the last inter encoding
        self._point_count = 0  # valid points of the last sweep

    @property
    def is_keyframe_due(self) -> bool:
        return not self._reference_frame or self._gop_length >= self._keyframe_interval

    def end_gop(self) -> None:
        """Make the next frame a keyframe."""
        self._reference_frame = None

    def start_frame(self, point_count: int, is_similar: bool) -> None:
        """Discard the state that does not apply to the next sweep, of `point_count` valid points.

        `is_similar` is whether that sweep has the statistics of the previous one.
        """
        min_count, max_count = sorted((point_count, self._point_count))
        if not min_count or max_count > _MAX_POINT_COUNT_RATIO * min_count:
            self.end_gop()
        if not is_similar:
            self._intra_cost, self._cost_ratio = None, 1.0
        self._point_count = point_count

    def select_reference(self, sweep: SourceSweep, is_live: bool) -> InterReference | None:
        """Return the reference of `sweep` with its estimated pose, or None for a keyframe."""
        if not (estimator := self._motion_estimator):
            return None
        estimator.submit_sweep(sweep.xyz.compress(sweep.valid_mask, axis=1), self._cost_ratio)
        if not self._reference_frame or self.is_keyframe_due:
            return None
        pose, is_reliable = estimator.estimate_pose(
            is_live, is_tracking=self._cost_ratio < _MAX_CLEAR_GAIN_RATIO
        )
        if not is_reliable:
            self._intra_cost = None
        return InterReference(self._reference_frame, pose)

    def select_frame_type(self, frame: EncodedFrame, context: EncodingContext) -> EncodedFrame:
        """Return the smaller of `frame` and its intra encoding.

        Skip the intra encoding if the inter/intra cost ratio is below 0.98, or below 1.0 within
        4 frames of the last comparison.
        """
        if frame.is_keyframe:
            return frame
        self._cost_ratio, intra_cost = 1.0, self._intra_cost
        if (
            intra_cost
            and intra_cost.bytes_per_point > 0
            and frame.header.max_error <= _MAX_ERROR_RATIO * intra_cost.max_error
        ):
            self._cost_ratio = _compute_geometry_cost(frame) / intra_cost.bytes_per_point
        has_recent_trial = self._frames_since_intra_trial < _MIN_INTRA_TRIAL_INTERVAL
        if self._cost_ratio < (1 if has_recent_trial else _MAX_CLEAR_GAIN_RATIO):
            return frame
        keyframe, self._frames_since_intra_trial = frame.encode_keyframe(context), 0
        self._intra_cost = _IntraCost(keyframe.header.max_error, _compute_geometry_cost(keyframe))
        return min(keyframe, frame, key=lambda candidate: sum_section_sizes(candidate.sections))

    def commit_frame(self, frame: EncodedFrame, data: bytes) -> None:
        """Make `frame`, which was serialised as `data`, the reference of the next sweep."""
        if not self._motion_estimator:
            return
        self._motion_estimator.advance_reference()
        self._reference_frame = ReferenceFrame(compute_frame_hash(data), frame.partitions)
        self._gop_length = 1 if frame.is_keyframe else self._gop_length + 1
        self._frames_since_intra_trial += 1
        if frame.is_keyframe:
            self._intra_cost = _IntraCost(frame.header.max_error, _compute_geometry_cost(frame))


def _compute_geometry_cost(frame: EncodedFrame) -> float:
    """Return the bytes per point of the reference header and the entropy-coded geometry."""
    section_types = {partition.geometry_section_type for partition in frame.partitions}
    section_types.add(SectionType.REFERENCE)
    sections = (section for section in frame.sections if section.section_type in section_types)
    point_count = sum(len(partition.point_indices) for partition in frame.partitions)
    return sum_section_sizes(sections) / max(point_count, 1)
