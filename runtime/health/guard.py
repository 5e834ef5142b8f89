"""Carries out a plan's `health` block."""

from typing import Any

from distrl.compiler.plan.experiment import Health
from distrl.runtime.errors import RunError
from distrl.runtime.executor.backend import Future
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.observer import Observer
from distrl.runtime.health.check import examine
from distrl.runtime.health.watch import Watch


class SlowError(RunError):
    """Something is slow, and the spec says `on_slow = stop`."""


class Guard:
    def __init__(self, health: Health, deployment: Deployment, observer: Observer) -> None:
        self._health, self._deployment, self._observer = health, deployment, observer
        self._watches = {name: Watch(health.tolerance) for name in deployment.plan.parts}
        self.reasons_to_stop: list[str] = []

    def check(self) -> None:
        """Before the models take the devices' memory."""
        self._observer.status("checking the devices")
        for finding in examine(self._deployment.plan, self._deployment.backend).findings:
            self._report(finding.message)

    def ask(self, step: int) -> dict[str, Future[Any]]:
        """Each rank answers the driver, so ranks exchange nothing."""
        due = step % self._health.every == 0
        return {name: self._deployment.on_every_rank(name, "laps") for name in self._watches} if due else {}

    def judge(self, answers: dict[str, Future[Any]]) -> None:
        for name, future in answers.items():
            self._deployment.backend.wait([future])
            for rank, slow in self._watches[name].add(future.get()).items():
                (place,) = (timing for timing in future.timings if timing.rank == rank)
                self._report(
                    f"`{name}` rank {rank} on {place.host} (pid {place.pid}) is slow: "
                    f"it takes {slow.slowdown:.2f} times as long for a token as {slow.than}"
                )

    def raise_if_stopping(self, outcome: str) -> None:
        if self.reasons_to_stop:
            raise SlowError("\n".join([*self.reasons_to_stop, f"`on_slow` is `stop`, so the run {outcome}"]))

    def _report(self, message: str) -> None:
        if self._health.on_slow == "stop":
            self.reasons_to_stop.append(message)
        else:
            self._observer.warn(message)
