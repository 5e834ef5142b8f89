"""A game that a random model of a few thousand weights can play, under real chat templates."""

import json

import torch

from tests.runtime.engine.reference import load, save_model
from tests.runtime.episodes.families import save_tokenizer

CODE = """
import json, os, time, zlib

class Game:
    def __init__(self, pause=0.0):
        self.pause, self.turns = pause, 0
    def reset(self, level: int, seed):
        self.level = level
        return f" Table {seed % 7}."
    def step(self, reply, seed):
        self.turns += 1
        time.sleep(self.pause * (seed % 4) ** 2)
        return f"Try {seed % 10}.", zlib.crc32(reply.encode()) % 3 + seed % 5 / 10, self.turns > self.level

class Flaky(Game):
    def step(self, reply, seed):
        if self.level == 1:
            raise KeyError("no such level")
        return super().step(reply, seed)

class Unlucky(Game):
    def step(self, reply, seed):
        return "", 1 / (seed % 3), True

class Down(Game):
    def reset(self):
        raise ConnectionError

def rooms(person: str) -> int:
    "Gives a room."
    return {"Ann": 13}[person]

def same(prompts, likelihood):
    return prompts

def agent(prompt, level: int, base_url, api_key):
    from openai import OpenAI
    client, messages = OpenAI(base_url=base_url, api_key=api_key), list(prompt)
    for _ in range(level + 1):
        messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)
        messages.append({"role": "user", "content": "Again."})
    return len(messages[1].content or "")

def chatty(completion, messages):
    return len(messages) + len(completion) / 10

def as_in_trl(environments, **kwargs):
    return [len(said) + 10 * game.turns for said, game in zip(kwargs["completions"], environments)]

def odd_levels(completion, level: int):
    return level % 2 * zlib.crc32(completion.encode()) / 2**32

def as_if_older(samples):
    own = samples["sampled_log_probs"]
    return samples.with_columns({"sampled_log_probs": own.with_values(own.values + (own.values * 99).sin() * 0.6)})

def keep(samples, advantages, path):
    names = ("tokens", "targets", "segments", "sampled_log_probs")
    rows = [{name: samples[name][row].tolist() for name in names} for row in range(len(samples))]
    with open(path, "w") as file:
        json.dump([row | {"advantages": own.tolist()} for row, own in zip(rows, advantages)], file)

def by_row(log_probs, advantages):
    return -(log_probs * advantages).mean()

def by_group(log_probs):
    return sum(it.sum() * (place + 1) for place, it in enumerate(log_probs)) / 100

def aged(log_probs, advantages, age):
    return -log_probs * advantages, {"age": age.float()}
"""
ROLES = """
experiment play { steps = 3, seed = 3, log { samples = all } }
model tiny { source = "thinking" }
pool main { device = cpu }
data levels: prompts { path = "levels.jsonl", batch = 3, max_tokens = 160 }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-3, eps = 1e-4 } }
role rollout: generator { model = tiny, pool = main, max_new_tokens = 16, temperature = 0.9 }
role game: environment { class = "games.py:Game", max_turns = 3, max_tokens = 400 }
"""


def save_chat_model(folder, template, end_logit=4.5, family="llama", **sizes):
    """Its turns end by themselves, the sooner the higher `end_logit` is."""
    tokenizer = save_tokenizer(folder, template)[1]
    model = save_model(folder, family, vocab=len(tokenizer), context=1024, tied=False, **sizes)
    module, end = load(model), tokenizer.eos_token_id
    with torch.no_grad():
        module.get_input_embeddings().weight[:, 0] = 3
        steady = module.base_model(torch.arange(256)[None]).last_hidden_state[0].mean(0)
        module.lm_head.weight[end] = end_logit * steady / steady.square().sum()
    module.config.eos_token_id = module.config.bos_token_id = None
    module.save_pretrained(folder)
    save_tokenizer(folder, template)
    return model


def write_chat_task(folder):
    """Gives a spec's path. Under `thinking` every turn is reasoning, which the next user's message drops."""
    save_chat_model(folder / "thinking", "qwen3_5_think")
    save_chat_model(folder / "plain", "qwen2_5")
    rows = [{"prompt": [{"role": "user", "content": f"Game {it}."}], "level": it % 4} for it in range(200)]
    (folder / "levels.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "games.py").write_text(CODE)
    return folder / "spec.dsl"
