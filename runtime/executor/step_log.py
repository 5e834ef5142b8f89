"""Asks for what is logged of one step's calls. Rows are reduced where they are, and never reach the driver."""

from collections.abc import Callable
from typing import Any

from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Argument, Call
from distrl.compiler.plan.graph import data_of, sampling_of, trained_on
from distrl.compiler.plan.metric_names import MetricNames
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.compiler.plan.schedules import logged_numbers
from distrl.runtime.executor.cpu_workers import CpuWorkers
from distrl.runtime.executor.pending import PendingStep, Results
from distrl.runtime.roles import sample_log, summaries


class StepLog:
    def __init__(self, plan: Plan, cpus: CpuWorkers, names: MetricNames, step: PendingStep) -> None:
        self._plan, self._cpus, self._names, self._step = plan, cpus, names, step
        self._by_id = {call.id: call for call in plan.calls}
        self._scorings: list[tuple[calls.Score, object, object]] = []  # with the samples and their rewards

    def add(self, call: Call, values: Results, last_step: int) -> None:
        def summarize(summary: Callable[..., Any], name: str, *ids: str) -> None:
            self._step.summaries.append(self._summary(call, summary, name, *(values[id].lazy() for id in ids)))

        def by_source(name: str, id: str) -> None:
            result = self._by_id[id].result
            if result is None or result.lineage is None:
                return
            from_column = call.evaluates and not self._cpus.stays_on[id]  # a column's values are content
            if from_column or self._plan.data[data_of(self._by_id, result.lineage)].sources:
                given = values[id].lazy(), values[result.lineage].lazy(), from_column
                self._step.summaries.append(self._summary(call, summaries.by_source, name, *given))

        step, prefixes = self._step, self._names.prefixes.get(call.id, [])
        for name in self._names.means[call.id]:
            if not self._cpus.stays_on[call.id]:
                summarize(summaries.of_rewards, name, call.id)
            elif (
                call.result and call.result.type == "rewards"
            ):  # an extreme is one row's value, and a column is content
                summarize(summaries.mean_of, f"{name}/mean", call.id)
            if call.result and call.result.type == "rewards":
                by_source(name, call.id)
        for name, number in logged_numbers(call, max(1, step.number), max(1, last_step)).items():
            step.constants[f"{self._own_name(call)}/{name}"] = number
        match call:
            case calls.Generate():
                for prefix in prefixes:
                    summarize(summaries.of_samples, prefix, call.id)
                if call.environment:
                    self._add_episodes(call, call.environment, values)
            case calls.Score() if isinstance(role := self._plan.roles[call.role], RewardRole):
                if role.fallback is not None:
                    asked = self._cpus.rewards[call.role].call("fallbacks", dispatch="rank_zero", label=call.id)
                    step.futures.append(asked)
                    step.fallbacks.append(asked)
                for prefix in prefixes:
                    summarize(summaries.of_reward_parts, prefix, call.id)
            case calls.Train():
                step.trained.append((call, prefixes[0], values[call.id]))
                if advantages := self._advantages_of(call):
                    summarize(summaries.of_signal, prefixes[0], call.rows, *advantages)
            case calls.Report(value=Argument(call=None) as value):
                step.constants[call.name] = (
                    value.schedule.at(max(1, step.number), max(1, last_step)) if value.schedule else value.constant
                )
            case calls.Report(value=Argument(call=str(source))):
                result = self._by_id[source].result
                if result and result.type == "metrics":
                    step.reported.append((call.name, values[source]))
                else:
                    summarize(summaries.mean_of, call.name, source)
                    by_source(call.name, source)

    def filtered(self, call: calls.Filter, kept: Any, refills: int) -> None:
        for name in self._names.prefixes[call.id]:
            sides = 2 if call.keep == "pairs" else 1
            self._step.summaries.append(self._summary(call, summaries.of_filter, name, kept.lazy(), sides, refills))

    def scored(self, call: calls.Score, values: Results) -> None:
        """Also for a refill."""
        if self._plan.experiment.log.samples != 0 and not self._cpus.stays_on[call.id]:
            self._scorings.append((call, values[call.samples].lazy(), values[call.id].lazy()))

    def played(self, call: calls.Generate, environment: str, values: Results) -> None:
        """Also for a refill."""
        given = environment, values[call.id].lazy(), bool(self._cpus.stays_on[call.id])
        self._step.fallbacks.append(self._summary(call, summaries.faults_of, *given))

    def add_samples(self, values: Results) -> None:
        """After the step's last call, when the advantages are known."""
        count, seen = self._plan.experiment.log.samples, set()
        for call, samples, rewards in self._scorings:
            if call.id in seen and count is not None:
                continue
            seen.add(call.id)
            sampling = sampling_of(self._by_id, call.samples)
            assert sampling is not None
            labels = {"role": self._names.prefixes[call.id][0], "data": data_of(self._by_id, call.samples)}
            labels["sampler"] = sampling.id
            trained = self._trained_from(self._unfiltered(call.samples), values)
            shown = (labels, samples, rewards, trained, sampling.n, count)
            self._step.samples.append(self._summary(call, sample_log.shown_samples, *shown))

    def _add_episodes(self, call: calls.Generate, environment: str, values: Results) -> None:
        episodes, step = values[call.id].lazy(), self._step
        is_training = call.id in trained_on(self._by_id)
        for prefix in [environment] if is_training else self._names.prefixes[call.id]:
            step.summaries.append(self._summary(call, summaries.of_episodes, prefix, episodes, is_training))

    def _trained_from(self, source: str, values: Results) -> tuple[object, object] | None:
        """The rows that a policy was trained on, of those that this call made, and their advantages."""
        for call, _, _ in self._step.trained:
            is_ours = self._plan.roles[call.role].kind == "policy" and self._unfiltered(call.rows) == source
            if is_ours and (advantages := self._advantages_of(call)):
                return values[call.rows].lazy(), values[advantages[0]].lazy()
        return None

    def _unfiltered(self, rows: str) -> str:
        while isinstance(call := self._by_id[rows], calls.Filter):
            rows = call.samples
        return rows

    def _advantages_of(self, call: calls.Train) -> list[str]:
        inputs = dict.fromkeys(id for term in call.loss if term.kind != "value_loss" for id in term.inputs.values())
        return [id for id in inputs if (value := self._by_id[id].result) and value.type == "advantages"]

    def _own_name(self, call: Call) -> str:
        names = [*self._names.prefixes.get(call.id, ()), *(call.result.names if call.result else ())]
        return names[0] if names else call.id

    def _summary(self, call: Call, summary: Callable[..., Any], *args: object) -> Any:
        worker = self._cpus.advantages[self._cpus.stays_on[call.id]]
        future = worker.call("summarize", (summary, *args), dispatch="rank_zero", label=f"log {call.id}")
        self._step.futures.append(future)
        return future
