"""Times compiled specs on one Ray session, whose processes stay warm from one to the next."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Self

from distrl.cli.compiling import compile_counted
from distrl.cli.running import found_devices, require_needs
from distrl.cli.sweeping.points import Result, Status
from distrl.compiler.driver import Compiled
from distrl.compiler.masking import secrets_of
from distrl.compiler.plan.experiment import Checkpoints
from distrl.compiler.plan.plan import Plan
from distrl.runtime.workers.command_line import mask_command_line

if TYPE_CHECKING:
    from distrl.runtime.executor.session import Session

_STATUSES: dict[str, Status] = {"out_of_memory": "out_of_memory", "timeout": "timeout", "hung": "timeout"}


def estimated(settings: dict[str, object], compiled: Compiled) -> Result:
    """All that the compiler says of a point."""
    plan = compiled.plan
    if plan is None or plan.estimate is None:
        errors = [each.message for each in compiled.diagnostics if each.severity == "error"]
        return Result(settings=settings, status="rejected", reason="; ".join(errors), parameters=_size(compiled.draft))
    peak = max((usage.peak.total for usage in plan.estimate.devices), default=0)
    seconds, rate = plan.estimate.step_seconds, plan.estimate.tokens_per_second
    return Result(
        settings=settings,
        status="ok",
        parameters=_size(plan),
        step_seconds=seconds,
        tokens_per_second=rate,
        peak_memory_bytes=peak,
        estimate={"step_seconds": seconds, "tokens_per_second": rate, "peak_memory_bytes": peak},
    )


class Launcher:
    """Ray starts with the first launch."""

    def __init__(self, logs: Path, address: str | None, time_limit: float | None) -> None:
        self._logs, self._address, self._time_limit = logs, address, time_limit
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def session(self) -> "Session":
        from distrl.runtime.executor.session import Session
        from distrl.runtime.files import new_ray_logs

        return self._stack.enter_context(Session(new_ray_logs(self._logs), self._address))

    def bound(self, compiled: Compiled) -> Compiled:
        """Compiled again for the cluster's own devices, if the spec leaves them to `auto`."""
        mask_command_line(secrets_of(compiled.spec))
        if compiled.plan:
            require_needs(compiled.plan)
        found = found_devices(compiled.plan, self.session) if compiled.plan else None
        return compile_counted(compiled.spec, found=found, advise=False) if found else compiled

    def measure(
        self, settings: dict[str, object], compiled: Compiled, folder: Path, steps: int | None = None
    ) -> Result:
        from distrl.runtime.errors import RunError
        from distrl.runtime.executor.faults import kind_of

        compiled = self.bound(compiled)
        expected = estimated(settings, compiled)
        if compiled.plan is None:
            return expected
        blank = replace(expected, step_seconds=None, tokens_per_second=None, peak_memory_bytes=None)
        try:
            run = self.session.run(for_timing(compiled.plan, steps), folder, time_limit=self._time_limit)
        except RunError as error:
            return replace(blank, status=_STATUSES.get(kind_of(error), "failed"), reason=str(error))
        timed = run.step_seconds[1:]
        return replace(
            blank,
            reason=None if timed else "it ran one step, and the first is not timed",
            step_seconds=median(timed) if timed else None,
            tokens_per_second=run.metrics.get("tokens", 0) / median(timed) if timed else None,
            peak_memory_bytes=run.peak_memory_bytes,
            metrics=run.metrics,
        )


def for_timing(plan: Plan, steps: int | None = None) -> Plan:
    experiment = replace(plan.experiment, checkpoint=Checkpoints(final=False), restarts=0)
    if steps := steps or experiment.steps:
        experiment = replace(experiment, steps=max(2, steps), passes=None)
    return replace(plan, experiment=experiment)


def _size(plan: Plan | None) -> int | None:
    return max((role.parameters for role in plan.model_roles.values()), default=None) if plan else None
