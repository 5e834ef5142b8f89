"""Reads what a reward function returned and logged."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from distrl.runtime.redaction import redacted
from distrl.runtime.rewards.conventions import Convention

_LARGEST_FP32 = 3.4e38


@dataclass(frozen=True)
class Score:
    value: float | None  # None where the reward does not apply to the row
    parts: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # of the whole call, kept with its first row
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardFailure:
    what: str  # completes "the reward ..."; it quotes no data
    detail: str = ""  # a traceback, which may
    # False when calling a batched function on single rows could not show which row is at fault.
    by_some_row: bool = True


# A failure of the whole call, or a result for each of its rows.
Outcome = RewardFailure | list[Score | RewardFailure]


class CallLog:
    """What one call gives to TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        number = _number(value)
        if number is None:
            raise TypeError(f"log_metric({name!r}, ..) needs a number, and got {_kind(value)}")
        if math.isfinite(number):
            self._metrics[str(name)].append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        text = json.dumps(list(values), default=lambda it: it.tolist() if hasattr(it, "tolist") else str(it))
        self._extras[str(column)] += _without_secrets(json.loads(text, parse_constant=lambda _: None))

    def added_to(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, RewardFailure) or not (self._metrics or self._extras):
            return outcome
        for column, values in self._extras.items():
            if len(values) != len(outcome):
                what = f"gave `log_extra` {len(values)} values for {len(outcome)} completions"
                return RewardFailure(what, f"The column is {column!r}", by_some_row=False)
        logged, metrics = list(outcome), dict(self._metrics)
        for row, score in enumerate(outcome):
            if isinstance(score, Score):
                extras = {column: values[row] for column, values in self._extras.items()}
                logged[row], metrics = replace(score, metrics=metrics, extras=score.extras | extras), {}
        return logged


def read_result(result: Any, rows: int, convention: Convention) -> Outcome:
    if not convention.batched:
        return [_score(result)]
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, list | tuple):
        what = f"returned {_kind(result)}, where a list of {rows} scores was expected"
        hint = "To be called for each sample, it needs the parameter `completion`" if convention.style == "trl" else ""
        return RewardFailure(what, hint, by_some_row=False)
    if len(result) != rows:
        return RewardFailure(f"returned a list of length {len(result)} for {rows} completions", by_some_row=False)
    return [_score(item, may_skip=convention.style == "trl") for item in result]


def _score(result: Any, may_skip: bool = False) -> Score | RewardFailure:
    parts, texts = {}, {}
    if isinstance(result, Mapping):
        key = next((key for key in ("score", "reward") if key in result), None)
        if key is None:
            return RewardFailure("returned a dict with no `score`")
        numbers = {str(name): _number(value) for name, value in result.items() if name != key}
        parts = {name: number for name, number in numbers.items() if number is not None and math.isfinite(number)}
        texts = {str(name): redacted(value) for name, value in result.items() if name != key and isinstance(value, str)}
        result = result[key]
    value = math.nan if result is None and may_skip else _number(result)
    if value is None:
        return RewardFailure(f"returned {_kind(result)}, where a number was expected")
    if math.isnan(value):
        return Score(None, parts, extras=texts) if may_skip else RewardFailure("returned NaN")
    if abs(value) > _LARGEST_FP32:
        return RewardFailure(f"returned {value}, which is not a finite 32-bit number")
    return Score(value, parts, extras=texts)


def _without_secrets(value: Any) -> Any:
    """A judge's error often quotes its request."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, dict):
        return {redacted(key): _without_secrets(item) for key, item in value.items()}
    return redacted(value) if isinstance(value, str) else value


def _number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        return None


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of the type {type(value).__name__}"
