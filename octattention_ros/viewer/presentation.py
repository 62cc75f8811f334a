"""Passes the events of a source to an output, with their metrics and the current status."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from octattention_ros.bags.records import Message
from octattention_ros.viewer.events import Event, Notice, Source, Sweep
from octattention_ros.viewer.monitor import Metrics, TopicMonitor

_NOTICE_NANOSECONDS = 3 * 10**9  # for which a notice stays in the status


class Status(NamedTuple):
    time: int
    lines: list[str]  # one for each topic
    warnings: list[str]
    stale_topics: set[str]


class Output(Protocol):
    def write_sweep(self, sweep: Sweep) -> None: ...
    def write_metrics(self, topic: str, time: int, metrics: Metrics) -> None: ...
    def write_message(self, message: Message) -> None: ...
    def write_status(self, status: Status) -> None: ...


class Presenter:
    """`report` receives each notice and each change of staleness, for the terminal."""

    def __init__(
        self, source: Source, output: Output, stale_after: float, report: Callable[[str], None]
    ) -> None:
        self._output, self._report = output, report
        self._stale_after = 0.0 if source.time_span else stale_after
        self._monitors = {
            topic: TopicMonitor(topic, self._stale_after) for topic in source.cloud_topics
        }
        self._notice: Notice | None = None
        self._stale_topics: set[str] = set()

    def present_events(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Message):
                self._output.write_message(event)
                continue
            if isinstance(event, Sweep):
                self._present_sweep(event)
            elif isinstance(event, Notice):
                if not self._notice or self._notice.text != event.text:
                    self._report(event.text)
                self._notice = event
            self._present_status(event.time)

    def _present_sweep(self, sweep: Sweep) -> None:
        if sweep.topic not in self._monitors:
            self._monitors[sweep.topic] = TopicMonitor(sweep.topic, self._stale_after)
        self._output.write_sweep(sweep)
        metrics = self._monitors[sweep.topic].add_sweep(sweep)
        self._output.write_metrics(sweep.topic, sweep.time, metrics)

    def _present_status(self, time: int) -> None:
        monitors = self._monitors.values()
        stale_topics = {monitor.topic for monitor in monitors if monitor.is_stale(time)}
        for topic in sorted(stale_topics ^ self._stale_topics):
            self._report(f"{topic} is {'stale' if topic in stale_topics else 'live again'}")
        self._stale_topics = stale_topics
        for topic in stale_topics:
            age = self._monitors[topic].compute_age(time)
            self._output.write_metrics(topic, time, Metrics(megabits_per_second=0.0, age=age))
        if self._notice and time - self._notice.time > _NOTICE_NANOSECONDS:
            self._notice = None
        lines = [monitor.describe_status(time) for monitor in monitors]
        warnings = [self._notice.text] if self._notice else []
        self._output.write_status(Status(time, lines, warnings, stale_topics))
