"""Micro-batches for a model whose rows cannot be packed: one row to a line, padded at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.runtime.engine.micro_batches import input_length
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.engine.packing import Packed, Packer
from distrl.runtime.sequences import Row
from distrl.runtime.transfer import upload


class Alone:
    """Stands for a process group of one rank."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


@dataclass(frozen=True)
class Padded:
    """No token sees a later one, so padding at the end needs no mask, and leaves a recurrent state alone."""

    tokens: Tensor  # [rows, the longest's tokens]
    cached: int = 0  # a generator's tokens before these

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device).add_(self.cached).expand_as(self.tokens)


Inputs = PackedBatch | Padded


def pack(rows: Sequence[Row], device: torch.device) -> tuple[Inputs, Packed]:
    packed = Packer(None, device, 1, Alone()).pack(rows)
    return packed.inputs, packed


def pad(rows: Sequence[Row], device: torch.device) -> tuple[Inputs, Packed]:
    """The targets' places count through the lines. No rows give filler."""
    width = max([1, *map(input_length, rows)])
    tokens = np.zeros((max(len(rows), 1), width), np.int64)
    sources, labels = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for line, row in enumerate(rows):
        own, targets = row.tokens.numpy(), np.flatnonzero(row.targets.numpy())
        tokens[line, : len(own)] = own[:width]
        sources.append(line * width + targets - 1)
        labels.append(own[targets])
    order = np.arange(sum(map(len, labels)))
    inputs: Any = Padded(upload(tokens, device))
    return inputs, Packed(
        inputs,
        counts=[len(each) for each in labels[1:]],
        sources=upload(np.concatenate(sources), device),
        predictors=order,
        labels=np.concatenate(labels),
        places=upload(order, device),
    )


def padded_batches(
    rows: Sequence[Row], most_rows: int | None, most_tokens: int | None, keep_groups: bool
) -> list[list[int]]:
    """Rows of like length go together. Padding counts against `most_tokens`, and a kept group as one row."""
    units: dict[object, list[int]] = {}
    for number, row in enumerate(rows):
        units.setdefault((row.group,) if keep_groups and row.group >= 0 else number, []).append(number)
    lengths = [input_length(row) for row in rows]
    batches: list[list[int]] = []
    width = count = 0
    for unit in sorted(units.values(), key=lambda unit: -max(lengths[number] for number in unit)):
        if batches and (
            (len(batches[-1]) + len(unit)) * width <= most_tokens if most_tokens else count < (most_rows or 1)
        ):
            batches[-1] += unit
            count += 1
        else:
            batches.append(list(unit))
            width, count = max(lengths[number] for number in unit), 1
    return [sorted(batch) for batch in batches]
