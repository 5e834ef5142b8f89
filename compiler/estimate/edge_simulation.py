"""Derives a split role's lags from what its hops take, and plays a schedule through."""

from collections import deque
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from distrl.compiler.plan.edge_schedule import EDGE, Hop, order

# Of a round, for each crossing: rows differ in length, and a link in its delay.
_SPARE = 0.25
# The rounds of latency that one crossing can hide. More would cost more memory than larger micro-batches do.
_MOST_ROUNDS = 32


class Costs(NamedTuple):
    """Seconds for one micro-batch of every cloud replica. The replicas keep step, as experts make them do."""

    hops: tuple[Hop, ...]
    seconds: tuple[float, ...]  # of each hop
    latency: float = 0.0
    transfer: float = 0.0  # for which one crossing fills one direction of the link

    @property
    def loads(self) -> dict[int, float]:
        loads = dict.fromkeys((hop.worker for hop in self.hops), 0.0)
        for hop, seconds in zip(self.hops, self.seconds, strict=True):
            loads[hop.worker] += seconds
        return loads

    @property
    def link_load(self) -> float:
        return self.transfer * sum(hop.worker == EDGE for hop in self.hops[:-1])

    @property
    def period(self) -> float:
        """Of a round, once the pipeline is full."""
        return max(*self.loads.values(), self.link_load)

    def crosses_after(self, place: int) -> bool:
        return place + 1 < len(self.hops) and EDGE in (self.hops[place].worker, self.hops[place + 1].worker)


class DeadlockError(Exception):
    pass


def derive_lags(costs: Costs) -> tuple[int, ...]:
    """Follows one micro-batch along the route. A hop takes it in the first round by which it has arrived."""
    period, arrival = costs.period, 0.0
    free: dict[int, float] = {}  # when each worker, in its first round, is done with the hops so far
    lags = []
    for place, (hop, seconds) in enumerate(zip(costs.hops, costs.seconds, strict=True)):
        start = free.get(hop.worker, arrival)
        lags.append(max(0, ceil((arrival - start) / period)))
        free[hop.worker] = start + seconds
        arrival = start + lags[-1] * period + seconds
        if costs.crosses_after(place):
            arrival += min(costs.latency, _MOST_ROUNDS * period) + costs.link_load + _SPARE * period
    return tuple(lags)


def simulate(costs: Costs, lags: Sequence[int], count: int) -> float:
    """The seconds of `count` micro-batches. A send never blocks, and a receive waits, as at run time."""
    queues = {worker: deque(order(costs.hops, lags, worker, count)) for worker in costs.loads}
    free = dict.fromkeys(queues, 0.0)
    link_free = {True: 0.0, False: 0.0}  # by whether the edge sends
    arrivals = {(0, number): 0.0 for number in range(count)}
    while any(queues.values()):
        ends = [
            (max(free[worker], arrivals[queue[0]]) + costs.seconds[queue[0][0]], worker)
            for worker, queue in queues.items()
            if queue and queue[0] in arrivals
        ]
        if not ends:
            waiting = [costs.hops[queue[0][0]] for queue in queues.values() if queue]
            raise DeadlockError(f"with the lags {list(lags)}, these hops wait for each other: {waiting}")
        end, worker = min(ends)
        free[worker] = end
        place, number = queues[worker].popleft()
        if costs.crosses_after(place):
            link_free[worker == EDGE] = max(link_free[worker == EDGE], end) + costs.transfer
            end = link_free[worker == EDGE] + costs.latency
        arrivals[place + 1, number] = end
    return max(free.values())


def pipeline_seconds(costs: Costs, lags: Sequence[int], count: int) -> float:
    """As `simulate`, for any count: once a schedule is full, every further round repeats the last."""
    full = 2 * max(lags) + 8
    if count <= 2 * full:
        return simulate(costs, lags, count)
    shorter, longer = simulate(costs, lags, full), simulate(costs, lags, 2 * full)
    return longer + (count - 2 * full) * (longer - shorter) / full
