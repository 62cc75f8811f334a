"""The one public port of a viewer: checks a request's origin, and forwards it to a library.

foxglove-sdk accepts a WebSocket from any web page, and Rerun's relay accepts rerun.io and every
local page. Both therefore listen on a private address, behind this gateway.
"""

import http.client
import ipaddress
import secrets
import selectors
import socket
import socketserver
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_BLOCK_BYTES = 1 << 16
# A client that reads nothing for this long is disconnected. It would block Rerun's relay, and so
# every other viewer.
_CLIENT_TIMEOUT_SECONDS = 10.0
_SHUTDOWN_POLL_SECONDS = 0.1


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerOptions(NamedTuple):
    address: Address
    allowed_origins: Collection[str] = ()


def create_private_host() -> str:
    """Return a random loopback address, which a web page cannot find by scanning ports."""
    if sys.platform == "darwin":  # it routes no other loopback address
        return "127.0.0.1"
    return str(ipaddress.IPv4Address("127.1.0.0") + secrets.randbelow(254 << 16))


def _is_trusted_host(host: str) -> bool:
    """Return whether no other site's DNS can make `host` resolve to this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) is not None
    machine_name = socket.gethostname().lower()
    return host in ("localhost", machine_name, f"{machine_name}.local")


class ForwardingHandler(BaseHTTPRequestHandler):
    """Forwards each allowed request to the address that `select_backend` returns."""

    server: "Gateway"
    protocol_version = "HTTP/1.1"  # WebSocket clients parse no older response
    timeout = _CLIENT_TIMEOUT_SECONDS
    rbufsize = 0  # leaves the request's body in the socket, for `_relay_streams`
    disable_nagle_algorithm = True

    def handle_allowed_request(self) -> None:
        self.forward_request(self.server.backend)

    def _handle_request(self) -> None:
        self.close_connection = True
        # A browser sends Origin with every WebSocket and POST request, and only those carry data.
        origin = self.headers.get("Origin")
        if origin is None or origin in self.server.allowed_origins or self._is_same_origin():
            with suppress(OSError):  # either peer may disconnect at any time
                self.handle_allowed_request()
        else:
            self.server.report_refused_origin(origin)
            self.send_error(HTTPStatus.FORBIDDEN, "this origin needs --allow-origin")

    do_GET = do_POST = do_OPTIONS = _handle_request

    def _is_same_origin(self) -> bool:
        origin = self.headers.get("Origin", "")
        try:
            host = urlsplit(origin).hostname or ""
        except ValueError:
            return False
        return origin == f"http://{self.headers.get('Host')}" and _is_trusted_host(host)

    def forward_request(self, backend: Address) -> None:
        """Send the request to `backend`, and relay both directions until either peer closes."""
        headers = http.client.HTTPMessage()
        replaced_names = {"host", "connection", *(["origin"] if self._is_same_origin() else [])}
        for name, value in self.headers.items():
            if name.lower() not in replaced_names:
                headers[name] = value
        headers["Host"] = str(backend)
        # One request for each connection, so that none bypasses the origin check.
        headers["Connection"] = "Upgrade" if "Upgrade" in headers else "close"
        lines = [self.requestline, *(f"{name}: {value}" for name, value in headers.items())]
        with socket.create_connection(backend) as connection:
            connection.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))
            _relay_streams(self.connection, connection)

    def log_message(self, *_: Any) -> None:
        """Write no access log."""


def _relay_streams(first: socket.socket, second: socket.socket) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(first, selectors.EVENT_READ, (first, second))
        selector.register(second, selectors.EVENT_READ, (second, first))
        while True:
            for key, _ in selector.select():
                sender, receiver = key.data
                if not (data := sender.recv(_BLOCK_BYTES)):
                    return
                receiver.sendall(data)


class Gateway(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64  # a browser opens several connections at once

    def __init__(self, options: ServerOptions, backend: Address, handler: Any) -> None:
        self.allowed_origins, self.backend = options.allowed_origins, backend
        self._last_refused_origin = ""
        self.address_family = socket.AF_INET6 if ":" in options.address.host else socket.AF_INET
        super().__init__(options.address, handler)

    def report_refused_origin(self, origin: str) -> None:
        if origin != self._last_refused_origin:
            print(f"refused the origin {origin!r}; --allow-origin admits it", file=sys.stderr)
        self._last_refused_origin = origin


@contextmanager
def serve_gateway(
    options: ServerOptions, backend: Address, handler: Any = ForwardingHandler
) -> Iterator[Address]:
    """Serve in a thread, and yield the address at which a local client connects."""
    try:
        gateway = Gateway(options, backend, handler)
    except OSError as error:
        raise OSError(
            f"cannot listen on {options.address}: {error.strerror}; change --host or --port"
        ) from error
    with gateway:
        threading.Thread(
            target=gateway.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True
        ).start()
        host, port = gateway.socket.getsockname()[:2]
        try:
            yield Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        finally:
            gateway.shutdown()
