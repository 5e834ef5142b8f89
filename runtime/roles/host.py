"""The work that needs no device: reading data, reward functions, advantages and summaries."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from distrl.compiler.plan.calls import Advantage, Combine, Draw, Overlong, Score, Train
from distrl.compiler.plan.conventions import models_scoring, rewards_reading
from distrl.compiler.plan.graph import ancestry
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import columns
from distrl.runtime.algorithms import rewards as arithmetic
from distrl.runtime.algorithms.advantages import compute_advantages
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.rewards.data_check import check_rows
from distrl.runtime.rewards.fallbacks import Fallback
from distrl.runtime.rewards.scorer import Scorer, named_errors
from distrl.runtime.rewards.trainer_state import Position
from distrl.runtime.roles.functions import with_local_function
from distrl.runtime.roles.reports import DataReport
from distrl.runtime.workers.worker import Worker


class HostWorker(Worker):
    """One process on the nodes of the pool that its data stays on, or beside the driver for all other data."""

    def __init__(self, plan: Plan, stays_on: str | None) -> None:
        super().__init__()
        self.plan, self.stays_on = plan, stays_on
        self.calls = {call.id: call for call in plan.calls}
        self.datasets = {
            name: Dataset(name, data, plan.models[data.model] if data.model else None, plan.experiment.seed)
            for name, data in plan.data.items()
            if data.stays_on == stays_on
        }
        self.scorers = {
            name: Scorer(name, with_local_function(role))
            for name, role in plan.roles.items()
            if isinstance(role, RewardRole) and role.stays_on == stays_on
        }
        self.columns_of: dict[str, list[str]] = {}
        for data, dataset in self.datasets.items():
            self._check(data, dataset)

    def describe_data(self) -> dict[str, DataReport]:
        return {
            name: DataReport(
                rows=len(dataset),
                batches_per_pass=dataset.batches_per_pass,
                digest=dataset.digest(),
                notes=self._notes(name),
            )
            for name, dataset in self.datasets.items()
        }

    def draw(self, data: str, positions: int | range) -> Batch:
        return self.datasets[data].batch(positions)

    def score(self, role: str, samples: RowSource, step: int, last_step: int, call_id: str) -> Batch:
        scorer = self.scorers[role]
        drawn = [call.data for call in ancestry(self.calls, [call_id]) if isinstance(call, Draw)]
        all_columns = [column for data in drawn for column in self.columns_of.get(data, ())]
        position = Position(step, last_step, self._steps_per_pass() or last_step)
        return scorer.score(samples.fetch(columns=scorer.reads), position, all_columns, self._lasts(role, call_id))

    def fallbacks(self, role: str) -> list[Fallback]:
        """A traceback may quote data, so on a site it stays there."""
        fallbacks = self.scorers[role].take_fallbacks()
        if not fallbacks or self.stays_on is None:
            return fallbacks
        for each in fallbacks:
            print(f"reward `{role}` {each.failure} on {each.origin}\n{each.detail}", flush=True)
        return [replace(each, detail=f"See site-{os.getpid()}.log on {self.host}") for each in fallbacks]

    def state_dict(self) -> dict[str, Any]:
        return {role: state for role, scorer in self.scorers.items() if (state := scorer.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for role, scorer in self.scorers.items():
            scorer.load_state_dict(state.get(role, {}))

    def combine(self, call: Combine, rows: RowSource, terms: list[Batch]) -> Batch:
        weights = [weight for weight, _ in call.terms]
        return arithmetic.combine(len(rows), list(zip(weights, terms, strict=True)), call.constant)

    def overlong(self, call: Overlong, samples: RowSource) -> Batch:
        return arithmetic.overlong(samples.fetch(columns=[columns.TRAINED]), call.limit, call.buffer)

    def advantages(self, call: Advantage, samples: RowSource, rewards: Batch, values: Batch | None) -> Batch:
        sizes = samples.fetch(columns=[columns.TRAINED, columns.GROUP])
        return compute_advantages(with_local_function(call), sizes, rewards, values)

    def keep_informative(self, samples: Batch, rewards: Batch, earlier: Batch | None) -> Batch:
        """Adds to the samples kept so far, up to one batch's worth. Their rewards travel with them."""
        fresh = samples.join(_reward_columns(rewards)).index(arithmetic.informative_rows(samples, rewards))
        if earlier is not None and len(earlier):
            first_group = earlier[columns.GROUP].max() + 1
            fresh = Batch.concat([earlier, fresh.with_columns({columns.GROUP: fresh[columns.GROUP] + first_group})])
        return fresh.index(torch.arange(min(len(fresh), len(samples))))

    def kept_rewards(self, kept: RowSource) -> Batch:
        return kept.fetch(columns=[name for name in _REWARD_COLUMNS if name in kept.columns])

    def summarize(self, summary: Callable[..., Any], *args: Any) -> Any:
        """Reduces rows to a few numbers here, so that the rows never reach the driver."""
        return summary(*args)

    def close(self) -> None:
        for scorer in self.scorers.values():
            scorer.close()

    def _check(self, data: str, dataset: Dataset) -> None:
        for name, role in rewards_reading(self.calls, self.plan.roles, data).items():
            self.columns_of[data] = list(dict.fromkeys(column for row in dataset.rows for column in row.record))
            if name in self.scorers:
                self.scorers[name].check(dataset.rows)
            else:  # it runs where other data stays
                with named_errors(name):
                    check_rows(role, (), dataset.rows)
        for model in models_scoring(self.calls, self.plan.roles, data):
            dataset.check_scored_by(self.plan.models[model])

    def _steps_per_pass(self) -> float | None:
        data = self.plan.experiment.training_data
        if data not in self.datasets:
            return None
        rows = len(self.datasets[data])
        return rows / (self.plan.data[data].batch or rows)

    def _lasts(self, role: str, call_id: str) -> bool:
        """A validation must not change the state from which the same role scores training's samples."""
        trained = ancestry(self.calls, [call.id for call in self.plan.calls if isinstance(call, Train)])
        scorings = [call.id for call in trained if isinstance(call, Score) and call.role == role]
        return call_id in scorings or not scorings

    def _notes(self, data: str) -> list[str]:
        """A note may name a column, and a file's column names may be its content."""
        notes = self.datasets[data].notes
        if not notes or self.stays_on is None:
            return notes
        print(*notes, sep="\n", flush=True)
        return [f"data `{data}`: rows were dropped, cut or changed; see site-{os.getpid()}.log on {self.host}"]


_REWARD_COLUMNS = (columns.REWARD, columns.TOKEN_REWARDS, columns.UNSCORED)


def _reward_columns(rewards: Batch) -> Batch:
    """The same columns for every refill, though only some may have unscored rows."""
    scored = {} if columns.UNSCORED in rewards else {columns.UNSCORED: torch.zeros(len(rewards), dtype=torch.bool)}
    return rewards.select(name for name in _REWARD_COLUMNS if name in rewards).with_columns(scored)
