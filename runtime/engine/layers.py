"""The norms and projections that go into Megatron's transformer layer."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from distrl.compiler.plan.roles import Lora
from distrl.runtime.kernels.elementwise import rms_norm, swiglu
from distrl.runtime.kernels.matmul import has_fast_kernels, linear


class Norm(nn.Module):
    """Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.bias = nn.Parameter(torch.empty(hidden_size)) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            # Each tp rank sees a share of the tokens, and this flag has their gradients summed.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(hidden, self.weight, self.eps)
        return functional.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self.eps)


class SwiGlu(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, inputs: Tensor) -> Tensor:
        return swiglu(inputs)


class _Projection(nn.Module):
    """Replaces the local product of one of Megatron's parallel linear layers, and can add a LoRA adapter to it."""

    weight: nn.Parameter
    sequence_parallel: bool
    tp_group: Any
    lora_scale = 0.0

    def add_adapter(self, lora: Lora) -> None:
        outputs, inputs = self.weight.shape
        self.lora_scale = lora.alpha / lora.rank
        self.lora_a = nn.Parameter(torch.empty(lora.rank, inputs))
        self.lora_b = nn.Parameter(torch.empty(outputs, lora.rank))
        by_rows = isinstance(self, ColumnLinear)
        sharded, replicated = (self.lora_b, self.lora_a) if by_rows else (self.lora_a, self.lora_b)
        vars(sharded)["tensor_model_parallel"] = True
        # Each tp rank has a part of the replicated factor's gradient.
        vars(replicated)["sequence_parallel"] = self.sequence_parallel

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if self.lora_scale:
            output = self._adapted(input, weight, options["sequence_parallel"])
        elif has_fast_kernels(weight) and not options["sequence_parallel"] and not options["allreduce_dgrad"]:
            output = linear(input, weight)
        else:
            return super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc, no-any-return]
        return output if bias is None else output + bias

    def _adapted(self, input: Tensor, weight: Tensor, sequence_parallel: bool) -> Tensor:
        """Training under tp is always sequence parallel, so no input's gradient needs an all-reduce here."""
        narrow = functional.linear(input, self.lora_a) * self.lora_scale
        if sequence_parallel:
            gather = partial(tensor_parallel.gather_from_sequence_parallel_region, group=self.tp_group)
            input, narrow = gather(input), gather(narrow)
        change = functional.linear(narrow, self.lora_b)
        if has_fast_kernels(weight):
            return linear(input, weight) + change
        # One kernel, which rounds once. A product that was rounded to 16 bits would swallow a small change whole.
        return torch.addmm(change.flatten(0, -2), input.flatten(0, -2), weight.T).view(change.shape)


class ColumnLinear(_Projection, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    pass


class RowLinear(_Projection, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    pass
