"""Times `auto` for PPO on a 70B model, with four roles on 1,024 GPUs and every key open.

Run with: python -m benchmarks.auto
"""

import sys
import time
from pathlib import Path
from statistics import median

from distrl.compiler.driver import compile_spec
from distrl.compiler.search.settings import settings_of

TARGET_SECONDS = 5.0
REPEATS = 3

SIZES = "parallel { dp = auto, tp = auto, pp = auto, vpp = auto, cp = auto }, micro_batch = auto, park = auto"
TRAINING = "recompute = auto, offload = auto, distributed_optimizer = auto, optimizer { lr = 1e-6 }"
SPEC = f"""
experiment ppo_70b {{ steps = 100 }}
model llama70b {{
  source = "meta-llama/Llama-3.1-70B-Instruct"
  family = llama, layers = 80, hidden = 8192, ffn = 28_672
  heads = 64, kv_heads = 8, vocab = 128_256, context = 131_072
}}
pool main {{ nodes = 128, devices_per_node = 8, device = h100 }}
data train: prompts {{ path = "train.parquet", batch = 4096, max_tokens = 2048 }}
role actor: policy {{ model = llama70b, pool = main, {SIZES}, {TRAINING} }}
role critic: critic {{ model = llama70b, pool = main, {SIZES}, {TRAINING} }}
role anchor: reference {{ model = llama70b, pool = main, {SIZES} }}
role rollout: generator {{
  model = llama70b, pool = main, max_new_tokens = 2048
  parallel {{ tp = auto }}, park = auto
}}
role judge: reward {{ rule = exact_match }}
pipeline {{
  samples = rollout.generate(train)
  reward = judge.score(samples) - 0.01 * (actor.log_probs(samples) - anchor.log_probs(samples))
  advantages = gae(reward, critic.values(samples))
  critic.train(samples, loss = value_loss(advantages), updates = 4)
  actor.train(samples, loss = ppo_clip(advantages), updates = 4)
  rollout.sync(actor)
}}
"""


def main() -> int:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        compiled = compile_spec(Path("ppo_70b.dsl"), text=SPEC)
        times.append(time.perf_counter() - start)
    plan = compiled.plan
    if plan is None or plan.estimate is None:
        sys.exit(f"the spec does not compile: {[each.message for each in compiled.diagnostics]}")
    for name, role in plan.model_roles.items():
        print(name, *(f"{key.rpartition('.')[2]}={value}" for key, value in settings_of(name, role).items()))
    print(f"estimate: {plan.estimate.step_seconds:.1f} s a step, {plan.estimate.devices[0].fraction:.0%} of memory")
    seconds = median(times)
    print(f"compiled in {seconds:.2f} s (median of {REPEATS}), {seconds / TARGET_SECONDS:.2f} of the target")
    return seconds > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
