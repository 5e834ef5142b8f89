"""A gated delta net. tp gives each rank some key heads, with their value heads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from distrl.compiler.plan.architecture import DeltaNet
from distrl.runtime.engine.megatron.projections import column_linear, replicated, row_linear, sharded
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.kernels.delta_rule import DeltaInputs


class GatedDeltaNet(nn.Module):
    def __init__(self, kind: DeltaNet, config: Any, groups: Any, layer: int) -> None:
        super().__init__()
        tp, hidden = groups.tp.size(), config.hidden_size
        heads, self._key_heads = kind.value_heads // tp, kind.key_heads // tp
        self._kind, self._layer, self._eps = kind, layer, config.layernorm_epsilon
        self._widths = [kind.channels // tp, heads * kind.value_size, heads, heads]
        self.linear_in = column_linear(config, groups.tp, hidden, sum(self._widths) * tp)
        self.filters = sharded(kind.channels // tp, 1, kind.taps)
        self.log_rate, self.step_bias = sharded(heads), sharded(heads)
        self.gain = replicated(config, kind.value_size)
        self.linear_proj = row_linear(config, groups.tp, kind.value_heads * kind.value_size, hidden)

    def forward(self, hidden: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor | None]:
        projected = self.linear_in(hidden)[0].squeeze(1)
        if torch.is_grad_enabled():  # the rule's own tensors are many times the size of its inputs
            mixed = checkpoint(self._mix, projected, batch, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._mix(projected, batch)
        output: tuple[Tensor, Tensor | None] = self.linear_proj(mixed.view(len(mixed), 1, -1))
        return output

    def _mix(self, projected: Tensor, batch: PackedBatch) -> Tensor:
        mixed, gate, beta, step = projected.split_with_sizes(self._widths, 1)
        decay = -self.log_rate.float().exp() * functional.softplus(step.float() + self.step_bias)
        sizes = self._key_heads, self._kind.key_size
        output = batch.recur(self._layer, DeltaInputs(mixed, self.filters[:, 0], decay, beta.float().sigmoid(), *sizes))
        normed = functional.rms_norm(output, self.gain.shape, self.gain.float(), self._eps)
        return (normed.flatten(1) * functional.silu(gate.float())).to(projected.dtype)
