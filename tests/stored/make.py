"""Packs what a release stores, for later releases to open: run it with that release's Python, in its clone.

    python path/to/make.py path/to/format-N.tar.xz

It works in /mnt/stored, so that the plans name no folder of the machine. Give it a tmpfs there.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

HOME = Path("/mnt/stored")
PLANS = ("grpo_7b", "ppo_async", "moe_30b", "edge_cloud", "workers", "algorithms/dapo", "algorithms/dpo")
PLANS += ("algorithms/custom", "algorithms/reward_model", "algorithms/distill", "algorithms/remax", "algorithms/gspo")

NOISE = """
experiment NAME { steps = 4, seed = 7, checkpoint { every = 2 } }
model tiny { family = llama, layers = 3, hidden = 8, ffn = 8, heads = 2, vocab = 32, context = 32 }
pool main { device = cpu }
data noise: random { batch = 4, max_tokens = 16 }
role student: policy { model = tiny, pool = main, optimizer { lr = 1e-2 } EDGE }
pipeline { student.train(noise, loss = cross_entropy()) }
"""
SAMPLING = """
experiment NAME { steps = 4, seed = 3, checkpoint { every = 3 }, log { samples = 100 } }
model tiny { source = "model" }
pool main { device = cpu }
data questions: prompts { path = "questions.jsonl", batch = 3, max_tokens = 32 }
role rollout: generator { model = tiny, pool = main, max_new_tokens = 6 }
role judge: reward { function = "rewards.py:letters" }
"""
LORA = """
role actor: policy { model = tiny, pool = main, lora { rank = 2 }, optimizer { lr = 1e-2 } }
pipeline {
  samples = rollout.generate(questions, n = 2)
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor, lag = 2)
}
"""
PPO = """
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
role critic: critic { model = tiny, pool = main, optimizer { lr = 1e-3 } }
pipeline {
  samples = rollout.generate(questions)
  reward = judge.score(samples)
  advantages = gae(reward, critic.values(samples))
  critic.train(samples, loss = value_loss(advantages))
  actor.train(samples, loss = ppo_clip(advantages))
  rollout.sync(actor)
}
"""
RUNS = {
    "full": NOISE.replace("EDGE", ""),
    "split": NOISE.replace("EDGE", ", edge { pool = onsite }") + "pool onsite { device = cpu }\n",
    "lora": SAMPLING + LORA,
    "ppo": SAMPLING + PPO,
}
SWEEP = NOISE.replace("EDGE", "").replace("NAME", "swept") + "sweep { vary noise.batch in [2, 4] }\n"


def distrl(*arguments):
    return subprocess.run([Path(sys.executable).with_name("distrl"), *arguments], check=True, stdout=subprocess.PIPE)


def main(archive):
    sys.path.insert(0, os.getcwd())
    from tests.runtime.data.models import model_with_tokenizer
    from tests.runtime.engine.reference import save_model

    shutil.copytree("specs", HOME / "specs")
    os.chdir(HOME)
    Path("plans").mkdir()
    for name in PLANS:
        Path("plans", f"{Path(name).name}.json").write_bytes(distrl("compile", f"specs/{name}.dsl", "--json").stdout)
    shutil.rmtree("specs")
    sizes = {"layers": 1, "hidden": 8, "heads": 2, "kv_heads": 2, "head_size": 4, "ffn": 8, "tied": True}
    save_model(HOME / "model", "llama", vocab=261, context=128, **sizes)
    model_with_tokenizer(HOME / "model", None)
    Path("questions.jsonl").write_text("".join(f'{{"prompt": "count {number}:"}}\n' for number in range(8)))
    Path("rewards.py").write_text("def letters(completion):\n    return sum(map(str.isalpha, completion)) / 6\n")
    for name, text in RUNS.items():
        Path(f"{name}.dsl").write_text(text.replace("NAME", name))
        distrl("run", f"{name}.dsl", "--out", name)
        # As if killed before its last checkpoint. The metrics of the later steps stay, for a resume to be held to.
        shutil.rmtree(f"{name}/checkpoints/step-000004")
    Path("swept.dsl").write_text(SWEEP)
    distrl("sweep", "swept.dsl", "--out", "swept")
    with tarfile.open(archive, "w:xz") as packed:
        unwanted = {"logs", ".lock", "__pycache__"}
        packed.add(".", filter=lambda entry: None if Path(entry.name).name in unwanted else entry)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
