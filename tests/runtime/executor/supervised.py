"""specs/tiny_sft.dsl in plain transformers and torch."""

import torch
import transformers

from distrl.runtime.checkpoint.manifest import read_checkpoint
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.weights.export import export
from tests.support.runs import SPECS, plan_of

TINY_SFT = SPECS / "tiny_sft.dsl"
FAMILIES = {
    "llama": (),
    "qwen2": ("tiny.family=qwen2",),
    "qwen3": ("tiny.family=qwen3", "tiny.head_size=8", "tiny.tied=false"),
    "gpt2": ("tiny.family=gpt2", "tiny.kv_heads=4"),
    "mixtral": ("tiny.family=mixtral", "tiny.experts=4", "tiny.top_k=2", "tiny.tied=false"),
    "qwen3_moe": ("tiny.family=qwen3_moe", "tiny.experts=4", "tiny.top_k=2"),
}


def export_student(run_folder, out):
    checkpoint = max((run_folder / "checkpoints").glob("step-*"))
    plan = read_checkpoint(checkpoint).plan
    export(checkpoint / "student", plan.roles["student"], plan.models["tiny"], out)
    return out


def plain_loop(initial_weights, *overrides):
    """Each step's loss and gradient norm."""
    plan = plan_of(TINY_SFT, *overrides)
    data = Dataset("noise", plan.data["noise"], plan.models["tiny"], plan.experiment.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(initial_weights, dtype=torch.float32).eval()
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    numbers = []
    for step in range(plan.experiment.steps):
        tokens = torch.stack(list(data.batch(range(step * len(data), (step + 1) * len(data)))["tokens"]))
        adam.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        numbers += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        adam.step()
    return numbers


def numbers_of(lines):
    return [line[key] for line in lines for key in ("student/loss", "student/grad_norm")]
