"""The recipes of specs/recipes as plain torch and transformers, written from their papers.

Each takes a step's number and rows, and yields the loss of each of its updates in turn.
"""

import json
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby

import torch
import transformers
from torch.nn.functional import logsigmoid

STEPS, LIMIT, PERIOD = 3, 6, 2


@dataclass
class Row:
    prompt: list
    reply: list
    reward: float = 0.0
    short: float = 0.0
    truncated: bool = False


def distribution(model, row, temperature=1.0):
    logits = model(torch.tensor([row.prompt + row.reply])).logits[0, len(row.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)


def log_probs(model, row, temperature=1.0):
    return distribution(model, row, temperature)[range(len(row.reply)), row.reply]


def normalised(numbers, by_deviation=True):
    numbers = torch.tensor(numbers, dtype=torch.float64)
    return ((numbers - numbers.mean()) / (numbers.std() + 1e-6 if by_deviation else 1)).tolist()


def with_advantages(groups, by_deviation=True):
    return [list(zip(it, normalised([row.reward for row in it], by_deviation), strict=True)) for it in groups]


def halves(groups):
    middle = (len(groups) + 1) // 2
    return [[row for group in half for row in group] for half in (groups[:middle], groups[middle:]) if half]


def clipped(new, old, advantage, high=0.2):
    ratio = (new - old.detach()).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1 + high) * advantage)


class Loop:
    def __init__(self, folder):
        self.actor = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.anchor = deepcopy(self.actor).requires_grad_(False)
        self.adam = torch.optim.Adam(self.actor.parameters(), 3e-3, eps=1e-4)

    def train(self, recipe, steps):
        """Each step's mean gradient norm."""
        for step, groups in enumerate(steps, 1):
            self.old, norms = deepcopy(self.actor).requires_grad_(False), []
            for loss in getattr(self, recipe)(step, groups):
                self.adam.zero_grad()
                loss.backward()
                norms.append(float(torch.nn.utils.clip_grad_norm_(self.actor.parameters(), 1.0)))
                self.adam.step()
            yield sum(norms) / len(norms)

    def surrogate(self, row, advantage, temperature=1.0, high=0.2):
        return clipped(*(log_probs(it, row, temperature) for it in (self.actor, self.old)), advantage, high)

    def dr_grpo_masked(self, step, groups):
        kept = [pair for group in with_advantages(groups, False) for pair in group if not pair[0].truncated]
        assert 0 < len(kept) < sum(map(len, groups))
        yield sum(self.surrogate(*pair).sum() for pair in kept) / (len(kept) * LIMIT)

    def gdpo(self, step, groups):
        summed = []
        for group in groups:
            apart = normalised([row.reward for row in group]), normalised([row.short for row in group])
            summed += map(sum, zip(*apart, strict=True))
        rows = [row for group in groups for row in group]
        yield sum(self.surrogate(*pair).mean() for pair in zip(rows, normalised(summed), strict=True)) / len(rows)

    def prorl(self, step, groups):
        beta = 0.1 - 0.09 * (step - 1) / (STEPS - 1)
        for half in halves(with_advantages([it for it in groups if len({row.reward for row in it}) > 1])):
            gaps = torch.cat([log_probs(self.anchor, row) - log_probs(self.actor, row) for row, _ in half])
            policy = torch.cat([self.surrogate(*pair, high=0.4) for pair in half])
            yield (policy + beta * (gaps.exp() - gaps - 1)).mean()
        if step % PERIOD == 0:
            self.anchor.load_state_dict(self.actor.state_dict())

    def annealing(self, step, groups):
        for half in halves(with_advantages(groups)):
            yield torch.cat([self.surrogate(*pair, 1.3 - 0.3 * (step - 1)) for pair in half]).mean()

    def curriculum(self, step, groups):
        yield torch.cat([self.surrogate(*pair) for group in with_advantages(groups) for pair in group]).mean()

    def raft(self, step, groups):
        yield -torch.cat([log_probs(self.actor, max(it, key=lambda row: row.reward)) for it in groups]).mean()

    def preference(self, chosen, rejected):
        gains = [(log_probs(self.actor, it) - log_probs(self.anchor, it)).sum() for it in (chosen, rejected)]
        return -logsigmoid(0.1 * (gains[0] - gains[1]))

    def online_dpo(self, step, groups):
        duels = [[pick(it, key=lambda row: row.reward) for pick in (max, min)] for it in groups]
        yield torch.stack([self.preference(*it) for it in duels if it[0].reward > it[1].reward]).mean()

    def simpo(self, step, pairs):
        margins = [log_probs(self.actor, won).mean() - log_probs(self.actor, lost).mean() for won, lost in pairs]
        yield -logsigmoid(2.0 * torch.stack(margins) - 0.5).mean()

    def rpo(self, step, pairs):
        yield torch.stack([self.preference(*it) - log_probs(self.actor, it[0]).mean() for it in pairs]).mean()

    def sapo(self, step, groups):
        def objective(row, advantage):
            tau, ratio = 1.0 if advantage > 0 else 1.05, (log_probs(self.actor, row) - log_probs(self.old, row)).exp()
            return (torch.sigmoid(tau * (ratio - 1)) * 4 / tau * advantage).mean()

        for half in halves(with_advantages(groups)):
            yield -torch.stack([objective(*pair) for pair in half]).mean()

    def high_entropy(self, step, groups):
        rows = [pair for group in with_advantages(groups) for pair in group]
        every = torch.cat([distribution(self.old, row) for row, _ in rows]).double()
        entropy = -(every.exp() * every).sum(1)
        yield torch.cat([self.surrogate(*pair, high=0.28) for pair in rows])[entropy >= entropy.quantile(0.8)].mean()


def sampled_steps(file, tokenizer, stops):
    for line in file.read_text().splitlines():
        rows = []
        for prompt, reply, result in json.loads(line):
            ended = reply[-1] == tokenizer.eos_token_id or any(it in tokenizer.decode(reply[-1:]) for it in stops)
            rows.append(Row(tokenizer(prompt)["input_ids"], reply, result["score"], result["short"], not ended))
        yield [list(group) for _, group in groupby(rows, lambda row: row.prompt)]
