"""Times the parts of a call for `--trace`. In a call that is not traced, a span does nothing."""

import gzip
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from distrl.runtime.workers.trace import Detail, Span


@dataclass
class Recorded:
    """Filled when the call has ended."""

    spans: list[Span] = field(default_factory=list)
    profile: bytes | None = None


class _Recording:
    """On a GPU a mark is an event, which has the time at which the device got there, and makes nothing wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.marks: list[tuple[str, Any, Any]] = []
        self._first = self.mark()
        if self._on_gpu:
            self._first.synchronize()  # ties the device's clock to the host's
        self._began = time.time()

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.time()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def spans(self) -> list[Span]:
        if self._on_gpu:
            torch.cuda.synchronize()
        return [Span(name, self._time_of(start), self._time_of(end)) for name, start, end in self.marks]

    def _time_of(self, mark: Any) -> float:
        return float(self._began + self._first.elapsed_time(mark) / 1000 if self._on_gpu else mark)


_recording: _Recording | None = None
_profiling = False


def is_recording() -> bool:
    return _recording is not None


@contextmanager
def span(name: str, joins: bool = False) -> Iterator[None]:
    """Also a decorator. With `joins`, those that follow each other become one: a call may decode thousands of times."""
    if (own := _recording) is None:
        yield
        return
    start = own.marks.pop()[1] if joins and own.marks and own.marks[-1][0] == name else own.mark()
    with ExitStack() as stack:
        if _profiling:
            stack.enter_context(torch.profiler.record_function(name))
        yield
    own.marks.append((name, start, own.mark()))


@contextmanager
def recording(detail: Detail | None, device: torch.device) -> Iterator[Recorded]:
    """Around one call."""
    global _recording, _profiling
    recorded = Recorded()
    if detail is None:
        yield recorded
        return
    with ExitStack() as stack:
        profiler = stack.enter_context(_profiler(device)) if detail == "profile" else None
        _recording, _profiling = (own := _Recording(device)), profiler is not None
        try:
            yield recorded
        finally:
            _recording, _profiling = None, False
        recorded.spans = own.spans()
    if profiler is not None:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "profile.json")))
            recorded.profile = gzip.compress(file.read_bytes(), compresslevel=1)


def _profiler(device: torch.device) -> torch.profiler.profile:
    kinds = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU])
