"""RMSNorm and SwiGLU. For fp32 on a CPU each is one pass over memory, where torch makes several."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distrl.runtime.kernels import cpu

# A gain's gradient is summed in this many parts whatever the threads, which therefore do not change it.
_PARTS = 32


def rms_norm(inputs: Tensor, gain: Tensor, eps: float) -> Tensor:
    if not _has_kernel(inputs, len(gain)):
        return functional.rms_norm(inputs, gain.shape, gain, eps)
    outputs: Tensor = _RmsNorm.apply(inputs.contiguous(), gain, float(eps))  # type: ignore[no-untyped-call]
    return outputs


def swiglu(inputs: Tensor) -> Tensor:
    if not _has_kernel(inputs, inputs.shape[-1] // 2):
        gates, gated = inputs.chunk(2, -1)
        return functional.silu(gates) * gated
    outputs: Tensor = _SwiGlu.apply(inputs.contiguous())  # type: ignore[no-untyped-call]
    return outputs


def _has_kernel(inputs: Tensor, width: int) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and width % 16 == 0 and cpu.library() is not None


def _sizes(rows: Tensor) -> tuple[int, int]:
    return rows.shape[:-1].numel(), rows.shape[-1]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float) -> Tensor:
        outputs, ctx.eps = torch.empty_like(inputs), eps
        cpu.call("rms_norm", inputs, 0, gain, outputs, *_sizes(inputs), eps)
        ctx.save_for_backward(inputs, gain)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, gain = ctx.saved_tensors
        results = torch.empty_like(inputs), gain.new_zeros(_PARTS, len(gain))
        cpu.call("rms_norm_backward", gradient.contiguous(), inputs, gain, *results, _PARTS, *_sizes(inputs), ctx.eps)
        return results[0], results[1].sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        outputs = inputs.new_empty(*inputs.shape[:-1], inputs.shape[-1] // 2)
        cpu.call("swiglu", inputs, outputs, *_sizes(outputs))
        ctx.save_for_backward(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inputs,) = ctx.saved_tensors
        result = torch.empty_like(inputs)
        cpu.call("swiglu_backward", gradient.contiguous(), inputs, result, *_sizes(gradient))
        return result
