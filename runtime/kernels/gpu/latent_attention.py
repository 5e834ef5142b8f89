# mypy: allow-untyped-decorators
"""Latent attention on a GPU. A program reads each latent once, for a block of heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distrl.compiler.plan.paging import PAGE_TOKENS
from distrl.runtime.kernels.gpu.paged_attention import join_splits, splits_for

_BLOCK, _TILE = 16, 32  # heads and tokens; a latent is too wide for more


def latent_attention(
    query: Tensor, cached: Tensor, table: Tensor, positions: Tensor, scale: float, output: Tensor
) -> None:
    (rows, heads, width), size = query.shape, output.shape[2]
    blocks = triton.cdiv(heads, _BLOCK)
    splits = splits_for(rows * blocks)
    parts = query.new_empty((rows, heads, splits, size), dtype=torch.float32)
    log_totals = parts.new_empty((rows, heads, splits))
    channels, others = (max(triton.next_power_of_2(each), 16) for each in (size, width - size))
    sizes = {"HEADS": heads, "SIZE": size, "WIDTH": width, "CHANNELS": channels, "OTHERS": others, "SPLITS": splits}
    attend_latents[rows, blocks, splits](
        query, cached, table, table.stride(0), positions, parts, log_totals, scale, PAGE_TOKENS, _BLOCK, _TILE, **sizes
    )
    join_splits[(rows * heads,)](parts, log_totals, output, SIZE=size, CHANNELS=channels, SPLITS=splits)


@triton.jit
def attend_latents(
    query: tl.tensor,
    cached: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    OTHERS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, head, split = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(2)
    channel, other = tl.arange(0, CHANNELS)[None, :], SIZE + tl.arange(0, OTHERS)[None, :]
    own, is_own = row * HEADS + head, (head < HEADS)[:, None]
    plain = tl.load(query + own[:, None] * WIDTH + channel, is_own & (channel < SIZE), other=0.0)
    rotary = tl.load(query + own[:, None] * WIDTH + other, is_own & (other < WIDTH), other=0.0)
    length = tl.load(positions + row).to(tl.int32) + 1

    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, CHANNELS], tl.float32)
    for first in range(split * TILE, length, SPLITS * TILE):
        token = first + tl.arange(0, TILE)
        real = token < length
        page = tl.load(table + row * table_stride + token // PAGE, real, other=0).to(tl.int64)
        at = cached + ((page * PAGE + token % PAGE) * WIDTH)[:, None]
        latents = tl.load(at + channel, real[:, None] & (channel < SIZE), other=0.0)
        turned = tl.load(at + other, real[:, None] & (other < WIDTH), other=0.0)
        scores = tl.dot(plain, tl.trans(latents), input_precision="ieee")
        scores += tl.dot(rotary, tl.trans(turned), input_precision="ieee")
        scores = tl.where(real[None, :], scores * scale, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(latents.dtype), latents, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = higher

    total = tl.maximum(total, 1e-30)  # a split beyond the row's end has no token
    tl.store(
        parts + (own * SPLITS + split)[:, None] * SIZE + channel, mixed / total[:, None], is_own & (channel < SIZE)
    )
    tl.store(log_totals + own * SPLITS + split, top + tl.log(total), head < HEADS)
