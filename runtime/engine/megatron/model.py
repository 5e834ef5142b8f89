"""Builds Megatron's GPTModel for the chunks that one rank holds. The weights are left to be filled."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayerSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.megatron_config import padded_vocab, transformer_settings
from distrl.compiler.plan.placement import Chunk
from distrl.compiler.plan.roles import Lora, ModelRole
from distrl.runtime import progress
from distrl.runtime.engine.megatron.layers import Layer
from distrl.runtime.engine.megatron.norm import Norm
from distrl.runtime.engine.megatron.projections import ColumnLinear, RowLinear, embed
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.weights.slices import DTYPES
from distrl.runtime.weights.table import has_scalar_head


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


def transformer_config(role: ModelRole, architecture: Architecture, kernels: Kernels) -> TransformerConfig:
    # Its wait after every pipeline message guards against a fault of old torch.
    settings = {"batch_p2p_sync": False} | transformer_settings(role, architecture)
    settings["params_dtype"] = settings["pipeline_dtype"] = DTYPES[role.dtype]
    # Megatron only checks this: `DenseFeedForward` has the activation.
    settings["activation_func"] = nn.functional.silu if settings["gated_linear_unit"] else nn.functional.gelu
    config = TransformerConfig(**settings)
    config.kernels, config.architecture = kernels, architecture
    return config


def build_chunk(
    chunk: Chunk, vp_stage: int | None, role: ModelRole, config: TransformerConfig, tied: bool
) -> Transformer:
    """Its parameters are host memory that nothing has touched, so they cost nothing until they are placed."""
    architecture = config.architecture
    module = Transformer(
        config,
        TransformerBlockSubmodules(layer_specs=_layers(chunk), layer_norm=Norm),
        vocab_size=padded_vocab(architecture.vocab, config.tensor_model_parallel_size),
        max_sequence_length=architecture.context,
        pre_process=chunk.embedding,
        post_process=chunk.head,
        share_embeddings_and_output_weights=tied and not has_scalar_head(role),
        # Megatron's RoPE ignores the positions that it is given, so the layers apply it.
        position_embedding_type="none" if architecture.rope else "learned_absolute",
        vp_stage=vp_stage,
    )
    if chunk.head and has_scalar_head(role):
        module.output_layer = nn.Linear(architecture.hidden, 1, bias=False)
    progress.advance()
    _mark_shards(module)
    if chunk.embedding:
        module.embedding.word_embeddings.forward = partial(embed, module.embedding.word_embeddings)
    module.requires_grad_(role.lora is None)
    if role.lora:
        _add_adapters(module, role.lora)
    if role.training is None:
        module.requires_grad_(False)
    return module


def _layers(chunk: Chunk) -> list[ModuleSpec]:
    norms = TransformerLayerSubmodules(input_layernorm=Norm, pre_mlp_layernorm=Norm)
    return [ModuleSpec(Layer, {"index": chunk.first_layer + local}, norms) for local in range(chunk.layers)]


def _mark_shards(module: Transformer) -> None:
    """Megatron counts a weight in the norm by this flag, which it sets while it initialises one. We skip that."""
    sharded = (
        tensor_parallel.ColumnParallelLinear,
        tensor_parallel.RowParallelLinear,
        tensor_parallel.VocabParallelEmbedding,
    )
    for layer in module.modules():
        if isinstance(layer, sharded) and layer.weight is not None:
            layer.weight.tensor_model_parallel = True


def _add_adapters(module: Transformer, lora: Lora) -> None:
    for layer in module.decoder.modules():
        if isinstance(layer, ColumnLinear | RowLinear):
            layer.add_adapter(lora)
    if module.pre_process:
        # A recomputed layer gets no backward pass unless its input wants a gradient.
        module.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
