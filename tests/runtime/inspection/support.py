"""Specs whose model has a tokenizer and no weights."""

import json

from distrl.cli.compiling import checked_compile
from tests.runtime.data.models import CHATML, model_with_tokenizer

HEAD = """
experiment trial { steps = 1 }
model tiny { tokenizer = "./model", family = llama, layers = 1, hidden = 16, heads = 2, vocab = 300, context = 512 }
pool main { device = cpu }
data train: KIND { path = "rows.jsonl", batch = 2, max_tokens = 60 }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
"""
PIPELINES = {
    "prompts": """
role rollout: generator { model = tiny, pool = main, max_new_tokens = 6 }
role judge: reward { REWARD }
pipeline {
  samples = rollout.generate(train, n = 2)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
}""",
    "examples": "pipeline { actor.train(train, loss = cross_entropy()) }",
    "pairs": """
role anchor: reference { model = tiny, pool = main }
pipeline { actor.train(train, loss = dpo(anchor.log_probs(train))) }""",
}
REWARDS = """
import asyncio, os, time

def ours(completion, answer: str, completion_ids):
    return {"score": completion == answer, "tokens": len(completion_ids), "last": completion_ids[-1]}

def trl(completions, answer, log_metric, log_extra, trainer_state, **kwargs):
    log_metric("seen", trainer_state.num_input_tokens_seen)
    log_extra("said", [it[0]["content"] for it in completions])
    return [None if gold == "1" else float(it[0]["content"] == gold) for it, gold in zip(completions, answer)]

def verl(data_source, solution_str, ground_truth, extra_info):
    return {"score": float(solution_str == ground_truth), "turns": extra_info["num_turns"]}

def verl_batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(said == gold) for said, gold in zip(solution_strs, ground_truths)]

async def waits(completion, answer):
    await asyncio.sleep(0)
    return float(completion == answer)

class Counts:
    dry_run = True
    calls = 0

    def __call__(self, completion):
        self.calls += 1
        return self.calls / 4

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

def picky(completion, answer):
    return 1 / (int(answer) - 3)

def slow(completion):
    time.sleep(0.03)
    return 1

def tells(completion, api_key):
    print("process", os.getpid(), "has", api_key)
    raise ValueError(f"refused {api_key} \\x1b[2J")

def stops(completion, answer):
    breakpoint()
    return 1
"""


def questions(count=6):
    rows = [{"prompt": [{"role": "user", "content": f"say {n}"}], "answer": str(n)} for n in range(count)]
    return [row | {"data_source": "sums", "reward_model": {"ground_truth": row["answer"]}} for row in rows]


def write_spec(folder, rows, kind="prompts", reward="rule = exact_match"):
    if not (folder / "model").exists():
        model_with_tokenizer(folder / "model", CHATML)
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "spec.dsl").write_text(HEAD.replace("KIND", kind) + PIPELINES[kind].replace("REWARD", reward))
    return folder / "spec.dsl"


def plan_of(spec, *overrides):
    return checked_compile(spec, overrides).plan
