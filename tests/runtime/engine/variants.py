"""Tiny models with every kind of layer and setting: each a family, and what its config.json has beside the sizes."""

_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "mscale": 0.7, "mscale_all_dim": 1.2}
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 6, "linear_value_head_dim": 4}
_DELTA |= {"rms_norm_eps": 1e-2}  # with less, a small head's output can be near 0, where its norm magnifies rounding
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_SLIDING = {"use_sliding_window": True, "sliding_window": 7}
_GROUPS = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "v_head_dim": 6}

VARIANTS = {
    "mistral": ("mistral", {"sliding_window": 5}),
    "biased llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": _YARN | {"truncate": False}}),
    "sliding qwen3": ("qwen3", _SLIDING | {"max_window_layers": 2}),
    "partly dense qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0, 1], "intermediate_size": 40} | _SLIDING),
    "glm4_moe": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 2}),
    "deepseek_v3": ("deepseek_v3", _GROUPS | _LATENT | {"rope_scaling": _YARN}),
    "moonlight": ("deepseek_v3", _LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"v_head_dim": 24}),
    "qwen3_next": ("qwen3_next", _DELTA | {"full_attention_interval": 2, "norm_topk_prob": False}),
    "qwen3_5": ("qwen3_5", _DELTA | {"tie_word_embeddings": True, "partial_rotary_factor": 0.5}),
    "qwen3_5_moe": ("qwen3_5_moe", _DELTA | {"vision_config": _VISION, "shared_expert_intermediate_size": 24}),
}
