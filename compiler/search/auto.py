"""Chooses the open keys of all roles together: the fastest choice that fits."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from math import inf
from typing import NamedTuple

from distrl.compiler.estimate.regions import regions_of
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.estimates import COMFORTABLE
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.search.candidates import Candidate, Choices, unbeaten
from distrl.compiler.search.options import SIZES, Legal, changed, layouts

OpenKeys = Mapping[str, Set[str]]
Picks = dict[str, Candidate]

# Layouts of one role whose other keys are all tried, once some choice fits. The rest are slower even with free memory.
MOST_OPENED = 32
# A choice must be this many times faster to be given half of the memory that is otherwise kept free.
WORTH_A_WARNING = 2


class NoLegalLayout(Exception):
    def __init__(self, role: str) -> None:
        super().__init__(f"no choice of the `auto` sizes is legal for {role}")
        self.role = role


class _Room(NamedTuple):
    """A region's memory, and the roles in it: each with 1 for its edge, or 0."""

    limit: int
    sides: tuple[tuple[str, int], ...]
    syncs: set[tuple[str, str]]  # the generators and policies that are both in it


def resolve_auto(plan: Plan, open_keys: OpenKeys, legal: Legal) -> Plan:
    """Token budgets that the plan leaves open stay open, so that the result is what a spec with these values gives."""
    search = Search(plan, open_keys, legal)
    return search.draft_with(search.best())


