"""Wording that messages share."""

from collections.abc import Iterable, Sequence
from typing import Any

from distrl.compiler.plan.calls import NEVER, Guard
from distrl.dsl.diagnostic import replacement
from distrl.dsl.source import Span
from distrl.dsl.wording import closest


def listed(items: Iterable[object], last: str = "and", most: int = 8) -> str:
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def did_you_mean(word: str, candidates: Iterable[str], span: Span, otherwise: str | None = None) -> dict[str, Any]:
    """The help and the fix of a diagnostic about a word that may be misspelt."""
    meant = closest(word, candidates)
    return {"help": f"did you mean `{meant}`?", "fix": replacement(span, meant)} if meant else {"help": otherwise}


def nearest(number: int, legal: Iterable[int]) -> list[int]:
    """The closest legal value on each side."""
    values = set(legal)
    below = max((value for value in values if value < number), default=None)
    above = min((value for value in values if value > number), default=None)
    return [value for value in (below, above) if value is not None]


def when(guards: Sequence[Guard], joint: str = ", ") -> str:
    def written(guard: Guard) -> str:
        if guard.evaluation:
            return "evaluate" if guard.value == NEVER else f"evaluate every {guard.value:.10g}"
        if guard.test == "any":
            return " or ".join(when(option, " and ") for option in guard.options)
        return f"{'every' if guard.test == 'every' else f'step {guard.test}'} {guard.value:.10g}"

    return joint.join(map(written, guards))
