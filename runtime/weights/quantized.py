"""Widens FP8 and MXFP4 weights as they are read. A rank reads its own slice, and the scales that cover it."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from distrl.runtime.errors import InputError
from distrl.runtime.weights.slices import TensorSlice

PACKED = "_packed"  # follows the name of a weight that has two 4-bit values in each byte
SCALES = ("_scale_inv", "_scale")  # whichever it is called, a scale multiplies
BLOCKS, BLOCK_SCALES = "_blocks", "_scales"  # the same two, as gpt-oss publishes its experts
_FOUR_BITS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    name: str
    lazy: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """As the model has it."""
        *rows, columns = self.lazy.get_shape() or [1]
        return (*rows, columns * (2 if self.name.endswith(PACKED) else 1))

    @property
    def is_narrow(self) -> bool:
        return self.name.endswith(PACKED) or self.lazy.get_dtype().startswith("F8")

    def read(self, slice_: TensorSlice) -> Tensor:
        *rows, columns = slice_.index
        if not self.name.endswith(PACKED):
            values: Tensor = self.lazy[slice_.index] if self.lazy.get_shape() else self.lazy[...].reshape(1)
            return values
        pairs = self.lazy[(*rows, slice(columns.start // 2, ceil(columns.stop / 2)))].long()
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        return _FOUR_BITS[codes.narrow(-1, columns.start % 2, slice_.size[-1])]


def widened(weight: Stored, scale: Stored, slice_: TensorSlice, block: tuple[int, ...]) -> Tensor:
    """In fp32. A scale covers the whole tensor, a row, a group in a row, or a `block` of rows and columns."""
    grid = scale.shape + (1,) * (len(slice_.shape) - len(scale.shape))
    blocks = (0,) * (len(grid) - len(block)) + block
    steps = [_step(size, count, given) for size, count, given in zip(slice_.shape, grid, blocks, strict=False)]
    if len(grid) != len(slice_.shape) or not all(steps):
        raise InputError(f"`{scale.name}` has shape {list(scale.shape)}, which does not tile {list(slice_.shape)}")
    places = [torch.arange(span.start, span.stop) // step for span, step in zip(slice_.index, steps, strict=True)]
    offset, size = zip(*((int(each[0]), int(each[-1] - each[0]) + 1) for each in places), strict=True)
    axes = len(scale.shape)
    factors = scale.read(TensorSlice(scale.name, scale.shape, offset[:axes], size[:axes])).reshape(size)
    # A byte is a power of two.
    factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
    for axis, each in enumerate(places):
        factors = factors.index_select(axis, each - each[0]) if size[axis] > 1 else factors
    return weight.read(slice_).float() * factors


def shape_of_blocks(blocks: Stored) -> tuple[int, ...]:
    """The file has [experts, outputs, groups, bytes], and the model [experts, inputs, outputs]."""
    if len(blocks.shape) != 4:
        raise InputError(f"`{blocks.name}` has shape {list(blocks.shape)}, but MXFP4 blocks have four axes")
    experts, outputs, groups, width = blocks.shape
    return experts, 2 * groups * width, outputs


def widened_blocks(blocks: Stored, scales: Stored, slice_: TensorSlice) -> Tensor:
    """In fp32. Only the slice's experts are read, one at a time."""
    if shape_of_blocks(blocks) != slice_.shape or scales.shape != blocks.shape[:3]:
        raise InputError(f"`{blocks.name}` and `{scales.name}` do not make a tensor of shape {list(slice_.shape)}")
    result = torch.empty(slice_.size)
    for place, expert in enumerate(range(slice_.offset[0], slice_.offset[0] + slice_.size[0])):
        pairs, powers = blocks.lazy[expert].long(), scales.lazy[expert].float() - 127
        values = _FOUR_BITS[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)] * powers.exp2()[..., None]
        result[place] = values.flatten(1).T[slice_.index[1:]]
    return result


def _step(size: int, scales: int, block: int) -> int:
    """The values along one axis that share a scale, or 0 if no number fits. The last block may be short."""
    if block and ceil(size / block) == scales:
        return block
    return 0 if size % scales else size // scales
