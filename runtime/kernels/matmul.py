"""Linear maps, with faster kernels for fp32 on a CPU."""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor

from distrl.runtime.kernels import cpu

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# With these vectors our kernels are the faster for any number of rows. With others, oneDNN is for many.
_ALWAYS_OURS = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Below this many weights, choosing a oneDNN kernel for each new shape costs more than it saves.
_SMALL_WEIGHT = 2**16
_FEW_ROWS = 512
# What a C kernel packs stays in a second-level cache, in panels of up to 64 values.
_PACKED_VALUES, _PANEL, _SUMMED_ROWS = 2**17, 64, 320
_BLOCK_ROWS, _BLOCK_DEPTH = 288, 576


def has_fast_kernels(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    if not has_fast_kernels(weight):
        return torch.nn.functional.linear(inputs, weight)
    rows = inputs.flatten(0, -2)
    multiply: Callable[[Tensor, Tensor], Tensor] = _Linear.apply if torch.is_grad_enabled() else _times_transposed
    outputs = multiply(rows, weight)
    return outputs.view(*inputs.shape[:-1], weight.shape[0])


def packing_block(depth: int) -> int:
    """The rows of this length that the C kernel packs at a time."""
    return max(_PACKED_VALUES // depth // _PANEL, 1) * _PANEL


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch's default, MKL, leaves the widest instructions unused on AMD processors."""
    if right.numel() < _SMALL_WEIGHT or not left.numel():
        return left @ right.T
    if (_ALWAYS_OURS or len(left) <= _FEW_ROWS) and right.is_contiguous() and cpu.library():
        (width, depth), rows = right.shape, len(left)
        block = packing_block(depth)
        product, packed = left.new_empty(rows, width), left.new_empty(min(block, rows + _PANEL), depth)
        cpu.call("times_transposed", left.contiguous(), right, product, packed, rows, width, depth, block)
        return product
    return onednn_linear(left, right)


def times(left: Tensor, right: Tensor) -> Tensor:
    (depth, width), rows = right.shape, len(left)
    if right.numel() < _SMALL_WEIGHT or width % 16 or not (_ALWAYS_OURS and right.is_contiguous() and cpu.library()):
        return _times_transposed(left, right.T)
    product = left.new_empty(rows, width)
    cpu.call("times", left.contiguous(), right, product, rows, depth, width, _BLOCK_ROWS, _BLOCK_DEPTH)
    return product


def add_outer_products(total: Tensor, gradient: Tensor, inputs: Tensor) -> None:
    """oneDNN cannot add a product in place."""
    rows, width = inputs.shape
    if total.numel() < _SMALL_WEIGHT or not rows or width % 16 or not cpu.library():
        total.addmm_(gradient.T, inputs)
        return
    block = ceil(rows / ceil(rows / _SUMMED_ROWS))
    span = _PACKED_VALUES // block // _PANEL * _PANEL
    tensors = gradient.contiguous(), inputs.contiguous(), total, total.new_zeros(block, min(span, width + _PANEL))
    cpu.call("add_outer_products", *tensors, rows, *total.shape, block, span)


def onednn_linear(left: Tensor, right: Tensor) -> Tensor:
    if not _HAS_ONEDNN:
        return left @ right.T
    # It falls back to a very slow kernel for operands with gaps.
    dense = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense, None, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    """Adds the weight's gradient straight into the buffer that Megatron's DDP reduces."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight = weight
        return _times_transposed(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (inputs,), weight = ctx.saved_tensors, ctx.weight
        input_gradient = times(gradient, weight)
        if inputs is None:
            return input_gradient, None
        add_outer_products(weight.main_grad, gradient, inputs)
        return input_gradient, _no_gradient(weight)


def _no_gradient(weight: Tensor) -> Tensor:
    """Zeros that take no memory: DDP insists on a gradient before it counts a parameter as ready."""
    indices, values = torch.empty(1, 0, dtype=torch.int64), weight.new_empty(0, weight.shape[1])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
