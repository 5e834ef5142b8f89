"""Reads a `data` block's files and decides what becomes of each row, for a run and for `distrl inspect` alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
class Fitted:
    sides: Sides  # after any cut
    tokens: int  # of the longer side, before any cut
    unused: Unused | None = None

    @property
    def cut(self) -> bool:
        return self.tokens > length(self.sides)

    @property
    def size(self) -> str:
        return str(self.tokens) if all(side.whole for side in self.sides) else f"over {self.tokens}"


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

    def fit(self, rows: list[FileRow]) -> list[Fitted]:
        limit = self._data.max_tokens
        # An error says which `max_tokens` would do, as long as the model has room for it.
        enough = {"drop": limit, "error": max(limit, self._shape.context)}.get(self._data.overlong)
        encoded = encode_rows(rows, self.tokenizer, limit, enough)
        return [self._fitted(row, sides) for row, sides in zip(rows, encoded, strict=True)]

    def stops_run(self, fitted: Fitted) -> bool:
        return fitted.unused == "overlong" and self._data.overlong == "error"

    def why(self, unused: Unused) -> str:
        """Completes "a row ..."."""
        return f"of more than {self._data.max_tokens} tokens" if unused == "overlong" else "with no token to train on"

    def too_long(self, rows: Sequence[FileRow], fitted: Sequence[Fitted], among: str | None = None) -> str | None:
        """Why a run stops at these rows. `among` describes them, if they are not all of the data's."""
        overlong = [(row, each) for row, each in zip(rows, fitted, strict=True) if self.stops_run(each)]
        if not overlong:
            return None
        (row, first), longest = overlong[0], max(fitted, key=lambda each: each.tokens)
        return (
            f"{row.origin}: it has {first.size} tokens, and `max_tokens` of `{self._name}` is {self._data.max_tokens} "
            f"({len(overlong)} of {among or _count(len(rows))} too long). "
            f"Raise `max_tokens` to {'at least ' if among else ''}{longest.size}, "
            "or set `overlong` to drop, truncate_left or truncate_right"
        )

    def _fitted(self, row: FileRow, sides: Sides) -> Fitted:
        data, tokens = self._data, length(sides)
        if not tokens:
            raise InputError(f"{row.origin}: its text has no tokens")
        if any(side.tokens.max(initial=0) >= self._shape.vocab for side in sides):
            raise InputError(
                f"{row.origin}: it has a token outside the model's vocabulary of {self._shape.vocab}, "
                f"since the tokenizer of {self.tokenizer.name} has {self.tokenizer.size} tokens"
            )
        if tokens > data.max_tokens:
            if data.overlong in ("error", "drop"):
                return Fitted(sides, tokens, "overlong")
            sides = truncate(sides, data.max_tokens, left=data.overlong == "truncate_left")
        idle = data.kind != "prompts" and not all(side.targets.any() for side in sides)
        return Fitted(sides, tokens, "untrained" if idle else None)


def read_data(data: Data) -> tuple[list[FileRow], list[str]]:
    """All rows of the files, and notes on what was changed in them."""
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
        if problem := fitter.too_long(rows, fitted):
            raise InputError(problem)
        both = list(zip(rows, fitted, strict=True))
        if cut := [row for row, each in both if each.cut]:
            notes.append(f"cut {_count(len(cut))} to {data.max_tokens} tokens, first {cut[0].origin}")
        for unused in ("overlong", "untrained"):
            if dropped := [row for row, each in both if each.unused == unused]:
                notes.append(f"dropped {_count(len(dropped))} {fitter.why(unused)}, first {dropped[0].origin}")
        rows = [row for row, each in both if not each.unused]
        encoded = [each.sides for each in fitted if not each.unused]
    notes = [f"data `{name}`: {note}" for note in notes]
    if problem := too_few_rows(data, len(rows)):
        raise InputError("\n".join([problem, *notes]))
    return rows, encoded, notes


def _count(rows: int) -> str:
    return f"{rows} row" if rows == 1 else f"{rows} rows"
