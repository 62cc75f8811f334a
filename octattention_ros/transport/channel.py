"""One end of a bidirectional, unreliable datagram channel."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from octattention_ros.transport.adapter import Delivery, FrameMessage, LinkProperties


class ChannelNames(NamedTuple):
    """The last components of the topics or keys of a channel's two directions."""

    outgoing: str
    incoming: str


ROBOT_CLOUD_CHANNEL = ChannelNames("packets", "reports")
DESK_CLOUD_CHANNEL = ChannelNames("reports", "packets")
ROBOT_MESSAGE_CHANNEL = ChannelNames("messages", "requests")
DESK_MESSAGE_CHANNEL = ChannelNames("requests", "messages")
_RETRY_SECONDS = 0.02
UDP_LINK_PROPERTIES = LinkProperties(overhead_bytes=42)  # UDP, IPv4 and Ethernet


class DatagramChannel:
    """Implements `SenderAdapter` and `ReceiverAdapter` over a function that sends a datagram.

    `receive` blocks until it can return a datagram, and runs on a separate thread. Without it, pass
    each datagram to `deliver`. Errors of either are raised in the context of `report_errors`.
    """

    is_reliable = False

    def __init__(
        self,
        send: Callable[[bytes], object],
        receive: Callable[[], bytes] | None = None,
        properties: LinkProperties = UDP_LINK_PROPERTIES,
    ) -> None:
        self._send, self.properties = send, properties
        self._receive_callback: Callable[[Delivery], None] = lambda _: None
        self.report_errors: Callable[[], AbstractContextManager] = contextlib.nullcontext
        self._closed = threading.Event()
        self._reader = receive and threading.Thread(target=self._read, args=[receive], daemon=True)

    def send_datagram(self, data: bytes) -> None:
        self._send(data)

    def deliver(self, data: bytes) -> None:
        with self.report_errors():
            self._receive_callback(Delivery(data))

    def set_receive_callback(self, callback: Callable[[Delivery], None]) -> None:
        self._receive_callback = callback
        if self._reader and not self._reader.ident:
            self._reader.start()

    def count_receivers(self) -> int:
        return 1

    def count_copies(self) -> int:
        return 1

    def send_frame(self, message: FrameMessage) -> None:
        raise TypeError("a datagram channel cannot send complete frames")

    def send_weights(self, file_bytes: bytes) -> None:
        """Do nothing: only a reliable transport carries weights."""

    def subscribe_weights(self, callback: Callable[[bytes], None]) -> None:
        """Do nothing, as `send_weights` does."""

    def close(self) -> None:
        self._closed.set()
        self._receive_callback = lambda _: None

    def _read(self, receive: Callable[[], bytes]) -> None:
        while not self._closed.is_set():
            data = b""
            with self.report_errors():  # such as UDP's refusal while the other end is not running
                data = receive()
            if data:
                self.deliver(data)
            else:
                self._closed.wait(_RETRY_SECONDS)
