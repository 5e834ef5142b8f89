"""The worker of one reward role. Its function runs in child processes."""

import os
from dataclasses import replace
from typing import Any

from distrl.compiler.plan.calls import Score
from distrl.compiler.plan.graph import data_of, trained_on
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import columns
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.rewards.fallbacks import Fallback
from distrl.runtime.rewards.scorer import Scorer
from distrl.runtime.rewards.trainer_state import Position
from distrl.runtime.roles.functions import with_local_function
from distrl.runtime.roles.reports import RewardNeeds
from distrl.runtime.roles.summaries import fetch_present
from distrl.runtime.workers.worker import Worker


class RewardWorker(Worker):
    def __init__(self, plan: Plan, name: str) -> None:
        role = plan.roles[name]
        assert isinstance(role, RewardRole)
        self._name, self._stays_on = name, role.stays_on
        self._calls = {call.id: call for call in plan.calls}
        scorings = {call.id for call in plan.calls if isinstance(call, Score) and call.role == name}
        # A validation must not change the state from which the same role scores training's samples.
        self._lasting = (scorings & trained_on(self._calls)) or scorings
        self._columns_of: dict[str, list[str]] = {}
        self._scorer = Scorer(name, with_local_function(role))

    def needs(self) -> RewardNeeds:
        convention = self._scorer.convention
        return RewardNeeds(columns=tuple(convention.columns), dry_run=convention.dry_run)

    def prepare(self, data: str, checked: Batch) -> None:
        """Before the first step, with the result of `DataWorker.check_for` for each data that it scores."""
        self._columns_of[data] = checked.meta["columns"]
        self._scorer.dry_run(checked)

    def score(self, call: Score, samples: RowSource, position: Position) -> Batch:
        all_columns = self._columns_of[data_of(self._calls, call.samples)]
        rows = fetch_present(samples, *self._scorer.reads, columns.MESSAGES, columns.EPISODE)
        return self._scorer.score(rows, position, all_columns, call.id in self._lasting)

    def fallbacks(self) -> list[Fallback]:
        """A traceback may quote data, so on a site it stays there."""
        fallbacks = self._scorer.take_fallbacks()
        if self._stays_on is None:
            return fallbacks
        for each in fallbacks:
            print(f"reward `{self._name}` {each.failure} on {each.origin}\n{each.detail}", flush=True)
        return [replace(each, detail=f"See site-{os.getpid()}.log on {self.host}") for each in fallbacks]

    def state_dict(self) -> dict[str, Any]:
        return self._scorer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scorer.load_state_dict(state)

    def close(self) -> None:
        self._scorer.close()
