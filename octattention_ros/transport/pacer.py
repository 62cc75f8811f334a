"""The thread that transmits the queued packets or frames of all topics, each when it is due."""

import threading

from octattention_ros.transport.sender import PacedSender


class PacerThread(threading.Thread):
    """The topics of `sender` must be sender sessions."""

    def __init__(self, sender: PacedSender) -> None:
        super().__init__(name="pacer", daemon=True)
        self._sender, self._wakeup, self._is_stopping = sender, threading.Event(), False

    def wake(self) -> None:
        """Call this after each frame is queued."""
        self._wakeup.set()

    def run(self) -> None:
        while not self._is_stopping:
            self._wakeup.clear()
            due_entry, delay_seconds = self._sender.dequeue_next()
            if due_entry:
                session, item = due_entry
                with session.observer.report_errors():
                    session.transmit(item)
            else:
                self._wakeup.wait(min(delay_seconds, 1.0))

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()
        self.join()
