"""Writes calls as a timeline that ui.perfetto.dev opens."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

# What a call records beyond its own time: its spans, or those and torch's profile.
Detail = Literal["spans", "profile"]


class Span(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Timing:
    group: str
    label: str
    rank: int
    host: str
    pid: int
    start: float  # seconds since the epoch, by that host's clock
    end: float
    spans: Sequence[Span] = ()
    profile: bytes | None = field(default=None, repr=False)  # a gzipped Chrome trace


class Trace:
    """One track for each rank of each group. The format needs no closing bracket, so a killed run's file opens too."""

    def __init__(self, path: Path | str) -> None:
        self._file = Path(path).open("w", encoding="utf-8")  # noqa: SIM115
        self._file.write("[")
        self._separator = "\n"
        self._groups: dict[str, int] = {}
        self._tracks: dict[tuple[str, int], int] = {}

    def add(self, timings: Iterable[Timing], **details: Any) -> None:
        for timing in timings:
            for name, *times in [(timing.label, timing.start, timing.end), *timing.spans]:
                # Perfetto drops a span that sticks out of its call, as a GPU's drifting clock could make it.
                start, end = (round(min(max(it, timing.start), timing.end) * 1e6) for it in times)
                self._write(ph="X", name=name, ts=start, dur=end - start, args=details, **self._track(timing))
        self._file.flush()

    def close(self) -> None:
        if not self._file.closed:
            self._file.write("\n]\n")
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _track(self, timing: Timing) -> dict[str, int]:
        if timing.group not in self._groups:
            self._groups[timing.group] = len(self._groups) + 1
            self._write(ph="M", name="process_name", pid=len(self._groups), args={"name": timing.group})
        process, key = self._groups[timing.group], (timing.group, timing.rank)
        if key not in self._tracks:
            self._tracks[key] = 1000 + len(self._tracks)  # Perfetto wants them unique, and apart from the pids
            name = f"rank {timing.rank} on {timing.host}"
            self._write(ph="M", name="thread_name", pid=process, tid=self._tracks[key], args={"name": name})
        return {"pid": process, "tid": self._tracks[key]}

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"
