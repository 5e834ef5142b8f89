"""Sets of processes on the same devices take turns, as the estimates of memory and time assume."""

from collections.abc import Collection, Mapping
from typing import Literal

from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.placement import ProcessSet
from distrl.compiler.plan.plan import Plan
from distrl.runtime.workers.calls import Call
from distrl.runtime.workers.processes import Processes

_LINK_METHODS = ("open_link", "send", "receive", "await_weights")


def partners(plan: Plan, group: str, method: str | None) -> set[str]:
    """The other sets that this call may talk to while it runs."""
    own, roles = plan.parts.get(group), plan.model_roles
    if own is None or method in (None, "__init__"):
        return set()
    sets = {part.processes for part in roles[own.role].parts}
    if method in _LINK_METHODS:
        ends = ({call.role, call.source} for call in plan.calls if isinstance(call, Sync))
        sets |= {roles[end].processes for pair in ends if own.role in pair for end in pair}
    return sets - {own.processes}


class Turns:
    """Calls keep the order in which they are made. A set frees its cached GPU memory before another's turn."""

    def __init__(self, plan: Plan, sets: Mapping[str, Processes]) -> None:
        self._sets = sets
        with_models = {part.processes for part in plan.parts.values()}
        # On CPUs the user's workers have no part in either estimate, and no cache.
        taking = {
            name: it
            for name, it in plan.process_sets.items()
            if name in with_models or plan.pools[it.devices[0].pool].device != "cpu"
        }
        self._neighbours = {
            name: [other for other in taking if other != name and _overlap(taking[name], taking[other])]
            for name in taking
        }
        # Since its last release, a set has made no calls, only calls with partners, or others too.
        self._used: dict[str, Literal["linked", "alone"]] = {}
        self._releases: dict[str, Call] = {}
        self._followed: dict[tuple[str, str], Call] = {}

    def take(self, name: str, partners: Collection[str] = ()) -> None:
        """Before each call to a set. The two halves of a linked call run together, so they are made in a row."""
        if not self._neighbours.get(name):
            return
        if partners and self._used.get(name) == "alone":
            self._release(name)  # later it would be behind this half, which waits for the other
        for other in self._neighbours[name]:
            if other in self._used and (self._used[other] == "alone" or other not in partners):
                self._release(other)
            if (release := self._releases.get(other)) and self._followed.get((name, other)) is not release:
                self._sets[name].follow(release)
                self._followed[name, other] = release
        self._used[name] = "linked" if partners else "alone"

    def _release(self, name: str) -> None:
        self._releases[name] = self._sets[name].ask_all("release_memory")
        del self._used[name]


def _overlap(one: ProcessSet, other: ProcessSet) -> bool:
    return any(a.pool == b.pool and a.start < b.stop and b.start < a.stop for a in one.devices for b in other.devices)
