"""A whole GRPO step: `distrl run` beside TRL's GRPOTrainer, on SmolLM2-135M in fp32 on the CPU.

    python -m benchmarks.grpo_step [sums | long] [--steps N] [--family transformers]

Both take 4 prompts and 8 samples of each, of the same lengths. The reward differs within every group, so no row is
skipped. The first step is a warm-up, and the median of the others counts. TRL runs as it is, and then with what
distrl does on CPUs alone. It needs the `peers` extra.
"""

import argparse
import inspect
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from trl import GRPOConfig, GRPOTrainer

from benchmarks.floors import matmul_peak
from benchmarks.processes import apart
from distrl.runtime.engine.allocator import keep_freed_memory
from distrl.runtime.kernels.matmul import add_outer_products, linear, times
from distrl.runtime.kernels.norm import rms_norm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = Path(__file__).parents[1] / "specs/data/sums.jsonl"
PROMPTS, SAMPLES, LR = 4, 8, 1e-6
# Worked examples before each question, and new tokens.
CASES = {"sums": (0, 8), "long": (7, 64)}

SPEC = """
experiment bench {{ steps = {steps}, checkpoint {{ final = false }} }}
model smol {{ source = "{model}", dtype = fp32, family = {family} }}
pool local {{ device = cpu }}
data questions: prompts {{ path = "prompts.jsonl", batch = {prompts}, max_tokens = {longest}, shuffle = false }}
role actor: policy {{ model = smol, pool = local, optimizer {{ lr = {lr} }} }}
role rollout: generator {{ model = smol, pool = local, max_new_tokens = {new}, min_new_tokens = {new} }}
role judge: reward {{ function = "reward.py:by_position" }}
pipeline {{
  samples = rollout.generate(questions, n = {samples})
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
}}
"""


def by_position(completions: list[str], **_: object) -> list[float]:
    return [float(row % 2) for row in range(len(completions))]


def make_prompts(examples: int, count: int) -> list[str]:
    rows = [json.loads(line) for line in SUMS.read_text().splitlines()]
    worked = [f"{row['prompt']} {row['answer']}\n" for row in rows]
    return ["".join(worked[(7 * n + 11 * k) % 100] for k in range(examples)) + rows[n]["prompt"] for n in range(count)]


def distrl_steps(
    prompts: list[str], longest: int, new: int, steps: int, folder: Path, family: str
) -> list[dict[str, float]]:
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": it}) + "\n" for it in prompts))
    (folder / "reward.py").write_text(inspect.getsource(by_position))
    sizes = {"prompts": PROMPTS, "samples": SAMPLES, "longest": longest, "new": new}
    (folder / "spec.dsl").write_text(SPEC.format(steps=steps, model=MODEL, lr=LR, family=family, **sizes))
    subprocess.run([Path(sys.executable).with_name("distrl"), "run"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in (folder / "runs/bench/metrics.jsonl").read_text().splitlines()]
    if any(line["rollout/response_length"] != new or not line["actor/grad_norm"] for line in lines):
        sys.exit("distrl did not sample and train on the full lengths")
    return lines


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


class FastLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, weight = ctx.saved_tensors
        rows, of_weight = gradient.flatten(0, -2), torch.zeros_like(weight)
        add_outer_products(of_weight, rows, inputs.flatten(0, -2))
        return times(rows, weight).view_as(inputs), of_weight


def lend_cpu_tuning() -> None:
    keep_freed_memory()
    torch.nn.Linear.forward = lambda self, inputs: FastLinear.apply(inputs.contiguous(), self.weight)
    LlamaRMSNorm.forward = lambda self, inputs: rms_norm(inputs, self.weight, self.variance_epsilon)


def trl_seconds(prompts: list[str], new: int, steps: int, folder: Path, tuned: bool) -> tuple[float, int]:
    """The median step, and the model's parameters."""
    if tuned:
        lend_cpu_tuning()
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=new,
        generation_kwargs={"min_new_tokens": new},
        learning_rate=LR,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = Clock()
    data = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(MODEL, by_position, config, train_dataset=data, callbacks=[clock])
    trainer.train()
    return statistics.median(end - start for start, end in pairwise(clock.ends)), trainer.model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, default="sums")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--family", choices=("llama", "transformers"), default="llama", help="which engine runs")
    options = parser.parse_args()
    examples, new = CASES[options.case]
    prompts = make_prompts(examples, PROMPTS * options.steps)
    lengths = [len(ids) for ids in AutoTokenizer.from_pretrained(MODEL)(prompts)["input_ids"]]
    with tempfile.TemporaryDirectory() as scratch:
        peak = apart(matmul_peak, as_worker=True)
        lines = distrl_steps(prompts, max(lengths), new, options.steps, Path(scratch), options.family)[1:]
        peak = max(peak, apart(matmul_peak, as_worker=True))
        work = prompts, new, options.steps, Path(scratch)
        theirs, parameters = apart(trl_seconds, *work, False)
        tuned, _ = apart(trl_seconds, *work, True, as_worker=True)
    ours, generating, training = (
        statistics.median(line[key] for line in lines)
        for key in ("seconds", "seconds/rollout.generate", "seconds/actor.train")
    )
    # A token costs 2 FLOPs a parameter to sample and 6 to train on. A group's prompt counts once.
    flops = 8 * parameters * PROMPTS * (statistics.fmean(lengths) + SAMPLES * new)
    print(f"{options.case}: prompts of {statistics.fmean(lengths):.0f} tokens, {new} new")
    print(f"distrl {ours:.2f} s (generate {generating:.2f}, train {training:.2f}), TRL {theirs:.2f} s")
    print(f"{theirs / ours:.2f}x; {tuned / ours:.2f}x when TRL has our CPU tuning ({tuned:.2f} s)")
    print(f"{flops / ours / peak:.0%} of this machine's fp32 matmul peak of {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
