"""One role's choices, each with its time and memory, worked out only as far as the search asks."""

from collections.abc import Iterable, Set
from functools import cached_property
from heapq import heapify, heappop, heapreplace
from math import inf
from operator import le
from typing import NamedTuple

from distrl.compiler.estimate.call_time import role_seconds
from distrl.compiler.estimate.footprint import footprint_of
from distrl.compiler.estimate.stages import edge_stages, leading_stages
from distrl.compiler.estimate.workload import Job
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.search.options import Changes, budgets, changed, joined, pass_options, state_options


class Candidate(NamedTuple):
    layout: ModelRole
    changes: Changes
    seconds: float
    # On the fullest device of its own pool, then of its edge if it has one.
    resting: tuple[int, ...]
    awake: tuple[int, ...]
    peak: tuple[int, ...]

    @property
    def role(self) -> ModelRole:
        return changed(self.layout, self.changes)


class _Trial(NamedTuple):
    """The bytes are by stage, with the edge last."""

    changes: Changes
    seconds: float
    resting: list[int]
    awake: list[int]
    state: list[int]
    passing: list[int]  # what a call adds


def unbeaten(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Those that no other beats in time and memory together, the fastest first. Of equals, the first stays."""
    kept: list[Candidate] = []
    sizes: list[tuple[int, ...]] = []
    for candidate in sorted(candidates, key=lambda each: each.seconds):
        size = candidate.resting + candidate.peak + candidate.awake
        if not any(all(map(le, other, size)) for other in reversed(sizes)):
            kept.append(candidate)
            sizes.append(size)
    return kept


class Choices:
    """A role's layouts wait in order of a bound on their time. Opening one tries all its other keys."""

    def __init__(self, job: Job, layouts: list[ModelRole], keys: Set[str]) -> None:
        self.job, self.layouts, self.keys = job, layouts, keys
        self.opened: list[list[Candidate]] = []  # by layout

    @cached_property
    def _waiting(self) -> list[tuple[float, int, bool]]:
        """A heap of each layout's bound, its index, and whether that is the tight bound."""
        if len(self.layouts) == 1:
            return [(0.0, 0, True)]
        loose: dict[tuple[int, ...], float] = {}
        waiting = []
        for index, role in enumerate(self.layouts):
            sizes = role.parallel
            family = sizes.tp, sizes.pp, sizes.cp, sizes.ep, sizes.expert_tp
            if family not in loose:
                loose[family] = self._loose_bound(role)
            waiting.append((loose[family], index, False))
        heapify(waiting)
        return waiting

    def next_bound(self) -> float:
        """No layout that is still closed can be faster than this."""
        waiting = self._waiting
        while waiting and not waiting[0][2]:
            index = waiting[0][1]
            heapreplace(waiting, (self._tight_bound(self.layouts[index]), index, True))
        return waiting[0][0] if waiting else inf

    def least_seconds(self) -> float:
        """No choice is faster than this, whatever memory it has."""
        return min([self.next_bound(), *(candidates[0].seconds for candidates in self.opened)])

    def open(self, count: int, room: tuple[float, ...]) -> None:
        """Opens further layouts, passing over those whose leanest form needs more than `room`."""
        wanted = len(self.opened) + count
        while len(self.opened) < wanted and self.next_bound() < inf:
            role = self.layouts[heappop(self._waiting)[1]]
            if all(map(le, self.leanest(role).peak, room)):
                self.opened.append(self._forms(role))

    def leanest(self, role: ModelRole) -> Candidate:
        passes, states = pass_options(self.job, role, self.keys), state_options(self.job, role, self.keys)
        trial = self._try(role, joined(passes[0], states[-1]))
        return _combined(role, trial.changes, trial.seconds, trial, trial)

    def _forms(self, role: ModelRole) -> list[Candidate]:
        """A pass's choices and the state's add up, so each is tried once and not in every pair."""
        passes, states = pass_options(self.job, role, self.keys), state_options(self.job, role, self.keys)
        by_pass = [self._try(role, joined(each, states[0])) for each in passes]
        base = by_pass[0]
        by_state = [base, *(self._try(role, joined(passes[0], each)) for each in states[1:])]
        useful: list[tuple[Changes, _Trial]] = []
        for option, trial in sorted(zip(passes[::-1], by_pass[::-1], strict=True), key=lambda pair: pair[1].seconds):
            if not any(all(map(le, other.passing, trial.passing)) for _, other in useful):
                useful.append((option, trial))
        return unbeaten(
            _combined(role, joined(option, state), passing.seconds + (kept.seconds - base.seconds), passing, kept)
            for option, passing in useful
            for state, kept in zip(states, by_state, strict=True)
        )

    def _try(self, layout: ModelRole, changes: Changes) -> _Trial:
        role = changed(layout, changes)
        stages = [
            footprint_of(self.job, role, stage)
            for stage in (*leading_stages(self.job.architecture, role), *edge_stages(role))
        ]
        resting, awake = [each.resting.total for each in stages], [each.awake.total for each in stages]
        state, passing = [each.state for each in stages], [each.peak - each.state for each in stages]
        seconds = sum(role_seconds(self.job, role).values())
        return _Trial(changes, seconds, resting, awake, state, passing)

    def _loose_bound(self, role: ModelRole) -> float:
        """For any vpp: the largest passes, and no pipeline to fill."""
        parts = role_seconds(self.job, changed(role, self._unconstrained(role)))
        return sum(seconds for cause, seconds in parts.items() if cause not in ("bubble", "pp", "dp"))

    def _tight_bound(self, role: ModelRole) -> float:
        """The layout's time when memory is free. It falls with the size of a pass, until the bubble makes it rise."""
        best, fastest = inf, self._unconstrained(role)
        for budget in budgets(self.job, role, self.keys):
            seconds = sum(role_seconds(self.job, changed(role, fastest | budget)).values())
            if seconds > best:
                break
            best = seconds
        return best

    def _unconstrained(self, role: ModelRole) -> Changes:
        changes = joined(pass_options(self.job, role, self.keys)[-1], state_options(self.job, role, self.keys)[0])
        return changes | ({"distributed_optimizer": True} if "distributed_optimizer" in self.keys else {})


def _combined(role: ModelRole, changes: Changes, seconds: float, passing: _Trial, kept: _Trial) -> Candidate:
    def sides(stages: list[int]) -> tuple[int, ...]:
        return (max(stages[:-1]), stages[-1]) if role.edge else (max(stages),)

    peak = [state + more for state, more in zip(kept.state, passing.passing, strict=True)]
    return Candidate(role, changes, seconds, sides(kept.resting), sides(kept.awake), sides(peak))
