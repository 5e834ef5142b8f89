# mypy: allow-untyped-decorators
"""Paged attention on a GPU. Each key and value is read once, in its own dtype, for all the queries of its head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distrl.compiler.plan.paging import PAGE_TOKENS

_TILE = 64
# Few rows would leave most of a GPU idle, so their tokens are split until there are about this many programs.
_PROGRAMS = 512
_MOST_SPLITS = 16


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
    """Its launches depend on shapes alone, so a CUDA graph can hold them."""
    (rows, query_heads, size), heads = query.shape, key.shape[1]
    splits = splits_for(rows * heads)
    parts = query.new_empty((rows, query_heads, splits, size), dtype=torch.float32)
    log_totals = parts.new_empty((rows, query_heads, splits))
    sizes = constants(query_heads // heads, heads, size, splits)
    paging = anchor, shift, keys.storage_offset(), values.storage_offset(), table, table.stride(0), positions
    store_new[rows, heads](key, value, *paging, **{it: sizes[it] for it in ("HEADS", "SIZE", "PAGE", "CHANNELS")})
    attend_split[rows, heads, splits](query, *paging, parts, log_totals, size**-0.5, WINDOW=window, **sizes)
    join_splits[(rows * query_heads,)](parts, log_totals, output, SIZE=size, CHANNELS=sizes["CHANNELS"], SPLITS=splits)


def splits_for(programs: int) -> int:
    return min(int(triton.next_power_of_2(triton.cdiv(_PROGRAMS, programs))), _MOST_SPLITS)


def constants(group: int, heads: int, size: int, splits: int) -> dict[str, int]:
    """A product's sides are powers of two, of at least 16."""
    queries, channels = (max(triton.next_power_of_2(each), 16) for each in (group, size))
    sizes = {"GROUP": group, "HEADS": heads, "SIZE": size, "PAGE": PAGE_TOKENS, "SPLITS": splits}
    return sizes | {"QUERIES": queries, "CHANNELS": channels, "TILE": _TILE if size <= 128 else _TILE // 2}


@triton.jit
def store_new(
    key: tl.tensor,
    value: tl.tensor,
    anchor: tl.tensor,
    shift: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNELS)
    token, real = tl.load(positions + row), channel < SIZE
    page = tl.load(table + row * table_stride + token // PAGE).to(tl.int64)
    own = (row * HEADS + head) * SIZE + channel
    at = anchor + tl.load(shift) + ((page * PAGE + token % PAGE) * HEADS + head) * SIZE + channel
    tl.store(at + keys_at, tl.load(key + own, real), real)
    tl.store(at + values_at, tl.load(value + own, real), real)


@triton.jit
def attend_split(
    query: tl.tensor,
    anchor: tl.tensor,
    shift: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, channel = tl.arange(0, QUERIES), tl.arange(0, CHANNELS)
    own = (row * HEADS + head) * GROUP + member
    is_own = (member < GROUP)[:, None] & (channel < SIZE)[None, :]
    queries = tl.load(query + own[:, None] * SIZE + channel[None, :], is_own, other=0.0)
    length = tl.load(positions + row).to(tl.int32) + 1
    cache = anchor + tl.multiple_of(tl.load(shift), 16)  # allocations are aligned, which allows wide loads
    keys, values = cache + keys_at, cache + values_at

    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, CHANNELS], tl.float32)
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(length - WINDOW, 0)
    for first in range(oldest + split * TILE, length, SPLITS * TILE):
        token = first + tl.arange(0, TILE)
        real = token < length
        page = tl.load(table + row * table_stride + token // PAGE, real, other=0).to(tl.int64)
        at = (((page * PAGE + token % PAGE) * HEADS + head) * SIZE)[:, None] + channel[None, :]
        stored = real[:, None] & (channel < SIZE)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, stored, other=0.0)), input_precision="ieee") * scale
        scores = tl.where(real[None, :], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        tile = tl.load(values + at, stored, other=0.0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(tile.dtype), tile, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = higher

    total = tl.maximum(total, 1e-30)  # a split beyond the row's end has no token
    tl.store(parts + (own * SPLITS + split)[:, None] * SIZE + channel[None, :], mixed / total[:, None], is_own)
    tl.store(log_totals + own * SPLITS + split, top + tl.log(total), member < GROUP)


@triton.jit
def join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    own, channel = tl.program_id(0), tl.arange(0, CHANNELS)
    split = own * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + split)
    shares = tl.exp(logs - tl.max(logs, 0))
    each = tl.load(parts + split[:, None] * SIZE + channel[None, :], (channel < SIZE)[None, :], other=0.0)
    joined = tl.sum(each * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + own * SIZE + channel, joined.to(output.dtype.element_ty), channel < SIZE)
