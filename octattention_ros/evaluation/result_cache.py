"""The file of `bench --journal`: a cache of measured rows, from which a benchmark resumes."""

import json
from collections.abc import Callable
from pathlib import Path

from octattention_ros.evaluation.tables import Row


class ResultCache:
    """An append-only file of JSON lines with `key` and `row`. Without a path, nothing is cached."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._rows: dict[str, Row] = {}
        if not path:
            return
        path.touch()
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        entry = json.loads(line)
                        self._rows[entry["key"]] = dict(entry["row"])
                except (ValueError, LookupError, TypeError) as error:
                    raise ValueError(
                        f'line {line_number} of {path} must be a JSON object with "key" and "row"'
                    ) from error

    def get_or_measure(self, key: str, measure_row: Callable[[], Row]) -> Row:
        """Return the row of `key`, calling `measure_row` and storing its result on a cache miss.

        `key` must identify every input of the measurement.
        """
        if not self._path:
            return measure_row()
        if key not in self._rows:
            self._rows[key] = measure_row()
            with self._path.open("a") as file:
                # Write the newline first, since an editor may have removed the final one.
                file.write("\n" + json.dumps({"key": key, "row": self._rows[key]}))
        return self._rows[key]
