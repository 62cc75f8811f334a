"""The entity paths of a Rerun recording, and the blueprint that arranges their views."""

from collections.abc import Sequence
from typing import NamedTuple

import rerun as rr
import rerun.blueprint as rrb
from rerun.blueprint.encodings import ComponentSourceKind, VisualizerComponentMapping

TIMELINE, STATUS_PATH = "time", "/status"
_PLOT_TITLES = {
    "bit_rate": "bit rate (Mbit/s)",
    "size": "bits per point",
    "error": "error (m)",
    "age": "age (s)",
}
_PLOTS_BY_METRIC = {
    "megabits_per_second": "bit_rate",
    "bits_per_point": "size",
    "error_bound": "error",
    "max_error": "error",
    "mean_error": "error",
    "age": "age",
}
_LIVE_PLOT_SECONDS = 30


class CloudLayout(NamedTuple):
    topic: str
    colour_fields: tuple[str, ...]


class SceneLayout(NamedTuple):
    """The clouds that TF connects, and so share a 3D view."""

    fixed_frame: str
    clouds: tuple[CloudLayout, ...]
    has_transforms: bool


def get_cloud_path(topic: str) -> str:
    return rr.new_entity_path(["clouds", topic])


def get_label_path(topic: str) -> str:
    return rr.new_entity_path(["labels", topic])


def get_frame_path(frame_id: str) -> str:
    return rr.new_entity_path(["tf", frame_id])


def get_metric_path(topic: str, metric_name: str) -> str:
    return rr.new_entity_path([_PLOTS_BY_METRIC[metric_name], topic, metric_name])


def get_colour_component(field_index: int) -> str:
    """Return the component with the colours for an index into `CloudLayout.colour_fields`."""
    return f"colors{field_index}" if field_index else "Points3D:colors"


def create_blueprint(
    scenes: Sequence[SceneLayout], has_stamps: bool, is_live: bool
) -> rrb.Blueprint:
    """Return a tab for each scene and colour field, above the status and beside the plots."""
    tabs = [
        _create_scene_view(scene, field, len(scenes) > 1)
        for scene in scenes
        for field in dict.fromkeys(name for cloud in scene.clouds for name in cloud.colour_fields)
    ]
    recent_times = rr.TimeRange(
        rr.TimeRangeBoundary.cursor_relative(seconds=-_LIVE_PLOT_SECONDS),
        rr.TimeRangeBoundary.cursor_relative(seconds=1),
    )
    plots = [
        rrb.TimeSeriesView(
            origin=f"/{name}",
            name=_PLOT_TITLES[name],
            axis_x=rrb.TimeAxis(view_range=recent_times) if is_live else None,
        )
        for name in (("bit_rate", "error", "age") if has_stamps else ("size", "error"))
    ]
    status = rrb.TextDocumentView(origin=STATUS_PATH, name="status")
    main = (
        rrb.Vertical(rrb.Tabs(*tabs, active_tab=0), status, row_shares=[5, 1]) if tabs else status
    )
    return rrb.Blueprint(
        rrb.Horizontal(main, rrb.Vertical(*plots), column_shares=[5, 2]),
        rrb.TimePanel(state="collapsed", timeline=TIMELINE),
        rrb.BlueprintPanel(state="collapsed"),
        rrb.SelectionPanel(state="collapsed"),
    )


def _create_scene_view(scene: SceneLayout, field: str, names_frame: bool) -> rrb.Spatial3DView:
    paths = [
        *(get_cloud_path(cloud.topic) for cloud in scene.clouds),
        *(get_label_path(cloud.topic) for cloud in scene.clouds),
        *(["/tf/**"] if scene.has_transforms else []),
    ]
    return rrb.Spatial3DView(
        name=f"{field} in {scene.fixed_frame}" if names_frame else field,
        contents=[f"+ {path}" for path in paths],
        background=[16, 18, 22],
        line_grid=False,
        spatial_information=rrb.SpatialInformation(scene.fixed_frame),
        overrides={
            get_cloud_path(cloud.topic): _create_visualiser(cloud.colour_fields.index(field))
            for cloud in scene.clouds
            if field in cloud.colour_fields
        },
    )


def _create_visualiser(field_index: int) -> rrb.Visualizer:
    mapping = VisualizerComponentMapping(
        get_colour_component(0),
        ComponentSourceKind.SourceComponent,
        source_component=get_colour_component(field_index),
    )
    return rr.Points3D.from_fields().visualizer(mappings=[mapping])
