"""A step whose calls have been submitted. Step 0 is the evaluation before the first."""

from dataclasses import dataclass, field
from typing import Any

from distrl.compiler.plan import calls
from distrl.runtime.data.order import Place
from distrl.runtime.executor.backend import Future
from distrl.runtime.rewards.fallbacks import Fallback
from distrl.runtime.roles.reports import TrainReport
from distrl.runtime.roles.summaries import Metrics

Results = dict[str, Future[Any]]  # by call id


@dataclass
class PendingStep:
    number: int
    last_step: int = 0  # of the run, as far as is known after this step's draws
    places: dict[str, Place] = field(default_factory=dict)  # in each data source, after those draws
    seconds: float = 0.0  # once it is done, without any evaluation
    evaluation_seconds: float | None = None
    futures: list[Future[object]] = field(default_factory=list)  # all of them
    timed: list[tuple[str, Future[object]]] = field(default_factory=list)  # by call id
    learning: set[str] = field(default_factory=set)  # under a stream, the ids of the calls that its policy works in
    summaries: list[Future[Metrics]] = field(default_factory=list)
    # With each call, its metrics' prefix and a report from each rank.
    trained: list[tuple[calls.Train, str, Future[list[TrainReport | None]]]] = field(default_factory=list)
    reported: list[tuple[str, Future[object]]] = field(default_factory=list)  # what a worker or a trainer returns
    constants: dict[str, Any] = field(default_factory=dict)
    samples: list[Future[list[dict[str, Any]]]] = field(default_factory=list)
    fallbacks: list[Future[list[Fallback]]] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.number == self.last_step
