"""The steps in which guarded calls run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, product
from math import ceil, floor, inf, lcm

from distrl.compiler.plan.calls import Call, Guard, Train


def alternatives(guards: Sequence[Guard]) -> list[tuple[Guard, ...]]:
    """The same condition without `any`: it holds where all guards of one of these do."""
    choices = (guard.options if guard.test == "any" else ((guard,),) for guard in guards)
    return [tuple(chain(*chosen)) for chosen in product(*choices)]


def first_step(guards: Sequence[Guard], steps: int | None = None) -> int | None:
    """The first step in which all of the guards hold, if there is one."""
    return min(filter(None, (_first_step(each, steps) for each in alternatives(guards))), default=None)


def _first_step(guards: Sequence[Guard], steps: int | None) -> int | None:
    low, high, period = progression(guards)
    step = ceil(low / period) * period
    while step <= min(high, steps or inf):
        if all(guard.holds(step) for guard in guards):
            return step
        step += period
    return None


def horizon(guards: Sequence[Guard]) -> float:
    """No later step meets the guards."""
    return max(progression(each)[1] for each in alternatives(guards))


def steps_with_any(uses: Iterable[Sequence[Guard]], last: int) -> int:
    """How many of the steps up to `last` meet all the guards of at least one use. It does not visit each step."""
    uses = {each for use in uses for each in alternatives(use)}
    compared = {floor(guard.value) for use in uses for guard in use if guard.test != "every"}
    ends = sorted({last, *(end for value in compared for end in (value - 1, value) if 0 < end < last)})
    count = before = 0
    for end in ends:  # no comparison changes its answer after `before` and up to `end`
        active = [use for use in uses if all(guard.holds(end) for guard in use if guard.test != "every")]
        signs: Counter[int] = Counter()  # of the inclusion-exclusion sum, by period
        for period in {progression(use)[2] for use in active}:
            for other, sign in [(1, -1), *signs.items()]:
                if sign and (both := lcm(period, other)) <= end:
                    signs[both] -= sign
        count += sum(sign * (end // period - before // period) for period, sign in signs.items())
        before = end
    return count


def training_steps(calls: Iterable[Call], role: str, last: int) -> int:
    """In how many of the steps up to `last` the role trains."""
    return steps_with_any((call.guards for call in calls if isinstance(call, Train) and call.role == role), last)


def progression(guards: Sequence[Guard]) -> tuple[int, float, int]:
    """The lowest and highest step that the guards allow, and a number that divides every such step."""
    low, high, period = 1, inf, 1
    for guard in guards:
        if guard.test == "every":
            period = lcm(period, int(guard.value))
        if guard.test in (">", ">=", "=="):
            low = max(low, floor(guard.value) + 1 if guard.test == ">" else ceil(guard.value))
        if guard.test in ("<", "<=", "=="):
            high = min(high, ceil(guard.value) - 1 if guard.test == "<" else floor(guard.value))
    return low, high, period