class Search:
    def __init__(self, plan: Plan, open_keys: OpenKeys, legal: Legal | None = None) -> None:
        self.plan = plan
        syncs = {(call.role, call.source) for call in plan.calls if isinstance(call, Sync)}
        self.rooms = [
            _Room(
                limit,
                tuple((member.role, int(member.on_edge)) for member in region.colocated),
                {pair for pair in syncs if region.roles.issuperset(pair)},
            )
            for region in regions_of(plan)
            if (limit := plan.pools[region.pool].memory_bytes)
        ]
        self.choices: dict[str, Choices] = {}
        for name, job in jobs_of(plan).items():
            keys = open_keys.get(name, frozenset())
            role = _unshared(name, plan.model_roles[name], open_keys)
            found = [role]
            if legal and not keys.isdisjoint(SIZES):
                found = list(layouts(job, role, keys, plan.process_sets[role.processes].size, legal))
            if not found:
                raise NoLegalLayout(name)
            self.choices[name] = Choices(job, found, keys)
        self.fill = COMFORTABLE  # of a device, by the choice that `best` made

    def best(self) -> Picks:
        """The fastest under 80%, or else of those that need least, unless a little more memory is far faster."""
        picks: Picks = {}
        for group in self._groups():
            for name in group:
                self._open(name)
            found, fill = self._widen(group, COMFORTABLE), COMFORTABLE
            if found is None:
                leanest = {name: self._leanest(name) for name in group}
                fill = max(COMFORTABLE, self._fullness(leanest))
                found = self._widen(group, fill) or leanest
            # Weights that nearly fill a device would leave a generator the cache of a single row.
            wanted, stretched = _seconds(found) / WORTH_A_WARNING, (fill + 1) / 2
            if fill < 1 and sum(self.choices[name].least_seconds() for name in group) < wanted:
                faster = self._widen(group, stretched)
                if faster and _seconds(faster) < wanted:
                    found, fill = faster, stretched
            self.fill = max(self.fill, fill)
            picks |= found
        return picks

    def can_fit(self, names: Set[str]) -> bool:
        """Whether these roles' leanest choices stay under 80%. It is much cheaper than finding the best."""
        return self.fits({name: self._leanest(name) for name in names}, COMFORTABLE)

    def rivals(self, picks: Picks, name: str, count: int) -> Iterator[Candidate]:
        """The role's best form in each of at least `count` layouts, where one fits beside the other picks."""
        self._open(name, max(0, count - len(self.choices[name].opened)))
        for candidates in self.choices[name].opened:
            if found := next((each for each in candidates if self.fits(picks | {name: each}, self.fill)), None):
                yield found

    def fits(self, picks: Picks, fill: float) -> bool:
        return self._fullness(picks) <= fill

    def plan_with(self, picks: Picks) -> Plan:
        return replace(self.plan, roles=self.plan.roles | {name: pick.role for name, pick in picks.items()})

    def draft_with(self, picks: Picks) -> Plan:
        """The plan with the picks, but for the token budgets that it left open."""
        roles = dict(self.plan.roles)
        for name, pick in picks.items():
            draft = self.plan.model_roles[name]
            tokens = None if pick.role.micro_batch else draft.micro_tokens
            cache = {"cache_tokens": draft.generation.cache_tokens} if draft.generation else {}
            roles[name] = changed(pick.role, {"micro_tokens": tokens, **cache})
        return replace(self.plan, roles=roles)

    def _fullness(self, picks: Picks) -> float:
        """A device's roles rest, but for one that works or two that sync. Each counts with its own fullest stage."""
        fullest = 0.0
        for room in self.rooms:
            resting = extra = 0
            for name, side in room.sides:
                if pick := picks.get(name):
                    resting += pick.resting[side]
                    extra = max(extra, pick.peak[side] - pick.resting[side])
            for pair in room.syncs:
                extra = max(extra, sum(picks[name].awake[0] - picks[name].resting[0] for name in pair if name in picks))
            fullest = max(fullest, (resting + extra) / room.limit)
        return fullest

    def _groups(self) -> list[list[str]]:
        """Roles whose memory is tied together, each group in the plan's order."""
        groups = [{name} for name in self.choices]
        for room in self.rooms:
            names = {name for name, _ in room.sides}
            joined = names.union(*(group for group in groups if group & names))
            groups = [*(group for group in groups if not group & names), joined]
        return [[name for name in self.choices if name in group] for group in groups]

    def _open(self, name: str, count: int = 4) -> None:
        choices = self.choices[name]
        room = tuple(
            min((each.limit for each in self.rooms if (name, side) in each.sides), default=inf) for side in (0, 1)
        )
        choices.open(count, room)

    def _widen(self, group: list[str], fill: float) -> Picks | None:
        """Opens more layouts for as long as one of them could be part of a faster choice."""
        while True:
            fronts = {
                name: unbeaten(
                    each for opened in self.choices[name].opened for each in opened if self.fits({name: each}, fill)
                )
                for name in group
            }
            picks = self._fastest(fronts, fill)
            floors = {
                name: min(front[0].seconds if front else inf, self.choices[name].next_bound())
                for name, front in fronts.items()
            }
            if inf in floors.values():
                return None
            slack = sum(pick.seconds - floors[name] for name, pick in picks.items()) if picks else inf
            promising = [
                name
                for name in group
                if self.choices[name].next_bound() < floors[name] + slack
                and len(self.choices[name].opened) < MOST_OPENED * (1 if picks else 2)
            ]
            if not promising:
                return picks
            for name in promising:
                self._open(name, max(4, len(self.choices[name].opened) // 2))

    def _fastest(self, fronts: dict[str, list[Candidate]], fill: float) -> Picks | None:
        """Branch and bound. Each pick rules out others' candidates, and the fastest that are left give the bound."""
        best: Picks | None = None
        best_seconds = inf

        def descend(picks: Picks, seconds: float, left: dict[str, list[Candidate]]) -> None:
            nonlocal best, best_seconds
            if not left:
                best, best_seconds = picks, seconds
                return
            name, *others = sorted(left, key=lambda each: len(left[each]))
            floor = sum(left[other][0].seconds for other in others)
            for candidate in left[name]:
                spent, more = seconds + candidate.seconds, picks | {name: candidate}
                slack = best_seconds - spent - floor
                if slack <= 0:
                    return
                narrowed = {}
                for other in others:
                    most = left[other][0].seconds + slack
                    narrowed[other] = [
                        each for each in left[other] if each.seconds < most and self.fits(more | {other: each}, fill)
                    ]
                    if not narrowed[other]:
                        break
                else:
                    if spent + sum(front[0].seconds for front in narrowed.values()) < best_seconds:
                        descend(more, spent, narrowed)

        if all(fronts.values()):
            descend({}, 0.0, fronts)
        return best

    def _leanest(self, name: str) -> Candidate:
        choices = self.choices[name]
        return min(map(choices.leanest, choices.layouts), key=lambda each: (each.peak, each.seconds))


def _seconds(picks: Picks) -> float:
    return sum(pick.seconds for pick in picks.values())


def _unshared(name: str, role: ModelRole, open_keys: OpenKeys) -> ModelRole:
    """Whether a generator can use its policy's tensors is known only once both have their layouts."""
    if role.generation and (source := role.generation.shares_weights_with):
        keys = {*open_keys.get(name, ()), *open_keys.get(source, ())}
        if not keys.isdisjoint((*SIZES, "park")):
            return replace(role, generation=replace(role.generation, shares_weights_with=None))
    return role
