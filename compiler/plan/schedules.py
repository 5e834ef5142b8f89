"""Gives a call the numbers that its schedules have in one step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Argument, Call, Guard, LossTerm
from distrl.compiler.plan.formulas import Schedule, with_step
from distrl.compiler.plan.guards import first_step

_Call = TypeVar("_Call", bound=Call)


def at_step(call: _Call, step: int, steps: int) -> _Call:
    def numbers(schedules: Mapping[str, Schedule]) -> dict[str, Any]:
        return {name: schedule.at(step, steps) for name, schedule in schedules.items()}

    def term_at(term: LossTerm) -> LossTerm:
        settings = numbers(term.schedules)
        weight = term.weight * settings.pop(calls.WEIGHT, 1)
        return replace(term, weight=weight, settings=term.settings | settings, schedules={})

    def argument(given: Argument) -> Argument:
        return Argument(constant=given.schedule.at(step, steps)) if given.schedule else given

    changes = numbers(call.schedules)
    if isinstance(call, calls.Advantage):
        changes = {"settings": call.settings | changes}
    elif isinstance(call, calls.Combine):  # its schedules are parts of its formula, listed to be logged
        changes = {"formula": with_step(call.formula, step, steps)}
    elif isinstance(call, calls.Train):
        changes["loss"] = tuple(map(term_at, call.loss))
    elif isinstance(call, calls.Invoke | calls.Function):
        changes = {"kwargs": {name: argument(given) for name, given in call.kwargs.items()}}
        changes |= {"args": tuple(map(argument, call.args))} if isinstance(call, calls.Invoke) else {}
    elif isinstance(call, calls.Report):
        changes = {"value": argument(call.value)}
    return replace(call, schedules={}, **changes)


def schedules_of(call: Call) -> dict[str, Schedule]:
    """Those that the spec writes in this call, by the names that they are logged under."""
    if isinstance(call, calls.Invoke | calls.Function):
        named = {f"argument_{n}": it for n, it in enumerate(getattr(call, "args", ()), 1)} | call.kwargs
        return {name: it.schedule for name, it in named.items() if it.schedule and it.schedule.formula != ("step",)}
    if not isinstance(call, calls.Infer | calls.Train):
        return call.schedules
    found = {name: it for name, it in call.schedules.items() if name == "cap"}  # their temperatures are the sampler's
    for kind, term in _named_terms(call):
        found |= {f"{kind}_{name.lstrip('*')}": it for name, it in term.schedules.items()}
    return found


def logged_numbers(call: Call, step: int, steps: int) -> dict[str, float]:
    numbers = {name: schedule.at(step, steps) for name, schedule in schedules_of(call).items()}
    weights = {f"{kind}_weight": term for kind, term in _named_terms(call) if calls.WEIGHT in term.schedules}
    return numbers | {
        name: term.weight * term.schedules[calls.WEIGHT].at(step, steps) for name, term in weights.items()
    }


def _named_terms(call: Call) -> Iterator[tuple[str, LossTerm]]:
    """Terms of one kind are `kl`, `kl_2` and so on."""
    seen = Counter[str]()
    for term in call.loss if isinstance(call, calls.Train) else ():
        seen[term.kind] += 1
        yield term.kind if seen[term.kind] == 1 else f"{term.kind}_{seen[term.kind]}", term


def steps_to_check(guards: Sequence[Guard], steps: int, most: int = 500) -> Iterator[int]:
    """Of those in which a call runs: all of a run of at most `most`, and else the first, the last and some between."""
    if steps <= most:
        return (step for step in range(1, steps + 1) if all(guard.holds(step) for guard in guards))
    starts = (*range(0, steps, -(-steps // most)), steps - 1)
    return filter(None, (first_step([*guards, Guard(">", it)], steps) if guards else it + 1 for it in starts))
