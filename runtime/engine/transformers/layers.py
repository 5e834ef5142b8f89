"""What the engine changes in a model's modules: adapters, recomputation and faster products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from distrl.runtime.kernels.matmul import linear
from distrl.runtime.weights.transformers.skeleton import Skeleton


def adapt_layers(skeleton: Skeleton) -> None:
    role = skeleton.role
    if not role.shards_weights:  # FSDP2 takes its gradients from autograd
        for module in skeleton.module.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_product, module)  # type: ignore[method-assign]
    if role.lora:
        for module in skeleton.adapted.values():
            module.lora_scale = role.lora.alpha / role.lora.rank
            module.register_forward_hook(_add_adapter)
    if role.training and role.training.recompute == "full":
        for layer in skeleton.layers:
            layer.forward = partial(_recomputed, layer.forward)


@contextmanager
def adapters_off(skeleton: Skeleton) -> Iterator[None]:
    scales = {module: module.lora_scale for module in skeleton.adapted.values()}
    for module in scales:
        module.lora_scale = 0.0
    try:
        yield
    finally:
        for module, scale in scales.items():
            module.lora_scale = scale


def _product(module: nn.Linear, inputs: Tensor) -> Tensor:
    """Ours is faster on a CPU, and adds a weight's gradient to its fp32 sum without rounding it first."""
    if inputs.dim() < 2 or not inputs.numel():
        return nn.functional.linear(inputs, module.weight, module.bias)
    return linear(inputs, module.weight, module.bias)


def _add_adapter(module: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    if not module.lora_scale:
        return outputs
    return outputs.add(module.lora_B(module.lora_A(inputs[0])), alpha=module.lora_scale)


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)
