"""Aggregates the rows of single clouds into rate-distortion curves, BD-rates and a plot."""

import itertools
import statistics
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from octattention_ros.evaluation.metrics import compute_bd_rate
from octattention_ros.evaluation.protocol_runner import GPCC_NAME
from octattention_ros.evaluation.tables import Row

_CURVE_POINT_COLUMNS: tuple[str, ...] = "set", "depth", "codec"
_METRIC_LABELS = {"D1 dB": "D1 PSNR (dB)", "D2 dB": "D2 PSNR (dB)", "chamfer": "chamfer distance"}


def _group_rows(rows: Iterable[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    """Group `rows` by their values in `columns`, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in columns), []).append(row)
    return groups


def aggregate_rates(cloud_rows: list[Row]) -> list[Row]:
    """Return a row for each set, depth and codec: bits per point, mean distortion, median times."""
    summaries: dict[tuple[Any, ...], Row] = {}
    for key, rows in _group_rows(cloud_rows, *_CURVE_POINT_COLUMNS).items():
        rate = 8 * sum(row["bytes"] for row in rows) / sum(row["points"] for row in rows)
        summary = {column: rows[0][column] for column in _CURVE_POINT_COLUMNS if column in rows[0]}
        summary |= {"clouds": len(rows), "bits a point": rate}
        summaries[key] = summary
        if anchor := summaries.get((*key[:2], GPCC_NAME)):
            summary[f"/ {GPCC_NAME}"] = rate / anchor["bits a point"]
        for column in filter(rows[0].__contains__, _METRIC_LABELS):
            summary[column] = statistics.fmean(row[column] for row in rows)
        for column in ("encode ms", "decode ms"):
            summary[column] = (
                statistics.median(row[column] for row in rows) if rows[0][column] else None
            )
    return list(summaries.values())


def _extract_curve(rows: list[Row], metric: str) -> np.ndarray:
    """Return the (depths, 2) rates and values of `metric` in `rows`."""
    return np.array([[row["bits a point"], row[metric]] for row in rows])


def compute_bd_rates(rate_rows: list[Row]) -> list[Row]:
    """Return BD-rates against G-PCC in per cent, from the result of `aggregate_rates`."""
    curves, bd_rate_rows = _group_rows(rate_rows, "set", "codec"), []
    for (set_name, codec), curve in curves.items():
        if (
            codec == GPCC_NAME
            or len(curve) < 2
            or not (anchor := curves.get((set_name, GPCC_NAME)))
        ):
            continue
        bd_rate_rows.append(row := {"set": set_name, "codec": codec})
        for metric in ("D1", "D2"):
            bd_rate = compute_bd_rate(
                *(_extract_curve(rows, f"{metric} dB") for rows in (anchor, curve))
            )
            row[f"{metric} %"] = bd_rate and 100 * bd_rate
    return bd_rate_rows


def plot_rate_distortion(file: BinaryIO, rate_rows: list[Row]) -> None:
    """Write a PNG of the result of `aggregate_rates`, with a row of panels for each set."""
    from matplotlib.figure import Figure

    sets = _group_rows(rate_rows, "set")
    figure = Figure(figsize=(14, 4.4 * len(sets)), layout="constrained")
    panel_rows = figure.subplots(len(sets), len(_METRIC_LABELS), squeeze=False)
    for panels, ((set_name,), set_rows) in zip(panel_rows, sets.items(), strict=True):
        curves = _group_rows(set_rows, "codec").items()
        for axes, (metric, label) in zip(panels, _METRIC_LABELS.items(), strict=True):
            for ((codec,), curve), marker in zip(curves, itertools.cycle("os^vD<>")):
                style = {"color": "black", "linestyle": "--"} if codec == GPCC_NAME else {}
                axes.plot(*_extract_curve(curve, metric).T, marker=marker, ms=4, lw=1.2, **style)
            axes.set(xlabel="bits per input point", ylabel=label, xlim=(0, None))
            axes.grid(alpha=0.3)
        panels[-1].set_yscale("log")
        # Names come from users' files, so a $ in one must not start mathtext.
        panels[1].set_title(ascii(set_name)[1:-1], parse_math=False)
        labels = [ascii(codec)[1:-1] for (codec,), _ in curves]
        for text in panels[0].legend(panels[0].lines, labels).get_texts():
            text.set_parse_math(False)
    figure.savefig(file, format="png", dpi=100)
