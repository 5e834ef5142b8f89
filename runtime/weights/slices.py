"""Rectangular parts of canonical tensors, which are named and shaped as on the Hugging Face hub."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, slots=True)
class TensorSlice:
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @staticmethod
    def whole(name: str, shape: tuple[int, ...]) -> "TensorSlice":
        return TensorSlice(name, shape, (0,) * len(shape), shape)

    @property
    def count(self) -> int:
        return prod(self.size)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offset, self.size, strict=True))

    def within(self, outer: "TensorSlice") -> tuple[slice, ...]:
        """Where this slice lies in a tensor that holds `outer`."""
        spans = zip(self.offset, outer.offset, self.size, strict=True)
        return tuple(slice(first - origin, first - origin + size) for first, origin, size in spans)

    def narrow(self, axis: int, first: int, size: int) -> "TensorSlice":
        offset, sizes = list(self.offset), list(self.size)
        offset[axis] += first
        sizes[axis] = size
        return TensorSlice(self.name, self.shape, tuple(offset), tuple(sizes))

    def flipped(self) -> "TensorSlice":
        return TensorSlice(self.name, self.shape[::-1], self.offset[::-1], self.size[::-1])

    def overlap(self, other: "TensorSlice") -> "TensorSlice | None":
        pairs = list(zip(self.index, other.index, strict=True))
        offset = tuple(max(ours.start, theirs.start) for ours, theirs in pairs)
        size = tuple(min(ours.stop, theirs.stop) - first for (ours, theirs), first in zip(pairs, offset, strict=True))
        return TensorSlice(self.name, self.shape, offset, size) if min(size) > 0 else None


# A source or a sink of weights: some slices, each with the tensor that holds its values.
Views = list[tuple[TensorSlice, torch.Tensor]]


def on_host(slices: Iterable[TensorSlice], dtype: torch.dtype) -> Views:
    """A sink in the host's memory."""
    return [(each, torch.zeros(each.size, dtype=dtype)) for each in slices]


def copy_views(source: Views, sink: Views) -> None:
    """Between two that have the same slices."""
    values = dict(source)
    for slice_, tensor in sink:
        tensor.copy_(values[slice_])
