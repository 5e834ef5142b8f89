"""Attention and positions. Every pass runs on one packed batch of tokens, which knows who attends to whom."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from distrl.compiler.plan.hf_config import Maths, rope_frequencies

Indices = NDArray[np.int64]
# Spans share a kernel call while the shortest is at least this share of the longest, or both are tiny.
_SIMILAR = 0.75
_TINY = 16


class Rope:
    def __init__(self, maths: Maths, head_size: int, dtype: torch.dtype, device: torch.device) -> None:
        frequencies, self._factor = rope_frequencies(maths, head_size)
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._dtype = dtype

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The factors on each channel and on its partner, which is half a head away."""
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos() * self._factor, angles.sin() * self._factor
        return torch.cat([cos, cos], -1).to(self._dtype), torch.cat([-sin, sin], -1).to(self._dtype)


class PackedBatch(PackedSeqParams):  # type: ignore[misc]
    """The tokens that one rank feeds to the model. Megatron hands it on to every layer's `CoreAttention`."""

    def __init__(self, tokens: Tensor, positions: Tensor, rope: Rope | None) -> None:
        super().__init__(qkv_format="thd")
        self.tokens, self.positions = tokens, positions
        self._rotation = rope.at(positions) if rope else None

    def rotate(self, heads: Tensor) -> Tensor:
        if self._rotation is None:
            return heads
        own, partner = self._rotation
        return torch.addcmul(heads * own, heads.roll(heads.shape[-1] // 2, -1), partner)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """Takes and gives [tokens, heads, head size]."""
        raise NotImplementedError


class CoreAttention(nn.Module):
    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1
        self._dropout = config.attention_dropout

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: PackedBatch, **_: Any
    ) -> Tensor:
        inputs, dropout = packed_seq_params, self._dropout if self.training else 0.0
        return inputs.attend(self._layer, inputs.rotate(query), inputs.rotate(key), value, dropout)


class AttentionMetadata(NamedTuple):
    """Consecutive queries of one row. The last `length` keys are their own, and they see all keys before those."""

    start: int
    length: int
    keys: Indices

    @property
    def earlier(self) -> int:
        return len(self.keys) - self.length


class _Block(NamedTuple):
    """Spans that are padded to one shape. Padding comes last, so causality hides it from every real query."""

    spans: int
    queries: int
    keys: int
    mask: Tensor | None


class PackedRows(PackedBatch):
    """Whole rows, end to end. The cost follows each row's own length: no mask covers the batch."""

    def __init__(
        self,
        tokens: Tensor,
        positions: Tensor,
        rope: Rope | None,
        spans: Sequence[AttentionMetadata],
        cp_group: Any = None,
    ) -> None:
        """Under cp, a span's keys count through every rank's tokens, in rank order."""
        super().__init__(tokens, positions, rope)
        self.spans, self._peers = spans, cp_group
        self._blocks: list[_Block] = []
        queries: list[Indices] = []
        keys: list[Indices] = []
        results = np.empty(len(tokens), np.int64)
        filled = 0
        for similar in _similar_spans(spans):
            width, depth = max(span.length for span in similar), max(len(span.keys) for span in similar)
            self._blocks.append(_Block(len(similar), width, depth, _mask(width, depth, tokens.device)))
            for span in similar:
                queries.append(span.start + np.arange(width).clip(max=span.length - 1))
                keys.append(span.keys.take(np.arange(depth), mode="clip"))
                results[span.start : span.start + span.length] = filled + np.arange(span.length)
                filled += width
        self._queries, self._keys, self._results = (
            _selection(order, tokens.device) for order in (np.concatenate(queries), np.concatenate(keys), results)
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        if self._peers is not None:
            both = torch.stack([key, value], 1)
            key, value = tensor_parallel.gather_from_sequence_parallel_region(both, group=self._peers).unbind(1)
        query_counts = [block.spans * block.queries for block in self._blocks]
        key_counts = [block.spans * block.keys for block in self._blocks]
        inputs = zip(
            self._blocks,
            _split(_select(query, self._queries), query_counts),
            _split(_select(key, self._keys), key_counts),
            _split(_select(value, self._keys), key_counts),
            strict=True,
        )
        outputs = [_attend(block, q, k, v, dropout) for block, q, k, v in inputs]
        return _select(torch.cat(outputs) if len(outputs) > 1 else outputs[0], self._results)


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    query, key, value = (each.unflatten(0, (block.spans, -1)).transpose(1, 2) for each in (query, key, value))
    if query.is_cuda:
        # Of CUDA's fused kernels only flash attention takes grouped queries, and it needs 16 bits and a recent GPU.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, block.mask, dropout, is_causal=block.mask is None, enable_gqa=query.is_cpu
    )
    return output.transpose(1, 2).flatten(0, 1)


def _similar_spans(spans: Sequence[AttentionMetadata]) -> list[list[AttentionMetadata]]:
    blocks: list[list[AttentionMetadata]] = []
    for span in sorted(spans, key=lambda span: (span.earlier, -span.length)):
        first = blocks[-1][0] if blocks else None
        if first and first.earlier == span.earlier and first.length <= max(span.length / _SIMILAR, _TINY):
            blocks[-1].append(span)
        else:
            blocks.append([span])
    return blocks


def _mask(queries: int, keys: int, device: torch.device) -> Tensor | None:
    """A causal mask that ends at the last key, where torch's `is_causal` starts at the first."""
    if queries == keys:
        return None
    if device.type == "cuda":
        return causal_lower_right(queries, keys)
    return torch.full((queries, keys), -torch.inf).triu_(keys - queries + 1)


def _selection(order: Indices, device: torch.device) -> Tensor | int:
    """The indices, or just their count when they are already in order."""
    return len(order) if np.array_equal(order, np.arange(len(order))) else torch.from_numpy(order).to(device)


def _select(rows: Tensor, selection: Tensor | int) -> Tensor:
    if isinstance(selection, Tensor):
        return rows.index_select(0, selection)
    return rows if len(rows) == selection else rows[:selection]


def _split(rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
    # The backward pass of a split copies, even for one piece.
    return rows.split(counts) if len(counts) > 1 else [rows]
