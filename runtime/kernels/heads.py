"""From the qkv projection's output to attention's inputs: the split, the heads' norms and RoPE.

That output is [tokens, kv heads, queries of each + 2, head size].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrl.runtime.kernels.norm import GPU_PARTS, inverse_rms, through_norm
from distrl.runtime.kernels.operator import operator

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [tokens, heads, head size]


class Rotation(NamedTuple):
    """The factors on each channel and on its partner, which is half of them away. Each is [tokens, 1, channels]."""

    own: Tensor
    partner: Tensor

    @property
    def channels(self) -> int:
        return self.own.shape[-1]

    def __call__(self, heads: Tensor) -> Tensor:
        """A head's further channels do not turn."""
        if (rest := heads.shape[-1] - self.channels) > 0:
            turning, still = heads.split_with_sizes([self.channels, rest], -1)
            return torch.cat([self(turning), still], -1)
        return torch.addcmul(heads * self.own, heads.roll(heads.shape[-1] // 2, -1), self.partner)


def split(mixed: Tensor) -> Heads:
    query, key, value = mixed.split([mixed.shape[2] - 2, 1, 1], 2)
    return query.flatten(1, 2), key.squeeze(2), value.squeeze(2)


def split_and_rotate(mixed: Tensor, rotation: Rotation, gains: tuple[Tensor, Tensor] | None, eps: float) -> Heads:
    """In one kernel. `gains` are those of the queries' and the keys' RMSNorm."""
    heads: Heads = _Fused.apply(mixed.contiguous(), *gains or (None, None), rotation, eps)  # type: ignore[no-untyped-call]
    return heads


@operator("query", "key", "value")
def heads_forward(
    mixed: Tensor,
    own: Tensor,
    partner: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    *inputs, values = split(mixed.float())
    for heads, gain, output in zip(inputs, (query_gain, key_gain), (query, key), strict=True):
        output.copy_(Rotation(own, partner)(heads if gain is None else heads * inverse_rms(heads, eps) * gain))
    value.copy_(values)


@operator("result", "gain_parts")
def heads_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mixed: Tensor | None,
    own: Tensor,
    partner: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    result: Tensor,
    gain_parts: Tensor | None,
) -> None:
    """Takes the three gradients. Only norms need `mixed`, and `gain_parts`, which is [2, parts, head size]."""
    parts = []
    for kind, (gradient, gain) in enumerate([(query.float(), query_gain), (key.float(), key_gain)]):
        gradient = gradient * own + (gradient * partner).roll(own.shape[-1] // 2, -1)
        if gain is not None and mixed is not None and gain_parts is not None:
            gradient = through_norm(gradient, split(mixed)[kind], gain, eps, gain_parts[kind])
        parts.append(gradient)
    result.copy_(torch.cat([each.unflatten(1, (key.shape[1], -1)) for each in (*parts, value)], 2))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, rotation: Rotation, eps: float
    ) -> Heads:
        tokens, groups, width, size = ctx.shape = mixed.shape
        query, key, value = (mixed.new_empty(tokens, heads, size) for heads in (groups * (width - 2), groups, groups))
        heads_forward(mixed, *rotation, query_gain, key_gain, eps, query, key, value)
        ctx.save_for_backward(None if query_gain is None else mixed, query_gain, key_gain)
        ctx.rotation, ctx.eps = rotation, eps
        return query, key, value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        mixed, query_gain, key_gain = ctx.saved_tensors
        query, key, value = (each.contiguous() for each in gradients)
        (tokens, groups, _, size), parts = ctx.shape, None
        if mixed is not None:
            parts = mixed.new_empty(2, min(4 * GPU_PARTS, tokens * groups), size, dtype=torch.float32)
        result, (own, partner) = query.new_empty(ctx.shape), ctx.rotation
        heads_backward(query, key, value, mixed, own, partner, query_gain, key_gain, ctx.eps, result, parts)
        return result, *(parts.sum(1) if parts is not None and query_gain.requires_grad else (None, None)), None, None
