"""The receiver's measurements of the link, and their syntax. The clocks need not agree."""

import itertools
import math
from collections import deque
from typing import NamedTuple

from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.packets import (
    SERIAL_MODULUS,
    TIMESTAMP_MODULUS,
    Packet,
    WireSyntax,
    compute_wrapped_difference,
)

CONGESTION_DELAY_SECONDS = 0.05  # more queueing delay than this indicates congestion
_REPORT_SYNTAX = WireSyntax(
    "report",
    ("stream_id", "I"),
    ("serial", "H"),
    ("packet_count", "H"),
    ("age", "f"),
    ("receive_rate", "f"),
    ("queue_delay", "f"),
    ("loss_rate", "f"),
    ("mean_burst_length", "f"),
    ("recent_loss_rate", "f"),
    ("last_undecodable_sequence", "I"),
)
_LOSS_WINDOW_PACKETS, _RECENT_PACKETS = 1000, 100
_REORDER_WINDOW_PACKETS = 4  # the newest packets may still arrive, so they are not counted
_RATE_WINDOW_SECONDS, _MIN_RATE_PACKETS = 0.2, 5
_OUTAGE_SECONDS = 0.6
_MIN_STALL_SECONDS = 0.04  # by which a packet's delay exceeds its predecessor's
_BASELINE_SECONDS, _BASELINE_COUNT = 5.0, 6  # minima expire, since the clocks drift


class ReceiverReport(NamedTuple):
    stream_id: int
    serial: int  # of the newest packet
    packet_count: int  # the sample size of `loss_rate` and `mean_burst_length`
    age: float  # seconds since the newest packet arrived
    receive_rate: float  # bytes per second on the wire
    queue_delay: float  # seconds in queues
    loss_rate: float  # excluding outages and queue overflows
    mean_burst_length: float
    recent_loss_rate: float
    last_undecodable_sequence: int = 0  # requests a keyframe after this frame
    # The optional payload:
    receiver_id: int = 0  # random, to distinguish several receivers
    stalled_ms: int = 0  # the sum of all sudden increases in delay, modulo TIMESTAMP_MODULUS

    def get_diagnostic_values(self) -> dict[str, str]:
        return {
            "received_bitrate": f"{8 * self.receive_rate:.0f}",
            "packet_loss": f"{self.loss_rate:.3f}",
            "queue_delay_ms": f"{1000 * self.queue_delay:.0f}",
        }

    def to_bytes(self) -> bytes:
        payload = self.receiver_id.to_bytes(4, "little") + self.stalled_ms.to_bytes(4, "little")
        return _REPORT_SYNTAX.pack(self._asdict(), payload if any(payload) else b"")

    @classmethod
    def from_bytes(cls, data: bytes) -> "ReceiverReport":
        """Parse `data`. Raise ValueError if it is corrupt or a value is out of range."""
        values, payload = _REPORT_SYNTAX.unpack(data)
        for name, value in values.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"report {name} must be finite and 0 or more, got {value}")
        if values["loss_rate"] > 1:
            raise ValueError(f"report loss_rate must be in 0..1, got {values['loss_rate']}")
        return cls(
            **values,
            receiver_id=int.from_bytes(payload[:4], "little"),
            stalled_ms=int.from_bytes(payload[4:8], "little"),
        )


class LinkMonitor:
    """Measures the receive rate, loss and queueing delay of one stream."""

    def __init__(self, first_packet: Packet, now: float, link: LinkProperties) -> None:
        self._link, self._last_arrival_time = link, now
        self._newest_packet = first_packet._replace(
            serial=(first_packet.serial - 1) % SERIAL_MODULUS
        )
        self._send_time = first_packet.sent_ms / 1000  # unwrapped, in seconds
        self._received_flags: deque[bool] = deque(maxlen=_LOSS_WINDOW_PACKETS)
        self._arrivals: deque[tuple[float, int]] = deque()
        self._min_transit_times: deque[tuple[float, float]] = deque(
            [(now, math.inf)], _BASELINE_COUNT
        )
        self._delays: deque[float] = deque(maxlen=_LOSS_WINDOW_PACKETS)
        self._stalled_ms = 0

    def add_packet(self, packet: Packet, now: float) -> None:
        serial_step = compute_wrapped_difference(
            packet.serial, self._newest_packet.serial, SERIAL_MODULUS
        )
        send_interval = (
            compute_wrapped_difference(
                packet.sent_ms, self._newest_packet.sent_ms, TIMESTAMP_MODULUS
            )
            / 1000
        )
        if serial_step <= 0 and send_interval <= 0:  # reordered or duplicated
            if -serial_step < len(self._received_flags):
                self._received_flags[serial_step - 1] = True
            return
        if (stall_seconds := now - self._last_arrival_time - send_interval) > _MIN_STALL_SECONDS:
            self._stalled_ms = (self._stalled_ms + round(1000 * stall_seconds)) % TIMESTAMP_MODULUS
        self._send_time += send_interval
        transit_time = now - self._send_time
        if now > self._min_transit_times[-1][0] + _BASELINE_SECONDS:
            self._min_transit_times.append((now, transit_time))
        self._min_transit_times[-1] = (
            self._min_transit_times[-1][0],
            min(self._min_transit_times[-1][1], transit_time),
        )
        self._delays.append(
            delay := transit_time - min(minimum for _, minimum in self._min_transit_times)
        )

        # Parity helps against neither an outage nor a queue overflow, so omit their losses.
        if now - self._last_arrival_time > _OUTAGE_SECONDS:
            self._arrivals.clear()
        elif delay < 2 * CONGESTION_DELAY_SECONDS:
            self._received_flags.extend([False] * min(serial_step - 1, _LOSS_WINDOW_PACKETS))
        self._received_flags.append(True)
        self._newest_packet, self._last_arrival_time = packet, now
        self._arrivals.append((now, packet.compute_wire_size(self._link)))
        while (
            len(self._arrivals) > _MIN_RATE_PACKETS
            and self._arrivals[1][0] < now - _RATE_WINDOW_SECONDS
        ):
            self._arrivals.popleft()

    def create_report(self, now: float) -> ReceiverReport | None:
        """Return the measurements, or None if no packet has arrived since the last call."""
        if not self._delays:
            return None
        received_flags = list(self._received_flags)[:-_REORDER_WINDOW_PACKETS] or [True]
        burst_count = sum(
            previous and not current
            for previous, current in itertools.pairwise([True, *received_flags])
        )
        (start_time, _), *later_arrivals = self._arrivals
        delay = min(self._delays)  # jitter only increases the delay
        self._delays.clear()
        return ReceiverReport(
            stream_id=self._newest_packet.stream_id,
            serial=self._newest_packet.serial,
            packet_count=len(received_flags),
            age=now - self._last_arrival_time,
            receive_rate=sum(size for _, size in later_arrivals)
            / max(self._last_arrival_time - start_time, 1e-3),
            queue_delay=delay,
            loss_rate=received_flags.count(False) / len(received_flags),
            mean_burst_length=received_flags.count(False) / max(burst_count, 1),
            recent_loss_rate=received_flags[-_RECENT_PACKETS:].count(False) / _RECENT_PACKETS,
            stalled_ms=self._stalled_ms,
        )
