"""Attention of one new token for each row, over a paged cache.

A kernel sees one layer's keys and values as [pages, PAGE_TOKENS, kv heads, head size], whatever their order in memory.
`table` has each row's pages, and `positions` the place of its new token, whose key and value the kernel stores.
"""

import torch
from torch import Tensor
from torch.nn import functional

from distrl.compiler.plan.paging import PAGE_TOKENS
from distrl.runtime.kernels import cpu
from distrl.runtime.kernels.operator import operator


class PlainPagedAttention:
    """Gathers each row's pages. It runs anywhere, and is the oracle of the others."""

    follows_cache = False  # whether its recorded launches read the cache that `view` was given last

    def view(self, memory: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """Lays keys and values out in `memory`, which is [2, pages, the values of a page]."""
        keys, values = memory.unflatten(2, (PAGE_TOKENS, heads, -1))
        return keys, values

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cached: tuple[Tensor, Tensor],
        table: Tensor,
        positions: Tensor,
        window: int = 0,
    ) -> Tensor:
        at = table.gather(1, (positions // PAGE_TOKENS)[:, None])[:, 0], positions % PAGE_TOKENS
        cached[0][at], cached[1][at] = key, value
        # Slots beyond a row's end may hold anything, NaN too, so its last token stands in for them.
        places = torch.arange(table.shape[1] * PAGE_TOKENS, device=table.device)
        seen, places = places <= positions[:, None], places.minimum(positions[:, None])
        if window:
            seen &= places > positions[:, None] - window
        pages, slots = table.gather(1, places // PAGE_TOKENS), places % PAGE_TOKENS
        keys, values = (each[pages, slots].transpose(1, 2) for each in cached)
        grouped = query.unflatten(1, (key.shape[1], -1))
        return functional.scaled_dot_product_attention(grouped, keys, values, seen[:, None, None]).flatten(1, 2)


class CpuPagedAttention(PlainPagedAttention):
    def view(self, memory: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        keys = memory[0].unflatten(1, (heads, -1, PAGE_TOKENS)).permute(0, 3, 1, 2)
        return keys, memory[1].unflatten(1, (heads, PAGE_TOKENS, -1)).transpose(1, 2)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cached: tuple[Tensor, Tensor],
        table: Tensor,
        positions: Tensor,
        window: int = 0,
    ) -> Tensor:
        if window:
            return super().__call__(query, key, value, cached, table, positions, window)
        query, (rows, heads, size) = query.contiguous(), key.shape
        output = torch.empty_like(query)
        tensors = (query, key.contiguous(), value.contiguous(), *cached, output, table.contiguous(), positions)
        cpu.call("paged_attention", *tensors, rows, heads, query.shape[1] // heads, size, table.shape[1])
        return output


class TritonPagedAttention(PlainPagedAttention):
    follows_cache = True
    _anchor: Tensor | None = None

    def view(self, memory: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        if self._anchor is None:
            self._anchor, self._shift = memory.new_empty(1), memory.new_empty(1, dtype=torch.int64)
        self._shift.fill_((memory.untyped_storage().data_ptr() - self._anchor.data_ptr()) // memory.itemsize)
        return super().view(memory, heads)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cached: tuple[Tensor, Tensor],
        table: Tensor,
        positions: Tensor,
        window: int = 0,
    ) -> Tensor:
        assert self._anchor is not None
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        output = torch.empty_like(query)
        paged_attention(query, key, value, *cached, self._anchor, self._shift, table, positions, window, output)
        return output


@operator("keys", "values", "output")
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    anchor: Tensor,
    shift: Tensor,
    table: Tensor,
    positions: Tensor,
    window: int,
    output: Tensor,
) -> None:
    """A GPU finds the cache `shift` values after `anchor`, and reads that as it runs. So graphs survive a move."""
    used = table[:, : int(positions.max()) // PAGE_TOKENS + 1]
    output.copy_(PlainPagedAttention()(query, key, value, (keys, values), used, positions, window))


def paged_attention_for(device: torch.device, dtype: torch.dtype, head_size: int, fused: bool) -> PlainPagedAttention:
    if fused:
        return TritonPagedAttention()
    if device.type == "cpu" and dtype == torch.float32 and head_size % 16 == 0 and cpu.library():
        return CpuPagedAttention()
    return PlainPagedAttention()
