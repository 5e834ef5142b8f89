"""Builds Megatron's GPTModel for the chunks that one rank holds. The weights are left to be filled."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from distrl.compiler.plan.hf_config import Maths
from distrl.compiler.plan.megatron_config import padded_vocab, transformer_settings
from distrl.compiler.plan.model import Model, Shape
from distrl.compiler.plan.placement import Chunk
from distrl.compiler.plan.roles import Lora, ModelRole
from distrl.runtime import progress
from distrl.runtime.engine.attention import CoreAttention, PackedBatch
from distrl.runtime.engine.layers import ColumnLinear, Norm, RowLinear, SwiGlu
from distrl.runtime.weights.slices import DTYPES
from distrl.runtime.weights.table import has_scalar_head

_ACTIVATIONS = {"silu": nn.functional.silu, "gelu_tanh": partial(nn.functional.gelu, approximate="tanh")}


class Transformer(GPTModel):  # type: ignore[misc]
    """Stops before the output layer, which is applied only where a prediction counts."""

    def forward(self, inputs: PackedBatch) -> Tensor:
        hidden: Tensor = super().forward(inputs.tokens[None], inputs.positions[None], None, packed_seq_params=inputs)
        return hidden

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states

    @property
    def head_weight(self) -> Tensor:
        own = self.output_layer.weight
        weight: Tensor = self.embedding.word_embeddings.weight if own is None else own
        return weight


def transformer_config(role: ModelRole, model: Model, maths: Maths) -> TransformerConfig:
    settings = transformer_settings(role, model, maths)
    settings["params_dtype"] = settings["pipeline_dtype"] = DTYPES[role.dtype]
    settings["activation_func"] = _ACTIVATIONS[settings["activation_func"]]
    if settings.get("bias_activation_fusion") and maths.activation == "gelu_tanh":
        # Megatron recognises GELU by this function alone, and its fused kernel is the tanh form.
        settings["activation_func"] = nn.functional.gelu
    # The flag makes Megatron call the activation module that it is given, whoever wrote it.
    settings["use_te_activation_func"] = (
        maths.gated and maths.activation == "silu" and not settings.get("bias_activation_fusion")
    )
    return TransformerConfig(**settings)


def build_chunk(
    chunk: Chunk, vp_stage: int | None, role: ModelRole, shape: Shape, maths: Maths, config: TransformerConfig
) -> Transformer:
    """Its parameters are host memory that nothing has touched, so they cost nothing until they are placed."""
    module = Transformer(
        config,
        TransformerBlockSubmodules(layer_specs=[_layer(config)] * chunk.layers, layer_norm=Norm),
        vocab_size=padded_vocab(shape.vocab, config.tensor_model_parallel_size),
        max_sequence_length=shape.context,
        pre_process=chunk.embedding,
        post_process=chunk.head,
        share_embeddings_and_output_weights=shape.tied and not has_scalar_head(role),
        # Megatron's RoPE ignores the positions that it is given, so `CoreAttention` applies it.
        position_embedding_type="none" if maths.rope_base else "learned_absolute",
        vp_stage=vp_stage,
    )
    if chunk.head and has_scalar_head(role):
        module.output_layer = nn.Linear(shape.hidden, 1, bias=False)
    progress.advance()
    _mark_shards(module, config)
    module.requires_grad_(role.lora is None)
    if role.lora:
        _add_adapters(module, role.lora)
    if role.training is None:
        module.requires_grad_(False)
    return module


def _layer(config: TransformerConfig) -> ModuleSpec:
    head_norm = Norm if config.qk_layernorm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=CoreAttention,
        linear_proj=RowLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    projections = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear, activation_func=SwiGlu)
    if config.num_moe_experts:
        mlp = ModuleSpec(MoELayer, submodules=MoESubmodules(experts=ModuleSpec(SequentialMLP, submodules=projections)))
    else:
        mlp = ModuleSpec(MLP, submodules=projections)
    submodules = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def _mark_shards(module: Transformer, config: TransformerConfig) -> None:
    """Sets the flags by which Megatron reduces gradients and counts them in the norm."""
    # Megatron looks at ep alone, but experts also have replicas of their own when their tp differs from the rest's.
    own_replicas = (
        config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    sharded = (
        tensor_parallel.ColumnParallelLinear,
        tensor_parallel.RowParallelLinear,
        tensor_parallel.VocabParallelEmbedding,
    )
    for layer in module.modules():
        if isinstance(layer, sharded) and layer.weight is not None:
            # Megatron sets this while it initialises a weight, which we skip.
            layer.weight.tensor_model_parallel = True
            layer.weight.allreduce = not (own_replicas and getattr(layer, "is_expert", False))


def _add_adapters(module: Transformer, lora: Lora) -> None:
    for layer in module.decoder.modules():
        if isinstance(layer, ColumnLinear | RowLinear) and not layer.is_expert:
            layer.add_adapter(lora)
    if module.pre_process:
        # A recomputed layer gets no backward pass unless its input wants a gradient.
        module.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
