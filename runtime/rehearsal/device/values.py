"""Works out an operation's values on the CPU, with stand-ins for the kernels that CUDA alone has."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from distrl.runtime.rehearsal.device.launch import Launch, mapped, names_of
from distrl.runtime.rehearsal.device.memory import DeviceFault, Operand

FLASH_DTYPES = {torch.float16, torch.bfloat16}


def fill_in(launch: Launch) -> None:
    wanted = [each for each in launch.outputs if each.block.values is not None]
    if not wanted:
        return
    if any(each.block.values is None for each in launch.inputs):
        for each in wanted:
            each.values.copy_(_spread(launch, each) if launch.name == "topk" else guess(each))
        return
    results = on_the_cpu(launch.function, launch.arguments)
    for kept, result in zip(launch.results, results if isinstance(results, tuple | list) else [results], strict=False):
        if kept and kept.block.values is not None and result is not None:
            kept.values.copy_(result)


def on_the_cpu(function: Any, arguments: dict[str, Any]) -> Any:
    given = {name: mapped(value, Operand, _or_guess) for name, value in arguments.items()}
    if "device" in given:
        given["device"] = torch.device("cpu")
    if stand_in := _STAND_INS.get(str(function)):
        return stand_in(*(given.get(name) for name in names_of(function)))
    return call(function, given)


def call(function: Any, arguments: dict[str, Any]) -> Any:
    """Python allows no keyword `self` here."""
    if "self" not in arguments:
        return function(**arguments)
    names = names_of(function)[: names_of(function).index("self") + 1]
    return function(*(arguments[name] for name in names), **{k: v for k, v in arguments.items() if k not in names})


def guess(operand: Operand) -> Tensor:
    """For values that follow from weights, which the device does not have: numbers are 0, and checks pass."""
    return torch.tensor(operand.dtype == torch.bool, dtype=operand.dtype).expand(operand.shape)


def _or_guess(operand: Operand) -> Tensor:
    return guess(operand) if operand.block.values is None else operand.values


def _spread(launch: Launch, indices: Operand) -> Tensor:
    """Tokens take the experts in turn, so all are evenly loaded."""
    return torch.arange(indices.shape.numel()).view(indices.shape) % int(launch.arguments["self"].shape[-1])


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: Any, left: int | None = None
) -> Tensor:
    """In fp32, on [.., heads, tokens, size]. A causal mask ends at the last key, and starts `left` keys earlier."""
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + (0 if bias is None else bias)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = scores + torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)
        if left is not None:
            scores = scores + torch.full((queries, keys), -torch.inf).tril(keys - queries - left - 1)
    return torch.matmul(scores.softmax(-1), value)


def _gradients(gradient: Tensor, inputs: list[Tensor], *settings: Any) -> list[Tensor]:
    # A dispatch mode runs below autograd.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        query, key, value = (each.detach().float().requires_grad_() for each in inputs)
        output = _attention(query, key, value, *settings)
        return list(torch.autograd.grad(output, (query, key, value), gradient.float()))


def _sequences(tensors: list[Tensor], query_ends: Tensor, key_ends: Tensor, most: tuple[int, int]) -> Iterator[Any]:
    """The last two tensors are of keys."""
    if (
        tensors[0].dtype not in FLASH_DTYPES
        or any(each.stride(-1) != 1 for each in tensors)
        or tensors[0].shape[-1] % 8
    ):
        raise DeviceFault("flash attention takes 16-bit heads, contiguous and a multiple of 8 wide")
    for ends, longest, whole in zip((query_ends, key_ends), most, (tensors[0], tensors[-1]), strict=True):
        if ends.dtype != torch.int32 or ends[-1] != len(whole) or ends.diff().max() > longest:
            raise DeviceFault("flash attention was given wrong lengths")
    for queries, keys in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        places = [queries] * (len(tensors) - 2) + [keys] * 2
        yield [each[slice(*at)].transpose(0, 1).float() for each, at in zip(tensors, places, strict=True)]


def _flash(*given: Any) -> list[Tensor]:
    query, key, value, query_ends, key_ends, most_queries, most_keys, _, causal, _, scale, left, *_ = given
    sequences = _sequences([query, key, value], query_ends, key_ends, (most_queries, most_keys))
    return [torch.cat([_attention(q, k, v, None, causal, scale, left) for q, k, v in sequences], 1).transpose(0, 1)]


def _flash_backward(*given: Any) -> list[Tensor]:
    *tensors, _, _, query_ends, key_ends, most_queries, most_keys, _, causal, _, _, scale, left = given[:16]
    sequences = _sequences(tensors, query_ends, key_ends, (most_queries, most_keys))
    parts = [_gradients(gradient, inputs, None, causal, scale, left) for gradient, *inputs in sequences]
    return [torch.cat(each, 1).transpose(0, 1) for each in zip(*parts, strict=True)]


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, causal, scale = rest
    return [_attention(query.float(), key.float(), value.float(), bias, causal, scale)]


def _efficient_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    bias, *_, causal, scale = rest
    return _gradients(gradient, [query, key, value], bias, causal, scale)


def _grouped(rows: Tensor, weights: Tensor, ends: Tensor, *_: Any) -> Tensor:
    outputs = torch.full((len(rows), weights.shape[2]), torch.nan)
    for weight, (start, stop) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        outputs[start:stop] = rows[start:stop] @ weight
    return outputs


_STAND_INS: dict[str, Callable[..., Any]] = {
    "aten._flash_attention_forward.default": _flash,
    "aten._flash_attention_backward.default": _flash_backward,
    "aten._scaled_dot_product_efficient_attention.default": _efficient,
    "aten._scaled_dot_product_efficient_attention_backward.default": _efficient_backward,
    "aten._grouped_mm.default": _grouped,
    "aten.mm.dtype": lambda left, right, _: left.float() @ right.float(),
    "aten.addmm.dtype_out": lambda total, left, right, *rest: rest[-1].copy_(total + left.float() @ right.float()),
}
