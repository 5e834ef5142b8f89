"""The user's own loss. It sees one row, pair or group at a time, so that micro-batching cannot change it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distrl.compiler.plan.calls import LossTerm
from distrl.compiler.plan.losses import TRAITS
from distrl.runtime.algorithms.micro_batch import Average, MicroBatch, corrects_itself
from distrl.runtime.algorithms.rewards import token_rewards
from distrl.runtime.columns import ADVANTAGES, REWARD, SCORES, TOKEN_REWARDS
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import call_symbol, parameters_of

# Every update may log these itself.
_TAKEN = (
    "loss",
    "grad_norm",
    "lr",
    "mismatch",
    "mismatch_kl",
    "masked_fraction",
    "capped_fraction",
    "approx_kl",
    "no_signal",
    "overflows",
)
_OF_OTHER_TERMS = {kind: ["clip_fraction"] for kind, it in TRAITS.items() if it.policy_gradient}
_OF_OTHER_TERMS |= {
    "value_loss": ["clip_fraction"],
    "kl": ["kl"],
    "entropy": ["entropy"],
    "dpo": ["margin", "accuracy"],
}


def custom_loss(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    assert term.function is not None
    lengths = over.tokens_by_row.tolist()
    units = [[row] for row in range(len(lengths))] if term.per == "row" else micro.groups()
    units = [kept for unit in units if (kept := [row for row in unit if lengths[row]])]
    by_token, by_row = _inputs(micro, term)
    rows = {name: over.counted(values).split(lengths) for name, values in by_token.items()}
    losses, with_loss, metrics = [], [], defaultdict(list)
    for unit in units:
        if term.per == "row":
            given: dict[str, Any] = {name: values[unit[0]] for name, values in (rows | by_row).items()}
        else:
            given = {name: [values[row] for row in unit] for name, values in rows.items()}
            given |= {name: torch.stack([values[row] for row in unit]) for name, values in by_row.items()}
        loss, logged = _parted(call_symbol(term.function, **given, **term.settings))
        if not _is_nothing(loss):
            losses.append(_checked(term, loss, [lengths[row] for row in unit]))
            with_loss.append(unit)
        for name, value in logged.items():
            value = _metric(micro, term, name, value, sum(lengths[row] for row in unit))
            metrics[name].append(value if value.dim() else over.as_parts(value, unit).squeeze())
    over_units = over.over_rows if term.per == "row" else over.over_groups
    for name, values in metrics.items():
        shares = [over.over_counted(each) if each.dim() else over_units(each) for each in values]
        micro.log_term(term, name, torch.stack(shares).sum())
    if not losses:
        return micro.scores[:0].sum()
    if len({each.dim() for each in losses}) > 1:
        raise InputError(f"`{term.function.name}` returned one loss for some rows, and one for each token for others")
    if losses[0].dim():
        own = [row for unit in with_loss for row in unit]
        pieces = dict(zip(own, torch.cat(losses).split([lengths[row] for row in own]), strict=True))
        flat = torch.cat(
            [pieces[row] if row in pieces else losses[0].new_zeros(size) for row, size in enumerate(lengths)]
        )
        return over.mean_of_counted(micro.weights(term, over.counted) * flat)

    def mean_gaps(gaps: Tensor) -> Tensor:
        sums = over.row_sums(gaps)
        return torch.stack([sum(sums[row] for row in unit) / sum(lengths[row] for row in unit) for unit in with_loss])  # type: ignore[misc]

    micro.custom_row_mean |= micro.is_weighted(term)
    return over_units(over.as_parts(micro.weights(term, mean_gaps) * torch.stack(losses), [it[0] for it in with_loss]))


def _inputs(micro: MicroBatch, term: LossTerm) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those with a number for each token, and those with one for each row."""
    wanted = parameters_of(term.function) - term.inputs.keys() - term.settings.keys()
    by_token: dict[str, Tensor] = {name: micro.scores_for(term) for name in wanted & {"log_probs", "values"}}
    if micro.sampled and corrects_itself(term):
        by_token["sampled_log_probs"] = micro.sampled_log_probs
    if term.reads_old and "old_log_probs" in wanted:
        by_token["old_log_probs"] = micro.old
    if "age" in wanted and (ages := micro.ages) is not None:
        by_token["age"] = ages
    if "entropy" in wanted:
        by_token["entropy"] = micro.entropy
    by_row = {}
    for name, call in term.inputs.items():
        value = micro.input(call)
        if TOKEN_REWARDS in value:
            rewards = token_rewards(value.to("cpu"), value[TOKEN_REWARDS].lengths).values
            by_token[name] = micro.upload(rewards.float())
        elif REWARD in value:
            by_row[name] = value[REWARD]
        else:
            by_token[name] = value[ADVANTAGES if ADVANTAGES in value else SCORES].values
    return by_token, by_row


def _parted(result: Any) -> tuple[Any, Mapping[Any, Any]]:
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if has_metrics else (result, {})


def _is_nothing(loss: Any) -> bool:
    """A plain zero, by which a function skips a row."""
    return (not loss.requires_grad and not loss.any()) if isinstance(loss, Tensor) else loss == 0


def _checked(term: LossTerm, loss: Any, lengths: list[int]) -> Tensor:
    """One number, or one for each token, row after row."""
    assert term.function is not None
    given = loss
    if term.per != "row" and isinstance(loss, Sequence):
        fits = [getattr(each, "shape", None) for each in loss] == [(length,) for length in lengths]
        loss = torch.cat(list(loss)) if fits else None
    elif isinstance(loss, Tensor) and loss.shape not in [(), *[tuple(lengths)] * (term.per == "row")]:
        loss = None
    if isinstance(loss, Tensor) and loss.requires_grad:
        return loss
    each = f"one for each of its {lengths[0]} tokens" if term.per == "row" else f"a list of rows with {lengths} tokens"
    raise InputError(
        f"`{term.function.name}` must return a tensor with a gradient, holding one loss for the {term.per} or {each}, "
        f"but returned {given!r}"
    )


def _metric(micro: MicroBatch, term: LossTerm, name: object, value: Any, tokens: int) -> Tensor:
    assert term.function is not None
    taken = [*_TAKEN, *(each for other in micro.call.loss for each in _OF_OTHER_TERMS.get(other.kind, ()))]
    is_anothers = micro.metric_makers.setdefault(name, term.function) != term.function
    if not isinstance(name, str) or name in taken or is_anothers:
        raise InputError(f"`{term.function.name}` returned a metric {name!r}, and needs another name for it")
    if isinstance(value, int | float):
        value = micro.upload(torch.tensor(float(value)))
    elif isinstance(value, list) and value and all(isinstance(each, Tensor) and each.dim() == 1 for each in value):
        value = torch.cat(value)
    if not isinstance(value, Tensor) or value.shape not in ((), (tokens,)):
        raise InputError(
            f"the metric `{name}` of `{term.function.name}` must be one number, or one for each token, "
            f"but is {value!r:.200}"
        )
    return value.detach().float().to(micro.scores.device)
