"""Logs sweeps, transforms, metrics and the status to a Rerun recording."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import rerun as rr

from octattention_ros.bags.records import Message
from octattention_ros.cloud import compute_valid_mask, extract_coordinates
from octattention_ros.viewer import colours, rerun_layout
from octattention_ros.viewer.events import Source, Sweep
from octattention_ros.viewer.monitor import Metrics
from octattention_ros.viewer.presentation import Status
from octattention_ros.viewer.rerun_layout import CloudLayout, SceneLayout
from octattention_ros.viewer.transforms import (
    find_root_frame,
    is_static_transform_topic,
    is_transform_topic,
    normalise_frame_id,
    parse_transforms,
)

_POINT_RADIUS = rr.Radius.ui_points(1.0)
_AXIS_LENGTH = 0.5  # metres
_STALE_COLOUR, _LABEL_COLOUR = 0x606060FF, 0xFF4030FF
_ROW_BYTES = 400  # an estimate of the memory that a row takes in the viewer, without its arrays
# Rerun stores float32, which resolves 1 mm at this many metres.
_MAX_UNSHIFTED_DISTANCE = 8192.0
_MAX_COORDINATE = 1e9  # metres; farther points would make the viewer's default camera useless


@dataclass
class _CloudState:
    frame_id: str = ""
    offset: np.ndarray | None = None  # (3,) metres, subtracted from the coordinates
    colour_fields: tuple[str, ...] = ()  # empty until a complete sweep shows which fields exist
    legend: list[str] = field(default_factory=list)
    centre: np.ndarray = field(default_factory=lambda: np.zeros(3))
    is_stale: bool = False


class RerunOutput:
    """Implements `Output`. `logged_bytes` estimates the memory that the viewer needs so far."""

    def __init__(
        self,
        recording: rr.RecordingStream,
        source: Source,
        colour_fields: Sequence[str] = (),
        fixed_frame: str = "",
    ) -> None:
        self._recording, self._source = recording, source
        self._colour_fields, self._fixed_frame = colour_fields, normalise_frame_id(fixed_frame)
        self._clouds: dict[str, _CloudState] = {}
        self._parents: dict[str, str] = {}  # by child frame
        self._metric_paths: set[str] = set()
        self._scenes: list[SceneLayout] | None = None
        self._has_stamps, self._corrupt_transform_count = True, 0
        self._status_text, self.logged_bytes = "", 0
        recording.set_log_time_enabled(False)
        recording.set_log_tick_enabled(False)
        recording.log("/", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)

    @property
    def has_sweeps(self) -> bool:
        return bool(self._clouds)

    def write_sweep(self, sweep: Sweep) -> None:
        state = self._clouds.setdefault(sweep.topic, _CloudState())
        self._has_stamps = sweep.stamp is not None
        self._set_time(sweep.time)
        xyz = extract_coordinates(sweep.points)
        is_shown = compute_valid_mask(xyz) & (np.abs(xyz) < _MAX_COORDINATE).all(axis=0)
        points, positions = sweep.points.reshape(-1)[is_shown], xyz.T[is_shown]
        path = rerun_layout.get_cloud_path(sweep.topic)
        if len(points) or not state.frame_id:  # an empty cloud often has an empty header
            state.frame_id = normalise_frame_id(sweep.frame_id) or f"{sweep.topic} (no frame_id)"
        if len(points):
            self._shift_positions(state, positions)
            if not state.colour_fields and (not sweep.frame_info or sweep.frame_info.complete):
                state.colour_fields = self._select_colour_fields(sweep.topic, points)
        colour_arrays = self._compute_colours(state, points) if len(points) else []
        self._log(
            path,
            rr.Points3D(positions.astype(np.float32), radii=_POINT_RADIUS),
            rr.CoordinateFrame(state.frame_id),
            _describe_colours(colour_arrays),
        )
        self.logged_bytes += len(points) * 4 * (3 + len(colour_arrays))
        if state.is_stale:
            self._log(rerun_layout.get_label_path(sweep.topic), rr.Clear(recursive=False))
            state.is_stale = False

    def write_metrics(self, topic: str, time: int, metrics: Metrics) -> None:
        self._set_time(time)
        for name, value in metrics.to_dict().items():
            path = rerun_layout.get_metric_path(topic, name)
            if path not in self._metric_paths:
                self._metric_paths.add(path)
                label = f"{topic} {name.replace('_', ' ')}" if "error" in name else topic
                self._log(path, rr.SeriesLines(names=[label]), static=True)
            self._log(path, rr.Scalars(value))

    def write_message(self, message: Message) -> None:
        if not is_transform_topic(message.topic):
            return
        try:
            transforms = parse_transforms(message)
        except ValueError:
            self._corrupt_transform_count += 1
            return
        self._set_time(message.log_time)
        for parent, child, translation, rotation in transforms:
            self._log_transform(
                parent, child, translation, rotation, is_static_transform_topic(message.topic)
            )

    def write_status(self, status: Status) -> None:
        self._set_time(status.time)
        for topic in status.stale_topics:
            self._mark_stale(topic, self._clouds[topic])
        self._update_blueprint()
        legends = [
            f"{topic} from blue to red: {'; '.join(state.legend)}"
            for topic, state in self._clouds.items()
            if state.legend and not state.is_stale
        ]
        text = "\n".join([*status.warnings, *status.lines, *self._list_warnings(), *legends])
        if text != self._status_text:
            self._status_text = text
            self._log(rerun_layout.STATUS_PATH, rr.TextDocument(text, media_type=rr.MediaType.TEXT))

    def _set_time(self, time: int) -> None:
        if time_span := self._source.time_span:
            duration = np.timedelta64(time - time_span[0], "ns")
            self._recording.set_time(rerun_layout.TIMELINE, duration=duration)
        else:
            self._recording.set_time(rerun_layout.TIMELINE, timestamp=np.datetime64(time, "ns"))

    def _log(self, path: str, *components: object, static: bool = False) -> None:
        self._recording.log(path, *components, static=static, strict=True)  # type: ignore[arg-type]
        self.logged_bytes += _ROW_BYTES

    def _log_transform(
        self,
        parent: str,
        child: str,
        translation: Sequence[float],
        rotation: Sequence[float],
        is_static: bool,
    ) -> None:
        path = rerun_layout.get_frame_path(child)
        if child not in self._parents:
            self._log(
                path, rr.CoordinateFrame(child), rr.TransformAxes3D(_AXIS_LENGTH), static=True
            )
        self._parents[child] = parent
        transform = rr.Transform3D(
            translation=translation,
            quaternion=rr.Quaternion(xyzw=rotation),
            parent_frame=parent,
            child_frame=child,
        )
        self._log(path, transform, static=is_static)

    def _shift_positions(self, state: _CloudState, positions: np.ndarray) -> None:
        """Move (n, 3) map coordinates, such as UTM, into a child frame near them, in place."""
        state.centre = np.median(positions[:: len(positions) // 100 + 1], axis=0)
        if state.offset is None:
            is_far = np.abs(state.centre).max() > _MAX_UNSHIFTED_DISTANCE
            # The transform is float32 too, and must hold the offset exactly.
            state.offset = is_far * state.centre.round().astype(np.float32).astype(float)
        if state.offset.any():
            positions -= state.offset
            state.centre -= state.offset
            parent, state.frame_id = (
                state.frame_id,
                _get_shifted_frame(state.frame_id, state.offset),
            )
            if state.frame_id not in self._parents:
                self._log_transform(parent, state.frame_id, list(state.offset), (0, 0, 0, 1), True)

    def _select_colour_fields(self, topic: str, points: np.ndarray) -> tuple[str, ...]:
        available_names = colours.list_colour_fields(points.dtype)
        default_names = colours.select_default_fields(points)
        if list(self._colour_fields) == [colours.ALL_FIELDS]:
            return tuple(dict.fromkeys(default_names + available_names))
        missing_names = [name for name in self._colour_fields if name not in available_names]
        if missing_names and len(self._source.cloud_topics) == 1:
            raise ValueError(
                f"--colour must name fields of {topic}, {available_names}; got {missing_names}"
            )
        return tuple(self._colour_fields or default_names)

    def _compute_colours(self, state: _CloudState, points: np.ndarray) -> list[np.ndarray]:
        """Return the colours for each field and update the legend. z replaces a missing field."""
        available_names, colour_arrays = colours.list_colour_fields(points.dtype), []
        state.legend = []
        for name in state.colour_fields or [colours.HEIGHT_FIELD]:
            shown_name = name if name in available_names else colours.HEIGHT_FIELD
            colour_array, value_range = colours.compute_colouring(points, shown_name)
            colour_arrays.append(colour_array)
            if value_range:
                label = name if name == shown_name else f"no {name}, so {shown_name}"
                state.legend.append(f"{label} {value_range[0]:.4g} to {value_range[1]:.4g}")
        return colour_arrays

    def _mark_stale(self, topic: str, state: _CloudState) -> None:
        if state.is_stale:
            return
        state.is_stale = True
        grey_arrays = [np.array([_STALE_COLOUR], np.uint32)] * max(len(state.colour_fields), 1)
        self._log(rerun_layout.get_cloud_path(topic), _describe_colours(grey_arrays))
        self._log(
            rerun_layout.get_label_path(topic),
            rr.Points3D([state.centre], colors=[_LABEL_COLOUR], labels=[f"STALE: {topic}"]),
            rr.CoordinateFrame(state.frame_id),
        )

    def _list_warnings(self) -> list[str]:
        warnings = [
            f"no transform from {scene.fixed_frame} to {self._fixed_frame}"
            for scene in self._scenes or ()
            if self._fixed_frame not in ("", scene.fixed_frame)
        ]
        if self._corrupt_transform_count:
            warnings.append(f"{self._corrupt_transform_count} corrupt TF message(s) were skipped")
        return warnings

    def _update_blueprint(self) -> None:
        """Send a blueprint if the scenes have changed. That resets the viewer's camera."""
        topics_by_root: dict[str, list[str]] = {}
        for topic, state in self._clouds.items():
            root = find_root_frame(state.frame_id, self._parents)
            topics_by_root.setdefault(root, []).append(topic)
        scenes = [self._create_scene(root, topics) for root, topics in topics_by_root.items()]
        if scenes != self._scenes:
            self._scenes, is_live = scenes, self._source.time_span is None
            blueprint = rerun_layout.create_blueprint(scenes, self._has_stamps, is_live)
            self._recording.send_blueprint(blueprint)

    def _create_scene(self, root: str, topics: list[str]) -> SceneLayout:
        fixed_frame = self._clouds[topics[0]].frame_id
        if self._fixed_frame and find_root_frame(self._fixed_frame, self._parents) == root:
            fixed_frame = self._fixed_frame
        clouds = [
            CloudLayout(topic, self._clouds[topic].colour_fields or (colours.HEIGHT_FIELD,))
            for topic in topics
        ]
        return SceneLayout(fixed_frame, tuple(clouds), root in self._parents.values())


def _get_shifted_frame(frame_id: str, offset: np.ndarray) -> str:
    return f"{frame_id} + ({', '.join(str(int(value)) for value in offset)})"


def _describe_colours(colour_arrays: Sequence[np.ndarray]) -> list[rr.DescribedComponentBatch]:
    return [
        rr.components.ColorBatch(colour_array).described(
            rr.ComponentDescriptor(
                rerun_layout.get_colour_component(index),
                archetype=None if index else "rerun.archetypes.Points3D",
                component_type="rerun.components.Color",
            )
        )
        for index, colour_array in enumerate(colour_arrays)
    ]
