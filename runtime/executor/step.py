"""Submits one step's calls in the plan's order. Only a refill waits: all else runs as its inputs arrive."""

import time
from itertools import groupby
from typing import Any

from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Argument, Call
from distrl.compiler.plan.formulas import inputs_in
from distrl.compiler.plan.graph import data_of, inputs_of, role_of
from distrl.compiler.plan.metric_names import MetricNames
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole, WorkerRole
from distrl.compiler.plan.schedules import at_step, schedules_of, steps_to_check
from distrl.runtime.algorithms.schedule import rate_of
from distrl.runtime.data.order import Positions
from distrl.runtime.errors import InputError
from distrl.runtime.executor.backend import DispatchMode, Future, Group
from distrl.runtime.executor.deployment import Deployment
from distrl.runtime.executor.pending import PendingStep, Results
from distrl.runtime.executor.step_log import StepLog
from distrl.runtime.executor.streams import Streams
from distrl.runtime.rewards.trainer_state import Position
from distrl.runtime.roles.reports import StepContext


class Stepper:
    def __init__(self, deployment: Deployment, done: int, last_step: int, positions: Positions) -> None:
        self.deployment, self.plan, self.last_step = deployment, deployment.plan, last_step
        self.draws = positions  # in each data source: with the step, all the state of a run
        self.by_id = {call.id: call for call in self.plan.calls}
        self.names = MetricNames(self.plan.calls)
        self.cpus, self.stays_on = deployment.cpu_workers, deployment.cpu_workers.stays_on
        self.step = PendingStep(done)
        for call in self.plan.calls:
            for schedule in schedules_of(call).values():
                later = (step for step in steps_to_check(call.guards, last_step, most=100_000) if step > done)
                if fault := schedule.fault(later, last_step):
                    raise InputError(fault)
        self.lookahead = int(self.plan.steps_overlap)  # steps that are submitted beyond the one that is awaited
        self._log = StepLog(self.plan, self.cpus, self.names, self.step)
        self._streams = Streams(deployment, positions)
        self._drawn: dict[str, int] = {}  # by call, the number of its latest batch
        self._began: float | None = None  # None while the driver logs and saves, which is no part of a step's time

    @property
    def remaining(self) -> int:
        """The steps that are yet to be submitted."""
        return self.last_step - self.step.number

    def submit_next(self) -> PendingStep:
        self._began = self._began or time.monotonic()
        number = self.step.number + 1
        self.step = PendingStep(number)
        self.step.futures += self._streams.prefetch(number, number, self.last_step)
        self._submit_all([call for call in self.plan.calls if call.runs_at(number) and not call.evaluates])
        if any(isinstance(call, calls.Filter) and call.refill for call in self.plan.calls):
            self.last_step = self.draws.last_step(number)  # refills use up `passes`, and so bring the end nearer
        self.step.last_step, self.step.places = self.last_step, dict(self.draws.places)
        return self.step

    @property
    def due_evaluation(self) -> list[Call]:
        """After the latest step, or before the first."""
        return [it for it in self.plan.calls if it.evaluates and (it.runs_at(self.step.number) or not self.remaining)]

    def evaluate(self) -> None:
        """It waits, since the figures decide whether a step is saved."""
        step, began = self.step, time.monotonic()
        for block in (list(it) for _, it in groupby(self.due_evaluation, lambda call: call.guards)):
            self._submit_all(block)
            for sync in (call for call in block if isinstance(call, calls.Sync) and call.temporary):
                step.futures += [self.deployment.on_every_rank(sync.role, "put_back"), *self.deployment.park(sync.role)]
        self.deployment.backend.wait(step.futures)
        step.evaluation_seconds, step.last_step = time.monotonic() - began, self.last_step

    def settle(self) -> None:
        """Before anything waits for the latest step without another being submitted."""
        self.step.futures += self._streams.settle()

    def wait(self, step: PendingStep) -> None:
        began, self._began = self._began or time.monotonic(), None
        self.deployment.backend.wait(step.futures)
        step.seconds += (time.monotonic() - began) * bool(step.number)

    def _submit_all(self, running: list[Call]) -> None:
        self._log = StepLog(self.plan, self.cpus, self.names, self.step)
        values: Results = {}
        for position, call in enumerate(running):
            self._start(call, values)
            self._log.add(call, values, self.last_step)
            self._park(call, running[position + 1 :])
        self._log.add_samples(values)

    def _start(self, call: Call, values: Results, refill: int = 0) -> None:
        step, last = max(1, self.step.number), max(1, self.last_step)  # schedules begin at step 1
        for schedule in schedules_of(call).values():  # refills can move the last step
            if fault := schedule.fault([step], last):
                raise InputError(fault)
        if future := self._submit(at_step(call, step, last), values, refill):
            values[call.id] = future
        if isinstance(call, calls.Score):
            self._log.scored(call, values)
        elif isinstance(call, calls.Generate) and call.environment:
            self._log.played(call, call.environment, values)

    def _submit(self, call: Call, values: Results, refill: int) -> Future[Any] | None:
        step = self.step.number
        match call:
            case calls.Draw() if call.evaluates:
                return self._on_cpu(call, self.cpus.data[self.stays_on[call.id]], "draw", call.data, None)
            case calls.Draw():
                reader = self.cpus.data[self.stays_on[call.id]]
                self._drawn[call.id] = self.draws.number_of(call.data, rows := self.draws.take(call.data))
                return self._on_cpu(call, reader, "draw", call.data, rows)
            case calls.Generate():
                return self._generate(call, values, refill)
            case calls.Score() if isinstance(self.plan.roles[call.role], EnvironmentRole):
                return self._compute(call, "score", call, values[call.samples].lazy())
            case calls.Score() if isinstance(self.plan.roles[call.role], RewardRole):
                samples, position = values[call.samples].lazy(), self._position()
                verdicts = call.verdicts and values[call.verdicts].lazy()
                return self._on_cpu(call, self.cpus.rewards[call.role], "score", call, samples, position, verdicts)
            case calls.Score():
                return self._on_role(call, "score", "placed", call, values[call.samples].lazy())
            case calls.Ask():
                return self._on_cpu(call, self.cpus.rewards[call.role], "ask", call, values[call.samples].lazy())
            case calls.GroupScore():
                return self._compute(call, "group_score", call, values[call.samples].lazy(), values[call.rewards])
            case calls.MeasureLoss():
                return self._measure_loss(call, values)
            case calls.Infer():
                return self._on_role(call, "infer", "placed", call, values[call.rows].lazy())
            case calls.Combine():
                operands = {id: values[id] for id in inputs_in(call.formula)}
                return self._compute(call, "combine", call, values[call.rows].lazy(), operands)
            case calls.Field():
                return self._compute(call, "field", call, values[call.rows].lazy())
            case calls.Function():
                return self._function(call, values, refill)
            case calls.Conform():
                return self._conform(call, values)
            case calls.Overlong():
                return self._compute(call, "overlong", call, values[call.samples].lazy())
            case calls.Filter():
                return self._filter(call, values)
            case calls.KeptRewards():
                earlier = (values[call.rows].lazy(), values[call.rewards]) if call.rows and call.rewards else ()
                return self._compute(call, "kept_rewards", values[call.samples].lazy(), *earlier)
            case calls.Advantage():
                inputs = (values[call.samples].lazy(), values[call.rewards], call.values and values[call.values])
                return self._compute(call, "advantages", call, *inputs)
            case calls.Train():
                return self._train(call, values)
            case calls.Sync():
                self.step.futures += self._streams.settle(call.role)
                if call.stream:
                    self.step.learning |= {call.id, *(it.id for it in self.plan.calls if role_of(it) == call.source)}
                for future in self._streams.sync(call, step):
                    self._track(call, future)
            case calls.Adopt():
                self._on_role(call, "adopt", "broadcast", call, step)
            case calls.Invoke():
                return self._invoke(call, values)
        return None

    def _generate(self, call: calls.Generate, values: Results, refill: int) -> Future[Any]:
        step, streams = self.step, self._streams
        if not call.ahead:  # it sees one version of the weights
            step.futures += streams.settle(call.role)
        elif refill:
            step.futures += streams.prefetch(step.number, step.number + 1, self.last_step)
        batch = self._drawn[call.prompts] if call.ahead else 0
        samples = self._on_role(
            call, "generate", "placed", call, values[call.prompts].lazy(), step.number, refill, batch
        )
        step.futures += streams.settle(call.role)
        return samples

    def _train(self, call: calls.Train, values: Results) -> Future[Any]:
        lr = rate_of(self.plan, call.role, self.step.number, self.last_step)
        inputs = {name: values[name].lazy() for name in inputs_of(call) if name != call.rows}
        return self._on_role(call, "train", "broadcast", call, values[call.rows].lazy(), inputs, lr)

    def _measure_loss(self, call: calls.MeasureLoss, values: Results) -> Future[Any]:
        inputs = {name: values[name].lazy() for name in inputs_of(call) if name not in (call.rows, call.scores)}
        rows = self.by_id[call.rows].result
        given = values[call.rows].lazy(), values[call.scores], inputs, rows is not None and rows.type == "pairs"
        return self._compute(call, "measure_loss", call, *given)

    def _filter(self, call: calls.Filter, values: Results) -> Future[Any]:
        samples = values[call.samples]
        kept = self._compute(call, "keep", call, samples, values[call.rewards], None)
        refills = 0
        drawn = [it.data for name in call.redo if isinstance(it := self.by_id[name], calls.Draw)]
        while (
            refills < call.refill and all(map(self.draws.can_refill, drawn)) and self._rows(kept) < self._rows(samples)
        ):
            refills += 1
            again = dict(values)
            for name in call.redo:
                self._start(self.by_id[name], again, refills)
                self._park(self.by_id[name], [])
            kept = self._compute(call, "keep", call, again[call.samples], again[call.rewards], kept)
        self._log.filtered(call, kept, refills)
        return kept

    def _function(self, call: calls.Function, values: Results, refill: int) -> Future[Any]:
        given = {name: values[it.call] if it.call else it.constant for name, it in call.kwargs.items()}
        results = {name: self.by_id[it.call].result for name, it in call.kwargs.items() if it.call}
        context = StepContext(
            seed=self.plan.experiment.seed,
            step=self.step.number,
            refill=refill,
            data_rows=self.draws.places[data_of(self.by_id, call.rows)].rows if call.rows else 0,
            types={name: value.type for name, value in results.items() if value},
        )
        return self._compute(call, "function", call, given, call.rows and values[call.rows].lazy(), context)

    def _conform(self, call: calls.Conform, values: Results) -> Future[Any]:
        returned, rows = values[call.returned], values[call.rows].lazy()
        if call.result and call.result.type == "prompts":
            data = data_of(self.by_id, call.rows)
            self.settle()  # this may wait for a policy that is sending, and a stream's next draw for this
            return self._on_cpu(
                call, self.cpus.data[self.plan.data[data].stays_on], "conform", call, data, returned, rows
            )
        return self._compute(call, "conform", call, returned, rows, call.rewards and values[call.rewards])

    def _invoke(self, call: calls.Invoke, values: Results) -> Future[Any]:
        def value_of(argument: Argument) -> Any:
            return values[argument.call] if argument.call else argument.constant

        role = self.plan.roles[call.role]
        assert isinstance(role, WorkerRole)
        args = [value_of(argument) for argument in call.args]
        kwargs = {name: value_of(argument) for name, argument in call.kwargs.items()}
        dispatch = role.methods[call.method].dispatch
        group = self.deployment.groups[call.role]
        return self._track(call, group.call(call.method, args, kwargs, dispatch=dispatch, label=call.id))

    def _park(self, call: Call, later: list[Call]) -> None:
        self.step.futures += self.deployment.park_after(call, later)

    def _on_role(self, call: Call, method: str, dispatch: DispatchMode, *args: object) -> Future[Any]:
        role = role_of(call) or ""
        group = self.deployment.groups[role]
        if split := self.deployment.splits.get(role):
            # The cloud is given no argument: all that it learns comes over the link.
            self._track(call, group.call("serve", dispatch="broadcast", label=call.id))
            group = split.sides["edge"]
        return self._track(call, group.call(method, args, dispatch=dispatch, label=call.id))

    def _on_cpu(self, call: Call, worker: Group, method: str, *args: object) -> Future[Any]:
        return self._track(call, worker.call(method, args, dispatch="rank_zero", label=call.id))

    def _compute(self, call: Call, method: str, *args: object) -> Future[Any]:
        return self._on_cpu(call, self.cpus.advantages[self.stays_on[call.id]], method, *args)

    def _position(self) -> Position:
        data = self.plan.experiment.training_data
        steps_per_pass = self.draws.batches_per_pass(data) if data else self.last_step
        return Position(max(1, self.step.number), max(1, self.last_step), steps_per_pass or 1)

    def _track(self, call: Call, future: Future[Any]) -> Future[Any]:
        self.step.futures.append(future)
        self.step.timed.append((call.id, future))
        return future

    def _rows(self, future: Future[Any]) -> int:
        self.settle()
        self.deployment.backend.wait([future])
        return int(future.rows())
