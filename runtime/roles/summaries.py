"""What is logged of a call's rows. The mean of no rows is None."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from torch import Tensor

from distrl.runtime import columns
from distrl.runtime.algorithms.rewards import row_totals
from distrl.runtime.batch import Batch, RowSource

Metrics = dict[str, float | None]
# Parts that count events, and the names of their totals.
_COUNTED_PARTS = {"fallback": "fallbacks", "retries": "retries"}


def mean_of(name: str, value: RowSource) -> Metrics:
    """Of rewards by scored row, and of log-probs, values and advantages by token."""
    if columns.REWARD in value.columns:
        rewards = _fetch_present(value, columns.REWARD, columns.TOKEN_REWARDS, columns.UNSCORED)
        totals = row_totals(rewards)
        if columns.UNSCORED in rewards and not rewards[columns.UNSCORED].all():
            totals = totals[~rewards[columns.UNSCORED]]
        return {name: _mean(totals)}
    column = columns.ADVANTAGES if columns.ADVANTAGES in value.columns else columns.SCORES
    return {name: _mean(value.fetch(columns=[column])[column].values)}


def of_samples(prefix: str, samples: RowSource) -> Metrics:
    batch = samples.fetch(columns=[columns.TRAINED, columns.FINISHED, columns.SAMPLED_LOG_PROBS])
    return {
        f"{prefix}/response_length": _mean(batch[columns.TRAINED]),
        f"{prefix}/truncated": _mean(~batch[columns.FINISHED]),
        # The sampled tokens' mean surprise estimates the entropy at no cost.
        f"{prefix}/entropy": _mean(-batch[columns.SAMPLED_LOG_PROBS].values),
    }


def of_reward_parts(prefix: str, rewards: RowSource) -> Metrics:
    found = defaultdict(list)
    batch = _fetch_present(rewards, columns.REWARD_PARTS, columns.REWARD_METRICS, columns.UNSCORED)
    for parts in batch[columns.REWARD_PARTS]:
        for name, value in parts.items():
            found[name].append(value)
    if columns.REWARD_METRICS in batch:
        for name, values in (pair for metrics in batch[columns.REWARD_METRICS] for pair in metrics.items()):
            found[name] += values
    if columns.UNSCORED in batch and len(batch):
        found["unscored"] = batch[columns.UNSCORED].tolist()
    return {
        f"{prefix}/{_COUNTED_PARTS.get(name, name)}": sum(values) if name in _COUNTED_PARTS else fmean(values)
        for name, values in found.items()
    }


def of_filter(prefix: str, kept: RowSource, refills: int) -> Metrics:
    return {f"{prefix}/rows": len(kept), f"{prefix}/refills": refills}


def shown_samples(role: str, samples: RowSource, rewards: RowSource, count: int) -> list[dict[str, Any]]:
    """Rows from all over the batch, for a person to read."""
    count = min(count, len(samples))
    rows = [number * len(samples) // count for number in range(count)]
    texts = samples.fetch(rows, [columns.ORIGIN, columns.RECORD, columns.COMPLETION])
    shown = _fetch_present(rewards, columns.REWARD, columns.UNSCORED, columns.REWARD_EXTRAS, rows=rows)
    unscored = shown[columns.UNSCORED] if columns.UNSCORED in shown else [False] * count
    scores = [None if skip else score for score, skip in zip(shown[columns.REWARD].tolist(), unscored, strict=True)]
    extras = shown[columns.REWARD_EXTRAS] if columns.REWARD_EXTRAS in shown else [{}] * count
    return [
        {"role": role, "origin": origin, "prompt": record.get("prompt"), "completion": completion, "reward": score}
        | ({"extra": extra} if extra else {})
        for origin, record, completion, score, extra in zip(
            texts[columns.ORIGIN], texts[columns.RECORD], texts[columns.COMPLETION], scores, extras, strict=True
        )
    ]


def _fetch_present(source: RowSource, *names: str, rows: list[int] | None = None) -> Batch:
    return source.fetch(rows, [name for name in names if name in source.columns])


def _mean(values: Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None
