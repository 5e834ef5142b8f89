"""Advantages and losses as users write them."""


def above_median(rewards, scale):
    return scale * (rewards - rewards.median(dim=1, keepdim=True).values)


def flattened(rewards):
    return rewards.flatten()


def per_token(log_probs, entropy, advantages, bonus):
    return -log_probs * advantages - bonus * entropy


def per_row(log_probs, base):
    return (log_probs - base).sum() ** 2


def own_ratio(log_probs, sampled_log_probs, advantages):
    return -(log_probs - sampled_log_probs).exp() * advantages


def above_mean(rewards):
    return rewards - rewards.mean(dim=1, keepdim=True)


def per_group(log_probs, reward):
    loss = sum(weight * row.sum() for weight, row in zip(reward, log_probs, strict=True)) ** 2
    return loss, {"size": len(reward), "surprise": [-row for row in log_probs]}


def scaled(log_probs, reward):
    assert reward.shape == ()
    return reward * log_probs


def if_positive(log_probs, reward):
    return reward * log_probs if reward > 0 else 0
