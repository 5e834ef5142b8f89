"""Compares each rank's own compute time with its peers' and with its own past, as a run goes on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from distrl.runtime.health.timings import ComputeTiming, total
from distrl.runtime.health.verdict import allowance, is_slow, spread

# Fewer timings say too little about the noise, so they wait for the next reading.
_FEWEST_TIMINGS = 5
# A rank's past is its first healthy readings, so that a slow decline shows too.
_FEWEST_PAST, _MOST_PAST = 3, 20
_PAST_SPREADS = 3


@dataclass(frozen=True)
class Slowness:
    slowdown: float
    than: Literal["its peers", "it did earlier"]


class StragglerDetector:
    """Of one role. A rank is named when it is slow in two readings in a row, and not again until it has recovered."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._timings: dict[int, list[ComputeTiming]] = defaultdict(list)
        self._past: dict[int, list[ComputeTiming]] = defaultdict(list)
        self._suspects: set[int] = set()
        self._named: set[int] = set()

    def add(self, timings_by_rank: Sequence[Sequence[ComputeTiming]]) -> dict[int, Slowness]:
        """Gives the ranks that are newly found slow."""
        for rank, timings in enumerate(timings_by_rank):
            self._timings[rank] += timings
        ready = {
            rank: self._timings.pop(rank)
            for rank, timings in list(self._timings.items())
            if len(timings) >= _FEWEST_TIMINGS
        }
        if not ready:
            return {}
        now = {rank: _typical_timing(timings) for rank, timings in ready.items()}
        margin = allowance([[timing.per_token for timing in timings] for timings in ready.values()])
        # Peers that wait for a slow rank go cold, and would then look slower than their past.
        slow = self._slower_than_peers(now, margin) or self._slower_than_before(now, margin)
        for rank in () if slow else now:
            self._past[rank] = [*self._past[rank], now[rank]][:_MOST_PAST]
        news = {rank: slow[rank] for rank in sorted(slow.keys() & self._suspects - self._named)}
        self._named = (self._named | news.keys()) & (slow.keys() | self._suspects)
        self._suspects = set(slow)
        return news

    def _slower_than_peers(self, now: Mapping[int, ComputeTiming], margin: float) -> dict[int, Slowness]:
        usual = _median(list(now.values()))
        slowdowns = {rank: timing.slowdown(usual) for rank, timing in now.items()}
        return {
            rank: Slowness(it, "its peers") for rank, it in slowdowns.items() if is_slow(it, self._tolerance, margin)
        }

    def _slower_than_before(self, now: Mapping[int, ComputeTiming], margin: float) -> dict[int, Slowness]:
        slow = {}
        for rank, timing in now.items():
            if len(past := self._past[rank]) >= _FEWEST_PAST:
                drift = _PAST_SPREADS * spread([earlier.per_token for earlier in past])
                if is_slow(slowdown := timing.slowdown(_median(past)), self._tolerance, margin + drift):
                    slow[rank] = Slowness(slowdown, "it did earlier")
        return slow


def _typical_timing(timings: Sequence[ComputeTiming]) -> ComputeTiming:
    """One stall is forgiven."""
    return total(sorted(timings, key=lambda timing: timing.per_token)[:-1])


def _median(timings: Sequence[ComputeTiming]) -> ComputeTiming:
    return sorted(timings, key=lambda timing: timing.per_token)[(len(timings) - 1) // 2]
