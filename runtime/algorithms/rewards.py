"""Rewards. A row has a reward of its own, and may have one for each trained token too."""

import torch
from torch import Tensor

from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.columns import REWARD, TOKEN_REWARDS, UNSCORED
from distrl.runtime.errors import NonFiniteError


def row_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """The sum of each row of a flat per-token tensor. It keeps gradients."""
    rows = torch.repeat_interleave(lengths.to(values.device), output_size=len(values))
    return values.new_zeros(len(lengths)).index_add(0, rows, values)


def group_sizes(groups: Tensor) -> list[int]:
    sizes: list[int] = torch.unique_consecutive(groups, return_counts=True)[1].tolist()
    return sizes


def row_totals(rewards: Batch) -> Tensor:
    totals: Tensor = rewards[REWARD].double()
    if TOKEN_REWARDS in rewards:
        totals = totals + row_sums(rewards[TOKEN_REWARDS].values.double(), rewards[TOKEN_REWARDS].lengths)
    return totals


def finite_totals(rewards: Batch, reader: str) -> Tensor:
    totals = row_totals(rewards)
    require_finite(totals, f"the rewards that `{reader}` was given", "check the reward models and log-probs in them")
    return totals


def require_finite(values: Tensor, what: str, advice: str) -> None:
    if len(bad := values[~values.isfinite()]):
        raise NonFiniteError(
            f"{what} are not finite: {len(bad):,} of {len(values):,}, such as {float(bad[0])}; {advice}"
        )


def scored_rows(rewards: Batch) -> Tensor:
    """A mask. A reward function may decline to score a row."""
    scored: Tensor = ~rewards[UNSCORED] if UNSCORED in rewards else torch.ones(len(rewards), dtype=torch.bool)
    return scored


def token_rewards(rewards: Batch, lengths: Tensor) -> Ragged:
    """Each token's reward, with the row's own on its last token."""
    flat = torch.zeros(int(lengths.sum()), dtype=torch.float64)
    if TOKEN_REWARDS in rewards:
        flat += rewards[TOKEN_REWARDS].values
    filled = lengths > 0
    flat[lengths.cumsum(0)[filled] - 1] += rewards[REWARD][filled]
    return Ragged(flat, lengths)


def overlong(lengths: Tensor, limit: int, buffer: int) -> Batch:
    """DAPO's soft penalty on length."""
    excess = (lengths - (limit - buffer)).clamp(min=0)
    return Batch({REWARD: -excess.float() / buffer})
