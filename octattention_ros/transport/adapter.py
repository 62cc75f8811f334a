"""The interface between the sessions and a transport, such as DDS."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class LinkProperties(NamedTuple):
    """The sizes that a transport imposes. The defaults describe one that adds no bytes."""

    mtu_bytes: int = 1200  # of one datagram on the wire, including `overhead_bytes`
    overhead_bytes: int = 0  # the headers that the transport and the network add to a datagram
    control_bytes_per_second: int = 0  # the transport's other traffic, such as discovery
    fragmentation_efficiency: float = 1.0  # frame bytes per wire byte in `send_frame`
    buffers_in_outage: bool = False  # whether it keeps datagrams, and sends them afterwards


class MessageHeader(NamedTuple):
    """The stamp and coordinate frame of a sweep."""

    seconds: int
    nanoseconds: int
    frame_id: str


class FrameMessage(NamedTuple):
    """A complete frame and its position in a stream."""

    header: MessageHeader
    stream_id: int
    sequence: int
    frame: bytes


class Delivery(NamedTuple):
    """A received datagram or frame, with what the transport knows about its origin."""

    message: bytes | FrameMessage
    publisher_id: bytes | None = None
    publisher_name: str = ""
    publisher_count: int = 0  # on the topic; 0 if unknown
    transit_delay: float = 0.0  # seconds above the minimum recent transit time


class TransportAdapter(Protocol):
    """One end of one topic's link.

    A reliable transport fragments and retransmits by itself, and carries complete frames. An
    unreliable one carries datagrams: packets to the receiver, and receiver reports to the sender.
    """

    properties: LinkProperties
    is_reliable: bool

    def send_datagram(self, data: bytes) -> None:
        """Send `data` to the other end of an unreliable transport."""

    def set_receive_callback(self, callback: Callable[[Delivery], None]) -> None:
        """Call `callback` for each datagram or frame from the other end."""


class SenderAdapter(TransportAdapter, Protocol):
    def send_frame(self, message: FrameMessage) -> None:
        """Send `message` over a reliable transport."""

    def send_weights(self, file_bytes: bytes) -> None:
        """Offer a weights file to all current and future receivers of complete frames."""

    def count_receivers(self) -> int:
        """Return the number of receivers that are connected over the link."""

    def count_copies(self) -> int:
        """Return how many times each datagram leaves this host."""


class ReceiverAdapter(TransportAdapter, Protocol):
    def subscribe_weights(self, callback: Callable[[bytes], None]) -> None:
        """Call `callback` with each weights file that has been or will be offered."""
