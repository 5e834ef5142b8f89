"""What a `vllm { }` block may set, and what distrl decides for vLLM itself."""

from distrl.compiler.plan.paging import DRAW_ROWS, PREFILL_TOKENS
from distrl.compiler.plan.roles import Generation

BLOCK_TOKENS = 32  # every attention backend takes it, and the CPU's wants no less
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the sizes of vLLM's slots for an adapter
TEMPERATURES = (0.01, 2.0)  # vLLM raises a lower one to this, and refuses a higher one
VOCAB_PADDING = 64

# Of vLLM's processes. Each holds its engine itself, so that the engine's death is the worker's.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_RELOAD_MODE": "direct",  # the layerwise reload hides a missing tensor
}

# Arguments of vLLM's engine that change its speed and memory, each with its type or its values.
SETTABLE: dict[str, type | tuple[str | int, ...]] = {
    "async_scheduling": bool,
    "attention_backend": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "CPU_ATTN"),
    "disable_custom_all_reduce": bool,
    "enable_flashinfer_autotune": bool,
    "enable_prefix_caching": bool,
    "enforce_eager": bool,
    "fully_sharded_loras": bool,
    "log_level": ("DEBUG", "INFO", "WARNING", "ERROR"),
    "long_prefill_token_threshold": int,
    "max_cudagraph_capture_size": int,
    "max_num_batched_tokens": int,
    "max_num_seqs": int,
    "moe_backend": ("auto", "triton", "flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl"),
    "optimization_level": (0, 1, 2, 3),
    "performance_mode": ("balanced", "interactivity", "throughput"),
    "use_fp64_gumbel": bool,
}
_RESERVED = {
    "it follows from `cache_tokens` and the plan": "gpu_memory_utilization kv_cache_memory_bytes block_size",
    "it follows from the data's `max_tokens` and `max_new_tokens`": "max_model_len",
    "it follows from `parallel`": "tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "enable_expert_parallel distributed_executor_backend",
    "it follows from the role's `model`": "model dtype tokenizer revision hf_overrides",
    "it follows from the policy's `lora`": "enable_lora max_lora_rank max_loras",
    "it follows from `park` and the roles on the same devices": "enable_sleep_mode",
    "the weights come from the policy, in the model's dtype": "load_format quantization weight_transfer_config",
    "each request has a seed that follows from the experiment's": "seed",
    "training needs the log-probs of the distribution that was sampled": "logprobs_mode",
}
RESERVED = {name: reason for reason, names in _RESERVED.items() for name in names.split()}


def batch_limits(generation: Generation, rows: int | None) -> tuple[int, int]:
    """The most rows and tokens in one of vLLM's steps, for a replica that is given up to `rows` at a time."""
    settings = generation.vllm
    most = min(rows or DRAW_ROWS, DRAW_ROWS, settings.get("max_num_batched_tokens", PREFILL_TOKENS))
    sequences: int = settings.get("max_num_seqs", most)
    return sequences, settings.get("max_num_batched_tokens", max(PREFILL_TOKENS, sequences))
