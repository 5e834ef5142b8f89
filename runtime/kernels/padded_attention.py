"""Attention through torch's `scaled_dot_product_attention`, on spans that are padded to common shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distrl.runtime.kernels.spans import AttentionMetadata, Indices, Scores, Selection, select, selection

# Spans share a kernel call while the shortest is at least this share of the longest, or both are tiny.
_SIMILAR = 0.75
_TINY = 16


class _Block(NamedTuple):
    """Spans that are padded to one shape. Padding comes last, so causality hides it from every real query."""

    spans: int
    queries: Indices
    keys: Indices


class PaddedAttention:
    def __init__(self, spans: Sequence[AttentionMetadata], keys: int, device: torch.device) -> None:
        self._blocks: list[_Block] = []
        results, filled = np.empty(sum(span.length for span in spans), np.int64), 0
        for similar in _similar_spans(spans, math.inf if device.type == "cpu" else keys):
            width, depth = max(span.length for span in similar), max(len(span.keys) for span in similar)
            queries = [span.start + np.arange(width).clip(max=span.length - 1) for span in similar]
            seen = [span.keys.take(np.arange(depth), mode="clip") for span in similar]
            self._blocks.append(_Block(len(similar), np.concatenate(queries), np.concatenate(seen)))
            for span in similar:
                results[span.start : span.start + span.length] = filled + np.arange(span.length)
                filled += width
        # A CPU selects for all blocks at once, since each selection's backward pass fills a whole tensor.
        calls = [self._blocks] if device.type == "cpu" else [[block] for block in self._blocks]
        self._calls = [
            (
                blocks,
                selection(np.concatenate([block.queries for block in blocks]), device),
                selection(np.concatenate([block.keys for block in blocks]), device),
            )
            for blocks in calls
        ]
        self._results = selection(results, device)
        self._masks: dict[tuple[int, int, int], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        outputs = []
        for call in self._calls:
            arguments = query, key, value, scores, *call
            if query.is_cpu or not torch.is_grad_enabled():
                outputs += self._attend_all(*arguments)
            else:  # a GPU has no room to keep keys for each head and each sample of a prompt
                outputs += checkpoint(
                    self._attend_all, *arguments, use_reentrant=False, preserve_rng_state=scores.dropout > 0
                )
        return select(torch.cat(outputs) if len(outputs) > 1 else outputs[0], self._results)

    def _attend_all(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scores: Scores,
        blocks: list[_Block],
        queries: Selection,
        keys: Selection,
    ) -> list[Tensor]:
        query_counts, key_counts = [len(block.queries) for block in blocks], [len(block.keys) for block in blocks]
        inputs = zip(
            blocks,
            _split(select(query, queries), query_counts),
            _split(select(key, keys), key_counts),
            _split(select(value, keys), key_counts),
            strict=True,
        )
        return [self._attend(block.spans, q, k, v, scores) for block, q, k, v in inputs]

    def _attend(self, spans: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        query, key, value = (each.unflatten(0, (spans, -1)).transpose(1, 2) for each in (query, key, value))
        if query.is_cuda:  # of CUDA's fused kernels, only flash attention takes grouped queries
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        mask = self._mask(query, key.shape[2], scores.window)
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scores.dropout, is_causal=mask is None, scale=scores.scale, enable_gqa=query.is_cpu
        )
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, query: Tensor, keys: int, window: int) -> Tensor | None:
        """A causal mask that ends at the last key, where torch's `is_causal` starts at the first."""
        queries, window = query.shape[2], window if window < keys else 0
        if queries == keys and not window:
            return None
        if (known := self._masks.get((queries, keys, window))) is not None:
            return known
        # A GPU's kernel wants rows that start at multiples of 16.
        mask = (
            query.new_full((queries, keys + -keys % 16), -torch.inf)
            if query.is_cuda
            else torch.full((queries, keys), -torch.inf)
        )
        too_old = mask.tril(keys - queries - window) if window else None
        mask = mask.triu_(keys - queries + 1)
        mask = (mask if too_old is None else mask.add_(too_old))[:, :keys]
        if query.is_cpu:
            self._masks[queries, keys, window] = mask
        return mask


def _similar_spans(spans: Sequence[AttentionMetadata], most_keys: float) -> list[list[AttentionMetadata]]:
    blocks: list[list[AttentionMetadata]] = []
    for span in sorted(spans, key=lambda span: (span.earlier, -span.length)):
        first = blocks[-1][0] if blocks else None
        is_similar = first and first.earlier == span.earlier and first.length <= max(span.length / _SIMILAR, _TINY)
        if first and is_similar and (len(blocks[-1]) + 1) * len(first.keys) <= most_keys:
            blocks[-1].append(span)
        else:
            blocks.append([span])
    return blocks


def _split(rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
    # The backward pass of a split copies, even for one piece.
    return rows.split(counts) if len(counts) > 1 else [rows]
