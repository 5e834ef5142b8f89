"""Our attention over packed rows and paged caches, as one of transformers' attention implementations."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from distrl.compiler.plan.architecture import Attention
from distrl.compiler.plan.kernels import Kernels
from distrl.runtime.engine.packed import AttentionCall, PackedBatch
from distrl.runtime.kernels.spans import Scores

NAME = "distrl"
# Tensors that models pass along, and that the transformers' own fused attention does not read either.
_UNREAD = ("position_ids", "cache_position", "input_ids")


class Unsupported(Exception):
    """The model's attention is more than a causal softmax in a window."""


class PackedAttention:
    """Serves one model's attention layers with the batch that is being computed."""

    def __init__(self, kernels: Kernels) -> None:
        self.kinds: list[Attention] = []  # of the last pass's calls, in order
        self._kernels = kernels
        self._batch: PackedBatch | None = None

    def start(self, batch: PackedBatch) -> None:
        self._batch, self.kinds = batch, []

    def release(self) -> None:
        """A generator's batch holds its cache."""
        self._batch = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int) -> Tensor:
        """Takes [tokens, heads, head size]."""
        assert self._batch is not None
        (_, heads, size), value_size, layer = query.shape, value.shape[2], len(self.kinds)
        self.kinds.append(Attention(heads=heads, kv_heads=key.shape[1], head_size=size, window=window))
        if value_size > size:
            raise Unsupported("its values are wider than its keys")
        if value_size < size:
            value = nn.functional.pad(value, (0, size - value_size))
        if self._batch.decodes and scale is not None and scale != size**-0.5:  # the paged kernels take no scale
            query = query * (scale * size**0.5)
        if size % 8 or size > 256:  # the plan only guessed the heads' sizes
            self._kernels = replace(self._kernels, varlen_attention=False)
        call = AttentionCall(layer, Scores(scale=scale, window=window), self._kernels)
        attended = self._batch.attend(call, query, *self._batch.remember(layer, key, value))
        return attended[..., :value_size] if value_size < size else attended


def serve(decoder: nn.Module, attention: PackedAttention) -> None:
    """Not every model hands further arguments down to its attention, but each names the calling module."""
    for module in decoder.modules():
        vars(module)["_packed_attention"] = attention


def _mask(local_size: int | None = None, use_vmap: bool = False, device: Any = "cpu", **_: Any) -> Tensor:
    """A stand-in that carries the window to the layers. A model that computes with its masks loses it."""
    if use_vmap:
        raise Unsupported("it adds a pattern of its own to the causal mask")
    mask = torch.empty(1, 1, 1, 1, dtype=torch.bool, device=device)
    vars(mask)["window"] = local_size or 0
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    base = None if attention_mask is None else attention_mask._base  # Gemma 4 hands on a view of it
    window = getattr(attention_mask if base is None else base, "window", None)
    if window is None or key.shape[2] != query.shape[2] or len(query) != 1:
        raise Unsupported("it has masks or keys of its own")
    extras = [name for name, it in options.items() if isinstance(it, Tensor) and name not in _UNREAD]
    if extras := extras + ["softcap"] * bool(options.get("softcap")):
        raise Unsupported(f"its attention takes `{extras[0]}`")
    heads = (each[0].transpose(0, 1) for each in (query, key, value))
    return vars(module)["_packed_attention"](*heads, scaling, window)[None].contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
