"""The driver's part of `stream = true`: it starts batches ahead of their steps, and lets weights overtake them."""

from distrl.compiler.plan.calls import Draw, Generate, Sync
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.schedules import at_step
from distrl.runtime.data.order import Positions
from distrl.runtime.executor.backend import Future
from distrl.runtime.executor.deployment import Deployment


class Streams:
    """No draw counts before its own step, so a checkpoint knows nothing of the batches under way."""

    def __init__(self, deployment: Deployment, positions: Positions) -> None:
        self._deployment, self._plan, self._positions = deployment, deployment.plan, positions
        draws = {call.id: call for call in self._plan.calls if isinstance(call, Draw)}
        self._streamed = [(it, draws[it.prompts]) for it in self._plan.calls if isinstance(it, Generate) and it.ahead]
        self._started: dict[str, int] = {}  # by call, the position after its latest batch
        self._expecting: set[str] = set()  # generators

    def prefetch(self, step: int, first: int, last_step: int) -> list[Future[object]]:
        """In `step`, for the steps from `first`, which have yet to draw."""
        futures = []
        for call, draw in self._streamed:
            ahead = Positions(self._plan, self._positions.places)
            for later in filter(draw.runs_at, range(first, min(step + call.ahead, last_step) + 1)):
                rows = ahead.take(draw.data)
                if rows and call.runs_at(later) and rows.start >= self._started.get(call.id, 0):
                    self._started[call.id] = rows.stop
                    reader = self._deployment.cpu_workers.data[self._plan.data[draw.data].stays_on]
                    prompts = reader.call("draw", (draw.data, rows), dispatch="rank_zero", label=draw.id)
                    given = at_step(call, later, last_step), prompts.lazy(), later, ahead.number_of(draw.data, rows)
                    futures += [prompts, self._deployment.on_every_rank(call.role, "prefetch", *given)]
        return futures

    def sync(self, call: Sync, step: int) -> list[Future[object]]:
        """A generator with devices of its own goes on to its next call, and takes the weights while it is in that."""
        if not call.stream or shares_devices(self._plan, call.role):
            return self._deployment.sync(call, step)
        self._expecting.add(call.role)
        sent = self._deployment.on_every_rank(call.source, "send", call.role, step, label=call.id)
        return [sent, self._deployment.on_every_rank(call.role, "expect_weights", call, step, label=call.id)]

    def settle(self, generator: str | None = None) -> list[Future[object]]:
        """Keeps it, or all, decoding until the weights have come. Until this is asked, their sender may be stuck."""
        due = sorted(self._expecting if generator is None else self._expecting & {generator})
        self._expecting.difference_update(due)
        return [self._deployment.on_every_rank(name, "await_weights", label=f"{name}.decode") for name in due]
