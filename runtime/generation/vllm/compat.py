"""Everything that reaches past vLLM's public interface or mends it, each with its reason."""

from typing import Any

import torch
from vllm.lora.request import _TensorLoRARequest
from vllm.platforms import current_platform


def has_kernels(device_type: str) -> bool:
    """A GPU's wheel starts on a CPU with a warning, and fails in its first pass."""
    if device_type == "cpu":
        current_platform.import_kernels()
        return hasattr(torch.ops._C, "cpu_attention_with_kv_cache")
    return bool(current_platform.device_type == device_type)


def add_adapter_from_memory(
    engine: Any, request: Any, tensors: dict[str, torch.Tensor], config: dict[str, Any]
) -> None:
    """vLLM's public `add_lora` reads an adapter from a disk. This replaces the one that `request` names."""
    loading = _TensorLoRARequest(
        request.lora_name,
        request.lora_int_id,
        request.lora_path,
        load_inplace=True,
        _lora_tensors=tensors,
        _peft_config=config,
    )
    engine.collective_rpc("add_lora", args=(loading,))


def repack_cpu_experts(model: torch.nn.Module) -> None:
    """vLLM packs experts for its CPU kernel at start-up alone, and after an update would read them as if packed."""
    layer: Any
    for layer in model.modules():
        if "w13_weight" in layer._parameters:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def padding_of(model: torch.nn.Module) -> dict[str, int]:
    """By parameter, the values that no weight fills: some GPU kernels need experts of a rounder size."""
    padding = {}
    layer: Any
    for prefix, layer in model.named_modules():
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            if getattr(parameter, "fill_on_reload", False):
                config, values = layer.moe_config, parameter.numel()
                real = config.hidden_dim_unpadded * config.intermediate_size_per_partition_unpadded
                padding[name] = values - values * real // (config.hidden_dim * config.intermediate_size_per_partition)
    return padding
