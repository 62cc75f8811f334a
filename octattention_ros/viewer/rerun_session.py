"""Runs a source into a Rerun recording: on the desktop, in a browser or to a file."""

import subprocess
import threading
import time
import uuid
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import rerun as rr

from octattention_ros import files
from octattention_ros.viewer.events import Notice, Source, Sweep
from octattention_ros.viewer.gateway import ServerOptions
from octattention_ros.viewer.playback import SIGNAL_POLL_SECONDS
from octattention_ros.viewer.presentation import Presenter
from octattention_ros.viewer.rerun_output import RerunOutput
from octattention_ros.viewer.rerun_viewers import open_desktop_viewer, serve_web_viewer

# A viewer that connects late replays the buffer before it reaches the live data.
_LIVE_BUFFER_BYTES = 64 << 20
_LIMIT_MARGIN = 2  # Rerun's own limits exceed ours by this factor, so that they drop nothing


class DisplayOptions(NamedTuple):
    colour_fields: Sequence[str] = ()
    fixed_frame: str = ""
    stale_after: float = 0.0  # seconds
    memory_bytes: int = 1 << 30
    title: str = ""


class RerunSession:
    """Shows the events of `source` within `times`. `report` receives lines for the terminal."""

    def __init__(
        self, source: Source, times: range, options: DisplayOptions, report: Callable[[str], None]
    ) -> None:
        self._source, self._times, self._options, self._report = source, times, options, report
        self._recording = rr.RecordingStream("octattention", recording_id=uuid.uuid4())
        self._is_live = source.time_span is None
        self._viewer_bytes = _LIMIT_MARGIN * options.memory_bytes
        self._buffer_bytes = _LIVE_BUFFER_BYTES if self._is_live else self._viewer_bytes

    def save_file(self, path: Path, overwrite: bool) -> None:
        """Write a .rrd file. KeyboardInterrupt completes that of a live source."""
        files.check_writable(path, overwrite)
        with files.stage_output(path, overwrite) as staged_path, self._disconnect_at_exit():
            self._recording.save(staged_path)
            try:
                self._present_events(has_memory_limit=False)
            except KeyboardInterrupt:
                if not self._is_live:
                    raise
            self._recording.flush()

    def show_on_desktop(self) -> None:
        """Return when the window is closed."""
        with (
            self._disconnect_at_exit(),
            open_desktop_viewer(self._recording, self._buffer_bytes, self._viewer_bytes) as process,
        ):
            self._present_events(process=process)
            if exit_status := process.wait():
                raise OSError(f"the Rerun viewer exited with status {exit_status}; try --web")

    def show_in_browser(self, options: ServerOptions, opens_browser: bool) -> None:
        """Serve until interrupted."""
        with (
            self._disconnect_at_exit(),
            serve_web_viewer(self._recording, self._buffer_bytes, options) as url,
        ):
            self._report(f"the viewer is at {url}")
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            self._present_events()
            while True:
                time.sleep(SIGNAL_POLL_SECONDS)

    @contextmanager
    def _disconnect_at_exit(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._recording.disconnect()

    def _present_events(
        self, has_memory_limit: bool = True, process: subprocess.Popen | None = None
    ) -> None:
        """Log events until they end, fill the memory limit, or the viewer's `process` exits."""
        source, options = self._source, self._options
        output = RerunOutput(self._recording, source, options.colour_fields, options.fixed_frame)
        self._recording.send_recording_name(options.title)
        presenter = Presenter(source, output, options.stale_after, self._report)
        last_time = self._times.start
        for event in source.read_events(self._times):
            if process and process.poll() is not None:
                return
            if isinstance(event, Sweep):
                is_full = has_memory_limit and output.logged_bytes > options.memory_bytes
                if is_full and source.time_span:
                    seconds = (event.time - source.time_span[0]) // 10**6 / 1e3
                    text = (
                        f"--memory-limit is reached, so the view ends here; continue with --start"
                        f" {seconds}, or show fewer sweeps with --interval"
                    )
                    presenter.present_events([Notice(last_time, text)])
                    return
                last_time = event.time
            presenter.present_events([event])
        if not output.has_sweeps:
            raise ValueError("the source has no readable sweep in the selected time range")
