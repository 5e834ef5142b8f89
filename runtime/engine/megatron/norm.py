"""RMSNorm and LayerNorm. Megatron's own torch norm refuses sequence parallelism."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.runtime.engine.megatron.projections import replicated
from distrl.runtime.kernels.norm import add_and_norm, rms_norm


class Norm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self._kind = eps, config.architecture.norm
        self.weight = replicated(config, hidden_size)
        self.bias = replicated(config, hidden_size) if self._kind == "layer" else None
        self._fused = config.kernels.fused and self.bias is None

    @property
    def gain(self) -> Tensor:
        """In 16 bits, adding 1 would round most of a zero-centred gain away."""
        return self.weight.float() + 1 if self._kind == "zero_centred_rms" else self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return self.of_sum(hidden, None)[0]

    def of_sum(self, hidden: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of the residual stream after a change, and that stream."""
        gain = self.gain
        if self._fused:
            return add_and_norm(hidden, change, gain, self.eps)
        hidden = hidden if change is None else hidden + change
        if self.bias is not None:
            return functional.layer_norm(hidden, gain.shape, gain, self.bias, self.eps), hidden
        if gain.dtype == hidden.dtype:
            return rms_norm(hidden, gain, self.eps), hidden
        return rms_norm(hidden.to(torch.float32), gain, self.eps).to(hidden.dtype), hidden
