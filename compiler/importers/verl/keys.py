"""The fate of the keys that no part of the translation reads. An unknown key is taken to change the maths."""

from fnmatch import fnmatchcase

from distrl.compiler.importers.verl.settings import ACTOR, CORRECTION, MODEL, ROLLOUT, Settings

_TRANSFORMER = "*.override_transformer_config"

# A reason, and its key patterns.
_WITHOUT_EFFECT = {
    "the script's other settings leave it unused": f"""
        algorithm.gamma algorithm.lam algorithm.kl_ctrl.* algorithm.kl_penalty algorithm.pf_ppo.*
        algorithm.norm_adv_by_std_in_grpo algorithm.filter_groups.* {ACTOR}.kl_loss_* {ACTOR}.clip_ratio*
        {ACTOR}.tau_* {ACTOR}.loss_agg_mode *.loss_scale_factor {ACTOR}.policy_loss.*_cov_* *.lora_alpha
        {ACTOR}.policy_loss.ppo_kl_coef *.optim.lr_warmup_steps_ratio reward_model.reward_kwargs.overlong_buffer_cfg.*
        reward_model.reward_kwargs.max_resp_len custom_reward_function.name trainer.critic_warmup data.gen_batch_size
        trainer.resume_from_path data.val_files {ROLLOUT}.val_kwargs.* reward_model.sandbox_fusion.m* {MODEL}.mtp.[!e]*
        {ROLLOUT}.multi_turn.* {ACTOR}.policy_loss.tau_* {ACTOR}.policy_loss.dro_beta *.optim.min_lr* *.optim.lr_min
        *.optim.lr_decay_steps *.optim.lr_wsd_* *.optim.warmup_style *.optim.lr_scheduler_type *.optim.muon_*
        algorithm.gdpo_* distillation.distillation_loss.clip_ratio* distillation.*.distillation_loss_coef
        distillation.*.policy_loss_mode distillation.teacher_key distillation.teacher_models.*.key
        trainer.v1.*_async.* {ROLLOUT}.nnodes {ROLLOUT}.n_gpus_per_node *.freeze_vision_* data.image_patch_size""",
    "the compiler picks it": f"""
        *micro_batch_size *micro_batch_size_per_gpu *max_token_len_per_gpu *use_dynamic_bsz data.val_batch_size
        *_parallel_size *_offload *.offload_policy *.enable_gradient_checkpointing {_TRANSFORMER}.recompute_*
        {_TRANSFORMER}.num_layers_in_* {_TRANSFORMER}.account_for_* *.optimizer_offload_fraction
        {ROLLOUT}.gpu_memory_utilization {ROLLOUT}.max_model_len {ROLLOUT}.max_num_* {ROLLOUT}.free_cache_engine
        distillation.*.num_replicas *.sequence_parallel *.use_distributed_optimizer trainer.balance_batch""",
    "it tunes a training engine that distrl does not use": """
        *.fsdp_config.* critic.fsdp.* *.strategy *.veomni.* *.torchtitan.* *.use_megatron_fsdp *.model_engine""",
    "it tunes verl's own use of its sampling engine": f"""
        {ROLLOUT}.mode {ROLLOUT}.engine_kwargs.* {ROLLOUT}.enable_chunked_prefill {ROLLOUT}.load_format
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
    ("*_loss_coeff", (0,), "an auxiliary loss for the experts"),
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
    for unused in ("*_threshold", "loss_type"):
        settings.without_effect(f"{CORRECTION}.{unused}", "the script's other settings leave it unused")
    for key in settings.left():
        rule = next((rule for rule in _ONLY_AS if fnmatchcase(key, rule[0])), None)
        if rule is None:
            continue
        value = settings.value(key)
        if value is None or value in rule[1]:
            settings.without_effect(key, "distrl does the same")
        else:
            settings.unsupported(key, f"it asks for {rule[2]}")
    for reason, patterns in _WITHOUT_EFFECT.items():
        for pattern in patterns.split():
            settings.without_effect(pattern, reason)
    for key in settings.left():
        settings.unsupported(key, "the importer does not know this key")
