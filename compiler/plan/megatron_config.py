"""A role's Megatron-Core `TransformerConfig`, as plain values: what the engine builds and the launches show."""

from typing import Any

from distrl.compiler.plan.architecture import Architecture, Attention
from distrl.compiler.plan.roles import ModelRole

# What a `megatron { }` block may set: each name's type, or its choices.
SETTABLE: dict[str, type | tuple[str, ...]] = {
    "attention_dropout": float,
    "hidden_dropout": float,
    "bias_activation_fusion": bool,
    "bias_dropout_fusion": bool,
    "clone_scatter_output_in_embedding": bool,
    "deallocate_pipeline_outputs": bool,
    "deterministic_mode": bool,
    "batch_p2p_sync": bool,
    "moe_aux_loss_coeff": float,
    "moe_z_loss_coeff": float,
    "moe_expert_capacity_factor": float,
    "moe_token_drop_policy": ("probs", "position"),
    "moe_router_dtype": ("fp32", "fp64"),
}
# Above zero, these make the result depend on the layout and the micro-batches.
LAYOUT_DEPENDENT = frozenset(
    {"attention_dropout", "hidden_dropout", "moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_expert_capacity_factor"}
)
_REASONS = {
    "it follows from the role's `parallel` block": """
        tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
        context_parallel_size expert_model_parallel_size expert_tensor_parallel_size sequence_parallel
        pipeline_model_parallel_layout num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split""",
    "it follows from the model": """
        num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size normalization
        layernorm_epsilon add_bias_linear add_qkv_bias gated_linear_unit activation_func qk_layernorm init_method_std
        num_moe_experts moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax moe_router_score_function
        softmax_scale window_size rotary_interleaved""",
    "it follows from the model's `dtype`": "fp16 bf16 params_dtype pipeline_dtype",
    "it follows from the role's `recompute`": """
        recompute_granularity recompute_modules recompute_method recompute_num_layers""",
    "it follows from the role's `offload`": "cpu_offloading fine_grained_activation_offloading",
    "distrl depends on its value": """
        calculate_per_token_loss variable_seq_lengths batch_p2p_comm overlap_p2p_comm moe_token_dispatcher_type
        moe_router_load_balancing_type perform_initialization use_cpu_initialization transformer_impl
        microbatch_group_size_per_vp_stage""",
    "it needs Transformer Engine or Apex, which distrl does not use": """
        fp8 fp4 tp_comm_overlap gradient_accumulation_fusion moe_grouped_gemm moe_permute_fusion moe_router_fusion
        persist_layer_norm cuda_graph_impl""",
    "distrl computes attention, positions and log-probs itself": """
        attention_backend apply_rope_fusion masked_softmax_fusion attention_softmax_in_fp32 cp_comm_type
        apply_query_key_layer_scaling flash_decode cross_entropy_loss_fusion""",
}
# Real settings that it may not set, each with the reason.
RESERVED = {name: reason for reason, names in _REASONS.items() for name in names.split()}


def padded_vocab(vocab: int, tp: int) -> int:
    return -(-vocab // tp) * tp


def transformer_settings(role: ModelRole, architecture: Architecture) -> dict[str, Any]:
    """Keyword arguments of `TransformerConfig`, with the dtypes and the activation given by name."""
    shape, parallel, experts = architecture.shape, role.parallel, architecture.experts
    attention = [each for each in architecture.mixers if isinstance(each, Attention)]
    activation = "gelu_tanh" if any(each.activation == "gelu_tanh" for each in architecture.dense) else "silu"
    settings: dict[str, Any] = {
        "num_layers": sum(role.layers),
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_size,
        "ffn_hidden_size": shape.ffn,
        "normalization": "LayerNorm" if architecture.norm == "layer" else "RMSNorm",
        "layernorm_epsilon": architecture.norm_eps,
        "qk_layernorm": any(each.qk_norm for each in attention),
        "add_bias_linear": any(each.bias for each in architecture.dense),
        "add_qkv_bias": any(each.qkv_bias for each in attention),
        "gated_linear_unit": activation == "silu",
        "activation_func": activation,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": role.dtype,
        "pipeline_dtype": role.dtype,
        "bf16": role.dtype == "bf16",
        "fp16": role.dtype == "fp16",
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.vpp > 1 else None,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": parallel.expert_tp,
        "sequence_parallel": parallel.tp > 1 and role.kind != "generator",
        "variable_seq_lengths": True,
        # The default dispatcher refuses variable lengths, even in a dense model.
        "moe_token_dispatcher_type": "alltoall",
        # With two interleaved stages a batched exchange mistakes activations for gradients.
        "batch_p2p_comm": parallel.vpp == 1,
        # Otherwise the loss is a mean of the micro-batches' means.
        "calculate_per_token_loss": True,
        # Parameters start as untouched host memory, and the engine places and fills them.
        "perform_initialization": False,
        "use_cpu_initialization": True,
        "transformer_impl": "local",
    }
    if len(set(role.layers)) > 1:
        settings["pipeline_model_parallel_layout"] = "E" + "|".join("t" * count for count in role.layers) + "L"
    if experts:
        settings |= {
            "num_moe_experts": shape.experts,
            "moe_ffn_hidden_size": shape.ffn,
            "moe_router_topk": shape.top_k,
            "moe_router_dtype": "fp32",
            "moe_router_pre_softmax": not experts.normalize,
            "moe_router_load_balancing_type": "aux_loss" if role.megatron.get("moe_aux_loss_coeff") else "none",
        }
    recompute = role.training.recompute if role.training else "none"
    if recompute != "none":
        settings["recompute_granularity"] = recompute
    if recompute == "full":
        settings |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    return settings | role.megatron
