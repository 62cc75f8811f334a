"""Text formatting for command output. Control characters from users' files are escaped."""

import math
from collections.abc import Mapping, Sequence


def escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def format_cell(value: object) -> str:
    """Format `value` for a table, a float with about three significant digits."""
    if isinstance(value, float) and math.isfinite(value):
        digits = 2 - math.floor(math.log10(abs(value))) if value else 0
        return f"{value:,.{min(max(digits, 0), 6)}f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else escape_unprintable(str(value))


def format_table(rows: Sequence[Mapping[str, object]], style: str = "github") -> str:
    """Format `rows` in the tabulate `style`, with one column for each key."""
    from tabulate import tabulate

    column_names = list(dict.fromkeys(name for row in rows for name in row))
    alignments = [
        "left" if any(isinstance(row.get(name), str) for row in rows) else "right"
        for name in column_names
    ]
    cells = [[format_cell(row.get(name)) for name in column_names] for row in rows]
    return tabulate(cells, column_names, style, disable_numparse=True, colalign=alignments)
