"""Carries out a plan's `health` block."""

from distrl.runtime.errors import RunError
from distrl.runtime.executor.backend import Future, result_of
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.device_check import examine
from distrl.runtime.executor.observer import Observer
from distrl.runtime.health.stragglers import StragglerDetector
from distrl.runtime.health.timings import ComputeTiming


class SlowError(RunError):
    """Something is slow, and the spec says `on_slow = stop`."""


class HealthMonitor:
    """Without that block it does nothing."""

    def __init__(self, deployment: Deployment, observer: Observer) -> None:
        self._health, self._deployment, self._observer = deployment.plan.health, deployment, observer
        health, parts = self._health, deployment.plan.parts
        self._detectors = {name: StragglerDetector(health.tolerance) for name in parts} if health else {}
        self._requested: dict[int, dict[str, Future[list[list[ComputeTiming]]]]] = {}  # by step, and then by part
        self.reasons_to_stop: list[str] = []

    def check_devices(self) -> None:
        """Before the models take the devices' memory."""
        if self._health:
            self._observer.status("checking the devices")
            for finding in examine(self._deployment.plan, self._deployment.backend).findings:
                self._report(finding.message)

    def request_timings(self, step: int) -> None:
        """Each rank answers the driver, so ranks exchange nothing."""
        if self._health and step % self._health.every == 0:
            self._requested[step] = {name: self._deployment.on_every_rank(name, "timings") for name in self._detectors}

    def find_stragglers(self, step: int) -> None:
        for name, future in self._requested.pop(step, {}).items():
            for rank, slow in self._detectors[name].add(result_of(self._deployment.backend, future)).items():
                (place,) = (timing for timing in future.timings if timing.rank == rank)
                self._report(
                    f"`{name}` rank {rank} on {place.host} (pid {place.pid}) is slow: "
                    f"it takes {slow.slowdown:.2f} times as long for a token as {slow.than}"
                )

    def raise_if_stopping(self, outcome: str) -> None:
        if self.reasons_to_stop:
            raise SlowError("\n".join([*self.reasons_to_stop, f"`on_slow` is `stop`, so the run {outcome}"]))

    def _report(self, message: str) -> None:
        if self._health and self._health.on_slow == "stop":
            self.reasons_to_stop.append(message)
        else:
            self._observer.warn(message)
