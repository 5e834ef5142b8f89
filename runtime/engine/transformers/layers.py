"""What the engine changes in a model's modules: adapters, recomputation and faster products."""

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
            module.register_forward_hook(partial(_add_adapter, role.lora.alpha / role.lora.rank))
    if role.training and role.training.recompute == "full":
        for layer in skeleton.layers:
            layer.forward = partial(_recomputed, layer.forward)


def _product(module: nn.Linear, inputs: Tensor) -> Tensor:
    """Ours is faster on a CPU, and adds a weight's gradient to its fp32 sum without rounding it first."""
    if inputs.dim() < 2 or not inputs.numel():
        return nn.functional.linear(inputs, module.weight, module.bias)
    return linear(inputs, module.weight, module.bias)


def _add_adapter(scale: float, module: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return outputs.add(module.lora_B(module.lora_A(inputs[0])), alpha=scale)


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)
