"""Decides what becomes of each row, for a run and for `distrl inspect` alike."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.plan import encoding
from distrl.runtime.data.encoding import Sides, encode_rows, length, truncate
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.tokenizer import Tokenizer, has_tokenizer
from distrl.runtime.errors import InputError

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]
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
        self.tokenizer = Tokenizer(encoding(model, data))
        for part in data.parts.values():
            self.tokenizer.require_variables(part.chat_template_kwargs)
        self._name, self._data, self._shape = name, data, model.shape

    @property
    def may_drop(self) -> bool:
        return self._data.overlong == "drop" or self._data.kind != "prompts"

    @property
    def limits(self) -> tuple[int, int | None]:
        """`max_tokens`, and the tokens beyond which a row need not be encoded."""
        limit = self._data.max_tokens
        # An error says which `max_tokens` would do, as long as the model has room for it.
        return limit, {"drop": limit, "error": max(limit, self._shape.context)}.get(self._data.overlong)

    @property
    def vocab(self) -> int:
        return min(self._shape.vocab, self.tokenizer.size)

    def encode(self, rows: list[FileRow]) -> list[Sides]:
        """Each row's tokens, before any cut."""
        encoded = encode_rows(rows, self.tokenizer, *self.limits)
        for row, sides in zip(rows, encoded, strict=True):
            if not length(sides):
                raise InputError(f"{row.origin}: its text has no tokens")
            if any(side.tokens.max(initial=0) >= self._shape.vocab for side in sides):
                raise InputError(
                    f"{row.origin}: it has a token outside the model's vocabulary of {self._shape.vocab}, "
                    f"since the tokenizer of {self.tokenizer.name} has {self.tokenizer.size} tokens"
                )
        return encoded

    def fit(self, rows: list[FileRow]) -> list[tuple[Sides, Fate]]:
        """Each row's tokens after any cut, and its fate."""
        encoded = self.encode(rows)
        extents = np.array([extent_of(sides) for sides in encoded]).reshape(-1, 3)
        results = []
        for sides, overlong, untrained in zip(encoded, *self.unused(*extents.T), strict=True):
            tokens, whole = length(sides), all(side.whole for side in sides)
            if overlong:
                results.append((sides, Fate(tokens, whole, unused="overlong")))
                continue
            sides = self.cut(sides)
            trained = sum(int(np.count_nonzero(side.targets)) for side in sides)
            results.append(
                (sides, Fate(tokens, whole, trained, length(sides) < tokens, "untrained" if untrained else None))
            )
        return results

    def unused(self, lengths: Numbers, firsts: Numbers, lasts: Numbers) -> tuple[Mask, Mask]:
        """From the rows' extents, which are too long, and which others have a side with nothing to train on."""
        data, excess = self._data, np.maximum(lengths - self._data.max_tokens, 0)
        overlong = (excess > 0) & (data.overlong in ("error", "drop"))
        is_left = data.overlong == "truncate_left"
        lost = (lasts <= excess) if is_left else (lasts < 0) | (firsts >= data.max_tokens)
        return overlong, lost & ~overlong & (data.kind != "prompts")

    def cut(self, sides: Sides) -> Sides:
        limit = self._data.max_tokens
        return truncate(sides, limit, left=self._data.overlong == "truncate_left") if length(sides) > limit else sides

    def stops_run(self, fate: Fate) -> bool:
        return fate.unused == "overlong" and self._data.overlong == "error"

    def why(self, unused: Unused) -> str:
        """Completes "a row ..."."""
        return f"of more than {self._data.max_tokens} tokens" if unused == "overlong" else "with no token to train on"

    def too_long(self, origin: str, first: Fate, longest: Fate, count: int, among: str, is_sample: bool = False) -> str:
        """Why a run stops: `count` rows, `among` those described, of which the first is at `origin`."""
        return (
            f"{origin}: it has {first.size} tokens, and `max_tokens` of `{self._name}` is {self._data.max_tokens} "
            f"({count} of {among} too long). Raise `max_tokens` to {'at least ' * is_sample}{longest.size}, "
            "or set `overlong` to drop, truncate_left or truncate_right"
        )


def extent_of(sides: Sides) -> tuple[int, int, int]:
    """A row's length, the place by which each side has had a target, and that from which each still has one, or -1."""
    targets = [side.targets.nonzero()[0] for side in sides]
    if not all(map(len, targets)):
        return length(sides), 0, -1
    return length(sides), int(max(it[0] for it in targets)), int(min(it[-1] for it in targets))
