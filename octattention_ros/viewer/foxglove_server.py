"""Serves a source to Foxglove: a live one as it arrives, a recorded one under playback control."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import foxglove
from foxglove.websocket import (
    Capability,
    PlaybackCommand,
    PlaybackControlRequest,
    PlaybackState,
    PlaybackStatus,
    ServerListener,
)

from octattention_ros.viewer.events import Source
from octattention_ros.viewer.foxglove_output import FoxgloveOutput
from octattention_ros.viewer.gateway import (
    Address,
    ServerOptions,
    create_private_host,
    serve_gateway,
)
from octattention_ros.viewer.playback import Playback
from octattention_ros.viewer.presentation import Presenter

# The web app, and the desktop app. A browser sends "null" for a local file, never "file://".
_FOXGLOVE_ORIGINS = "https://app.foxglove.dev", "file://"
# Messages for each client. It bounds the memory for a slow client, which loses the oldest.
_BACKLOG_SIZE = 256


class _Listener(ServerListener):
    """The server calls these methods from its own threads."""

    server: Any
    output: FoxgloveOutput

    def __init__(self, source: Source, times: range) -> None:
        self.playback = Playback(source, times, self._announce_end)
        self._has_started = source.time_span is None

    def on_subscribe(self, client: Any, channel: Any) -> None:
        self.output.send_retained_messages(channel.id)
        if not self._has_started:  # a client need not support playback control
            self._has_started = True
            self.playback.apply_command(True, 1.0, None)
            self.server.broadcast_playback_state(self._get_state())

    def on_playback_control_request(self, request: PlaybackControlRequest) -> PlaybackState:
        self._has_started = True
        is_playing = request.playback_command == PlaybackCommand.Play
        has_jumped = self.playback.apply_command(
            is_playing, request.playback_speed, request.seek_time
        )
        return self._get_state(has_jumped, request.request_id)

    def _announce_end(self) -> None:
        self.server.broadcast_playback_state(self._get_state())

    def _get_state(self, has_jumped: bool = False, request_id: str | None = None) -> PlaybackState:
        position = self.playback.position
        status = PlaybackStatus.Playing if position.is_playing else PlaybackStatus.Paused
        if position.has_ended:
            status = PlaybackStatus.Ended
        return PlaybackState(status, position.time, position.speed, has_jumped, request_id)


def serve_foxglove(
    source: Source,
    times: range,
    options: ServerOptions,
    stale_after: float,
    report: Callable[[str], None],
) -> None:
    """Serve the events of `source` within `times` until interrupted, or a live source closes."""
    context, listener = foxglove.Context(), _Listener(source, times)
    private_host, is_recorded = create_private_host(), source.time_span is not None
    options = options._replace(allowed_origins=[*_FOXGLOVE_ORIGINS, *options.allowed_origins])
    with ExitStack() as stack:
        listener.server = server = foxglove.start_server(
            name="octattention",
            host=private_host,
            port=0,
            capabilities=[Capability.Time] if is_recorded else [],
            server_listener=listener,
            context=context,
            playback_time_range=(times.start, times.stop - 1) if len(times) > 1 else None,
            message_backlog_size=_BACKLOG_SIZE,
        )
        stack.callback(server.stop)
        listener.output = output = FoxgloveOutput(source, context, server)
        address = stack.enter_context(serve_gateway(options, Address(private_host, server.port)))
        report(f"in Foxglove, open a connection to ws://{address}")
        if not is_recorded:
            Presenter(source, output, stale_after, report).present_events(source.read_events(times))
            return
        while True:
            output.restart(listener.playback.position.time)
            presenter = Presenter(source, output, stale_after, report)
            presenter.present_events(listener.playback.read_events())
