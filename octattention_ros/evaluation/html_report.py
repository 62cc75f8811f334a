"""Renders a benchmark as one self-contained HTML page."""

import base64
import html
import io
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from octattention_ros import codec
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.evaluation.baselines import ORDERED_GEOMETRY
from octattention_ros.evaluation.comparison import CODEC_NAME, compare_codecs
from octattention_ros.evaluation.reconstruction_plot import plot_reconstruction
from octattention_ros.evaluation.timing import create_matching_decoder

_CURVE_ERROR_BOUNDS = 0.005, 0.01, 0.02, 0.05, 0.1  # metres
_COLOURS = {
    CODEC_NAME: "#c2185b",
    "G-PCC": "#1565c0",
    "Draco": "#2e7d32",
    "Cloudini": "#ef6c00",
    "zstd": "#616161",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #ddd; text-align: left }
"""


def _format_image_tag(png: bytes, alt_text: str) -> str:
    return f'<img alt="{alt_text}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _render_png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


def _plot_rate_curves(cloud: Cloud, settings: Mapping[str, Any]) -> bytes:
    """Return a PNG of each codec's bits per point on `cloud` against the error bound."""
    curves, point_count = defaultdict(list), count_valid_points(cloud.points)
    uncapped_settings = {**settings, "max_bytes": 0, "error_limit": 0}
    for max_error in _CURVE_ERROR_BOUNDS:
        measurements = compare_codecs(cloud, uncapped_settings | {"max_error": max_error}, 0)
        for key, measurement in measurements.items():
            curves[key].append(8 * measurement.size / point_count)
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    panels = figure.subplots(1, 2)
    for (name, scope), rates in curves.items():
        style = "o--" if scope == ORDERED_GEOMETRY else "o-"
        axes = panels[0 if scope.startswith("x") else 1]
        axes.plot(_CURVE_ERROR_BOUNDS, rates, style, color=_COLOURS[name], label=f"{name}: {scope}")
    for axes, title in zip(panels, ("Geometry", "All fields"), strict=True):
        axes.set(title=title, xscale="log", xlabel="error bound (m)", ylabel="bits per point")
        axes.set(xticks=_CURVE_ERROR_BOUNDS, ylim=(0, None))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend()
    return _render_png(figure)


def _plot_section_sizes(frame: bytes) -> bytes:
    """Return a PNG bar chart of the 16 largest section types of `frame`."""
    sizes_by_label: Counter[str] = Counter()
    for label, size in codec.info(frame).sections:
        sizes_by_label[label] += size
    labels, sizes = zip(*sizes_by_label.most_common(16)[::-1], strict=True)
    figure = Figure(figsize=(12, 0.8 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(labels)), sizes, color=_COLOURS[CODEC_NAME])
    axes.set_yticks(
        range(len(labels)), [ascii(label)[1:-1][:40] for label in labels], parse_math=False
    )
    axes.bar_label(bars, [f"{size:,} ({size / len(frame):.0%})" for size in sizes], padding=4)
    axes.set(xlabel="bytes", xlim=(0, math.ceil(1.15 * max(sizes))))
    return _render_png(figure)


def render_reconstruction(cloud: Cloud, settings: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """Encode `cloud` with `settings`. Return a PNG of the input and the output, and the frame."""
    encoder, file = codec.Encoder(**settings), io.BytesIO()
    decoded = create_matching_decoder(encoder).decode(frame := encoder.encode(cloud))
    error_bound = codec.info(frame).error_reached
    plot_reconstruction(file, cloud.points, decoded, cloud.points.nbytes, len(frame), error_bound)
    return file.getvalue(), frame


def render_html_report(
    set_name: str, tables: Iterable[tuple[str, str]], cloud: Cloud, settings: Mapping[str, Any]
) -> str:
    """Return a page of `tables`, as (caption, HTML) pairs, and of plots of `cloud`."""
    reconstruction_png, frame = render_reconstruction(cloud, settings)
    title = html.escape(f"octattention on {set_name}")
    first_table, *other_tables = (
        f"<p>{html.escape(caption)}</p><div>{table}</div>" for caption, table in tables
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            first_table,
            "<h2>Rate against error bound, for the first sweep</h2>",
            _format_image_tag(
                _plot_rate_curves(cloud, settings),
                "Bits per point against the error bound, for each codec",
            ),
            "<h2>Original and decoded sweep</h2>",
            _format_image_tag(
                reconstruction_png, "Top view of the sweep: original, decoded, and error"
            ),
            "<h2>Section sizes</h2>",
            _format_image_tag(_plot_section_sizes(frame), "The bytes of each section of the frame"),
            *(["<h2>Other tables</h2>", *other_tables] if other_tables else []),
            "</html>",
        ]
    )
