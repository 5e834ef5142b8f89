"""The workers that take no device: one for the data, one for each reward, and one for the advantages.

A process takes its calls in order. So each worker has its own where calls could overlap: then rewards score at once,
and the next draw does not stand behind them. Where each call needs the one before, they share one, which spares the
time and memory of importing torch. Data that `stays_on` a pool has such workers on that pool.
"""

from typing import Any

from distrl.compiler.plan.calls import (
    Call,
    Combine,
    Conform,
    Draw,
    Field,
    Filter,
    Function,
    GroupScore,
    MeasureLoss,
    Report,
    Score,
    Sync,
)
from distrl.compiler.plan.conventions import rewards_reading
from distrl.compiler.plan.graph import ancestry, inputs_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.residency import homes_of_calls
from distrl.compiler.plan.roles import RewardRole, Symbol
from distrl.runtime.executor.backend import Backend, Confinement, CpuProcess, Future, Group, WorkerSpec, result_of
from distrl.runtime.roles.reports import DataReport

_DATA = "distrl.runtime.roles.data:DataWorker"
_REWARD = "distrl.runtime.roles.reward:RewardWorker"
_ADVANTAGES = "distrl.runtime.roles.advantages:AdvantageWorker"


class CpuWorkers:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self._plan, self._backend = plan, backend
        self._calls = {call.id: call for call in plan.calls}
        self.stays_on = homes_of_calls(plan.calls, {name: data.stays_on for name, data in plan.data.items()})
        self.data_files = [path for data in plan.data.values() for path in data.paths]
        self.data: dict[str | None, Group] = {}  # by the pool that the rows stay on
        self.advantages: dict[str | None, Group] = {}  # likewise
        self.rewards: dict[str, Group] = {}  # by role
        rewards = {name: role for name, role in plan.roles.items() if isinstance(role, RewardRole)}
        self._reward_processes = {
            name: CpuProcess(role.stays_on, "reward", number) for number, (name, role) in enumerate(rewards.items())
        }
        self._groups: list[Group] = []
        self._apart = self._can_overlap()

    def start(self) -> dict[str, DataReport]:
        """Reads the data and tries the rewards on it, since their faults should show before any model is loaded."""
        plan = self._plan
        for pool in dict.fromkeys(data.stays_on for data in plan.data.values()):
            self.data[pool] = self._start(
                _named("data", pool), CpuProcess(pool, "data"), _DATA, plan=plan, stays_on=pool
            )
        for role, process in self._reward_processes.items():
            self.rewards[role] = self._start(role, process, _REWARD, plan=plan, name=role)
        reports: list[Future[dict[str, DataReport]]] = [_call(group, "describe") for group in self.data.values()]
        needs = {role: _call(group, "needs") for role, group in self.rewards.items()}
        checks = list(needs.values())
        for name, data in plan.data.items():
            for role in rewards_reading(self._calls, plan.roles, name):
                checked = _call(self.data[data.stays_on], "check_for", role, name, needs[role])
                checks.append(_call(self.rewards[role], "prepare", name, checked))
        # Nothing waits for it before the first step.
        for pool in dict.fromkeys(self.stays_on[call.id] for call in plan.calls if self._has_numbers(call)):
            name = _named("advantage worker", pool)
            process, functions = CpuProcess(pool, "advantages"), self.functions_on(pool)
            self.advantages[pool] = self._start(name, process, _ADVANTAGES, functions=functions)
        self._backend.wait(checks)
        return {name: it for report in reports for name, it in result_of(self._backend, report).items()}

    def beside_reward(self, role: str, worker: str) -> Group:
        """Starts a helper in a reward's process."""
        return self._start(f"{role}.state", self._reward_processes[role], worker, group=role)

    def functions_on(self, pool: str | None) -> list[Symbol]:
        return [it.function for it in self._plan.calls if isinstance(it, Function) and self.stays_on[it.id] == pool]

    def beside_functions(self, pool: str | None, worker: str) -> Group:
        """Starts a helper in the process that calls the user's steps."""
        name = _named("advantage worker", pool)
        return self._start(f"{name}.state", CpuProcess(pool, "advantages"), worker, group=name)

    def close(self) -> None:
        for group in reversed(self._groups):
            group.close()

    def _start(self, title: str, process: CpuProcess, worker: str, /, **kwargs: object) -> Group:
        confinement = Confinement(files=self.data_files) if process.near else None
        process = process if self._apart else CpuProcess(process.near, "data")
        self._groups.append(self._backend.on_cpu(title, process, WorkerSpec(worker, kwargs, confinement)))
        return self._groups[-1]

    def _can_overlap(self) -> bool:
        """Whether a draw or a reward could stand behind a call that it does not need."""
        if self._plan.steps_overlap:
            return True
        earlier: set[str] = set()
        for call in (call for call in self._plan.calls if not call.evaluates):
            if (
                isinstance(call, Sync) and self._plan.model_roles[call.role].generation
            ):  # later samples wait for the update, and so for its rewards
                earlier.clear()
            is_ours = isinstance(call, Draw) or (isinstance(call, Score) and call.role in self._reward_processes)
            if is_ours and earlier.difference(it.id for it in ancestry(self._calls, [call.id])):
                return True
            if self._has_numbers(call):
                earlier.add(call.id)
        return False

    def _has_numbers(self, call: Call) -> bool:
        """Whether the advantage worker computes the call, or summarises it for the log."""
        if isinstance(call, Report):
            sources = (self._calls[source].result for source in inputs_of(call))
            return any(result and result.type != "metrics" for result in sources)
        if isinstance(call, Combine | Field | Filter | Function | Conform | GroupScore | MeasureLoss):
            return True
        return call.result is not None and call.result.type in ("samples", "rewards", "advantages")


def _call(group: Group, method: str, *args: object) -> Future[Any]:
    return group.call(method, args, dispatch="rank_zero")


def _named(worker: str, pool: str | None) -> str:
    return f"{worker} on {pool}" if pool else worker
