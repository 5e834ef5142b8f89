"""Cluster specs drawn at random: models from 1B to 70B, layouts, batches, and all that saves memory."""

import random

from tests.compiler.estimate.specs import compiled

MODELS = {
    "1B": "family = llama, layers = 16, hidden = 2048, ffn = 8192, heads = 32, kv_heads = 8, vocab = 128256, "
    "tied = true",
    "1.5B": "family = gpt2, layers = 48, hidden = 1536, heads = 24, vocab = 50257",
    "1.7B": "family = qwen3, layers = 28, hidden = 2048, ffn = 6144, heads = 16, kv_heads = 8, vocab = 151936",
    "7B": "family = qwen2, layers = 28, hidden = 3584, ffn = 18944, heads = 28, kv_heads = 4, vocab = 152064",
    "8B": "family = llama, layers = 32, hidden = 4096, ffn = 14336, heads = 32, kv_heads = 8, vocab = 128256",
    "32B": "family = qwen3, layers = 64, hidden = 5120, ffn = 25600, heads = 64, kv_heads = 8, head_size = 128, "
    "vocab = 151936",
    "70B": "family = llama, layers = 80, hidden = 8192, ffn = 28672, heads = 64, kv_heads = 8, vocab = 128256",
    "30B-A3B": "family = qwen3_moe, layers = 48, hidden = 2048, ffn = 768, experts = 128, top_k = 8, heads = 32, "
    "kv_heads = 4, head_size = 128, vocab = 151936",
    "8x7B": "family = mixtral, layers = 32, hidden = 4096, ffn = 14336, experts = 8, top_k = 2, heads = 32, "
    "kv_heads = 8, vocab = 32000",
}
PUBLISHED = ("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-35B-A3B", "zai-org/GLM-4.5-Air", "zai-org/GLM-4.7-Flash")
PUBLISHED += ("moonshotai/Moonlight-16B-A3B", "mistralai/Mistral-7B-v0.1")
OF_PLAIN_LAYERS = 45  # seeds; the later ones draw the models with other kinds of layer
PIPELINES = {
    "sft": "actor.train(rows, loss = cross_entropy())",
    "dpo": "actor.train(rows, loss = dpo(anchor.log_probs(rows)))",
    "grpo": """samples = rollout.generate(rows, n = {n}, temperature = 0.8)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))) - 0.01 * entropy(), updates = 2)
  rollout.sync(actor)""",
    "ppo": """samples = rollout.generate(rows)
  advantages = gae(judge.score(samples), critic.values(samples))
  critic.train(samples, loss = value_loss(advantages))
  actor.train(samples, loss = ppo_clip(advantages) + 0.1 * kl(anchor.log_probs(samples)))
  rollout.sync(actor)""",
}


def drawn_spec(seed):
    """The seed picks the model, and the first of its draws that compiles is taken."""
    draw, model = random.Random(seed), list(MODELS.values())[seed % len(MODELS)]
    if seed >= OF_PLAIN_LAYERS:
        model = f'source = "{PUBLISHED[seed % len(PUBLISHED)]}"'
    while True:
        text = _spec(draw, model)
        if plan := compiled(text).plan:
            return text, plan


def _spec(draw, model):
    kind, pick = draw.choice(["sft", "sft", "dpo", "grpo", "grpo", "grpo", "ppo"]), draw.choice
    device, dtype = pick([("h100", "bf16")] * 6 + [("a100_80g", "bf16"), ("h200", "fp16"), ("v100", "fp16")])
    experts = any(mark in model for mark in ("experts", "A3B", "GLM"))

    def sizes(*names):
        options = {"tp": [1, 1, 2, 4, 8], "pp": [1, 1, 2, 4], "vpp": [1, 1, 2], "cp": [1, 1, 1, 2, 4]}
        options |= {"ep": [2, 4, 8], "expert_tp": [1, 1, 1, 2]}
        names += ("ep", "expert_tp") * experts
        return f"model = m, pool = main, parallel {{ {', '.join(f'{it} = {pick(options[it])}' for it in names)} }}"

    def passes():
        return pick(
            ["micro_batch = 1", "micro_batch = 2", "micro_batch = 4", "micro_tokens = 16384", "micro_tokens = 10000"]
        )

    def trained():
        return f"""{sizes("tp", "pp", "vpp", "cp")}, {passes()}, optimizer {{ lr = 1e-5 }}
  recompute = {pick(["none", "none", "selective", "full"])}, distributed_optimizer = {pick(["true", "true", "false"])}
  offload = {pick(["[]"] * 4 + ["[optimizer]", "[activations]", "[optimizer, activations]"])}
  park = {pick(["[]", "[optimizer]", "[weights, optimizer]"]) if kind != "sft" else "[]"}
  {pick(["", "", "", "lora { rank = 16 }"])}
  {pick([""] * 7 + ["megatron { hidden_dropout = 0.1 }"])}"""

    roles = {
        "actor": f"policy {{ {trained()} }}",
        "critic": f"critic {{ {trained()} }}",
        "anchor": f"reference {{ {sizes('tp', 'pp')}, {passes()}, park = {pick(['[]', '[weights]'])} }}",
        "rollout": f"""generator {{ {sizes("tp")}, max_new_tokens = {pick([8, 256, 1024, 4096])}
  top_p = {pick([1, 1, 0.9])}, park = {pick(["[]", "[weights]"])} }}""",
        "judge": 'reward { function = "rewards.py:brevity" }',
    }
    pipeline = PIPELINES[kind].format(n=pick([4, 8, 16]))
    rows = {"sft": "examples", "dpo": "pairs"}.get(kind, "prompts")
    length = pick([512, 1024, 4096] if rows == "prompts" else [1024, 4096, 8192])
    used = "\n".join(f"role {name}: {body}" for name, body in roles.items() if f"{name}." in pipeline)
    return f"""
experiment drawn {{ steps = 2 }}
model m {{ {model}, context = 32768, dtype = {dtype}, tokenizer = "Qwen/Qwen3-8B" }}
pool main {{ nodes = {pick([1, 2, 4, 8])}, devices_per_node = 8, device = {device} }}
data rows: {rows} {{ path = "/data/rows.jsonl", batch = {pick([64, 128])}, max_tokens = {length} }}
{used}
pipeline {{
  {pipeline}
}}
"""
