"""The points of a `sweep` block, and the record of each."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import product
from typing import Any, Literal

from distrl.compiler.plan.secret_patterns import secrets_in
from distrl.dsl.spec import Axis, Setting
from distrl.dsl.values import written

Status = Literal["ok", "rejected", "out_of_memory", "timeout", "failed", "skipped"]

_STAND_IN = re.compile(r"\*{3}[0-9a-f]{4}")


@dataclass(frozen=True)
class Point:
    place: tuple[int, ...]  # along each axis
    settings: dict[str, object]
    overrides: tuple[Setting, ...]
    after: tuple[tuple[int, ...], ...]  # the places just before it in its `grow` series


@dataclass(frozen=True, kw_only=True)
class Result:
    """One line of results.jsonl."""

    settings: dict[str, object]
    status: Status
    reason: str | None = None
    parameters: int | None = None  # of the largest model
    step_seconds: float | None = None  # the median, without the first step
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the last step's
    estimate: dict[str, float] = field(default_factory=dict)
    folder: str | None = None  # of its run, inside the sweep's
    digest: str | None = None  # of what was launched; None if nothing was


def points_of(axes: Sequence[Axis]) -> Iterator[Point]:
    """The last axis changes fastest, so every point comes after those that it grows from."""
    for place in product(*(range(len(axis.points)) for axis in axes)):
        picked = list(zip(axes, place, strict=True))
        yield Point(
            place,
            {key: value for axis, at in picked for key, value in zip(axis.keys, axis.values[at], strict=True)},
            tuple(setting for axis, at in picked for setting in axis.points[at]),
            tuple(
                (*place[:index], at - 1, *place[index + 1 :])
                for index, (axis, at) in enumerate(picked)
                if axis.grows and at > 0
            ),
        )


def without_secrets(value: object, key: str, secrets: Collection[str]) -> object:
    """A swept value as it is shown and stored. Four digits of a hash tell secrets apart, and give none away."""
    if isinstance(value, list):
        return [without_secrets(item, key, secrets) for item in value]
    if not isinstance(value, str) or not (value in secrets or secrets_in(value, key.rpartition(".")[2])):
        return value
    return value if _STAND_IN.fullmatch(value) else f"***{sha256(value.encode()).hexdigest()[:4]}"


def shown_axes(axes: Sequence[Axis], secrets: Collection[str]) -> tuple[Axis, ...]:
    def shown(axis: Axis, values: Sequence[object]) -> tuple[object, ...]:
        return tuple(without_secrets(value, key, secrets) for key, value in zip(axis.keys, values, strict=True))

    return tuple(axis._replace(values=tuple(shown(axis, values) for values in axis.values)) for axis in axes)


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Each key's last word, unless another key ends in the same."""
    last = [key.rpartition(".")[2] for key in keys]
    return {key: word if last.count(word) == 1 else key for key, word in zip(keys, last, strict=True)}


def describe(settings: Mapping[str, object]) -> str:
    names = short_names(list(settings))
    return " ".join(f"{names[key]}={written(value)}" for key, value in settings.items())
