"""Batches in Ray's object store, one object for each column of each block of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import ray
import torch
from torch import Tensor

from distrl.runtime.batch import Batch, Ragged, Rows
from distrl.runtime.batch.batch import check_columns
from distrl.runtime.batch.ragged import row_numbers
from distrl.runtime.workers.packing import INLINE_BYTES, Serialized, concatenate, pack, unpack

# A reader on another node pulls whole objects, so it gets at most this much beyond its rows at either end.
BLOCK_BYTES = 16 * 2**20

Held = Any  # a Serialized, or the reference to one in the object store


def load(held: Sequence[Held]) -> list[Serialized]:
    references = [it for it in held if not isinstance(it, Serialized)]
    loaded = iter(ray.get(references) if references else ())
    return [it if isinstance(it, Serialized) else next(loaded) for it in held]


@dataclass(frozen=True)
class Block:
    rows: int
    columns: dict[str, Held]
    objects: frozenset[str]  # the columns that are lists
    meta: Held | None


def store(batch: Batch, may_inline: bool, only_node: bool) -> list[Block]:
    """The objects stay on this node until a reader asks for them."""
    tensors = (column.values if isinstance(column, Ragged) else column for _, column in batch.items())
    size = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
    # Storing an object costs as much as copying 30 MiB, and a reader on this node copies just its rows anyway.
    count = 1 if only_node else max(1, min(len(batch), -(-size // BLOCK_BYTES)))
    objects = frozenset(name for name, column in batch.items() if isinstance(column, list))
    meta = pack(dict(batch.meta)) if batch.meta else None
    blocks = []
    for part in batch.split(count) if count > 1 else [batch]:
        columns: dict[str, Held] = {name: pack(column) for name, column in part.items()}
        if may_inline and sum(it.size for it in [*columns.values(), meta] if it) <= INLINE_BYTES:
            blocks.append(Block(len(part), columns, objects, meta))
        else:
            references = {name: ray.put(packed) for name, packed in columns.items()}
            blocks.append(Block(len(part), references, objects, meta and ray.put(meta)))
    return blocks


@dataclass(frozen=True)
class StoredRows:
    """A RowSource over blocks. What it fetches is a private copy, which the reader may write into."""

    blocks: Sequence[Block]
    columns: tuple[str, ...]
    order: Tensor | None = None  # where each row is in the blocks laid end to end, unless they are in order

    @classmethod
    def of(cls, blocks: Sequence[Block], order: Tensor | None = None) -> "StoredRows":
        blocks = [block for block in blocks if block.rows] or blocks[:1]
        for block in blocks[1:]:
            if block.columns.keys() != blocks[0].columns.keys():
                raise ValueError(f"ranks gave different columns: {list(blocks[0].columns)} and {list(block.columns)}")
        return cls(blocks, tuple(blocks[0].columns) if blocks else (), order)

    def __len__(self) -> int:
        return sum(block.rows for block in self.blocks)

    def select(self, columns: Iterable[str]) -> "StoredRows":
        return replace(self, columns=tuple(check_columns(columns, self.columns))) if self.blocks else self

    def fetch(self, rows: Rows | None = None, columns: Iterable[str] | None = None) -> Batch:
        if columns is not None:
            return self.select(columns).fetch(rows)
        numbers = row_numbers(slice(None) if rows is None else rows, len(self))
        if self.order is not None:
            numbers = self.order[slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers]
        if isinstance(numbers, range):
            return self._gather(numbers)
        ascending, asked = numbers.unique(return_inverse=True)
        batch = self._gather(ascending)
        return batch if torch.equal(ascending, numbers) else batch.index(asked)

    def _gather(self, ascending: range | Tensor) -> Batch:
        shares = []
        for block, stop in zip(self.blocks, accumulate(block.rows for block in self.blocks), strict=True):
            start = stop - block.rows
            if isinstance(ascending, range):
                rows: range | Tensor = range(max(ascending.start, start) - start, min(ascending.stop, stop) - start)
            else:
                rows = ascending[(ascending >= start) & (ascending < stop)] - start
            if len(rows):
                shares.append((block, rows))
        # No rows still have types, which only a block can tell.
        shares = shares or [(block, range(0)) for block in self.blocks[:1]]
        wanted = [[*(block.columns[name] for name in self.columns), *filter(None, [block.meta])] for block, _ in shares]
        loaded = iter(load([held for some in wanted for held in some]))  # at once, so that transfers overlap
        parts = []
        for block, rows in shares:
            # Tensors are copied once, by `concatenate`.
            columns = {name: unpack(next(loaded), copy=name in block.objects) for name in self.columns}
            parts.append(Batch(columns, block.meta and unpack(next(loaded)), rows=block.rows).index(rows))
        return Batch.concat(parts, concatenate)
