"""Ctrl-C, SIGTERM and a closed terminal."""

import signal
import time
from types import FrameType
from typing import Self

from distrl.runtime.executor.observer import Observer

# Wrappers such as `timeout` and `make` pass on a signal that the whole process group has got already.
_ECHO_SECONDS = 0.5


class StopRequest:
    """While it is entered, a signal lets the step end and be saved. With nothing to save, or at a Ctrl-C after
    another signal, it raises KeyboardInterrupt."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.signal: int | None = None
        self.patient = False
        self._signalled = 0.0

    def __enter__(self) -> Self:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])
        self._earlier = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        again = self.signal is not None
        # Schedulers repeat SIGTERM, and follow it with SIGKILL when they mean it.
        if again and (number != signal.SIGINT or time.monotonic() - self._signalled < _ECHO_SECONDS):
            return
        self.signal, self._signalled = number, time.monotonic()
        if again or not self.patient:
            raise KeyboardInterrupt
        self.observer.status("stopping after this step; Ctrl-C now stops at once, without saving")
