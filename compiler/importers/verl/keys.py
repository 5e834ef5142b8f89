"""The fate of the keys that no part of the translation reads. An unknown key is taken to change the maths."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase

from distrl.compiler.importers.verl.settings import ACTOR, CORRECTION, MODEL, OVERLONG, ROLLOUT, Settings

_TRANSFORMER = "*.override_transformer_config"

# An engine takes any argument, so only those that are known to leave its samples alone pass.
_ENGINE_ARGUMENT = re.compile(r"(?<!checkpoint_engine)\.engine_kwargs\.\w+\.(.+)")
_ENGINE_TUNING = re.compile(
    r"compilation_config\..*|.*(backend|cuda_?graph|chunked_prefill|_parallel|cpu_b|memory_saver|schedul|log_).*"
    r"|.*(prefix_caching|radix_cache|processor_cache|dp_attention|all_reduce|cascade_attn).*|batch_wait_.*|max_num_.*"
    r"|max_model_len|max_running_requests|gpu_memory_utilization|mem_fraction_static|swap_space|block_size|enforce_eager"
)

# A reason, and its key patterns. `(a|b)` is either. Near a key that matters, a wildcard would let its misspelling pass.
_WITHOUT_EFFECT = {
    "the script's other settings leave it unused": f"""
        algorithm.(gamma|lam|kl_penalty|norm_adv_by_std_in_grpo) algorithm.kl_ctrl.(kl_coef|horizon|target_kl)
        algorithm.pf_ppo.* algorithm.filter_groups.(metric|max_num_gen_batches|max_inflight_gen_batches)
        {ACTOR}.(kl_loss_coef|kl_loss_type|loss_agg_mode|tau_pos|tau_neg) {ACTOR}.clip_ratio(|_low|_high|_c)
        *.loss_scale_factor *.lora_alpha {ACTOR}.policy_loss.(*_cov_*|ppo_kl_coef|tau_pos|tau_neg|dro_beta)
        {OVERLONG}.(enable|len|penalty_factor|log) reward_model.reward_kwargs.max_resp_len custom_reward_function.name
        trainer.critic_warmup data.gen_batch_size trainer.resume_from_path data.val_files
        {ROLLOUT}.val_kwargs.(n|temperature|top_p|top_k|do_sample) reward_model.sandbox_fusion.m* {MODEL}.mtp.[!e]*
        {ROLLOUT}.multi_turn.(max_assistant_turns|max_user_turns|max_parallel_calls|format|tool_response_truncate_side)
        {ROLLOUT}.multi_turn.(use_inference_chat_template|tokenization_sanity_check_mode|num_repeat_rollouts)
        *.optim.(lr_warmup_steps_ratio|min_lr|min_lr_ratio|min_lr_factor|lr_min|lr_decay_steps|lr_wsd_*|warmup_style)
        *.optim.(lr_scheduler_type|muon_*) algorithm.gdpo_reward_(keys|weights) distillation.*.distillation_loss_coef
        distillation.distillation_loss.clip_ratio(|_low|_high) distillation.*.policy_loss_mode distillation.teacher_key
        distillation.teacher_models.*.key trainer.v1.*_async.(num_warmup_batches|parameter_sync_step|hybrid_rollout.*)
        {ROLLOUT}.nnodes {ROLLOUT}.n_gpus_per_node *.freeze_vision_* data.image_patch_size""",
    "the compiler picks it": f"""
        *micro_batch_size *micro_batch_size_per_gpu *max_token_len_per_gpu *use_dynamic_bsz data.val_batch_size
        *_parallel_size *_offload *.offload_policy *.enable_gradient_checkpointing {_TRANSFORMER}.recompute_*
        {_TRANSFORMER}.num_layers_in_* {_TRANSFORMER}.account_for_* *.optimizer_offload_fraction
        {ROLLOUT}.gpu_memory_utilization {ROLLOUT}.max_model_len {ROLLOUT}.max_num_* {ROLLOUT}.free_cache_engine
        distillation.*.num_replicas *.sequence_parallel *.use_distributed_optimizer trainer.balance_batch""",
    "it tunes a training engine that distrl does not use": """
        *.fsdp_config.* critic.fsdp.* *.strategy *.veomni.* *.torchtitan.* *.use_megatron_fsdp *.model_engine""",
    "it tunes verl's own use of its sampling engine": f"""
        {ROLLOUT}.mode *.engine_kwargs.* {ROLLOUT}.enable_chunked_prefill {ROLLOUT}.load_format
        {ROLLOUT}.enforce_eager {ROLLOUT}.enable_prefix_caching {ROLLOUT}.layered_summon {ROLLOUT}.cudagraph_*
        {ROLLOUT}.multi_stage_wake_up {ROLLOUT}.*update_weights_bucket_megabytes {ROLLOUT}.skip_tokenizer_init
        {ROLLOUT}.calculate_log_probs {ROLLOUT}.agent.num_workers actor_rollout_ref.hybrid_engine
        reward_model.rollout.* distillation.*.inference.* {ROLLOUT}.checkpoint_engine.* {ROLLOUT}.enable_sleep_mode
        {ROLLOUT}.scheduling_policy {ROLLOUT}.disaggregation.* {ROLLOUT}.standalone_* {MODEL}.lora.merge
        {MODEL}.mtp.enable {MODEL}.mtp.enable_rollout *.full_determinism""",
    "it picks a kernel or a way to save memory": f"""
        *.use_remove_padding *.use_fused_kernels *.fused_kernel_options.* *.use_liger *.use_torch_compile *.use_shm
        *.entropy_checkpointing *.entropy_from_logits_with_chunking *.use_prefix_grouper *.tiled_mlp.*
        {_TRANSFORMER}.*_fusion {_TRANSFORMER}.attention_backend {_TRANSFORMER}.use_flash_attn
        {_TRANSFORMER}.moe_enable_deepep {_TRANSFORMER}.moe_grouped_gemm {_TRANSFORMER}.moe_token_dispatcher_type
        {_TRANSFORMER}.moe_router_dtype {_TRANSFORMER}.moe_shared_expert_overlap {_TRANSFORMER}.persist_layer_norm
        {_TRANSFORMER}.deallocate_pipeline_outputs *.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer
        *.override_ddp_config.* {_TRANSFORMER}.use_fused_* {_TRANSFORMER}.context_parallel_algo
        {_TRANSFORMER}.use_naive_l2norm *.attn_implementation *._attn_implementation *.pad_to_length*
        *.entropy_from_logits_chunk_size *.dynamic_context_parallel *.max_seqlen_per_dp_cp_rank
        *.use_no_sync_for_gradient_accumulation *.offload_fraction *.lora.a2a_experimental""",
    "distrl reads the Hugging Face weights themselves": """
        *.use_mbridge *.vanilla_mbridge *.use_dist_checkpointing *.dist_checkpointing_* *.trust_remote_code
        *.torch_dtype""",
    "it concerns verl's own logs and profilers": f"""
        *profiler.* {ROLLOUT}.trace.* {ROLLOUT}.prometheus.* {ROLLOUT}.disable_log_stats trainer.project_name
        trainer.log_val_generations trainer.*_data_dir {ACTOR}.calculate_* trainer.profile_steps
        {ROLLOUT}.moe_load_balance_metrics_interval""",
    "it concerns verl's own workers": f"""
        --config-path --config-dir hydra.run.* hydra.output_subdir transfer_queue.* trainer.use_v1
        trainer.v1.sampler.max_off_policy_* async_training.use_* async_training.dynamic_* async_training.concurrent_*
        {ACTOR}.use_rollout_log_probs trainer.esi_redundant_time trainer.worker_env.*
        ray_kwargs.* ray_init.* trainer.device trainer.use_legacy_worker_impl *.nccl_timeout
        trainer.ray_wait_register_center_timeout data.dataloader_num_workers data.filter_overlong_prompts_workers
        data.return_* data.validation_shuffle reward_model.use_reward_loop reward_model.num_workers
        reward_model.launch_reward_fn_async""",
    "`distrl run --out DIR` saves in DIR and resumes from it, and `distrl export` writes the weights": """
        trainer.default_local_dir trainer.default_hdfs_dir *.checkpoint.* trainer.max_*_ckpt_to_keep
        trainer.del_local_ckpt_after_load trainer.remove_previous_ckpt_in_save""",
    "`experiment.seed` is the only seed": "*.seed *.data_loader_seed",
}

# A key pattern, the values with which verl does what distrl does, and what other values ask for.
_ONLY_AS: tuple[tuple[str, tuple[object, ...], str], ...] = (
    (f"{ROLLOUT}.multi_turn.interaction_config_path", (), "interactions: write an environment's `class` for them"),
    (f"{ROLLOUT}.multi_turn.max_tool_response_length", (256,), "cutting tools' results"),
    (f"{ROLLOUT}.agent.agent_loop_config_path", (), "an agent loop of verl's: write an environment's `agent` for it"),
    (f"{ROLLOUT}.quantization*", (), "sampling from quantized weights"),
    ("*.quantization", (), "quantized weights"),
    ("*.kv_cache_dtype", ("auto", "bfloat16", "bf16"), "a quantized KV cache"),
    ("*.hf_overrides*", (), "a sampler with another config than the model's"),
    ("*.param_dtype", ("bf16", "bfloat16"), "one role in another precision"),
    ("*.model_dtype", ("fp32", "float32", "bf16", "bfloat16"), "one role in another precision"),
    ("*.qat.enable", (False,), "quantization-aware training"),
    (f"{ROLLOUT}.logprobs_mode", ("processed_logprobs",), "the sampler's log-probs before its temperature"),
    (f"{ROLLOUT}.do_sample", (True,), "training on greedy samples"),
    (f"{ROLLOUT}.ignore_eos", (False,), "sampling past the end token"),
    (f"{ROLLOUT}.over_sample_rate", (0,), "cancelling the slowest samples"),
    (f"{ROLLOUT}.enable_rollout_routing_replay", (False,), "replaying the experts' routing"),
    ("*.router_replay.*", ("disabled",), "replaying the experts' routing"),
    ("*.mtp.enable_train", (False,), "training layers for multi-token prediction"),
    ("*.dtype", ("bfloat16",), "one role in another precision"),
    ("*adapter_path", (), "starting from a saved adapter"),
    ("critic.*.target_modules", ("all-linear",), "adapters on a critic"),
    ("*.lora[._]rank", (0,), "adapters on a critic, or those of another training engine"),
    ("*.exclude_modules", ([],), "adapters on all modules but some"),
    ("*.lora.type", ("lora", "canonical_lora"), "another kind of adapter"),
    ("*.lora.lora_B_init_method", ("zero",), "another initialisation of adapters"),
    ("*.lora.lora_A_init_method", ("kaiming",), "another initialisation of adapters"),
    ("*dropout", (0,), "dropout"),
    ("*_pdrop", (0,), "dropout"),
    ("*.moe_*_loss_coeff", (0,), "an auxiliary loss for the experts"),
    ("*.moe_router_load_balancing_type", ("none",), "an auxiliary loss for the experts"),
    ("*.moe_router_bias_update_rate", (0,), "updating the routers' bias"),
    (f"{_TRANSFORMER}.normalization", ("RMSNorm",), "another norm than the model's"),
    (f"{_TRANSFORMER}.swiglu", (True,), "another activation than the model's"),
    ("*.optim.optimizer", ("AdamW", "adamw", "adam"), "another optimizer"),
    ("*.optim.optimizer_impl", ("torch.optim",), "another optimizer"),
    ("*.optim.lr_warmup_init", (0,), "a warm-up from above zero"),
    ("*.optim.lr_start", (0,), "a warm-up from above zero"),
    ("*.optim.lr_decay_ratio", (1,), "a decay over a part of the run"),
    ("*.optim.num_cycles", (0.5,), "several cycles of the cosine"),
    ("*.optim.weight_decay_incr_style", ("constant",), "a schedule for the weight decay"),
    ("critic.enable", (True,), "GAE without a critic"),
    ("*.load_checkpoint_path", (), "resuming from one of verl's checkpoints"),
    ("actor@*", (), "a training engine from outside verl"),
    ("*.shuffle", (False,), "shuffled mini-batches"),
    ("algorithm.use_pf_ppo", (False,), "resampling by reward"),
    ("algorithm.kl_ctrl.type", ("fixed",), "an adaptive KL coefficient"),
    (f"{CORRECTION}.rollout_is_batch_normalize", (False,), "weights that are normalised over each micro-batch"),
    (f"{CORRECTION}.*", (False,), "a correction that distrl has for PPO's loss alone"),
    ("data.image_key", (), "images"),
    ("data.video_key", (), "video"),
    ("data.audio_key", (), "audio"),
    ("data.*_max_samples", (-1,), "a random subset of the rows"),
    ("data.custom_cls.*", (), "a dataset class of verl's"),
    ("data.sampler.*", (), "a sampler class of verl's"),
    ("reward_model.sandbox_fusion.url", (), "running the completions' code in a sandbox"),
    ("trainer.resume_mode", ("auto", "disable"), "resuming from one of verl's checkpoints"),
    ("trainer.val_only", (False,), "validation without training"),
)


def classify_the_rest(settings: Settings) -> None:
    for unused in ("rollout_is_threshold", "rollout_rs_threshold", "loss_type"):
        settings.without_effect(f"{CORRECTION}.{unused}", "the script's other settings leave it unused")
    for key in settings.left():
        rule = next((rule for rule in _ONLY_AS if fnmatchcase(key, rule[0])), None)
        if rule is None:
            if (argument := _ENGINE_ARGUMENT.search(key)) and not _ENGINE_TUNING.fullmatch(argument[1]):
                settings.unsupported(key, "this argument of the engine may change what it computes")
            continue
        value = settings.value(key)
        if value is None or value in rule[1]:
            settings.without_effect(key, "distrl does the same")
        else:
            settings.unsupported(key, f"it asks for {rule[2]}")
    known = set(settings.asked)
    for reason, patterns in _WITHOUT_EFFECT.items():
        for pattern in (each for written in patterns.split() for each in _alternatives(written)):
            settings.without_effect(pattern, reason)
            known.add(pattern)
    for key in settings.left():
        parent, _, name = key.rpartition(".")
        siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == parent and "*" not in each]
        guess = "".join(f"; did you mean {each}?" for each in get_close_matches(name, siblings, 1, 0.85))
        settings.unsupported(key, f"the importer does not know this key{guess}")


def _alternatives(pattern: str) -> list[str]:
    start, _, options = pattern.removesuffix(")").partition("(")
    return [start + option for option in options.split("|")]
