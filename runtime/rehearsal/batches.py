"""The batches that ask the most of one rank, among those that a spec allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import ceil

import torch

from distrl.compiler.plan.calls import Value
from distrl.compiler.plan.paging import ASSUMED_ROWS
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.micro_batches import MicroBatches
from distrl.runtime.sequences import Row


@dataclass(frozen=True)
class Demand:
    """Of one call on one dp replica."""

    role: ModelRole
    value: Value
    sides: int  # the sequences of a row that is a pair or a whole group
    updates: int
    vocab: int
    replicas: int = 1  # that the rank serves

    @property
    def keep_groups(self) -> bool:
        return self.sides > 1

    def usual(self) -> list[Row]:
        """Whole groups, every row at its greatest length."""
        return self._first_passes(self._rows(self._new, self.value.group))

    def unusual(self) -> Iterator[list[Row]]:
        value, budget = self.value, self.role.micro_tokens
        # Rows without an advantage are skipped and groups are shared out, so neighbours can have different prompts.
        for sharing in range(1, value.group + 1):
            strangers = self._first_passes(self._rows(self._new, sharing))
            if len({row.group for row in strangers}) <= ceil(self._all_rows / value.group):
                break
        rest = (budget or 0) % (self.sides * (len(strangers[0].tokens) - 1)) // self.sides
        if budget and sharing == 1 and 0 < rest < budget // self.sides:  # a shorter row fills what whole ones leave
            prompts = ceil(self._all_rows / value.group) * self.sides
            spare = self._rows(self._new, 1)[len(strangers) : prompts][: self._passes * self.sides]
            strangers += [Row(row.tokens[: rest + 1], torch.arange(rest + 1) > 0, row.group) for row in spare]
        yield strangers
        if value.group > 1 and budget:  # many short samples, each of which attends to the whole prompt
            yield self._first_passes(self._rows(max(2, min(self._new, budget // self._own_rows)), value.group))

    @property
    def _all_rows(self) -> int:
        return ceil((self.value.rows or ASSUMED_ROWS * self.value.group) / self.updates)

    @property
    def _own_rows(self) -> int:
        return ceil(self._all_rows / self.role.parallel.dp) * self.replicas

    @property
    def _new(self) -> int:
        return self.value.new_tokens or max(1, self.value.prompt_tokens - 1)

    @property
    def _passes(self) -> int:
        """Enough to fill the pipeline."""
        parallel, edge = self.role.parallel, self.role.edge
        if edge and edge.lags:
            return (max(edge.lags.training, default=0) + 2) * self.replicas
        return parallel.pp * (2 if parallel.vpp > 1 else 1)

    def _rows(self, new: int, group: int) -> list[Row]:
        prompt = max(1, self.value.prompt_tokens) if self.value.new_tokens else 1
        each = self.role.micro_batch or (self.role.micro_tokens or 0) // new + 2
        rows, marks = [], count(1)
        for number in range(min(self._own_rows, max(group, each) * self._passes)):
            for _ in range(self.sides):
                tokens = torch.full((prompt + new,), next(marks) % self.vocab)  # no two samples begin alike
                tokens[:prompt] = 0
                targets = torch.arange(len(tokens)) >= (len(tokens) - 1 if self.role.kind == "reward_model" else prompt)
                shares = self.value.new_tokens and self.role.kind != "reward_model"
                rows.append(Row(tokens, targets, number // group, prompt if shares else 0))
        return rows

    def _first_passes(self, rows: list[Row]) -> list[Row]:
        batches = MicroBatches(rows, self.role.micro_batch, self.role.micro_tokens, self.keep_groups)
        return [rows[index] for batch in batches.spread_over(len(batches))[: self._passes] for index in batch]
