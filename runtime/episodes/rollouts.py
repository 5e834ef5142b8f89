"""The batches that one rank of a generator has under way. Whichever call waits here decodes for all of them."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count
from queue import Empty, SimpleQueue
from typing import Any

from distrl.runtime import progress
from distrl.runtime.episodes.pool import EpisodeJob, EpisodePool
from distrl.runtime.episodes.protocol import Setup, Start
from distrl.runtime.episodes.replica import Decision, Replica
from distrl.runtime.generation.protocol import Completion, Generator, Request

_POLL_SECONDS = 0.01


@dataclass(eq=False)
class Work:
    """A replica's share of a batch. With an environment, each request stands for the turns of one episode."""

    requests: list[Request]
    environment: str | None = None
    starts: list[tuple[Start, str]] = field(default_factory=list)  # each with its row's origin
    results: dict[int, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(len(request.seeds) for request in self.requests)


@dataclass
class _Weights:
    """Those that are on their way, and the batches that may start only with them."""

    are_offered: Callable[[], bool]
    take: Callable[[], None]
    waiting: list[Work] = field(default_factory=list)
    looked: float = 0.0


class Rollouts:
    generator: Generator  # given once it has started, which the environments' processes need not wait for

    def __init__(self, replica: Replica) -> None:
        self.replica, self._inbox = replica, SimpleQueue[Callable[[], None]]()
        self._pools: dict[str, EpisodePool] = {}
        self._works: dict[Hashable, Work] = {}
        self._admitted: list[Request] = []
        self._takers: dict[int, list[Any]] = {}  # by request: what takes its completions, and how many are to come
        self._ids, self._salt = count(), 0
        self._weights: _Weights | None = None

    def add_environment(self, name: str, setup: Setup, most_open: int | None) -> None:
        if self.replica.leads:
            self._pools[name] = EpisodePool(name, setup, most_open, self._inbox.put, self._submit)

    def wait_until_loaded(self) -> None:
        while not all(pool.is_loaded for pool in self._pools.values()):
            self._read_inbox(wait=True)
            progress.advance()

    def start(self, key: Hashable, make: Callable[[], Work]) -> None:
        """Unless it is under way. If weights are expected, it starts when they have come."""
        if self.replica.leads and key not in self._works:
            work = self._works[key] = make()
            if self._weights:
                self._weights.waiting.append(work)
            else:
                self._begin(work)

    def collect(self, key: Hashable) -> list[Any]:
        """On a replica's first rank, each row's completion or episode."""
        work = self._works.pop(key, Work([]))
        rows = work.rows
        self._decode_until(lambda: len(work.results) == rows)
        return [work.results[row] for row in range(rows)]

    def expect_weights(self, are_offered: Callable[[], bool], take: Callable[[], None]) -> None:
        """They are taken between two passes, as soon as they are offered."""
        self._weights = _Weights(are_offered, take)

    def await_weights(self) -> None:
        if self._weights:
            self._decode_until(lambda: self._weights is None)

    def weights_changed(self, version: int) -> None:
        """Rows that are under way keep their cache, and later ones share none of it."""
        self.generator.weights_changed(version, keep_cache=True)
        self._salt += 1

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        self.replica.close()

    def _decode_until(self, is_done: Callable[[], bool]) -> None:
        while True:
            is_busy = self.generator.busy()
            decision = self.replica.agree(self._decide(is_done, is_busy) if self.replica.leads else None)
            for request in decision.requests:
                self.generator.submit(request)
            if decision.takes_weights:
                self._take_weights()
            elif decision.is_done:
                return
            elif is_busy:
                for completion in self.generator.step():
                    self._deliver(completion)
            progress.advance()  # an environment has its own deadlines, so waiting for it is no hang

    def _decide(self, is_done: Callable[[], bool], is_busy: bool) -> Decision:
        self._read_inbox(wait=not (is_busy or self._admitted or is_done()))
        requests, self._admitted, weights, are_offered = self._admitted, [], self._weights, False
        if weights and time.monotonic() - weights.looked >= _POLL_SECONDS:
            weights.looked, are_offered = time.monotonic(), weights.are_offered()
        return Decision(requests, are_offered, is_done())

    def _read_inbox(self, wait: bool) -> None:
        with suppress(Empty):
            self._inbox.get(wait, _POLL_SECONDS)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()()

    def _take_weights(self) -> None:
        assert self._weights is not None
        weights, self._weights = self._weights, None
        weights.take()
        for work in weights.waiting:
            self._begin(work)

    def _begin(self, work: Work) -> None:
        def keep(first: int, completion: Completion) -> None:
            work.results[first + completion.index] = completion

        requests = [replace(request, cache_salt=self._salt) for request in work.requests]
        if work.environment:
            for row, (request, (start, origin)) in enumerate(zip(requests, work.starts, strict=True)):
                self._pools[work.environment].add(
                    EpisodeJob(start, origin, request, partial(work.results.__setitem__, row))
                )
            return
        for request, first in zip(requests, accumulate((len(it.seeds) for it in requests), initial=0), strict=False):
            self._submit(request, partial(keep, first))

    def _submit(self, request: Request, take: Callable[[Completion], None]) -> None:
        id = next(self._ids)
        self._takers[id] = [take, len(request.seeds)]
        self._admitted.append(replace(request, id=id))

    def _deliver(self, completion: Completion) -> None:
        if taker := self._takers.get(completion.request):
            taker[0](completion)
            taker[1] -= 1
            if not taker[1]:
                del self._takers[completion.request]
