"""The worker that reads data and draws each step's rows."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from distrl.compiler.plan.calls import Conform, Generate
from distrl.compiler.plan.conventions import models_scoring
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole
from distrl.runtime import columns
from distrl.runtime.algorithms.returned import prompts_in
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.parallel import on_cores
from distrl.runtime.data.shards import Made
from distrl.runtime.episodes.preflight import check_playable
from distrl.runtime.remote import storage_environment
from distrl.runtime.rewards.data_check import check_rows
from distrl.runtime.rewards.scorer import named_errors
from distrl.runtime.roles.reports import DataReport, RewardNeeds
from distrl.runtime.workers.environment import hub_environment
from distrl.runtime.workers.worker import Worker


class DataWorker(Worker):
    """Holds the data that stays on one pool, or all other data."""

    def __init__(self, plan: Plan, stays_on: str | None) -> None:
        self._plan, self._stays_on, self._used_nodes = plan, stays_on, False
        self._datasets = {
            name: Dataset(
                name, data, plan.models[data.model] if data.model else None, plan.experiment.seed, self._spread
            )
            for name, data in plan.data.items()
            if data.stays_on == stays_on
        }
        calls = {call.id: call for call in plan.calls}
        for name, dataset in self._datasets.items():
            for role, model in models_scoring(calls, plan.roles, name).items():
                dataset.check_scored_by(role, plan.models[model])
        played = {(it.role, it.environment, data_of(calls, it.id)) for it in plan.calls if isinstance(it, Generate)}
        for generator, place, data in sorted(played, key=str):
            if place and data in self._datasets and isinstance(environment := plan.roles[place], EnvironmentRole):
                check_playable(place, environment, plan.model_of(generator), self._datasets[data])

    def describe(self) -> dict[str, DataReport]:
        return {
            name: DataReport(rows=len(dataset), digest=dataset.digest(), notes=self._notes(name))
            for name, dataset in self._datasets.items()
        }

    def check_for(self, reward: str, data: str, needs: RewardNeeds) -> Batch:
        """Refuses rows that the reward could not grade. Gives the data's columns, and all rows for a dry run.

        Even a column's name may be content, and a Batch does not pass through the driver.
        """
        role, dataset = self._plan.roles[reward], self._datasets[data]
        assert isinstance(role, RewardRole)
        if role.rule or any(column.needs != "nothing" for column in needs.columns):
            with named_errors(reward):
                what = role.rule, role.rule and role.args, needs.columns
                dataset.check(what, partial(check_rows, role, needs.columns), reward)
        sources = [dataset.sources[name] for name in self._plan.data[data].scored_by(reward)]
        names = list(dict.fromkeys(column for source in sources for column in source.names))
        tried = [row for source in sources for row in source] if needs.dry_run else []
        origins, records = [row.origin for row in tried], [row.record for row in tried]
        return Batch({columns.ORIGIN: origins, columns.RECORD: records}, {"columns": names})

    def draw(self, data: str, positions: range | None) -> Batch:
        """Without positions, every row."""
        return self._datasets[data].whole() if positions is None else self._datasets[data].batch(positions)

    def conform(self, call: Conform, data: str, returned: object, drawn: RowSource) -> Batch:
        dataset, parts = self._datasets[data], []
        for number, prompt in enumerate(prompts_in(call, returned, len(drawn), dataset), 1):
            origin = f"prompt {number} of `{call.maker}`"
            parts.append(dataset.with_ids([prompt]) if isinstance(prompt, int) else dataset.made_up(prompt, origin))
        return Batch.concat(parts)

    def _spread(self, *work: Any) -> Iterator[Made]:
        if self._stays_on is None and "ray" in sys.modules:
            from distrl.runtime.workers import ray_data  # torchrun does without Ray

            if ray_data.spare_cores() > 1:
                self._used_nodes = True
                return ray_data.on_nodes(storage_environment() | hub_environment(), *work)
        return on_cores(*work)

    def _notes(self, data: str) -> list[str]:
        """A note may name a column, and a file's column names may be its content."""
        notes = self._datasets[data].notes
        if self._used_nodes:
            notes, self._used_nodes = ["Ray Data tokenized the rows on the cluster's nodes", *notes], False
        if not notes or self._stays_on is None:
            return notes
        print(*notes, sep="\n", flush=True)
        return [f"data `{data}`: rows were dropped, cut or changed; see site-{os.getpid()}.log on {self.host}"]
