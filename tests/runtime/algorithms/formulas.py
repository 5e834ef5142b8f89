"""Each paper's formula, one number at a time. Rows are lists of floats, or of scalar tensors where gradients count."""

from statistics import mean, stdev, variance

import torch


def grpo(group, std=True):
    return [(reward - mean(group)) / (stdev(group) + 1e-6 if std else 1) for reward in group]


def rloo(group):
    return [reward - mean(group[:index] + group[index + 1 :]) for index, reward in enumerate(group)]


def discounted(row, factor):
    return [sum(factor**delay * later for delay, later in enumerate(row[start:])) for start in range(len(row))]


def gae(rewards, values, gamma, lam):
    errors = [
        reward + gamma * after - now for reward, now, after in zip(rewards, values, [*values[1:], 0], strict=True)
    ]
    return discounted(errors, gamma * lam)


def whitened(rows):
    flat = [value for row in rows for value in row]
    return [[(value - mean(flat)) / (variance(flat) + 1e-8) ** 0.5 for value in row] for row in rows]


def clip(value, low, high):
    return low if value < low else high if value > high else value


def surrogate(ratio, advantage, low, high):
    return min(ratio * advantage, clip(ratio, 1 - low, 1 + high) * advantage)


def ppo_clip(new, old, advantage, low, high, dual=None):
    objective = surrogate(torch.exp(new - old), advantage, low, high)
    return -(max(objective, dual * advantage) if dual and advantage < 0 else objective)


def gspo(new_row, old_row, advantage, low, high):
    ratio = torch.exp(sum(new_row) - sum(old_row)) ** (1 / len(new_row))
    return -surrogate(ratio, advantage, low, high)


def kl(new, base, estimator):
    ratio = torch.exp(base - new)
    return {"k2": ratio.log() ** 2 / 2, "k3": ratio - 1 - ratio.log()}[estimator]


def value_loss(value, old, target, reach):
    return max((value - target) ** 2, (old + clip(value - old, -reach, reach) - target) ** 2) / 2


def dpo(chosen, rejected, base_chosen, base_rejected, beta):
    margin = beta * (sum(chosen) - sum(base_chosen)) - beta * (sum(rejected) - sum(base_rejected))
    return torch.log(1 + torch.exp(-margin))


def averaged(rows, average, limit):
    if average == "rows":
        return sum(sum(row) / len(row) for row in rows) / len(rows)
    return sum(map(sum, rows)) / (len(rows) * limit if average == "limit" else sum(map(len, rows)))
