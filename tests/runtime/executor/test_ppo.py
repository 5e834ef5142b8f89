"""Whole PPO steps beside a plain torch and transformers loop, on the same samples.

The loop follows Schulman et al. 2017 (the clipped objective) and 2016 (GAE), Ziegler et al. 2019 (the KL in the reward)
and Ionides 2008 (truncated importance weights).
"""

import json
from collections import defaultdict
from statistics import fmean

import pytest
import torch
import transformers

from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

RECORDING = """
import json, pathlib

def score(prompts, completion_ids, **_):
    rewards = [sum(ids) % 7 / 7 for ids in completion_ids]
    with pathlib.Path(__file__).with_name("samples.jsonl").open("a") as file:
        print(json.dumps([prompts, completion_ids, rewards]), file=file)
    return rewards
"""
PPO = """
model classifier { source = "classifier" }
role critic: critic { model = classifier, pool = main, optimizer { lr = 1e-3, eps = 1e-4 } }
role anchor: reference { model = tiny, pool = main }
pipeline {
  samples = rollout.generate(questions, n = 2)
  base = anchor.log_probs(samples)
  shaped = judge.score(samples) - 0.05 * (actor.log_probs(samples) - base)
  advantages = gae(shaped, critic.values(samples), gamma = 0.99, lam = 0.9)
  critic.train(samples, loss = value_loss(advantages, clip = 0.1), updates = 2)
  actor.train(samples, loss = ppo_clip(advantages) + 0.1 * kl(base), updates = 2)
  rollout.sync(actor)
  report(log_probs = actor.log_probs(samples), values = critic.values(samples))
}
"""
TEMPERATURE, TOP_K = 0.9, 40


def log_probs(model, prompt, reply, top_k=None):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return logits.log_softmax(1)[range(len(reply)), reply]


def values(model, prompt, reply):
    return model.score(model.model(torch.tensor([prompt + reply])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]


def gae(rewards, values):
    advantages, running, following = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards.tolist()), reversed(values.tolist()), strict=True):
        running = reward + 0.99 * following - value + 0.99 * 0.9 * running
        advantages.insert(0, running)
        following = value
    return torch.tensor(advantages)


def plain_ppo(folder, recorded):
    """Each step's metrics."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    actor, anchor = (transformers.AutoModelForCausalLM.from_pretrained(folder / "model") for _ in range(2))
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "classifier")
    adams = {model: torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4) for model in (actor, critic)}

    def update(name, model, losses, **more):
        model.zero_grad()
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adams[model].step()
        for key, value in {"loss": losses, "grad_norm": norm, **more}.items():
            logged[f"{name}/{key}"].append(value.float().mean().item())

    for prompts, replies, scores in recorded:
        rows, logged = list(zip(tokenizer(prompts)["input_ids"], replies, strict=True)), defaultdict(list)
        with torch.no_grad():
            old, base = ([log_probs(model, *row) for row in rows] for model in (actor, anchor))
            sampler = [log_probs(actor, *row, TOP_K) for row in rows]
            old_values = [values(critic, *row) for row in rows]
        rewards = [-0.05 * (own - other) for own, other in zip(old, base, strict=True)]
        for row, score in zip(rewards, scores, strict=True):
            row[-1] += score
        raw = list(map(gae, rewards, old_values))
        white = [(row - torch.cat(raw).mean()) / torch.cat(raw).std() for row in raw]
        for half in (slice(0, 4), slice(4, 8)):
            now, before = torch.cat([values(critic, *row) for row in rows[half]]), torch.cat(old_values[half])
            returns = torch.cat(raw[half]) + before
            plain, clipped = (now - returns) ** 2, (before + (now - before).clamp(-0.1, 0.1) - returns) ** 2
            update("critic", critic, torch.maximum(plain, clipped) / 2, clip_fraction=clipped > plain + 1e-5)

            new = torch.cat([log_probs(actor, *row) for row in rows[half]])
            start, drawn, other, gain = (torch.cat(each[half]) for each in (old, sampler, base, white))
            ratio, weight = (new - start).exp(), (start - drawn).exp().clamp(max=2)
            plain, clipped = ratio * gain, ratio.clamp(0.8, 1.2) * gain
            kl = (other - new).exp() - 1 - (other - new)
            more = {"kl": kl, "clip_fraction": clipped < plain, "approx_kl": ratio - 1 - ratio.log()}
            update("actor", actor, 0.1 * kl - weight * plain.minimum(clipped), mismatch=(start - drawn).abs(), **more)
        logged["log_probs"] = torch.cat([log_probs(actor, *row) for row in rows]).tolist()
        logged["values"] = torch.cat([values(critic, *row) for row in rows]).tolist()
        yield {key: fmean(each) for key, each in logged.items()}


def test_ppo_steps_are_those_of_a_plain_loop(run, task, tmp_path):
    (tmp_path / "recording.py").write_text(RECORDING)
    overrides = [f"judge.function={tmp_path / 'recording.py'}:score", "questions.batch=4", f"rollout.top_k={TOP_K}"]
    lines = run(task, *overrides, "actor.optimizer.eps=1e-4", text=ROLES + PPO)
    recorded = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    for line, expected in zip(lines, plain_ppo(task.parent, recorded), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=5e-4, abs=1e-5)
    for key in ("actor/clip_fraction", "critic/clip_fraction", "actor/kl", "actor/mismatch"):
        assert max(line[key] for line in lines) > 0.005, f"{key} should play a part"
