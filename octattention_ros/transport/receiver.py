"""Reassembles one topic's packets into frames, in sequence order."""

import math
import secrets
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack

from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.packets import (
    SEQUENCE_MODULUS,
    FecLayout,
    Packet,
    compute_wrapped_difference,
    reassemble_frame,
)
from octattention_ros.transport.receiver_reports import LinkMonitor, ReceiverReport
from octattention_ros.transport.source_selection import (
    MAX_STREAM_COUNT,
    SourceSelection,
    SourceSelector,
    describe_stream,
)

_MAX_PENDING_COUNT = 4
_REORDER_TIMEOUT_SECONDS = 0.03  # for a missing packet, after a later one has arrived
_IDLE_TIMEOUT_SECONDS, _IDLE_TIMEOUT_INTERVALS = 0.25, 4
# Longer than an encoder takes to restart, during which an operator must not see another robot.
_FAILOVER_SECONDS = 10.0
_REPLAY_TIMEOUT_SECONDS = 1.0


class ReceivedFrame(NamedTuple):
    message_header: Any
    frame: bytes  # or only its coarse layer
    completeness: float  # the fraction of the frame's bytes
    sequence: int = 0  # from the packet header


@dataclass
class _PendingFrame:
    layout: FecLayout
    payloads: dict[int, bytes] = field(default_factory=dict)
    reorder_start_time: float = math.inf  # arrival of its last packet or a later one


