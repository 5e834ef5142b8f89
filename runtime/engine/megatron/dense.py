"""A dense feed-forward."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from distrl.compiler.plan.architecture import Dense
from distrl.runtime.engine.megatron.projections import column_linear, row_linear
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.kernels.swiglu import swiglu


class DenseFeedForward(nn.Module):
    def __init__(self, kind: Dense, config: Any, groups: Any) -> None:
        super().__init__()
        self._gated, self._fused = kind.activation == "swiglu", config.kernels.fused
        self.linear_fc1 = column_linear(config, groups.tp, config.hidden_size, kind.up_width, kind.bias)
        self.linear_fc2 = row_linear(config, groups.tp, kind.width, config.hidden_size, kind.bias)

    def forward(self, hidden: Tensor, batch: PackedBatch, unread: bool) -> tuple[Tensor, Tensor | None]:
        inner, _ = self.linear_fc1(hidden)
        inner = swiglu(inner, self._fused) if self._gated else functional.gelu(inner, approximate="tanh")
        output: tuple[Tensor, Tensor | None] = self.linear_fc2.unread(inner) if unread else self.linear_fc2(inner)
        return output
