"""Reads a `data` block's files and decides what becomes of each row, for a run and for `distrl inspect` alike."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.model import Model
from distrl.runtime.data.check import too_few_rows
from distrl.runtime.data.encoding import Sides, encode_rows, length, truncate
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.records import read_records, unify_types
from distrl.runtime.data.tokenizer import Tokenizer, has_tokenizer
from distrl.runtime.errors import InputError

Unused = Literal["overlong", "untrained"]


@dataclass(frozen=True, slots=True)
class Fate:
    """What becomes of a row."""

    tokens: int  # of the longer side, before any cut
    whole: bool  # or it was encoded only far enough to show that it is too long
    trained: int = 0  # of all sides, after any cut
    cut: bool = False
    unused: Unused | None = None

    @property
    def size(self) -> str:
        return str(self.tokens) if self.whole else f"over {self.tokens}"


class Fitter:
    """Encodes rows and fits them into `max_tokens`. What becomes of a row depends on no other."""

    def __init__(self, name: str, data: Data, model: Model) -> None:
        if not has_tokenizer(model):
            raise InputError(f"data `{name}` is text, but its model has no `source` or `tokenizer` to encode it")
        self.tokenizer = Tokenizer(model)
        self._name, self._data, self._shape = name, data, model.shape

    @property
    def may_drop(self) -> bool:
        return self._data.overlong == "drop" or self._data.kind != "prompts"

    def fit(self, rows: list[FileRow]) -> list[tuple[Sides, Fate]]:
        """Each row's tokens after any cut, and its fate."""
        limit = self._data.max_tokens
        # An error says which `max_tokens` would do, as long as the model has room for it.
        enough = {"drop": limit, "error": max(limit, self._shape.context)}.get(self._data.overlong)
        encoded = encode_rows(rows, self.tokenizer, limit, enough)
        return [self._fitted(row, sides) for row, sides in zip(rows, encoded, strict=True)]

    def stops_run(self, fate: Fate) -> bool:
        return fate.unused == "overlong" and self._data.overlong == "error"

    def why(self, unused: Unused) -> str:
        """Completes "a row ..."."""
        return f"of more than {self._data.max_tokens} tokens" if unused == "overlong" else "with no token to train on"

    def too_long(self, rows: Sequence[FileRow], fates: Sequence[Fate], among: str | None = None) -> str | None:
        """Why a run stops at these rows. `among` describes them, if they are not all of the data's."""
        overlong = [(row, each) for row, each in zip(rows, fates, strict=True) if self.stops_run(each)]
        if not overlong:
            return None
        (row, first), longest = overlong[0], max(fates, key=lambda each: each.tokens)
        return (
            f"{row.origin}: it has {first.size} tokens, and `max_tokens` of `{self._name}` is {self._data.max_tokens} "
            f"({len(overlong)} of {among or _count(len(rows))} too long). "
            f"Raise `max_tokens` to {'at least ' if among else ''}{longest.size}, "
            "or set `overlong` to drop, truncate_left or truncate_right"
        )

    def _fitted(self, row: FileRow, sides: Sides) -> tuple[Sides, Fate]:
        data, tokens = self._data, length(sides)
        if not tokens:
            raise InputError(f"{row.origin}: its text has no tokens")
        if any(side.tokens.max(initial=0) >= self._shape.vocab for side in sides):
            raise InputError(
                f"{row.origin}: it has a token outside the model's vocabulary of {self._shape.vocab}, "
                f"since the tokenizer of {self.tokenizer.name} has {self.tokenizer.size} tokens"
            )
        whole, cut = all(side.whole for side in sides), tokens > data.max_tokens
        if cut and data.overlong in ("error", "drop"):
            return sides, Fate(tokens, whole, unused="overlong")
        if cut:
            sides = truncate(sides, data.max_tokens, left=data.overlong == "truncate_left")
        trained = [int(np.count_nonzero(side.targets)) for side in sides]
        idle = data.kind != "prompts" and not all(trained)
        return sides, Fate(tokens, whole, sum(trained), cut, "untrained" if idle else None)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python would search the rows for cycles again and again as they pile up, and they have none."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def read_data(data: Data) -> tuple[list[FileRow], list[str]]:
    """All rows of the files, and notes on what was changed in them."""
    with collector_paused():
        rows = [row for path in data.paths for row in read_records(path, data)]
        mixed = unify_types([row.record for row in rows])
    return rows, [f"`{column}` mixes text and numbers, so its numbers are read as text" for column in mixed]


def load(name: str, data: Data, model: Model | None) -> tuple[list[FileRow], list[Sides], list[str]]:
    """The rows that a run uses, their tokens if a model reads them, and notes for the user."""
    rows, notes = read_data(data)
    encoded: list[Sides] = []
    if model is not None:
        fitter = Fitter(name, data, model)
        fitted = fitter.fit(rows)
        fates = [fate for _, fate in fitted]
        if problem := fitter.too_long(rows, fates):
            raise InputError(problem)
        both = list(zip(rows, fates, strict=True))
        if cut := [row for row, each in both if each.cut]:
            notes.append(f"cut {_count(len(cut))} to {data.max_tokens} tokens, first {cut[0].origin}")
        for unused in ("overlong", "untrained"):
            if dropped := [row for row, each in both if each.unused == unused]:
                notes.append(f"dropped {_count(len(dropped))} {fitter.why(unused)}, first {dropped[0].origin}")
        rows = [row for row, each in both if not each.unused]
        encoded = [sides for sides, fate in fitted if not fate.unused]
    notes = [f"data `{name}`: {note}" for note in notes]
    if problem := too_few_rows(data, len(rows)):
        raise InputError("\n".join([problem, *notes]))
    return rows, encoded, notes


def _count(rows: int) -> str:
    return f"{rows} row" if rows == 1 else f"{rows} rows"
