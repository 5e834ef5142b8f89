"""One training step on one device: distrl's engine beside transformers with torch's fused AdamW.

    python -m benchmarks.train_step [--model HUB_ID] [--repeats N]

Both train in fp32 on the same rows with the same loss, clipping and optimizer. Their steps alternate, and the first
is a warm-up. transformers gets rows of mixed length as one padded batch.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.engines import DEVICE, MODEL, start_engine
from distrl.compiler.plan.roles import Optimizer, Training
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.sequences import Row

LR = 1e-5
# Each case has its rows' lengths and the least speed-up that distrl aims for.
CASES = {"equal": ([128] * 8, 1.0), "mixed": ([24, 40, 48, 64, 80, 96, 128, 192], 1.5)}


def distrl_step(engine: Engine, rows: list[torch.Tensor]) -> float:
    targets = sum(len(row) - 1 for row in rows)
    batch = [Row(row, torch.arange(len(row)) > 0) for row in rows]
    engine.accumulate(batch, lambda outputs: -outputs.scores.sum() / targets)
    norm = engine.gradient_norm()
    engine.apply(norm, LR)
    return norm


def transformers_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, rows: list[torch.Tensor]) -> float:
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(DEVICE)
    optimizer.zero_grad()
    model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels, use_cache=False).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return norm.item()


def timed(step: Callable[[], float]) -> tuple[float, float]:
    start = time.perf_counter()
    norm = step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    engine = start_engine(options.model, "policy", micro_batch=8, training=Training(optimizer=Optimizer(lr=LR)))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    torch.manual_seed(0)
    for name, (lengths, target) in CASES.items():
        rows = [torch.randint(engine.model.shape.vocab, (length,)) for length in lengths]
        steps = partial(distrl_step, engine, rows), partial(transformers_step, model, optimizer, rows)
        warm_up, *rounds = [[timed(step) for step in steps] for _ in range(options.repeats + 1)]
        ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        print(
            f"{name} rows: distrl {ours:.2f} s, transformers {theirs:.2f} s, {theirs / ours:.2f}x (target {target}x); "
            f"first gradient norms {warm_up[0][1]:.4f} and {warm_up[1][1]:.4f}"
        )
    engine.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
