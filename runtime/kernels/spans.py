"""Who attends to whom in a packed batch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distrl.runtime.transfer import upload

Indices = NDArray[np.int64]
Selection = Tensor | slice


class Scores(NamedTuple):
    """How a layer's attention treats the products of queries and keys."""

    scale: float | None = None  # by default, 1 over the root of the head's size
    window: int = 0
    dropout: float = 0.0


class AttentionMetadata(NamedTuple):
    """Consecutive queries of one row. The last `length` keys are their own, and they see all keys before those."""

    start: int
    length: int
    keys: Indices

    @property
    def earlier(self) -> int:
        return len(self.keys) - self.length


def selection(order: Indices, device: torch.device) -> Selection:
    """The indices, or a slice when they are consecutive."""
    first = int(order[0])
    is_range = np.array_equal(order, np.arange(first, first + len(order)))
    return slice(first, first + len(order)) if is_range else upload(order, device)


def select(rows: Tensor, chosen: Selection) -> Tensor:
    if isinstance(chosen, Tensor):
        return rows.index_select(0, chosen)
    # The backward pass of a slice copies, even for the whole.
    return rows if chosen == slice(0, len(rows)) else rows[chosen]
