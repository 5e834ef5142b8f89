"""Attention, between Megatron's sharded projections."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from distrl.compiler.plan.architecture import Attention
from distrl.runtime.engine.megatron.norm import Norm
from distrl.runtime.engine.megatron.projections import column_linear, row_linear
from distrl.runtime.engine.packed import AttentionCall, PackedBatch
from distrl.runtime.kernels.heads import Heads, split, split_and_rotate
from distrl.runtime.kernels.spans import Scores


class CoreAttention(nn.Module):
    def __init__(self, config: Any, groups: Any, layer: int, scale: float | None = None, window: int = 0) -> None:
        super().__init__()
        self.layer, self._peers, self._kernels = layer, groups.cp, config.kernels
        self._scores = Scores(scale, window, config.attention_dropout)

    @property
    def call(self) -> AttentionCall:
        return AttentionCall(
            self.layer, self._scores if self.training else self._scores._replace(dropout=0.0), self._kernels
        )

    def forward(self, heads: Heads, batch: PackedBatch) -> Tensor:
        query, key, value = heads
        if self._peers.size() > 1:
            both = torch.stack([key, value], 1)
            key, value = tensor_parallel.gather_from_sequence_parallel_region(both, group=self._peers).unbind(1)
        return batch.attend(self.call, query, key, value)


class SelfAttention(nn.Module):
    def __init__(self, kind: Attention, config: Any, groups: Any, layer: int) -> None:
        super().__init__()
        self._kind, self._config, self._tp = kind, config, groups.tp
        self._queries = kind.heads // kind.kv_heads * (1 + kind.gated)  # of each KV head; a gate follows its query
        self.core_attention = CoreAttention(config, groups, layer, window=kind.window)
        hidden, size = config.hidden_size, kind.head_size
        self.linear_proj = row_linear(config, groups.tp, kind.heads * size, hidden, kind.out_bias)
        self.linear_qkv = column_linear(
            config, groups.tp, hidden, kind.kv_heads * (self._queries + 2) * size, kind.qkv_bias
        )
        if kind.qk_norm:
            self.q_layernorm, self.k_layernorm = (Norm(config, size, config.layernorm_epsilon) for _ in range(2))

    def forward(self, hidden: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor | None]:
        mixed = self._own_heads(self.linear_qkv(hidden)[0].squeeze(1))
        attend = partial(self._attend, batch)
        # On a GPU attention saves little more than its inputs, so there is nothing to recompute.
        recompute = self._config.recompute_granularity == "selective" and torch.is_grad_enabled() and mixed.is_cpu
        attended = tensor_parallel.checkpoint(attend, False, mixed) if recompute else attend(mixed)
        output: tuple[Tensor, Tensor | None] = self.linear_proj(attended.reshape(len(attended), 1, -1))
        return output

    def _own_heads(self, mixed: Tensor) -> Tensor:
        group, size = self._queries, self._kind.head_size
        if (sharers := self._tp.size() // self._kind.kv_heads) <= 1:
            return torch.unflatten(mixed, 1, (-1, group + 2, size))
        # Megatron cuts through a KV head here, so its ranks each take it with a share of its queries.
        whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed, self._tp)
        head, share = divmod(self._tp.rank(), sharers)
        own = whole.unflatten(1, (-1, group + 2, size))[:, head : head + 1]
        return torch.cat([own.narrow(2, share * group // sharers, group // sharers), own[:, :, group:]], 2)

    def _attend(self, batch: PackedBatch, mixed: Tensor) -> Tensor:
        gate = None
        if self._kind.gated:
            gated, others = mixed.split([mixed.shape[2] - 2, 2], 2)
            queries, gate = gated.unflatten(2, (-1, 2)).unbind(3)
            mixed = torch.cat([queries, others], 2)
        query, key, value = self._heads(batch, mixed)
        attended: Tensor = self.core_attention((query, *batch.remember(self.core_attention.layer, key, value)), batch)
        return attended if gate is None else attended * gate.sigmoid().flatten(1, 2)

    def _heads(self, batch: PackedBatch, mixed: Tensor) -> Heads:
        normed, rotation = self._kind.qk_norm, batch.rotation
        if rotation and self._config.kernels.fused and rotation.channels == self._kind.head_size:
            gains = (self.q_layernorm.gain, self.k_layernorm.gain) if normed else None
            return split_and_rotate(mixed, rotation, gains, self._config.layernorm_epsilon)
        query, key, value = split(mixed)
        if normed:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return (rotation(query), rotation(key), value) if rotation else (query, key, value)
