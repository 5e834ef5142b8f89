"""The products inside Megatron's parallel linear layers and its embedding. Weights' gradients are added in place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn import functional

from distrl.compiler.plan.roles import Lora
from distrl.runtime.kernels.matmul import (
    add_weight_gradient,
    has_fast_kernels,
    input_gradient,
    linear,
    main_grad,
    product,
)


class _Projection(nn.Module):
    """Replaces the local product of one of Megatron's parallel linear layers, and can add a LoRA adapter to it."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    sequence_parallel: bool
    tp_group: Any
    lora_scale = 0.0
    # 0 in the rows of B whose projection is none of LoRA's targets. They get no gradient, and so stay zero.
    lora_rows: Tensor | None = None

    def add_adapter(self, lora: Lora) -> None:
        outputs, inputs = self.weight.shape
        self.lora_scale = lora.alpha / lora.rank
        self.lora_a = nn.Parameter(torch.empty(lora.rank, inputs))
        self.lora_b = nn.Parameter(torch.empty(outputs, lora.rank))
        by_rows = isinstance(self, ColumnLinear)
        cut, whole = (self.lora_b, self.lora_a) if by_rows else (self.lora_a, self.lora_b)
        vars(cut)["tensor_model_parallel"] = True
        # Each tp rank has a part of the replicated factor's gradient.
        vars(whole)["sequence_parallel"] = self.sequence_parallel

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """Training under tp is always sequence parallel, so no input's gradient needs an all-reduce here."""
        if self.lora_scale:
            output = self._adapted(input, weight, options["sequence_parallel"])
            return output if bias is None else output + bias
        if options["sequence_parallel"]:
            return _Gathered.apply(input, weight, bias, self.tp_group)  # type: ignore[no-untyped-call, no-any-return]
        return linear(input, weight, bias)

    def _adapted(self, input: Tensor, weight: Tensor, sequence_parallel: bool) -> Tensor:
        narrow = functional.linear(input, self.lora_a) * self.lora_scale
        if sequence_parallel:
            gather = partial(tensor_parallel.gather_from_sequence_parallel_region, group=self.tp_group)
            input, narrow = gather(input), gather(narrow)
        change = functional.linear(narrow, self.lora_b if self.lora_rows is None else self.lora_b * self.lora_rows)
        if has_fast_kernels(weight):
            return linear(input, weight) + change
        # One kernel, which rounds once. A product that was rounded to 16 bits would swallow a small change whole.
        return torch.addmm(change.flatten(0, -2), input.flatten(0, -2), weight.T).view(change.shape)


@contextmanager
def adapters_off(models: Iterable[nn.Module]) -> Iterator[None]:
    scales = {it: it.lora_scale for model in models for it in model.modules() if isinstance(it, _Projection)}
    for projection in scales:
        projection.lora_scale = 0.0
    try:
        yield
    finally:
        for projection, scale in scales.items():
            projection.lora_scale = scale


class ColumnLinear(_Projection, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    pass


class RowLinear(_Projection, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    def unread(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """As a call, where only the backward pass is wanted: the output's values are not computed."""
        if self.lora_scale:
            return self(inputs)  # type: ignore[no-any-return]
        return _Unread.apply(inputs, self.weight, self.tp_group), self.bias  # type: ignore[no-untyped-call]


class LocalLinear(nn.Module):
    """A product without a collective."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight)


def column_linear(config: Any, group: Any, inputs: int, outputs: int, bias: bool = False) -> ColumnLinear:
    return ColumnLinear(inputs, outputs, config=config, init_method=None, bias=bias, tp_group=group)


def row_linear(config: Any, group: Any, inputs: int, outputs: int, bias: bool = False) -> RowLinear:
    """It gives its bias beside its output."""
    options = {"config": config, "init_method": None, "input_is_parallel": True, "skip_bias_add": True}
    return RowLinear(inputs, outputs, bias=bias, tp_group=group, **options)


def replicated(config: Any, *shape: int) -> nn.Parameter:
    """Each tp rank has all of it, and a part of its gradient. The flag has those summed."""
    parameter = nn.Parameter(torch.empty(shape))
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter


def sharded(*shape: int) -> nn.Parameter:
    """Each tp rank has its own, so all count in the gradient's norm."""
    parameter = nn.Parameter(torch.empty(shape))
    vars(parameter)["tensor_model_parallel"] = True
    return parameter


def embed(layer: Any, tokens: Tensor) -> Tensor:
    """Megatron's own forward pass would make a dense gradient of the whole table for every micro-batch."""
    group, rows = layer.tp_group, len(layer.weight)
    if group.size() == 1:
        return _Lookup.apply(layer.weight, tokens)  # type: ignore[no-untyped-call, no-any-return]
    output: Tensor = _Lookup.apply(layer.weight, tokens % rows)  # type: ignore[no-untyped-call]
    output = output * (tokens // rows == group.rank())[..., None]
    if layer.reduce_scatter_embeddings:
        output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output.transpose(0, 1), group=group)
    else:
        output = tensor_parallel.reduce_from_tensor_model_parallel_region(output, group=group)
    return output


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.weight, ctx.tokens = weight, tokens
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        main_grad(ctx.weight).index_add_(0, ctx.tokens.flatten(), gradient.flatten(0, -2).float())
        return None, None


class _Gathered(torch.autograd.Function):
    """The product of every tp rank's tokens. It saves only its own, and each transfer hides behind a product."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: Tensor, bias: Tensor | None, group: Any) -> Tensor:
        ctx.save_for_backward(own if weight.requires_grad else None)
        ctx.weight, ctx.group = weight, group
        return product(_gather(own, group)[0], weight, bias)[:, None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (own,), weight, group, gradient = ctx.saved_tensors, ctx.weight, ctx.group, gradient.squeeze(1)
        inputs, gathering = (None, None) if own is None else _gather(own, group, wait=False)
        whole = input_gradient(gradient, weight)
        result = whole.new_empty(len(whole) // group.size(), whole.shape[1])
        scattering: Any = dist.reduce_scatter_tensor(result, whole, group=group, async_op=True)
        if inputs is not None and gathering:
            gathering.wait()
            add_weight_gradient(main_grad(weight), gradient, inputs)
        scattering.wait()
        return result[:, None], None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _Unread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, group: Any) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.group = weight, group
        return inputs.new_empty(len(inputs) // group.size(), 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient, _ = _gather(gradient, ctx.group)
        add_weight_gradient(main_grad(ctx.weight), gradient, ctx.saved_tensors[0].squeeze(1))
        return input_gradient(gradient, ctx.weight)[:, None], None, None


def _gather(own: Tensor, group: Any, wait: bool = True) -> tuple[Tensor, Any]:
    """From [own tokens, 1, width] to [all tokens, width]."""
    own = own.squeeze(1).contiguous()
    if group.size() == 1:
        return own, None
    whole = own.new_empty(len(own) * group.size(), own.shape[1])
    return whole, dist.all_gather_into_tensor(whole, own, group, async_op=not wait)
