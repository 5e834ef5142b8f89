"""Starts a rank's vLLM engine from the plan. It reads no weights, no tokenizer and nothing from the hub."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import EngineArgs, LLMEngine
from vllm.config import WeightTransferConfig

from distrl.compiler.plan.architecture import LatentAttention
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.compiler.plan.vllm_config import ENVIRONMENT, LORA_RANKS
from distrl.runtime.errors import InputError
from distrl.runtime.generation.protocol import Sampling
from distrl.runtime.generation.vllm.compat import has_kernels
from distrl.runtime.progress import PEER_TIMEOUT
from distrl.runtime.weights.config import settled, text_config, written_config
from distrl.runtime.weights.slices import DTYPES
from distrl.runtime.weights.transformers.skeleton import Skeleton


def start_engine(role: ModelRole, model: Model, sampling: Sampling, device: torch.device, host: str) -> Any:
    if not has_kernels(device.type):
        raise InputError(f"the generator's pool has {device.type} devices, but the vLLM on {host} is built for others")
    # Without its address, vLLM looks for a route to the internet.
    os.environ.update(ENVIRONMENT, VLLM_HOST_IP=host)
    # Its key holds the model's folder, which is new every time.
    os.environ.setdefault("VLLM_DISABLE_COMPILE_CACHE", "1")
    with TemporaryDirectory(prefix="distrl-vllm-") as folder:
        # vLLM would ban transformers' default end token while a row is too short, whatever the request names.
        config = _config(settled(model), role)
        for part in (config, config.get("text_config", {})):
            part |= {"bos_token_id": None, "eos_token_id": None}
        Path(folder, "config.json").write_text(json.dumps(config))
        arguments = _arguments(role, model, sampling, device) | {"language_model_only": "text_config" in config}
        return LLMEngine.from_engine_args(EngineArgs(model=folder, **arguments))


def _config(model: Model, role: ModelRole) -> dict[str, Any]:
    """Without a vision wrapper, where the text model has a class of its own."""
    if not model.architecture.on_transformers:
        return text_config(model)
    config, skeleton = written_config(model), Skeleton(model, role)
    kind, name = skeleton.text_config.model_type, type(skeleton.module).__name__
    if "text_config" in config and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config, name = config["text_config"] | {"model_type": kind}, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    is_tied = skeleton.head.weight is skeleton.decoder.get_input_embeddings().weight
    return config | {"architectures": [name], "tie_word_embeddings": is_tied}


def _arguments(role: ModelRole, model: Model, sampling: Sampling, device: torch.device) -> dict[str, Any]:
    generation, vocab, on_gpu = role.generation, model.shape.vocab, device.type == "cuda"
    if generation is None or generation.vllm_limits is None:
        raise InputError("the plan has no sizes for this generator's vLLM; compile the spec again")
    arguments: dict[str, Any] = asdict(generation.vllm_limits) | {
        "load_format": "dummy",
        "weight_transfer_config": WeightTransferConfig(backend="inproc"),
        "dtype": DTYPES[role.dtype],
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "masked_token_ids": list(range(sampling.token_limit or vocab, vocab)) or None,
        # Each run of tp ranks in torch's default world is a replica, which knows nothing of the others.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": role.parallel.tp,
        # vLLM's CPU kernel crashes unless it has a part of every expert. Either way a rank holds the same share.
        "enable_expert_parallel": role.parallel.ep > 1 and on_gpu,
        "distributed_timeout_seconds": int(PEER_TIMEOUT.total_seconds()),
        "enable_sleep_mode": on_gpu and bool(role.park),
        "enforce_eager": not on_gpu,  # on a CPU, compiling takes minutes and a C++ compiler
        "scheduling_policy": "priority",  # and among equals, the first that came
        "disable_log_stats": True,
    }
    is_guessed = model.architecture.on_transformers
    if not on_gpu and (is_guessed or any(isinstance(each, LatentAttention) for each in model.architecture.mixers)):
        # Its CPU kernel silently turns the wrong channels of latent attention's keys.
        arguments["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    if role.lora:
        arguments |= {
            "enable_lora": True,
            "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= role.lora.rank),
            "lora_target_modules": ["qkv_proj", "o_proj"] + ["gate_up_proj", "down_proj"] * (not model.shape.experts),
        }
    arguments |= generation.vllm
    if threshold := arguments.get("long_prefill_token_threshold"):  # vLLM refuses one that no row could reach
        arguments["long_prefill_token_threshold"] = min(threshold, arguments["max_model_len"])
    return arguments
