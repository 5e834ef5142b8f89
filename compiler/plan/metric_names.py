"""The names under which calls log. Training's calls get theirs first, so that no validation can change one."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from distrl.compiler.plan.calls import Advantage, Call, Filter, Generate, Report, Score, Train
from distrl.compiler.plan.graph import ancestry, inputs_of, trained_on
from distrl.compiler.plan.guards import first_step

_Logging = Generate | Score | Train | Filter


class MetricNames:
    def __init__(self, calls: Sequence[Call]) -> None:
        training = trained_on({call.id: call for call in calls})
        reported = reported_as(calls)
        # By call id. The first prefix also labels a scoring call's rows in samples.jsonl.
        self.prefixes: dict[str, list[str]] = {}
        self.means: dict[str, list[str]] = {}  # of named rewards, each logged as NAME/mean
        prefixes, means = _Names(), _Names()
        in_step = [call for call in calls if not call.evaluates]
        names_used = {name for call in in_step for name in (*_reward_names(call), *reported.get(call.id, ()))}
        # Rewards that reach the advantages without a name are still what a reader looks for first.
        unnamed = [it.rewards for it in calls if isinstance(it, Advantage) and "reward" not in names_used]
        for call in calls:
            if call.id in training:
                own_names = _reward_names(call) or ("reward",) * (call.id in unnamed)
                self.means[call.id] = [means.take(name, call) for name in own_names]
                if isinstance(call, _Logging):
                    self.prefixes[call.id] = [prefixes.take(_own_name(call), call)]
        prefixes.reserve()
        means.reserve()
        for call in by_precedence(calls):
            if call.evaluates:  # it logs what it reports, and under the first such name how it sampled
                self.means[call.id] = []
                if isinstance(call, _Logging):
                    self.prefixes[call.id] = [prefixes.take(reported.get(call.id, [_own_name(call)])[0], call)]
            elif call.id not in training:
                self.means[call.id] = [means.take(name, call) for name in _reward_names(call)]
                if isinstance(call, _Logging):
                    own = _own_name(call)  # which it gets too, where training does not use the role
                    names = [own] * prefixes.is_free(own, call) + reported.get(call.id, [])
                    names = names or _rewards_from(calls, call)[:1] or [own]
                    self.prefixes[call.id] = [prefixes.take(name, call) for name in dict.fromkeys(names)]


def by_precedence(calls: Sequence[Call]) -> list[Call]:
    """Training's calls, then those that only look at its rows, then the rest; reported ones last in each."""
    training, reported = trained_on({call.id: call for call in calls}), reported_as(calls)

    def rank(call: Call) -> tuple[int, bool]:
        if call.id in training:
            return 0, False
        return 1 if call.result and call.result.lineage in training else 2, call.id in reported

    return sorted(calls, key=rank)


def reported_as(calls: Sequence[Call]) -> dict[str, list[str]]:
    """By call id, the names of the reports that come from it."""
    by_id, names = {call.id: call for call in calls}, defaultdict(list)
    for report in calls:
        if isinstance(report, Report):
            for source in ancestry(by_id, inputs_of(report)):
                names[source.id].append(report.name)
    return dict(names)


class _Names:
    """Gives out `judge`, then `judge#2`. Calls that differ in kind, or never meet in a step, can share a name."""

    def __init__(self) -> None:
        self._holders: dict[str, list[Call]] = {}
        self._reserved: set[str] = set()

    def is_free(self, name: str, call: Call) -> bool:
        holders = self._holders.get(name, [])
        meets = any(other.op == call.op and first_step(other.guards + call.guards) for other in holders)
        return not meets and name not in self._reserved

    def take(self, name: str, call: Call) -> str:
        numbered = (name if number == 1 else f"{name}#{number}" for number in count(1))
        free = next(each for each in numbered if self.is_free(each, call))
        self._holders.setdefault(free, []).append(call)
        return free

    def reserve(self) -> None:
        """No later call shares the names that have been taken."""
        self._reserved.update(self._holders)


def _own_name(call: _Logging) -> str:
    if isinstance(call, Filter):
        return call.result.names[0] if call.result and call.result.names else call.keep
    return call.role


def _reward_names(call: Call) -> tuple[str, ...]:
    return call.result.names if call.result and call.result.type in ("rewards", "row_values") else ()


def _rewards_from(calls: Sequence[Call], source: Call) -> list[str]:
    by_id = {call.id: call for call in calls}
    return [name for call in calls for name in _reward_names(call) if source in ancestry(by_id, [call.id])]
