"""Whether some guards imply others."""

from collections.abc import Sequence
from math import gcd

from distrl.compiler.plan.calls import Guard
from distrl.compiler.plan.guards import alternatives, progression


def covers(wide: Sequence[Guard], narrow: Sequence[Guard]) -> bool:
    """Whether `wide` is sure to hold in every step in which `narrow` does."""
    return all(any(_covers(option, each) for option in alternatives(wide)) for each in alternatives(narrow))


def _covers(wide: Sequence[Guard], narrow: Sequence[Guard]) -> bool:
    low, high, period = progression(narrow)

    def implied(guard: Guard) -> bool:
        if guard in narrow or (low == high and guard.holds(low)):
            return True
        if guard.test == "every":
            return period % guard.value == 0
        if guard.test == "!=":
            return not low <= guard.value <= high or guard.value % period != 0
        guard_low, guard_high, _ = progression([guard])
        return guard_low <= low and high <= guard_high

    return all(map(implied, wide))


def covering(uses: Sequence[Sequence[Guard]]) -> tuple[Guard, ...]:
    """Guards that hold in every step of any use, and in few others."""
    candidates = [guard for use in uses for guard in use]
    if (period := gcd(*(progression(use)[2] for use in uses))) > 1:
        candidates.append(Guard("every", period))
    return tuple(guard for guard in dict.fromkeys(candidates) if all(covers([guard], use) for use in uses))
