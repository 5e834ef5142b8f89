"""Tiny random models of many types, and what plain transformers does with them."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers

from distrl.compiler.families.guess import guess_architecture
from distrl.compiler.plan.model import Model
from tests.runtime.engine import reference
from tests.runtime.engine.jobs import OPTIMIZER

SIZES = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 64}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
PLAIN = SIZES | {"num_attention_heads": 4, "intermediate_size": 48}
GROUPED = PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
# Shorter than the rows, and longer than the start-up check's.
WINDOWS = {"sliding_window": 14, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_n_groups": 1}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": GROUPED | {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "gemma2": GROUPED | WINDOWS | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3": {"text_config": GROUPED | WINDOWS, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4_text": GROUPED
    | {"sliding_window": 14, "layer_types": WINDOWS["layer_types"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "global_head_dim": 16, "final_logit_softcapping": 2.0}
    | {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8},
    "cohere": PLAIN | {"logit_scale": 0.5, "use_qk_norm": True},
    "granite": PLAIN | {"logits_scaling": 2.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "phi3": PLAIN | {"resid_pdrop": 0.5},
    "olmo2": PLAIN,
    "gpt_oss": GROUPED | WINDOWS | EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "mixtral": GROUPED | EXPERTS | {"router_jitter_noise": 0.5, "output_router_logits": True},
    "gpt_neox": PLAIN,
    "opt": SIZES | {"num_attention_heads": 4, "ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.5},
    "falcon_h1": GROUPED | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "nemotron_h": {key: value for key, value in GROUPED.items() if key != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1}
    | {"ssm_state_size": 8, "chunk_size": 8, "n_routed_experts": 4, "moe_intermediate_size": 16}
    | {"moe_shared_expert_intermediate_size": 16},
    "lfm2": PLAIN | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "mamba2": SIZES | {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "qwen3_5_text": GROUPED | DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    "gpt2": SIZES | {"num_attention_heads": 4},
    "bloom": SIZES | {"num_attention_heads": 4},
    "phi": PLAIN,
    "llama4_text": GROUPED
    | {"num_local_experts": 2, "intermediate_size_mlp": 48, "attention_chunk_size": 14, "no_rope_layers": [1, 0]},
    "deepseek_v3": PLAIN
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 16},
}


def save_model(folder, kind, scalar_head=False, **changes):
    """Every weight is random, norms and biases too, and large enough for attention to matter."""
    config = transformers.AutoConfig.for_model(kind, **deepcopy(CONFIGS[kind] | changes))
    if scalar_head:
        config.num_labels = 1
    torch.manual_seed(0)
    module = _auto_class(scalar_head).from_config(config)
    for name, parameter in module.named_parameters():
        parameter.data.normal_(0, 0.15).add_(-2.0 if name.endswith("A_log") else _is_gain(kind, name))
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.15)
    module.save_pretrained(folder)
    return model_at(folder)


def model_at(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    return Model(architecture=guess_architecture(config), source=str(folder))


def load(folder, scalar_head=False, dtype=torch.float32):
    """Every tensor must be in the files, and nothing else."""
    module, found = _auto_class(scalar_head).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return module.eval()


def train(module, rows, entropy=False):
    trained = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
    spared = {each for name, each in trained if each.dim() < 2 or name.endswith(("bias", "norm.weight"))}
    groups = [
        {"params": [each for _, each in trained if each not in spared]},
        {"params": [each for _, each in trained if each in spared], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, OPTIMIZER.lr, OPTIMIZER.betas, OPTIMIZER.eps, OPTIMIZER.weight_decay)
    return reference.train_with(module, [adam], rows, entropy)


@torch.no_grad()
def scores(module, rows):
    return torch.cat([reference.score(module, row)[0] for row in rows])


@torch.no_grad()
def greedy(module, prompt, count, ends=()):
    """Tokens and their log-probs, from whole passes without any cache."""
    tokens, log_probs = [], []
    while len(tokens) < count and not (tokens and tokens[-1] in ends):
        best = module(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(best.indices))
        log_probs.append(float(best.values))
    return tokens, log_probs


def _is_gain(kind, name):
    is_centred = kind.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
    return name.endswith("weight") and ("norm" in name or "ln_" in name) and not is_centred


def _auto_class(scalar_head):
    return transformers.AutoModelForSequenceClassification if scalar_head else transformers.AutoModelForCausalLM
