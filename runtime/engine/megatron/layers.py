"""A transformer layer of any kind, in the place of Megatron's own."""

from typing import Any

import torch
from megatron.core.transformer import TransformerLayer
from torch import Tensor, nn
from torch.nn import functional

from distrl.compiler.plan.architecture import Attention, DeltaNet, Dense, Experts, FeedForward, LatentAttention, Mixer
from distrl.runtime.engine.megatron.attention import SelfAttention
from distrl.runtime.engine.megatron.delta_net import GatedDeltaNet
from distrl.runtime.engine.megatron.dense import DenseFeedForward
from distrl.runtime.engine.megatron.experts import Mixture
from distrl.runtime.engine.megatron.latent_attention import LatentSelfAttention
from distrl.runtime.engine.packed import PackedBatch


class Layer(TransformerLayer):  # type: ignore[misc]
    def __init__(self, *args: Any, index: int, **kwargs: Any) -> None:
        """`index` counts through the whole model."""
        super().__init__(*args, **kwargs)
        kind, settings = self.config.architecture.layers[index], (self.config, self.pg_collection, index)
        self.self_attention, self.mlp = _mixer(kind.mixer, *settings), _feed_forward(kind.feed_forward, *settings)

    def forward(self, hidden_states: Tensor, packed_seq_params: PackedBatch, **_: Any) -> tuple[Tensor, None]:
        batch, runs_twice = packed_seq_params, self.training and self.config.recompute_granularity == "full"
        # The second time, nothing reads the layer's output, so the last product is left out.
        is_second = runs_twice and torch.is_grad_enabled()
        normed, hidden = self.input_layernorm.of_sum(hidden_states, None)
        normed, hidden = self.pre_mlp_layernorm.of_sum(hidden, self._change(*self.self_attention(normed, batch)))
        return hidden + self._change(*self.mlp(normed, batch, is_second)), None

    def _change(self, output: Tensor, bias: Tensor | None) -> Tensor:
        output = output if bias is None else output + bias
        return functional.dropout(output, self.hidden_dropout) if self.training and self.hidden_dropout else output


def _mixer(kind: Mixer, config: Any, groups: Any, index: int) -> nn.Module:
    match kind:
        case Attention():
            return SelfAttention(kind, config, groups, index)
        case LatentAttention():
            return LatentSelfAttention(kind, config, groups, index)
        case DeltaNet():
            return GatedDeltaNet(kind, config, groups, index)


def _feed_forward(kind: FeedForward, config: Any, groups: Any, index: int) -> nn.Module:
    match kind:
        case Dense():
            return DenseFeedForward(kind, config, groups)
        case Experts():
            return Mixture(kind, config, groups, index)
