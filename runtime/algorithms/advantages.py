"""Advantage estimators. They see the whole batch, in float64, so no layout can change them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distrl.compiler.plan.calls import Advantage
from distrl.runtime.algorithms.rewards import (
    finite_totals,
    group_sizes,
    require_finite,
    row_sums,
    scored_rows,
    token_rewards,
)
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.columns import ADVANTAGES, GROUP, OLD_VALUES, RETURNS, SCORES, SIGNAL, TRAINED
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import call_symbol, parameters_of


def compute_advantages(call: Advantage, samples: Batch, rewards: Batch, values: Batch | None = None) -> Batch:
    """A row that no reward function scored has no advantage, and is left out of every baseline."""
    lengths = samples[TRAINED]
    if len(samples) == 0:  # a filter kept nothing
        columns = dict.fromkeys((ADVANTAGES, RETURNS, OLD_VALUES), torch.empty(0))
    else:
        columns = {name: flat.float() for name, flat in _estimate(call, samples, rewards, values).items()}
    for name, flat in columns.items():
        require_finite(flat, f"the {name} of `{call.id}`", "the rewards are too large for fp32")
    signal = row_sums(columns[ADVANTAGES].abs(), lengths) > 0
    return Batch({SIGNAL: signal} | {name: Ragged(flat, lengths) for name, flat in columns.items()})


def _estimate(call: Advantage, samples: Batch, rewards: Batch, values: Batch | None) -> dict[str, Tensor]:
    lengths, totals, scored = samples[TRAINED], finite_totals(rewards, call.id), scored_rows(rewards)
    if call.kind == "reinforce":
        return {ADVANTAGES: reinforce(token_rewards(rewards, lengths), scored, **call.settings)}
    if values is not None and call.kind == "remax":
        scored = scored & scored_rows(values).repeat_interleave(len(scored) // len(values))
        return {ADVANTAGES: remax(token_rewards(rewards, lengths), scored, finite_totals(values, call.id))}
    if values is not None:
        old = values[SCORES]
        require_finite(old.values, f"the values that `{call.id}` was given", "the critic has diverged, or overflows")
        advantages, returns = gae(token_rewards(rewards, lengths), scored, old, **call.settings)
        return {ADVANTAGES: advantages, RETURNS: returns, OLD_VALUES: old.values}
    # After `best` or a step of the user's, groups can differ in size. What fills the table counts as unscored.
    sizes = group_sizes(samples[GROUP])
    groups, scored, lengths_by_group, present = (
        pad_sequence(list(each.split(sizes)), batch_first=True)
        for each in (totals, scored, lengths, torch.ones_like(scored))
    )
    if call.function:
        means = (groups * scored).sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)
        per_row = _custom(call, groups.where(scored, means), lengths_by_group) * scored
    else:
        per_row = _BY_GROUP[call.kind](groups, scored, **call.settings)
    return {ADVANTAGES: per_row[present].repeat_interleave(lengths)}


def grpo(groups: Tensor, scored: Tensor, std: bool = True) -> Tensor:
    centred = _centred(groups, scored)
    variance = centred.square().sum(1, keepdim=True) / _others(scored)
    return centred / (variance.sqrt() + 1e-6) if std else centred


def rloo(groups: Tensor, scored: Tensor) -> Tensor:
    return _centred(groups, scored) * scored.sum(1, keepdim=True) / _others(scored)


def reinforce(rewards: Ragged, scored: Tensor, gamma: float = 1.0, whiten: bool = True) -> Tensor:
    returns, counted = _discounted(rewards, gamma), scored.repeat_interleave(rewards.lengths)
    return _whitened(returns, counted) if whiten else returns * counted


def remax(rewards: Ragged, scored: Tensor, baselines: Tensor) -> Tensor:
    """`baselines` has one reward for each group of rows."""
    group_tokens = rewards.lengths.view(len(baselines), -1).sum(1)
    advantages = _discounted(rewards, 1.0) - baselines.repeat_interleave(group_tokens)
    return advantages * scored.repeat_interleave(rewards.lengths)


def gae(
    rewards: Ragged, scored: Tensor, values: Ragged, gamma: float = 1.0, lam: float = 1.0, whiten: bool = True
) -> tuple[Tensor, Tensor]:
    """Advantages, and the returns that the critic learns. A row's last token ends the episode."""
    current, counted = values.values.double(), scored.repeat_interleave(rewards.lengths)
    following = current.roll(-1)
    following[values.offsets[1:][values.lengths > 0] - 1] = 0
    advantages = _discounted(rewards.with_values(rewards.values + gamma * following - current), gamma * lam) * counted
    return (_whitened(advantages, counted) if whiten else advantages), advantages + current


_BY_GROUP: dict[str, Callable[..., Tensor]] = {"grpo": grpo, "rloo": rloo}


def _centred(groups: Tensor, scored: Tensor) -> Tensor:
    # Shifting first makes a group of equal rewards exactly zero, which a rounded mean would not.
    shifted = (groups - groups.gather(1, scored.int().argmax(1, keepdim=True))) * scored
    return (shifted - shifted.sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)) * scored


def _others(scored: Tensor) -> Tensor:
    """How many rows a scored one is compared with. A row that is alone has been centred to zero."""
    return (scored.sum(1, keepdim=True) - 1).clamp(min=1)


def _discounted(rewards: Ragged, factor: float) -> Tensor:
    table = pad_sequence(list(rewards), batch_first=True)
    for position in reversed(range(table.shape[1] - 1)):
        table[:, position] += factor * table[:, position + 1]
    return table[torch.arange(table.shape[1]) < rewards.lengths[:, None]]


def _whitened(values: Tensor, counted: Tensor) -> Tensor:
    if len(kept := values[counted]) < 2:
        return torch.zeros_like(values)
    return (values - kept.mean()) * torch.rsqrt(kept.var() + 1e-8) * counted


def _custom(call: Advantage, groups: Tensor, lengths: Tensor) -> Tensor:
    assert call.function is not None
    given = {"lengths": lengths} if "lengths" in parameters_of(call.function) else {}
    result: Any = call_symbol(call.function, groups.float(), **given | call.settings)
    if not isinstance(result, Tensor) or result.shape != groups.shape:
        found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(
            f"`{call.function.name}` must return a tensor shaped like its rewards, "
            f"{list(groups.shape)} (prompts, samples), but returned {found}"
        )
    if not result.isfinite().all():
        prompt = int((~result.isfinite()).nonzero()[0, 0])
        raise InputError(
            f"`{call.function.name}` returned {result[prompt].tolist()} for the rewards {groups[prompt].tolist()}"
        )
    return result.detach().double()
