"""Tells of the failures that a run survives, which would otherwise hide a judge or a tool that is down."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from distrl.compiler.plan.wording import counted


@dataclass(frozen=True, kw_only=True)
class Fallback:
    role: str
    rows: int
    failure: str  # completes "the reward ..."
    origin: str  # of the first of the rows
    detail: str  # its traceback
    outcome: str | None = None  # in an environment, what followed

    @property
    def kind(self) -> tuple[str, ...]:
        """Equal for one failure at one place in the code, whatever its message quotes."""
        return (
            self.role,
            self.failure,
            self.outcome or "",
            *(line for line in self.detail.splitlines() if line.startswith("  File ")),
        )


def merged(fallbacks: Iterable[Fallback]) -> list[Fallback]:
    by_kind: dict[tuple[str, ...], Fallback] = {}
    for each in fallbacks:
        first = by_kind.get(each.kind)
        by_kind[each.kind] = replace(first, rows=first.rows + each.rows) if first else each
    return list(by_kind.values())


class FallbackLog:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._shown: set[tuple[str, ...]] = set()

    def record(self, step: int, fallbacks: Iterable[Fallback]) -> list[dict[str, Any]]:
        """Shows each kind of failure the first time that it comes, and gives the step's lines of fallbacks.jsonl."""
        kinds = merged(fallbacks)
        for each in kinds:
            if each.kind not in self._shown:
                self._shown.add(each.kind)
                self._warn(f"{_told(each, step)}. Later ones are in fallbacks.jsonl\n{each.detail}".rstrip())
        return [{"step": step} | {key: it for key, it in asdict(each).items() if it is not None} for each in kinds]


def _told(it: Fallback, step: int) -> str:
    if it.outcome is None:
        count = counted(it.rows, "sample")
        return f"reward `{it.role}` {it.failure} on {it.origin}, and {count} of step {step} got its `fallback`"
    times = "once" if it.rows == 1 else f"{it.rows} times"
    return f"environment `{it.role}`: {it.failure} on {it.origin}, {times} in step {step}, and {it.outcome}"
