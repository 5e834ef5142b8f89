"""Which step is the best by `keep_best`. Figures are compared only as long as they mean the same."""

import math
import re
from dataclasses import replace
from pathlib import Path

from distrl.compiler.plan.calls import Call, Draw, Generate, MeasureLoss, Report
from distrl.compiler.plan.changes import changes_between
from distrl.compiler.plan.graph import ancestry, role_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.compiler.plan.runs import Merit, best_of, merit_in
from distrl.runtime.checkpoint.manifest import Checkpoint
from distrl.runtime.data.order import Place
from distrl.runtime.errors import InputError
from distrl.runtime.executor.metrics import collect_metrics
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.pending import PendingStep

# A role's keys that decide a figure, unlike its layout or its optimizer.
_DECIDING = re.compile(
    r"(\w+)\.(function\.name|rule|args|rubric|judge|model|fallback|\w+_new_tokens|top_|stop|max_turns)"
)


class Ranking:
    def __init__(self, plan: Plan, observer: Observer) -> None:
        self._plan, self._wanted, self._observer = plan, plan.experiment.checkpoint, observer
        self.unevaluated = Merit(self._wanted.best)  # what a checkpoint without a figure holds
        self._best = -math.inf

    def resume(
        self, resumed: Checkpoint, published: list[Path], places: dict[str, Place], fingerprints: dict[str, str]
    ) -> None:
        if not self._wanted.best:
            return
        best = best_of(published)
        if self._means_the_same(resumed, places, fingerprints):
            self.unevaluated = resumed.merit._replace(score=None)
            self._best = score if best and (score := merit_in(best).score) is not None else -math.inf
            return
        self.unevaluated = Merit(f"{self._wanted.best} after step {resumed.step}")
        if best:
            self._observer.warn(
                f"`{self._wanted.best}` is not measured as before, so `keep_best` compares only the steps from now on. "
                f"The best so far stays in {best}"
            )

    def enter(self, step: PendingStep) -> tuple[Merit, bool]:
        """After its evaluation. With whether it is the best of the steps so far."""
        score = self._score(step)
        if step.number == 0:
            self.unevaluated = self.unevaluated._replace(untrained=score)
            return self.unevaluated, False
        is_best = score is not None and score > self._best
        self._best = score if score is not None and is_best else self._best
        if step.is_last and (untrained := self.unevaluated.untrained) is not None and self._best <= untrained:
            self._observer.warn(f"no step has a better `{self._wanted.best}` than the model had before training")
        return self.unevaluated._replace(score=score), is_best

    def _score(self, step: PendingStep) -> float | None:
        if not (name := self._wanted.best):
            return None
        metrics = collect_metrics(step)
        if step.number == 0 and name not in metrics:  # then every block has run
            own = [key for key in metrics if key.partition("/")[0] == name.partition("/")[0]]
            raise InputError(f"`keep_best` is `{name}`, and the evaluation gives only `{'`, `'.join(own)}`")
        value = metrics.get(name)
        return (
            (-value if self._wanted.best_is_lowest else value) if value is not None and math.isfinite(value) else None
        )

    def _means_the_same(self, resumed: Checkpoint, places: dict[str, Place], fingerprints: dict[str, str]) -> bool:
        plan, calls = self._plan, _measuring(self._plan)
        if resumed.plan.experiment.checkpoint.best != self._wanted.best or _measuring(resumed.plan) != calls:
            return False
        roles = {role_of(it) for it in calls} | {it.environment for it in calls if isinstance(it, Generate)}
        changed = {found[1] for change in changes_between(resumed.plan, plan) if (found := _DECIDING.match(change))}
        symbols = [it.function for name, it in plan.roles.items() if name in roles and isinstance(it, RewardRole)]
        symbols += [term.function for call in calls if isinstance(call, MeasureLoss) for term in call.loss]
        files = [Path(symbol.file).name for symbol in symbols if symbol]
        return (
            roles.isdisjoint(changed)
            and all(resumed.fingerprints.get(file) == fingerprints.get(file) for file in files)
            and all(resumed.data[it.data].digest == places[it.data].digest for it in calls if isinstance(it, Draw))
        )


def _measuring(plan: Plan) -> list[Call]:
    """The calls that the metric comes from, whenever they run."""
    name = str(plan.experiment.checkpoint.best).partition("/")[0]
    reports = [it.id for it in plan.calls if isinstance(it, Report) and it.evaluates and it.name == name]
    return [replace(it, result=None, guards=()) for it in ancestry({it.id: it for it in plan.calls}, reports)]
