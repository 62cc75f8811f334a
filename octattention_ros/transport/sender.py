"""Divides the bit rate among topics, sets their frame budgets, and paces transmission."""

import itertools
import math
import secrets
import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgpack

from octattention_ros import codec
from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.congestion_control import CongestionController
from octattention_ros.transport.fec_allocation import (
    allocate_fec,
    compute_coarse_layer_size,
    compute_frame_capacity,
)
from octattention_ros.transport.forwarding import FORWARDING_INTERVAL_SECONDS
from octattention_ros.transport.packets import (
    SEQUENCE_MODULUS,
    SERIAL_MODULUS,
    TIMESTAMP_MODULUS,
    Packet,
    packetise_frame,
)
from octattention_ros.transport.receiver_reports import ReceiverReport
from octattention_ros.transport.send_window import SendWindow
from octattention_ros.transport.settings import SenderSettings

_MIN_FRAME_WIRE_BYTES = 2000  # a lower rate reduces the frame rate instead
_MAX_BURST_SECONDS = 0.02
_IDLE_TIMEOUT_SECONDS = 2.0
_PROBE_INTERVAL_SECONDS = 0.5  # between sweeps, in an outage that the transport would buffer
_MAX_REPORT_LAG_SECONDS = 0.1  # from a packet's arrival to its report
_MAX_MESSAGE_FRACTION = 0.25  # of the rate, for forwarded messages


class _SenderStream:
    """The send queue and rate control state of one topic."""

    def __init__(self) -> None:
        self.stream_id, self.sequence, self.serial = secrets.randbits(32), 0, 0
        self.gop_length, self.needs_keyframe = 0, False  # frames from the last keyframe on
        self.controller = CongestionController()
        self.queue: deque[tuple[Any, int]] = deque()  # (packet or message, wire bytes)
        self.next_send_time = self.allocation_time = -math.inf
        self.dropped_sweep_count = 0
        self.arrival_times: deque[float] = deque(maxlen=12)  # of the last sweeps
        self.wire_bytes = self.frame_byte_budget = self.backlog_bytes = 0
        self.demand_rate = math.inf  # bytes per second; infinite if the budget limits it
        self.coarse_fraction, self.parity_fraction = 0.3, 0.0

    @property
    def period(self) -> float:
        """The mean seconds between sweeps, with outliers clipped."""
        intervals = [end - start for start, end in itertools.pairwise(self.arrival_times)] or [0.1]
        max_interval = 2 * statistics.median_low(intervals)
        mean_interval = statistics.mean(min(interval, max_interval) for interval in intervals)
        return min(max(mean_interval, 0.005), 0.9)

    @property
    def queued_bytes(self) -> int:
        return sum(size for _, size in self.queue)

    def enqueue(self, items: list[tuple[Any, int]], frame_size: int) -> None:
        self.backlog_bytes = self.queued_bytes
        self.queue.extend(items)
        is_capped = frame_size > 0.8 * self.frame_byte_budget
        self.demand_rate = (
            math.inf if is_capped else 1.1 * sum(size for _, size in items) / self.period
        )


