"""Flash attention over packed spans: no padding, and no key for each query head.

Samples of one prompt need its keys before their own. Those are gathered for a call, and again in the backward pass,
so they are never saved for each sample. torch's `varlen_attn` would save them, hence the operators beneath it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.compiler.plan.kernels import KEY_COPIES, SEQUENCE_PADDING
from distrl.runtime.kernels.spans import AttentionMetadata, Scores, Selection, select, selection
from distrl.runtime.transfer import upload


class _Call(NamedTuple):
    queries: slice
    keys: Selection
    lengths: tuple[Tensor, Tensor, int, int]  # as the kernel takes them: both sides' ends, and their longest


class VarlenAttention:
    def __init__(self, spans: Sequence[AttentionMetadata], keys: int, device: torch.device) -> None:
        calls: list[list[AttentionMetadata]] = []
        room = 0
        for span in sorted(spans, key=lambda span: span.start):
            if (room := room - len(span.keys) - SEQUENCE_PADDING) < 0:
                calls.append([])
                room = KEY_COPIES * (keys + SEQUENCE_PADDING) - len(span.keys) - SEQUENCE_PADDING
            calls[-1].append(span)
        self._calls = [_call(each, device) for each in calls]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        output: Tensor = _Flash.apply(query, key, value, self._calls, scores)  # type: ignore[no-untyped-call]
        return output


def _call(spans: list[AttentionMetadata], device: torch.device) -> _Call:
    lengths = np.array([(0, 0), *((span.length, len(span.keys)) for span in spans)])
    query_ends, key_ends = upload(np.ascontiguousarray(lengths.cumsum(0).T, np.int32), device)
    most_queries, most_keys = lengths.max(0).tolist()
    queries = slice(spans[0].start, spans[-1].start + spans[-1].length)
    keys = selection(np.concatenate([span.keys for span in spans]), device)
    return _Call(queries, keys, (query_ends, key_ends, most_queries, most_keys))


def _options(scores: Scores) -> dict[str, Any]:
    window = {"window_size_left": scores.window - 1, "window_size_right": 0} if scores.window else {}
    return window | {"scale": scores.scale}


class _Flash(torch.autograd.Function):
    """Where a span has more keys than queries, the kernel's causal mask ends at the last key."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[_Call], scores: Scores) -> Tensor:
        outputs, log_totals, ctx.random = [], [], []
        for queries, keys, lengths in calls:
            output, log_total, *random, _ = torch.ops.aten._flash_attention_forward(
                query[queries],
                select(key, keys),
                select(value, keys),
                *lengths,
                scores.dropout,
                True,
                False,
                **_options(scores),
            )
            outputs.append(output)
            log_totals.append(log_total)
            ctx.random.append(random)
        whole: Tensor = torch.cat(outputs) if len(calls) > 1 else outputs[0]
        ctx.save_for_backward(query, key, value, whole, *log_totals)
        ctx.calls, ctx.scores = calls, scores
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_totals = ctx.saved_tensors
        gradient, of_queries, totals = gradient.contiguous(), [], None
        for (queries, keys, lengths), log_total, random in zip(ctx.calls, log_totals, ctx.random, strict=True):
            inputs = query[queries], select(key, keys), select(value, keys)
            of_query, *others = torch.ops.aten._flash_attention_backward(
                gradient[queries],
                *inputs,
                output[queries],
                log_total,
                *lengths,
                ctx.scores.dropout,
                True,
                *random,
                **_options(ctx.scores),
            )
            if len(ctx.calls) == 1 and isinstance(keys, slice) and keys == slice(0, len(key)):
                return of_query, *others, None, None
            of_queries.append(of_query)
            # In fp32, since a prompt's key gets a term from each of its samples.
            totals = key.new_zeros(2, *key.shape, dtype=torch.float32) if totals is None else totals
            for total, part in zip(totals, others, strict=True):
                total[keys].add_(part) if isinstance(keys, slice) else total.index_add_(0, keys, part.float())
            del inputs, others, part
        assert totals is not None
        return torch.cat(of_queries) if len(of_queries) > 1 else of_queries[0], *totals.to(key.dtype), None, None
