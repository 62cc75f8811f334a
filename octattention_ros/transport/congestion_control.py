"""Adapts one stream's send rate and loss estimate to the receiver reports."""

import math
from collections import OrderedDict
from typing import NamedTuple

from octattention_ros.transport.fec_allocation import LossModel
from octattention_ros.transport.packets import TIMESTAMP_MODULUS, compute_wrapped_difference
from octattention_ros.transport.receiver_reports import CONGESTION_DELAY_SECONDS, ReceiverReport
from octattention_ros.transport.settings import SenderSettings

_BACKOFF_FRACTION = 0.9  # of the capacity: the send rate after congestion
_DRAIN_SECONDS, _MIN_RATE_FRACTION = 0.5, 0.1
_NEAR_CAPACITY_FRACTION = 0.15
_SLOW_GROWTH_RATE, _FAST_GROWTH_RATE = 0.05, 0.3  # per second
_POLICER_LOSS_RATE = 0.45  # more loss than this without queueing indicates a rate policer
_MIN_SEND_RATE = 2000.0  # bytes per second; growth is multiplicative, so 0 would be permanent
_OVERDUE_SECONDS, _REPORT_TIMEOUT_SECONDS = 0.35, 1.0
_RECEIVER_TIMEOUT_SECONDS, _MAX_RECEIVER_COUNT = 3.0, 16
_PRIOR_PACKET_COUNT = 100  # the weight of `assumed_loss` in the loss estimate
_MAX_HISTORY_LENGTH = 8192


class _Acknowledgement(NamedTuple):
    """What the send history tells about the newest packet of a report."""

    send_time: float
    later_bytes: int  # sent since


class _PathController:
    """The state of the path to one receiver."""

    def __init__(self, report: ReceiverReport) -> None:
        self.last_report = report
        self.send_rate = self._capacity = math.inf  # bytes per second
        self.last_report_time = self._last_congestion_time = -math.inf
        self.min_round_trip = math.inf

    def handle_report(
        self, report: ReceiverReport, packet: _Acknowledgement, max_rate: float, now: float
    ) -> None:
        round_trip = max(now - packet.send_time - report.age, 0)
        self.min_round_trip = min(self.min_round_trip, round_trip)
        elapsed_seconds = min(now - self.last_report_time, 0.2)
        self.last_report_time, self.last_report = now, report
        if report.receive_rate and report.queue_delay > CONGESTION_DELAY_SECONDS:
            capacity = report.receive_rate / (1 - min(report.loss_rate, 0.25))
            # `report.queue_delay` is one round trip old. Estimate the current queueing delay
            # from the bytes sent after `report.serial`.
            queue_seconds = max(
                packet.later_bytes / capacity - self.min_round_trip - report.age,
                0,
            )
            self.send_rate = capacity * max(
                _BACKOFF_FRACTION - queue_seconds / _DRAIN_SECONDS, _MIN_RATE_FRACTION
            )
            self._capacity, self._last_congestion_time = capacity, now
        elif report.recent_loss_rate > _POLICER_LOSS_RATE:
            if now - self._last_congestion_time > _REPORT_TIMEOUT_SECONDS:
                self.send_rate = self._capacity = min(self.send_rate, max_rate) * (
                    1 - report.recent_loss_rate
                )
                self._last_congestion_time = now
        else:
            is_near_capacity = (
                abs(self.send_rate - self._capacity) < _NEAR_CAPACITY_FRACTION * self._capacity
            )
            self.send_rate *= 1 + elapsed_seconds * (
                _SLOW_GROWTH_RATE if is_near_capacity else _FAST_GROWTH_RATE
            )
        self.send_rate = min(max(self.send_rate, _MIN_SEND_RATE), max_rate)


class CongestionController:
    """With several receivers, it follows the lowest rate and the highest loss."""

    def __init__(self) -> None:
        self._paths: dict[int, _PathController] = {}  # by receiver id, oldest report first
        self._total_bytes = 0
        self._unreported_since = math.inf  # the first transmission after the last report
        # (send time, cumulative bytes) of each recent packet, by serial number
        self._send_history: OrderedDict[int, tuple[float, int]] = OrderedDict()

    @property
    def last_report(self) -> ReceiverReport | None:
        reports = (path.last_report for path in self._paths.values())
        return max(reports, key=lambda report: report.loss_rate, default=None)

    @property
    def min_round_trip(self) -> float:
        return min((path.min_round_trip for path in self._paths.values()), default=math.inf)

    def get_send_rate(self, fair_rate: float, settings: SenderSettings, now: float) -> float:
        """Return bytes per second, up to `fair_rate`, this stream's part of `max_bitrate`."""
        paths = self._paths.values()
        has_timed_out = bool(paths) and all(
            now - path.last_report_time > _REPORT_TIMEOUT_SECONDS for path in paths
        )
        send_rate = min([fair_rate, *(path.send_rate for path in paths)])
        min_rate = fair_rate * min(settings.min_bitrate / settings.max_bitrate, 1)
        return max(send_rate / (2 if has_timed_out else 1), min_rate)

    def is_report_overdue(self, now: float) -> bool:
        """Whether packets have been sent whose report should have arrived, as in an outage."""
        return now - self._unreported_since > self.min_round_trip + _OVERDUE_SECONDS

    def compute_stall_seconds(self, report: ReceiverReport) -> float:
        """Return how long packets were held up between its receiver's last report and `report`."""
        path = self._paths.get(report.receiver_id)
        previous_ms = (path.last_report if path else report).stalled_ms
        stall_ms = compute_wrapped_difference(report.stalled_ms, previous_ms, TIMESTAMP_MODULUS)
        return max(stall_ms / 1000, 0)

    def count_acknowledgements(self, serial: int) -> int:
        """Return how many receivers have reported the packet `serial` as their newest."""
        return sum(path.last_report.serial == serial for path in self._paths.values())

    def estimate_loss(self, settings: SenderSettings) -> LossModel:
        """Combine the reported loss with `assumed_loss`, and add one standard error."""
        if not (report := self.last_report):
            return LossModel(settings.assumed_loss, 0, settings.max_parity)
        packet_count = report.packet_count + _PRIOR_PACKET_COUNT
        loss_rate = (
            report.loss_rate * report.packet_count + settings.assumed_loss * _PRIOR_PACKET_COUNT
        ) / packet_count
        return LossModel(
            loss_rate + math.sqrt(loss_rate / packet_count),
            report.mean_burst_length,
            settings.max_parity,
        )

    def record_sent_packet(self, serial: int, wire_size: int, now: float) -> None:
        self._total_bytes += wire_size
        self._unreported_since = min(self._unreported_since, now)
        self._send_history[serial] = now, self._total_bytes
        if len(self._send_history) > _MAX_HISTORY_LENGTH:
            self._send_history.popitem(last=False)

    def handle_report(self, report: ReceiverReport, max_rate: float, now: float) -> None:
        """Update the send rate from `report`, up to `max_rate` bytes per second."""
        if report.serial not in self._send_history:
            return
        send_time, acknowledged_bytes = self._send_history[report.serial]
        packet = _Acknowledgement(send_time, self._total_bytes - acknowledged_bytes)
        path = self._paths.pop(report.receiver_id, None) or _PathController(report)
        path.handle_report(report, packet, max_rate, now)
        self._paths = {
            receiver_id: other
            for receiver_id, other in list(self._paths.items())[-_MAX_RECEIVER_COUNT:]
            if now - other.last_report_time < _RECEIVER_TIMEOUT_SECONDS
        } | {report.receiver_id: path}
        self._unreported_since = math.inf
