"""Connects a Rerun recording to the desktop viewer or to a browser, with no outside traffic."""

import functools
import http.client
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode, urlsplit

import psutil
import rerun as rr
import rerun_cli.__main__

from octattention_ros.viewer.gateway import (
    Address,
    ForwardingHandler,
    ServerOptions,
    create_private_host,
    serve_gateway,
)

# CI disables Rerun's analytics without changing the user's configuration.
_DESKTOP_ENVIRONMENT = {"CI": "1", "FORCE_RERUN_ANALYTICS": "0", "RERUN_APP_ONLY": "true"}
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:"
# The policy does not cover `preconnect`, so the links to font servers are removed too.
_EXTERNAL_LINK = re.compile(rb'<link\b[^>]*"https?://[^>]*>')
_ANALYTICS_SETTING = re.compile(rb'(?<=name="rerun-analytics" content=")[^"]*')
# The browser records a resource entry when the data stream ends. The view would freeze silently.
_DISCONNECTION_SCRIPT = b"""<script>
new PerformanceObserver((list) => {
  if (!list.getEntries().some((entry) => entry.name.endsWith("/ReadMessages"))) return;
  const banner = document.body.appendChild(document.createElement("div"));
  banner.textContent = "DISCONNECTED: this view is no longer updated. Reload to reconnect.";
  banner.style = "position:fixed;inset:0 0 auto;z-index:9;padding:9px;text-align:center;"
    + "font:bold 16px sans-serif;color:white;background:#c00";
}).observe({ type: "resource" });
</script>"""


def _serve_relay(recording: rr.RecordingStream, buffer_bytes: int, **options: Any) -> str:
    """Start a relay on a private address, which buffers data for late viewers. Return its URL."""
    return recording.serve_relay(
        bind_ip=create_private_host(),
        grpc_port=0,
        server_memory_limit=f"{buffer_bytes}B",
        **options,
    )


@contextmanager
def open_desktop_viewer(
    recording: rr.RecordingStream, buffer_bytes: int, memory_bytes: int
) -> Iterator[subprocess.Popen]:
    """Run the viewer that the SDK ships, which drops its oldest data above `memory_bytes`."""
    command = [
        *(sys.executable, rerun_cli.__main__.__file__),
        *("--connect", _serve_relay(recording, buffer_bytes)),
        *("--bind", create_private_host()),
        *("--memory-limit", f"{memory_bytes}B"),
        *("--hide-welcome-screen", "--expect-data-soon"),
    ]
    with subprocess.Popen(command, env=os.environ | _DESKTOP_ENVIRONMENT) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                if process.poll() is None:  # the launcher has started the viewer as its child
                    for child in psutil.Process(process.pid).children():
                        child.terminate()
            process.terminate()


class _WebViewerHandler(ForwardingHandler):
    """Serves the viewer's page. Its files come from `assets_address`, and data from the relay."""

    def __init__(self, assets_address: Address, *arguments: Any) -> None:
        self._assets_address = assets_address
        super().__init__(*arguments)

    def handle_allowed_request(self) -> None:
        path, _, query = self.path.partition("?")
        if self.command != "GET":
            self.forward_request(self.server.backend)
        elif path not in ("/", "/index.html"):
            self.forward_request(self._assets_address)
        elif query:
            self._send_page()
        else:  # the Host header names this gateway as the browser reaches it, also through SSH
            relay_url = f"rerun+http://{self.headers.get('Host')}/relay"
            query = urlencode({"url": relay_url, "hide_welcome_screen": "", "persist": 0})
            self.send_response(HTTPStatus.FOUND)
            self.send_header("Location", f"/?{query}")
            self.send_header("Connection", "close")
            self.end_headers()

    def _send_page(self) -> None:
        with closing(http.client.HTTPConnection(*self._assets_address)) as connection:
            connection.request("GET", "/")
            page = connection.getresponse().read()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        self.send_header("Connection", "close")
        self.end_headers()
        page = _ANALYTICS_SETTING.sub(b"off", _EXTERNAL_LINK.sub(b"", page))
        self.connection.sendall(page.replace(b"</head>", _DISCONNECTION_SCRIPT + b"</head>", 1))


@contextmanager
def serve_web_viewer(
    recording: rr.RecordingStream, buffer_bytes: int, options: ServerOptions
) -> Iterator[str]:
    """Serve the viewer and its data on one port, and yield its URL."""
    relay_url = urlsplit(
        _serve_relay(recording, buffer_bytes, cors_allow_origin=list(options.allowed_origins))
    )
    relay_address = Address(str(relay_url.hostname), int(relay_url.port or 0))
    # The SDK does not return the port that it selects.
    with socket.create_server((relay_address.host, 0)) as probe:
        assets_address = Address(*probe.getsockname())
    rr.serve_web_viewer(
        bind_ip=assets_address.host, web_port=assets_address.port, open_browser=False
    )
    handler = functools.partial(_WebViewerHandler, assets_address)
    with serve_gateway(options, relay_address, handler) as address:
        yield f"http://{address}/"
