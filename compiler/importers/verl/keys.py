"""The fate of the keys that no part of the translation reads. An unknown key is taken to change the maths."""

from fnmatch import fnmatchcase

from distrl.compiler.importers.verl.settings import ACTOR, MODEL, ROLLOUT, Settings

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
        {ROLLOUT}.multi_turn.*""",
    "the compiler picks it": f"""
        *micro_batch_size *micro_batch_size_per_gpu *max_token_len_per_gpu *use_dynamic_bsz data.val_batch_size
        *_parallel_size *_offload *.offload_policy *.enable_gradient_checkpointing {_TRANSFORMER}.recompute_*
        {_TRANSFORMER}.num_layers_in_* {_TRANSFORMER}.account_for_* *.optimizer_offload_fraction
        {ROLLOUT}.gpu_memory_utilization {ROLLOUT}.max_model_len {ROLLOUT}.max_num_* {ROLLOUT}.free_cache_engine
        *.sequence_parallel *.use_distributed_optimizer trainer.balance_batch""",
    "it tunes FSDP, and distrl trains with Megatron-Core": "*.fsdp_config.* *.strategy",
    "it tunes vLLM or SGLang, and the import uses the native engine": f"""
        {ROLLOUT}.name {ROLLOUT}.mode {ROLLOUT}.engine_kwargs.* {ROLLOUT}.enable_chunked_prefill {ROLLOUT}.load_format
        {ROLLOUT}.enforce_eager {ROLLOUT}.enable_prefix_caching {ROLLOUT}.layered_summon {ROLLOUT}.cudagraph_*
        {ROLLOUT}.multi_stage_wake_up {ROLLOUT}.*update_weights_bucket_megabytes {ROLLOUT}.skip_tokenizer_init
        {ROLLOUT}.calculate_log_probs {ROLLOUT}.agent.num_workers actor_rollout_ref.hybrid_engine
        reward_model.rollout.*""",
    "it picks a kernel or a way to save memory": f"""
        *.use_remove_padding *.use_fused_kernels *.fused_kernel_options.* *.use_liger *.use_torch_compile *.use_shm
        *.entropy_checkpointing *.entropy_from_logits_with_chunking *.use_prefix_grouper *.tiled_mlp.*
        {_TRANSFORMER}.*_fusion {_TRANSFORMER}.attention_backend {_TRANSFORMER}.use_flash_attn
        {_TRANSFORMER}.moe_enable_deepep {_TRANSFORMER}.moe_grouped_gemm {_TRANSFORMER}.moe_token_dispatcher_type
        {_TRANSFORMER}.moe_router_dtype {_TRANSFORMER}.moe_shared_expert_overlap {_TRANSFORMER}.persist_layer_norm
        {_TRANSFORMER}.deallocate_pipeline_outputs *.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer
        *.override_ddp_config.*""",
    "distrl reads the Hugging Face weights themselves": """
        *.use_mbridge *.vanilla_mbridge *.use_dist_checkpointing *.dist_checkpointing_* *.trust_remote_code
        *.torch_dtype""",
    "it concerns verl's own logs and profilers": f"""
        *profiler.* {ROLLOUT}.trace.* {ROLLOUT}.prometheus.* {ROLLOUT}.disable_log_stats trainer.project_name
        trainer.log_val_generations trainer.*_data_dir {ACTOR}.calculate_* trainer.profile_steps""",
    "it concerns verl's own workers": """
        --config-path ray_kwargs.* ray_init.* trainer.device trainer.use_legacy_worker_impl *.nccl_timeout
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
    ("--config-name", ("ppo_trainer", "ppo_megatron_trainer"), "settings from a YAML file, which is not read"),
    (f"{ROLLOUT}.multi_turn.enable", (False,), "multi-turn rollouts"),
    (f"{ROLLOUT}.multi_turn.*_config_path", (), "tools or interactions"),
    (f"{ROLLOUT}.do_sample", (True,), "training on greedy samples"),
    (f"{ROLLOUT}.ignore_eos", (False,), "sampling past the end token"),
    (f"{ROLLOUT}.over_sample_rate", (0,), "cancelling the slowest samples"),
    (f"{ROLLOUT}.enable_rollout_routing_replay", (False,), "replaying the experts' routing"),
    ("*.router_replay.*", ("disabled",), "replaying the experts' routing"),
    ("*.mtp.enable*", (False,), "multi-token prediction"),
    ("*.dtype", ("bfloat16",), "one role in another precision"),
    ("*.lora_adapter_path", (), "starting from a saved adapter"),
    ("*.target_modules", ("all-linear",), "adapters on chosen modules"),
    ("*.exclude_modules", ([],), "adapters on chosen modules"),
    ("*.lora.lora_A_init_method", ("kaiming",), "another initialisation of adapters"),
    ("*.lora.dropout", (0,), "dropout"),
    ("*_loss_coeff", (0,), "an auxiliary loss for the experts"),
    ("*.optim.min_lr*", (0,), "a floor under the learning rate"),
    ("*.optim.optimizer", ("AdamW", "adam"), "another optimizer"),
    ("*.shuffle", (False,), "shuffled mini-batches"),
    ("algorithm.use_pf_ppo", (False,), "resampling by reward"),
    ("algorithm.kl_ctrl.type", ("fixed",), "an adaptive KL coefficient"),
    ("algorithm.rollout_correction.loss_type", ("ppo_clip",), "the REINFORCE loss of the bypass mode"),
    ("algorithm.rollout_correction.*", (False,), "a correction other than truncated weights for each token"),
    ("data.image_key", (), "images"),
    ("data.video_key", (), "video"),
    ("data.*_max_samples", (-1,), "a random subset of the rows"),
    ("data.custom_cls.*", (), "a dataset class of verl's"),
    ("data.sampler.*", (), "a sampler class of verl's"),
    ("reward_model.sandbox_fusion.url", (), "running the completions' code in a sandbox"),
    ("trainer.resume_mode", ("auto", "disable"), "resuming from one of verl's checkpoints"),
    ("trainer.val_only", (False,), "validation without training"),
)


def classify_the_rest(settings: Settings) -> None:
    settings.without_effect("algorithm.rollout_correction.*_threshold", "the script's other settings leave it unused")
    for key in settings.left():
        rule = next((rule for rule in _ONLY_AS if fnmatchcase(key, rule[0])), None)
        if rule is None:
            continue
        value = settings.value(key)
        if value is None or (value.removesuffix(".yaml") if isinstance(value, str) else value) in rule[1]:
            settings.without_effect(key, "distrl does the same")
        else:
            settings.unsupported(key, f"it asks for {rule[2]}")
    for reason, patterns in _WITHOUT_EFFECT.items():
        for pattern in patterns.split():
            settings.without_effect(pattern, reason)
    for key in settings.left():
        settings.unsupported(key, "the importer does not know this key")
