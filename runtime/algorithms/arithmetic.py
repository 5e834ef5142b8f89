"""Computes a formula on values of the same rows. It sees the whole batch, in float64, so no layout can change it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.compiler.plan.calls import Combine
from distrl.compiler.plan.formulas import COMPARISONS, ELEMENTWISE, OPERATIONS, Input, fold
from distrl.runtime import columns
from distrl.runtime.algorithms.rewards import require_finite, row_sums, scored_rows
from distrl.runtime.batch import Batch, Ragged

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "min": torch.minimum,
    "max": torch.maximum,
    "pow": torch.pow,
}


@dataclass(frozen=True)
class _Amount:
    """Only rewards have both parts."""

    row: Tensor | None = None
    token: Tensor | None = None
    unscored: Tensor | None = None  # None where no reward has a part in it


def compute(call: Combine, lengths: Tensor, inputs: Mapping[str, Batch]) -> Batch:
    """`lengths` has each row's trained tokens. The formula's schedules have been given their step."""
    assert call.result is not None
    arithmetic = _Arithmetic(lengths)
    result = fold(call.formula, lambda leaf: _amount(leaf, inputs, len(lengths)), arithmetic.apply)
    given = (part for id in inputs for part in _parts(_amount(Input(id), inputs, len(lengths))))
    if all(bool(part.isfinite().all()) for part in given):  # else whoever reads it names the model at fault
        for part in _parts(result):
            require_finite(
                part.float(),
                f"the values of `{call.text or call.id}`",
                "look for a division by zero, or a logarithm of it",
            )
    if call.result.type == "advantages":
        result = arithmetic.zeroed(result)
    batch = as_batch(call.result.type, lengths, result.row, result.token)
    # Rewards without the column are all scored, whereas other values without it have no say.
    if result.unscored is not None and (result.unscored.any() or call.result.type != "rewards"):
        return batch.with_columns({columns.UNSCORED: result.unscored})
    return batch


def as_batch(type: str, lengths: Tensor, row: Tensor | None, token: Tensor | None) -> Batch:
    """The columns of a value of this type."""
    if type in ("rewards", "row_values"):
        own = {columns.REWARD: torch.zeros(len(lengths)) if row is None else row.float()}
        return Batch(own if token is None else own | {columns.TOKEN_REWARDS: Ragged(token.float(), lengths)})
    if token is None:
        assert row is not None
        token = row.repeat_interleave(lengths)
    values = Ragged(token.float(), lengths)
    nonzero = row_sums((values.values != 0).long(), lengths)
    if type == "advantages":
        return Batch({columns.ADVANTAGES: values, columns.SIGNAL: nonzero > 0})
    return Batch({columns.SCORES: values, columns.NONZERO: nonzero})


def _amount(leaf: float | Input, inputs: Mapping[str, Batch], rows: int) -> _Amount:
    if not isinstance(leaf, Input):
        return _Amount(torch.full((rows,), leaf, dtype=torch.float64))
    value = inputs[leaf.call]
    by_token = (value[it] for it in (columns.TOKEN_REWARDS, columns.ADVANTAGES, columns.SCORES) if it in value)
    return _Amount(
        row=value[columns.REWARD].double() if columns.REWARD in value and not leaf.by_token else None,
        token=next((each.values.double() for each in by_token), None),
        unscored=~scored_rows(value) if leaf.is_reward or columns.UNSCORED in value else None,
    )


def _parts(amount: _Amount) -> list[Tensor]:
    return [part for part in (amount.row, amount.token) if part is not None]


class _Arithmetic:
    """The compiler has spread a row's number over its tokens wherever two sides must be alike."""

    def __init__(self, lengths: Tensor) -> None:
        self._lengths = lengths

    def apply(self, sign: str, *sides: _Amount) -> _Amount:
        if sign == "ramp":
            first, last, start, end, step = (self._rows(side) for side in sides)
            share = torch.where(step <= start, 0, torch.where(step >= end, 1, (step - start) / (end - start)))
            return _Amount(torch.lerp(first, last, share))
        if sign == "spread":
            (side,) = sides
            return _Amount(token=self._tokens(side) + self._spread(self._rows(side)), unscored=side.unscored)
        if sign in ("sum", "mean"):
            (side,) = sides
            total = self._rows(side) + row_sums(self._tokens(side), self._lengths)
            return _Amount(total if sign == "sum" else total / self._lengths.clamp(min=1), unscored=side.unscored)
        if sign in ELEMENTWISE:
            (side,) = sides
            parts = (None if part is None else getattr(part, sign)() for part in (side.row, side.token))
            return self.zeroed(_Amount(next(parts), next(parts), side.unscored))
        left, right = sides
        if sign == "quantile":
            return self._quantile(left, self._rows(right))
        # A sum is scored if any of its rewards is, as in TRL. All else needs each of them.
        unscored = _joined(torch.logical_and if sign in ("+", "-") else torch.logical_or, left.unscored, right.unscored)
        result = _Amount(*self._binary(sign, left, right), unscored)
        is_linear = sign in ("+", "-", "*") or (sign == "/" and right.unscored is None)
        return result if is_linear else self.zeroed(result)

    def zeroed(self, amount: _Amount) -> _Amount:
        """The 0 of an unscored row says nothing, so it passes no comparison, and nothing is divided by it."""
        if amount.unscored is None:
            return amount
        row = None if amount.row is None else amount.row.masked_fill(amount.unscored, 0)
        token = None if amount.token is None else amount.token.masked_fill(self._spread(amount.unscored), 0)
        return _Amount(row, token, amount.unscored)

    def _binary(self, sign: str, left: _Amount, right: _Amount) -> tuple[Tensor | None, Tensor | None]:
        def operate(a: Tensor, b: Tensor) -> Tensor:
            if sign in COMPARISONS:  # values are stored in fp32, where a reward of 0.7 is less than 0.7
                a, b = a.float(), b.float()
            result: Tensor = _OPERATIONS[sign](a, b).double()
            return result

        if left.token is None and right.token is None:
            return operate(self._rows(left), self._rows(right)), None
        if left.row is None and right.row is None:
            return None, operate(self._tokens(left), self._tokens(right))
        if sign in ("+", "-"):
            return operate(self._rows(left), self._rows(right)), operate(self._tokens(left), self._tokens(right))
        scaled, factor = (left, right) if right.token is None else (right, left)
        by_row = None if scaled.row is None else operate(scaled.row, self._rows(factor))
        return by_row, operate(self._tokens(scaled), self._spread(self._rows(factor)))

    def _quantile(self, value: _Amount, share: Tensor) -> _Amount:
        scored = torch.ones_like(share, dtype=torch.bool) if value.unscored is None else ~value.unscored
        numbers = self._rows(value)[scored] if value.token is None else value.token[self._spread(scored)]
        # torch's own takes at most 16 million numbers.
        return _Amount(torch.full_like(share, np.quantile(numbers.numpy(), float(share[0])) if len(numbers) else 0))

    def _rows(self, amount: _Amount) -> Tensor:
        return torch.zeros(len(self._lengths), dtype=torch.float64) if amount.row is None else amount.row

    def _tokens(self, amount: _Amount) -> Tensor:
        return torch.zeros(int(self._lengths.sum()), dtype=torch.float64) if amount.token is None else amount.token

    def _spread(self, by_row: Tensor) -> Tensor:
        return by_row.repeat_interleave(self._lengths)


def _joined(join: Callable[..., Any], left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return left if right is None else right if left is None else join(left, right)
