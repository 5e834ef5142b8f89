"""Multi-head latent attention. A generator caches each token's latent, and decodes without expanding it."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from distrl.compiler.plan.architecture import LatentAttention
from distrl.runtime.engine.megatron.attention import CoreAttention
from distrl.runtime.engine.megatron.norm import Norm
from distrl.runtime.engine.megatron.projections import LocalLinear, column_linear, replicated, row_linear, sharded
from distrl.runtime.engine.packed import PackedBatch

_EPS = 1e-6  # of the two inner norms, whatever config.json says of the others


class LatentSelfAttention(nn.Module):
    def __init__(self, kind: LatentAttention, config: Any, groups: Any, layer: int) -> None:
        super().__init__()
        self._kind, self._tp, self._gathers = kind, groups.tp, config.sequence_parallel
        hidden, size, heads = config.hidden_size, kind.plain_size + kind.rotary_size, kind.heads // groups.tp.size()
        if kind.query_rank:
            self.q_down = LocalLinear(replicated(config, kind.query_rank, hidden))
            self.q_layernorm = Norm(config, kind.query_rank, _EPS)
        self.linear_q = column_linear(config, groups.tp, kind.query_rank or hidden, kind.heads * size)
        self.kv_down = LocalLinear(replicated(config, kind.latent_size + kind.rotary_size, hidden))
        self.kv_layernorm = Norm(config, kind.latent_size, _EPS)
        self.kv_up = LocalLinear(sharded(heads * (kind.plain_size + kind.value_size), kind.latent_size))
        self.core_attention = CoreAttention(config, groups, layer, scale=kind.sharpness * size**-0.5)
        self.linear_proj = row_linear(config, groups.tp, kind.heads * kind.value_size, hidden)

    def forward(self, hidden: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor | None]:
        kind = self._kind
        query = self.linear_q(self.q_layernorm(self.q_down(hidden)) if kind.query_rank else hidden)[0]
        plain, rotary = query.view(len(query), -1, kind.plain_size + kind.rotary_size).split_with_sizes(
            [kind.plain_size, kind.rotary_size], 2
        )
        latent = self.kv_down(hidden)
        if self._gathers:
            latent = tensor_parallel.gather_from_sequence_parallel_region(latent, group=self._tp)
        latent, shared = latent.split([kind.latent_size, kind.rotary_size], 2)
        latent = torch.cat([self.kv_layernorm(latent), self._rotated(shared, batch)], 2)
        attended = (self._absorbed if batch.decodes else self._expanded)(
            batch, plain, self._rotated(rotary, batch), latent
        )
        output: tuple[Tensor, Tensor | None] = self.linear_proj(attended.reshape(len(attended), 1, -1))
        return output

    def _rotated(self, heads: Tensor, batch: PackedBatch) -> Tensor:
        assert batch.rotation
        # Queries and keys are reordered alike, which their product does not notice.
        return batch.rotation(torch.unflatten(heads, 2, (-1, 2)).mT.flatten(2) if self._kind.interleaved else heads)

    def _expanded(self, batch: PackedBatch, plain: Tensor, rotary: Tensor, latent: Tensor) -> Tensor:
        kind, heads = self._kind, plain.shape[1]
        (latent,) = batch.remember(self.core_attention.layer, latent)
        latent, shared = latent.split_with_sizes([kind.latent_size, kind.rotary_size], 2)
        key, value = self.kv_up(latent).view(len(latent), heads, -1).split([kind.plain_size, kind.value_size], 2)
        query, key = torch.cat([plain, rotary], 2), torch.cat([key, shared.expand(-1, heads, -1)], 2)
        # The fast kernels take heads of one width.
        padded = (_widened(each, kind.kernel_width) for each in (query, key, value))
        attended: Tensor = self.core_attention(tuple(padded), batch)
        return attended[:, :, : kind.value_size]

    def _absorbed(self, batch: PackedBatch, plain: Tensor, rotary: Tensor, latent: Tensor) -> Tensor:
        """The expansion is applied to the one query and the one output, in place of every cached token."""
        kind = self._kind
        up = self.kv_up.weight.view(plain.shape[1], -1, kind.latent_size)
        to_keys, to_values = up.split_with_sizes([kind.plain_size, kind.value_size], 1)
        query = torch.cat([(plain.transpose(0, 1) @ to_keys).transpose(0, 1), rotary], 2)
        mixed = batch.attend_latent(self.core_attention.call, query, latent, kind.latent_size)
        return (mixed.transpose(0, 1) @ to_values.mT).transpose(0, 1)


def _widened(heads: Tensor, width: int) -> Tensor:
    return functional.pad(heads, (0, width - heads.shape[2])) if heads.shape[2] < width else heads.contiguous()