class PacedSender:
    """Thread-safe. A topic is any hashable key, and `link` gives the transport's overhead."""

    def __init__(
        self,
        settings: SenderSettings,
        clock: Callable[[], float],
        link: LinkProperties | None = None,
    ) -> None:
        self._link = link or LinkProperties()
        self.settings, self._clock, self._lock = settings, clock, threading.Lock()
        self._streams: defaultdict[Any, _SenderStream] = defaultdict(_SenderStream)
        self._send_window, self._message_window = SendWindow(), SendWindow()
        self._late_window = SendWindow()  # what the transport buffered, and then sent at once
        self._next_message_time, self._copy_count = -math.inf, 1
        self._last_stall_time = -math.inf

    def configure(self, settings: SenderSettings) -> None:
        with self._lock:
            self.settings = settings

    def set_copy_count(self, count: int) -> None:
        """Divide `max_bitrate` by `count`, since the transport sends each datagram that often."""
        self._copy_count = max(count, 1)

    def get_stream_id(self, topic: Any) -> int:
        with self._lock:
            return self._streams[topic].stream_id

    def has_queued_items(self) -> bool:
        with self._lock:
            return any(stream.queue for stream in self._streams.values())

    def count_acknowledgements(self, topic: Any) -> int:
        """Return how many receivers have reported the last packet that `topic` has sent."""
        with self._lock:
            stream = self._streams[topic]
            return stream.controller.count_acknowledgements(stream.serial)

    def reserve_message_bytes(self, size: int) -> bool:
        """Return whether a forwarded datagram of `size` wire bytes may be sent now, and count it.

        Such datagrams take precedence over clouds, up to a fraction of the current rate.
        """
        with self._lock:
            now = self._clock()
            is_stalled = all(self._is_stalled(stream, now) for stream in self._streams.values())
            is_full = self._send_window.compute_delay(size, self._usable_rate, now)
            if now < self._next_message_time or is_full:
                return False
            rate = self._message_window.count_bytes(now) + sum(
                self._compute_send_rate(stream, now) for stream in self._streams.values()
            )
            interval = size / (_MAX_MESSAGE_FRACTION * min(rate, self._usable_rate))
            start = max(self._next_message_time, now - FORWARDING_INTERVAL_SECONDS)
            self._next_message_time = start + max(interval, is_stalled * _PROBE_INTERVAL_SECONDS)
            self._send_window.add(size, now)
            self._message_window.add(size, now)
            return True

    def record_sweep_arrival(self, topic: Any) -> None:
        """Call this for skipped sweeps too, or a slow encoder's budget would keep growing."""
        with self._lock:
            self._streams[topic].arrival_times.append(self._clock())

    def allocate_frame_budget(self, topic: Any) -> int | None:
        """Return `max_bytes` for the next sweep of `topic`, or None if it must be skipped."""
        with self._lock:
            now, stream = self._clock(), self._streams[topic]
            fair_bytes = self._compute_send_rate(stream, now) * stream.period
            # After a decrease in rate, the queued frames would arrive too late to be useful.
            is_outdated = stream.queued_bytes > 2.5 * max(fair_bytes, _MIN_FRAME_WIRE_BYTES)
            if is_outdated and self.settings.transport == "packets":
                stream.dropped_sweep_count += len({packet.sequence for packet, _ in stream.queue})
                stream.queue.clear()
                stream.needs_keyframe = True
            if stream.queued_bytes > 1.5 * fair_bytes:
                return None
            is_probe_due = now - stream.allocation_time >= _PROBE_INTERVAL_SECONDS
            if self._is_stalled(stream, now) and not is_probe_due:
                return None
            stream.allocation_time = now
            fair_bytes -= min(stream.backlog_bytes, fair_bytes) / 2
            stream.wire_bytes = max(int(fair_bytes), _MIN_FRAME_WIRE_BYTES)
            if self.settings.transport == "packets":
                losses = stream.controller.estimate_loss(self.settings)
                stream.frame_byte_budget = compute_frame_capacity(
                    stream.wire_bytes, stream.coarse_fraction, losses, self._link
                )
            else:
                stream.frame_byte_budget = int(
                    self._link.fragmentation_efficiency * stream.wire_bytes
                )
            return stream.frame_byte_budget

    def take_dropped_count(self, topic: Any) -> int:
        """Return how many frames `allocate_frame_budget` has dropped since the last call."""
        with self._lock:
            stream = self._streams[topic]
            count, stream.dropped_sweep_count = stream.dropped_sweep_count, 0
            return count

    def needs_keyframe(self, topic: Any) -> bool:
        """Whether the receiver is missing a frame of the current GOP."""
        with self._lock:
            return self._streams[topic].needs_keyframe

    def enqueue_message(self, topic: Any, message: Any, frame_size: int) -> None:
        """Queue `message`, which holds a frame of `frame_size` bytes, without packetising it."""
        with self._lock:
            self._streams[topic].enqueue(
                [(message, int(frame_size / self._link.fragmentation_efficiency))], frame_size
            )

    def enqueue_packets(self, topic: Any, message_header: Any, frame: bytes) -> None:
        """Queue `frame` as packets, with `message_header` as MessagePack in the coarse layer."""
        header_bytes, info = msgpack.packb(message_header), codec.info(frame)
        coarse_size = compute_coarse_layer_size(info.prefixes)
        coarse_size += len(header_bytes) if coarse_size else 0
        data = header_bytes + frame
        with self._lock:
            stream = self._streams[topic]
            losses = stream.controller.estimate_loss(self.settings)
            layout = allocate_fec(len(data), coarse_size, stream.wire_bytes, losses, self._link)
            stream.sequence = (stream.sequence + 1) % SEQUENCE_MODULUS
            stream.gop_length += 1
            if info.reference is None:
                stream.gop_length, stream.needs_keyframe = 1, False
            packets = [
                Packet(stream.stream_id, stream.sequence, 0, 0, shard_index, layout, payload)
                for shard_index, payload in enumerate(packetise_frame(data, layout))
            ]
            stream.enqueue(
                [(packet, packet.compute_wire_size(self._link)) for packet in packets], len(frame)
            )
            stream.coarse_fraction += (coarse_size / len(data) - stream.coarse_fraction) / 2
            stream.parity_fraction = 1 - len(data) / (layout.shard_count * layout.payload_size)

    def dequeue_next(self) -> tuple[tuple[Any, Any] | None, float]:
        """Return (topic, item) if one is due, else None; and the seconds until the next call."""
        with self._lock:
            now = self._clock()
            active_entries = [entry for entry in self._streams.items() if entry[1].queue]
            if not active_entries:
                return None, math.inf
            topic, stream = min(active_entries, key=lambda entry: entry[1].next_send_time)
            item, size = stream.queue[0]
            if self.settings.max_bitrate:
                window_delay = self._send_window.compute_delay(size, self._usable_rate, now)
                delay = max(stream.next_send_time - now, window_delay)
                if delay > 0:
                    return None, delay
                start = max(stream.next_send_time, now - _MAX_BURST_SECONDS)
                stream.next_send_time = start + size / self._compute_send_rate(stream, now)
            stream.queue.popleft()
            self._send_window.add(size, now)
            if isinstance(item, Packet):
                stream.serial = (stream.serial + 1) % SERIAL_MODULUS
                stream.controller.record_sent_packet(stream.serial, size, now)
                sent_ms = int(1000 * now) % TIMESTAMP_MODULUS
                item = item._replace(serial=stream.serial, sent_ms=sent_ms).to_bytes()
            return (topic, item), 0.0

    def handle_report(self, topic: Any, data: bytes) -> None:
        """Apply the receiver report in `data`. Raise ValueError if it is corrupt."""
        report = ReceiverReport.from_bytes(data)
        with self._lock:
            if report.stream_id == (stream := self._streams[topic]).stream_id:
                now, controller = self._clock(), stream.controller
                if self._link.buffers_in_outage:
                    self._count_buffered_bytes(controller, report, now)
                controller.handle_report(report, self.settings.max_bitrate / 8, now)
                stream.needs_keyframe |= (
                    stream.sequence - report.last_undecodable_sequence
                ) % SEQUENCE_MODULUS < stream.gop_length

    def remove_topic(self, topic: Any) -> None:
        with self._lock:
            self._streams.pop(topic, None)

    def get_diagnostic_values(self, topic: Any) -> dict[str, str]:
        with self._lock:
            stream = self._streams[topic]
            values = {
                "allowed_bitrate": f"{8 * self._compute_send_rate(stream, self._clock()):.0f}"
            }
            if self.settings.transport == "packets":
                values["parity"] = f"{stream.parity_fraction:.2f}"
            report = stream.controller.last_report
            return values | (report.get_diagnostic_values() if report else {})

    @property
    def _usable_rate(self) -> float:
        """`max_bitrate` in bytes per second for each copy, less the transport's control traffic."""
        max_rate = self.settings.max_bitrate / 8 / self._copy_count
        return max(0.99 * max_rate - self._link.control_bytes_per_second, 0.88 * max_rate)

    def _count_buffered_bytes(
        self, controller: CongestionController, report: ReceiverReport, now: float
    ) -> None:
        """If `report` shows a stall, count that time's datagrams as sent when the stall ended."""
        if stall_seconds := controller.compute_stall_seconds(report):
            end_time = now - controller.min_round_trip
            duration = stall_seconds + _MAX_REPORT_LAG_SECONDS
            moved_bytes = self._send_window.postpone_entries(end_time - duration, end_time)
            if now - self._last_stall_time > _MAX_REPORT_LAG_SECONDS:  # once for all topics
                self._late_window.add(int(moved_bytes * stall_seconds / duration), now)
                self._last_stall_time = now

    def _is_stalled(self, stream: _SenderStream, now: float) -> bool:
        """Whether the transport is probably buffering, so that more data would delay new data."""
        return self._link.buffers_in_outage and stream.controller.is_report_overdue(now)

    def _compute_send_rate(self, stream: _SenderStream, now: float) -> float:
        """Return the max-min fair rate of `stream` in bytes per second, less any congestion."""
        # The margin lets pacing, and not the one-second window, limit the rate.
        remaining_rate = 0.98 * self._usable_rate
        other_bytes = self._message_window.count_bytes(now) + self._late_window.count_bytes(now)
        remaining_rate -= min(other_bytes, remaining_rate / 2)
        demand_rates = sorted(
            other.demand_rate
            for other in self._streams.values()
            if other is not stream
            and other.arrival_times
            and now - other.arrival_times[-1] < _IDLE_TIMEOUT_SECONDS
        )
        while demand_rates and demand_rates[0] < remaining_rate / (len(demand_rates) + 1):
            remaining_rate -= demand_rates.pop(0)
        return stream.controller.get_send_rate(
            remaining_rate / (len(demand_rates) + 1), self.settings, now
        )
