"""Formats the rows of `measure_link.py` as the table and the figures of docs/teleoperation.md."""

from typing import Any

TRANSPORTS = "DDS", "Zenoh"
_TABLE_PHASES = "clean", "5% loss", "20% loss", "bursts of ten", "quarter capacity"
# The heading, the systems, the key of a row, and the format of its value.
_COLUMNS = (
    ("complete", TRANSPORTS, "whole %", "{:.1f}%"),
    ("within 0.5 m", TRANSPORTS, "within 0.5 m %", "{:.1f}%"),
    ("median error", TRANSPORTS, "median error m", "{:.2f} m"),
    ("median age", TRANSPORTS, "median age s", "{:.2f} s"),
    ("Draco, best effort: arrive", ["Draco best effort"], "whole %", "{:.0f}%"),
    ("Draco, reliable: arrive", ["Draco reliable"], "whole %", "{:.0f}%"),
    ("its median age", ["Draco reliable"], "median age s", "{:.2f} s"),
)
# The heading, the phase or None for the maximum of all, the key, and the format.
_FIGURES = (
    ("the busiest second, as a part of `max_bitrate`", None, "peak % of cap", "{:.1f}%"),
    ("the mean on a clean link", "clean", "mean % of cap", "{:.0f}%"),
    ("the largest IP packet, with its Ethernet header", None, "largest packet", "{} bytes"),
    (
        "the oldest sweep, from 2 s after the capacity fell",
        "quarter capacity",
        "worst age s",
        "{:.2f} s",
    ),
    ("the first new sweep after an outage of 10 s", "after outage", "first fresh s", "{:.2f} s"),
    ("after an outage of 1 s", "after short outage", "first fresh s", "{:.2f} s"),
    ("after the robot's address changed", "new address", "first fresh s", "{:.2f} s"),
    ("sweeps that forwarded TF places in `odom` on arrival", "clean", "in odom %", "{:.0f}%"),
    ("the same at 20% loss", "20% loss", "in odom %", "{:.0f}%"),
)


def _format_table(lines: list[list[str]]) -> str:
    heading, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body])


def format_report(rows: list[dict[str, Any]]) -> str:
    def format_value(system: str, phase: str | None, key: str, template: str) -> str:
        values = [
            row[key]
            for row in rows
            if row["system"] == system and phase in (row["phase"], None) and row[key] is not None
        ]
        return template.format(max(values)) if values else "-"

    table = [["link", *(heading for heading, *_ in _COLUMNS)]]
    for phase in _TABLE_PHASES:
        cells = [
            " / ".join(format_value(system, phase, key, template) for system in systems)
            for _, systems, key, template in _COLUMNS
        ]
        table.append([phase, *cells])
    figures = [["", *TRANSPORTS]] + [
        [heading, *(format_value(system, phase_name, key, template) for system in TRANSPORTS)]
        for heading, phase_name, key, template in _FIGURES
    ]
    return f"{_format_table(table)}\n\n{_format_table(figures)}"