class PacketReceiver:
    """Follows one stream. `link` gives the overhead that the reported receive rate includes."""

    def __init__(self, clock: Callable[[], float], link: LinkProperties | None = None) -> None:
        self._clock, self._link = clock, link or LinkProperties()
        self.stream_id: int | None = None
        self._receiver_id = secrets.randbits(32)
        self._last_arrival_time, self._mean_interval = -math.inf, 0.0
        self._last_progress_time = -math.inf  # arrival of the last packet of a pending frame
        self._monitor: LinkMonitor | None = None
        self._last_report: ReceiverReport | None = None
        self._pending: dict[int, _PendingFrame] = {}
        self._finalised_sequence = 0  # the last frame that was returned or counted as lost
        self._repaired_count = self._last_undecodable_sequence = 0
        self._has_gap = False  # since the last frame that was returned
        self._repeated_sequence: int | None = None  # of the old frame that is being discarded
        self._fault_counts: Counter[str] = Counter()
        self._ignored_frames: deque[tuple[int, int]] = deque(maxlen=4 * MAX_STREAM_COUNT)
        self.selector = SourceSelector[tuple[Packet, float]](clock, _FAILOVER_SECONDS)

    def add_packet(self, data: bytes, publisher_name: str = "") -> list[ReceivedFrame]:
        """Return the frames that are now ready. Raise ValueError for a corrupt packet."""
        packet = Packet.from_bytes(data)
        name = describe_stream(packet.stream_id, publisher_name)
        selection = self.selector.add(packet.stream_id, name, (packet, self._clock()))
        return self._apply_selection(selection)

    def poll(self) -> list[ReceivedFrame]:
        """Return the frames whose missing packets have timed out. Call this periodically."""
        return self._apply_selection(self.selector.poll())

    def take_fault_counts(self) -> Counter[str]:
        """Return the numbers of `lost`, `late` and `ignored` frames since the last call."""
        faults, self._fault_counts = self._fault_counts, Counter()
        return +faults

    def _apply_selection(self, selection: SourceSelection) -> list[ReceivedFrame]:
        for packet, _ in selection.ignored:
            if (packet.stream_id, packet.sequence) not in self._ignored_frames:
                self._ignored_frames.append((packet.stream_id, packet.sequence))
                self._fault_counts["ignored"] += 1
        frames = []
        for packet, arrival_time in selection.accepted:
            if packet.stream_id != self.stream_id or self._is_replay(packet, arrival_time):
                frames += self._collect_frames(math.inf)
                self._start_stream(packet, arrival_time)
            self._count_repeated_frame(packet, arrival_time)
            self._store_packet(packet, arrival_time)
            frames += self._collect_frames(arrival_time)
        return frames if selection.accepted else self._collect_frames(self._clock())

    def _count_repeated_frame(self, packet: Packet, now: float) -> None:
        """Count each discarded frame of a restarted recording as `late`, once it has ended."""
        was_repeating = self._repeated_sequence is not None
        if was_repeating and packet.sequence != self._repeated_sequence:
            self._fault_counts["late"] += 1
        offset = self._compute_sequence_offset(packet.sequence)
        # Otherwise, a packet of a recently finalised frame is surplus parity or was reordered.
        is_stalled = now - self._last_progress_time > _REPLAY_TIMEOUT_SECONDS
        min_offset = 0 if is_stalled else -_MAX_PENDING_COUNT
        is_repeated = offset < min_offset or (was_repeating and offset <= 0)
        self._repeated_sequence = packet.sequence if is_repeated else None

    def _store_packet(self, packet: Packet, now: float) -> None:
        assert self._monitor
        self._monitor.add_packet(packet, now)
        interval = min(max(now - self._last_arrival_time, 0.0), 1.0)
        self._mean_interval += (interval - self._mean_interval) / 16
        self._last_arrival_time = now
        if self._compute_sequence_offset(packet.sequence) > 0:
            self._last_progress_time = now
            pending = self._pending.setdefault(packet.sequence, _PendingFrame(packet.fec_layout))
            if pending.layout != packet.fec_layout:
                raise ValueError(
                    f"frame {packet.sequence}: fec_layout must be {pending.layout} as in its"
                    f" earlier packets, got {packet.fec_layout}"
                )
            pending.payloads[packet.shard_index] = packet.payload
            is_last = packet.shard_index == packet.fec_layout.shard_count - 1
            for sequence, other in self._pending.items():
                step = compute_wrapped_difference(packet.sequence, sequence, SEQUENCE_MODULUS)
                if step + is_last > 0:
                    other.reorder_start_time = min(other.reorder_start_time, now)

    def _collect_frames(self, now: float) -> list[ReceivedFrame]:
        """Finalise the pending frames up to the newest that is complete or has timed out."""
        sequences = sorted(self._pending, key=self._compute_sequence_offset)
        idle_timeout = max(_IDLE_TIMEOUT_SECONDS, _IDLE_TIMEOUT_INTERVALS * self._mean_interval)
        is_idle = now - self._last_arrival_time > idle_timeout
        ready_count = max(len(sequences) - _MAX_PENDING_COUNT, 0)
        for count, pending in enumerate(map(self._pending.__getitem__, sequences), 1):
            is_complete = len(pending.payloads) >= pending.layout.fine.data_shard_count
            has_timed_out = now - pending.reorder_start_time > _REORDER_TIMEOUT_SECONDS
            if is_complete or is_idle or has_timed_out:
                ready_count = max(ready_count, count)
        return [
            received
            for sequence in sequences[:ready_count]
            if (received := self._finalise_frame(sequence))
        ]

    def create_report(self) -> bytes | None:
        """Return a serialised report, or None if no packet has arrived since the last call."""
        report = self._monitor and self._monitor.create_report(self._clock())
        self._last_report = report or self._last_report
        if not report:
            return None
        return report._replace(
            last_undecodable_sequence=self._last_undecodable_sequence, receiver_id=self._receiver_id
        ).to_bytes()

    def request_keyframe(self, undecodable: ReceivedFrame) -> None:
        """Request a keyframe after `undecodable` in the next reports. Thread-safe.

        A lost or incomplete frame causes a request without this call.
        """
        self._last_undecodable_sequence = undecodable.sequence

    def get_diagnostic_values(self) -> dict[str, str]:
        return {"repaired": str(self._repaired_count)} | (
            self._last_report.get_diagnostic_values() if self._last_report else {}
        )

    def _compute_sequence_offset(self, sequence: int) -> int:
        """Return how many frames `sequence` is after the last finalised frame."""
        return compute_wrapped_difference(sequence, self._finalised_sequence, SEQUENCE_MODULUS)

    def _is_replay(self, packet: Packet, now: float) -> bool:
        """Whether a recording has restarted: `packet` is too old to have been reordered."""
        return (
            self._compute_sequence_offset(packet.sequence) < -_MAX_PENDING_COUNT
            and now - self._last_progress_time > _REPLAY_TIMEOUT_SECONDS
        )

    def _start_stream(self, packet: Packet, now: float) -> None:
        self.stream_id, self._monitor = packet.stream_id, LinkMonitor(packet, now, self._link)
        self._finalised_sequence = (packet.sequence - 1) % SEQUENCE_MODULUS
        self._last_undecodable_sequence = self._finalised_sequence

    def _finalise_frame(self, sequence: int) -> ReceivedFrame | None:
        """Return the recoverable layers of pending frame `sequence`, or None if it is lost."""
        pending = self._pending.pop(sequence)
        layout, payloads = pending.layout, pending.payloads
        data = reassemble_frame(payloads, layout)
        lost_count = self._compute_sequence_offset(sequence) - bool(data)
        self._fault_counts["lost"] += lost_count
        self._has_gap |= lost_count > 0
        self._finalised_sequence = sequence
        if not data:
            self._last_undecodable_sequence = sequence
            return None
        completeness = len(data) / (layout.coarse.size + layout.fine.size)
        if completeness < 1 or self._has_gap:
            self._last_undecodable_sequence = (sequence - (completeness == 1)) % SEQUENCE_MODULUS
        self._repaired_count += completeness == 1 and max(payloads) >= len(payloads)
        self._has_gap = False
        try:
            msgpack.unpackb(data)
        except msgpack.ExtraData as extra_data:
            return ReceivedFrame(extra_data.unpacked, extra_data.extra, completeness, sequence)
        raise ValueError(f"frame {sequence}: its {len(data)} bytes hold only a message header")
