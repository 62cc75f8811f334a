"""A cloud file, a frame, or a directory of them as a sequence."""

import functools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from octattention_ros import codec, files
from octattention_ros.codec.container import UnknownModel
from octattention_ros.codec.frame_info import is_keyframe
from octattention_ros.settings import DecoderSettings
from octattention_ros.viewer.comparison import add_error_field
from octattention_ros.viewer.events import Event, Notice, Sweep

_TOPIC, _FRAME_ID = "/points", "sensor"
_PERIOD_NANOSECONDS = 10**8  # files have no stamps, so they are shown at 10 Hz


def _is_frame_file(path: Path) -> bool:
    return path.suffix.lower() == ".oct"


def _get_sweep_name(path: Path) -> str:
    """Return the file name without its frame suffix and its cloud suffix."""
    path = path.with_suffix("") if _is_frame_file(path) else path
    return path.stem if files.is_cloud_file(path) else path.name


def _list_files(path: Path) -> list[Path]:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    paths = [
        candidate
        for candidate in candidates
        if (_is_frame_file(candidate) or files.is_cloud_file(candidate))
        and (candidate == path or not candidate.name.startswith("."))
    ]
    if not paths:
        raise ValueError(f"{path} is not a bag, a cloud file, a .oct frame or a directory of files")
    return paths


class FileSource:
    """Shows the files at `path` in name order. `original_path` has the clouds to compare with."""

    cloud_topics, other_topics = (_TOPIC,), ()

    def __init__(
        self,
        path: Path,
        settings: DecoderSettings,
        original_path: Path | None = None,
        bin_layout: str | None = None,
    ) -> None:
        self._paths, self._settings, self._bin_layout = _list_files(path), settings, bin_layout
        self.time_span = 0, (len(self._paths) - 1) * _PERIOD_NANOSECONDS
        self._original_paths = self._match_originals(original_path) if original_path else {}

    def _match_originals(self, original_path: Path) -> dict[Path, Path]:
        candidates = list(filter(files.is_cloud_file, _list_files(original_path)))
        if len(candidates) == len(self._paths) == 1:
            return {self._paths[0]: candidates[0]}
        by_sweep_name = {_get_sweep_name(candidate): candidate for candidate in candidates}
        by_file_name = {candidate.name: candidate for candidate in candidates}
        matches = {}
        for path in self._paths:
            file_name = path.stem if _is_frame_file(path) else path.name
            match = by_file_name.get(file_name) or by_sweep_name.get(_get_sweep_name(path))
            if match is None:
                raise ValueError(f"{original_path} has no cloud file with the name of {path}")
            matches[path] = match
        return matches

    @functools.cached_property
    def _decoder(self) -> codec.Decoder:
        return codec.Decoder(**asdict(self._settings))

    def read_events(self, times: range) -> Iterator[Event]:
        first_index = -(-times.start // _PERIOD_NANOSECONDS)
        for index in range(self._find_keyframe(first_index), len(self._paths)):
            if (time := index * _PERIOD_NANOSECONDS) >= times.stop:
                return
            event: Event
            try:
                event = self._read_sweep(self._paths[index], time)
            except ValueError as error:
                if len(self._paths) == 1 or isinstance(error, UnknownModel):
                    raise
                event = Notice(time, f"{self._paths[index].name} is skipped: {error}")
            if index >= first_index:
                yield event

    def _find_keyframe(self, index: int) -> int:
        """Return the index at which decoding must start to reach the file at `index`."""
        while 0 < index < len(self._paths) and _is_frame_file(path := self._paths[index]):
            if is_keyframe(path.read_bytes()):
                break
            index -= 1
        return index

    def _read_sweep(self, path: Path, time: int) -> Sweep:
        if _is_frame_file(path):
            cloud = self._decoder.decode_cloud(frame := path.read_bytes(), partial=True)
            frame_info = codec.info(frame)
        else:
            cloud, frame_info = files.read_cloud(path, self._bin_layout), None
        sweep = Sweep(_TOPIC, time, None, _FRAME_ID, cloud.points, path.stat().st_size, frame_info)
        if original_path := self._original_paths.get(path):
            return add_error_field(sweep, files.read_cloud(original_path, self._bin_layout).points)
        return sweep
