"""The rows of one source that a run uses, by their number. Only a count for each shard stays in memory."""

import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.wording import counted
from distrl.runtime import progress
from distrl.runtime.data.cache import SourceCache, Spread
from distrl.runtime.data.column_types import Census, as_text_in
from distrl.runtime.data.encoding import Sides
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.loading import Fate, Fitter, Mask, Numbers, Unused
from distrl.runtime.data.records import require_mapped
from distrl.runtime.data.shards import EXTENT, OpenShard, RowShard
from distrl.runtime.errors import InputError

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 2**64  # of a polynomial digest, which is the same however the rows are cut


class SourceRows:
    def __init__(self, data: Data, fitter: Fitter | None, home: Callable[[], Path], spread: Spread) -> None:
        self.data, self._fitter, began = data, fitter, time.monotonic()
        cache = SourceCache.of(data, fitter, home)
        by_file, is_new = cache.shards(fitter, spread)
        self.is_cached = cache.folders is not None
        self.names: dict[str, None] = {}  # of the columns
        self.digest = 0
        self._shards: list[RowShard] = []
        self._starts = [0]  # the number of each shard's first row
        self._fates: Counter[str] = Counter()
        self._firsts: dict[str, tuple[str, Fate]] = {}  # of each fate, with its origin
        self._longest, types = Fate(0, True), Census()
        for shards in by_file:
            mapped, names = set[str](), dict[str, None]()
            for shard in shards:
                with shard.opened() as opened:
                    summary = opened.summary
                    self._add(shard, opened)
                mapped, names = mapped | summary.mapped, names | summary.names
                types.add(summary.types)
            require_mapped(shards[0].path, data, mapped, names)
            self.names |= names
        self._mixed, self.notes = types.mixed, types.notes + self._report()
        if is_new:
            took = f"{counted(self._fates['all'], 'row')} in {time.monotonic() - began:.0f} s"
            self.notes.append(f"read {took}, and cached them in {home()}")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[FileRow]:
        for shard in self._shards:
            with shard.opened() as opened:
                progress.advance()
                yield from (self._row(opened, at) for at in self._kept(opened).tolist())

    def take(self, numbers: Sequence[int]) -> list[tuple[FileRow, Sides]]:
        """With their tokens, if a model reads them."""
        by_shard, found = defaultdict(list), {}
        for number in numbers:
            by_shard[bisect_right(self._starts, number) - 1].append(number)
        for shard, own in by_shard.items():
            with self._shards[shard].opened() as opened:
                progress.advance()
                kept = self._kept(opened)
                for number in own:
                    at = int(kept[number - self._starts[shard]])
                    found[number] = self._row(opened, at), self._fitter.cut(opened.sides(at)) if self._fitter else ()
        return [found[number] for number in numbers]

    def _row(self, opened: OpenShard, at: int) -> FileRow:
        row = opened.row(at)
        as_text_in(row.record, self._mixed)
        return row

    def _unused(self, opened: OpenShard) -> tuple[Mask, Mask]:
        none = np.zeros(len(opened.table), np.bool_)
        return self._fitter.unused(*map(opened.column, EXTENT)) if self._fitter else (none, none)

    def _kept(self, opened: OpenShard) -> Numbers:
        return np.flatnonzero(~np.logical_or(*self._unused(opened)))

    def _add(self, shard: RowShard, opened: OpenShard) -> None:
        def fate(at: int) -> Fate:
            return Fate(int(lengths[at]), bool(opened.column("whole", np.bool_)[at]))

        progress.advance()
        lengths, (overlong, untrained) = opened.column("length"), self._unused(opened)
        kept = np.flatnonzero(~(overlong | untrained))
        cut = (lengths > self.data.max_tokens) & ~overlong
        self._fates["all"] += len(lengths)
        for name, rows in (("overlong", overlong), ("untrained", untrained), ("cut", cut)):
            self._fates[name] += int(rows.sum())
            if rows.any() and name not in self._firsts:
                self._firsts[name] = opened.row(int(rows.argmax())).origin, fate(int(rows.argmax()))
        if lengths.max() > self._longest.tokens:
            self._longest = fate(int(lengths.argmax()))
        how = np.uint64(2 * self.data.max_tokens + (self.data.overlong == "truncate_left"))
        digests = (opened.column("digest", np.uint64) + how * cut)[kept]
        powers = np.cumprod(np.full(len(kept), _BASE, np.uint64))
        self.digest = (self.digest + pow(_BASE, len(self), _MODULUS) * int((digests * powers).sum())) % _MODULUS
        if len(kept):
            self._shards.append(shard)
            self._starts.append(len(self) + len(kept))

    def _report(self) -> list[str]:
        fitter, counts, firsts = self._fitter, self._fates, self._firsts
        if fitter is None:
            return []
        if counts["overlong"] and self.data.overlong == "error":
            among = counted(counts["all"], "row")
            raise InputError(fitter.too_long(*firsts["overlong"], self._longest, counts["overlong"], among))
        notes = []
        if counts["cut"]:
            notes.append(
                f"cut {counted(counts['cut'], 'row')} to {self.data.max_tokens} tokens, first {firsts['cut'][0]}"
            )
        unused: tuple[Unused, ...] = ("overlong", "untrained")
        dropped = (name for name in unused if counts[name])
        return notes + [
            f"dropped {counted(counts[it], 'row')} {fitter.why(it)}, first {firsts[it][0]}" for it in dropped
        ]
