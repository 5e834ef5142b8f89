"""What is logged of a call's rows. The mean of no rows is None."""

import os
import socket
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from distrl.runtime import columns
from distrl.runtime.algorithms.rewards import group_sizes, row_totals, scored_rows
from distrl.runtime.batch import Batch, LocalRows, RowSource
from distrl.runtime.data.records import lookup
from distrl.runtime.rewards.fallbacks import Fallback, merged

Metrics = dict[str, float | None]
# Parts that count events, and the names of their totals.
_COUNTED_PARTS = {"fallback": "fallbacks", "retries": "retries"}
_MOST_SOURCES = 100  # a column with more values is no label


def mean_of(name: str, value: RowSource) -> Metrics:
    """Of rewards by scored row, and of log-probs, values and advantages by token."""
    if columns.REWARD in value.columns:
        return {name: _mean(_scored_totals(value))}
    column = columns.ADVANTAGES if columns.ADVANTAGES in value.columns else columns.SCORES
    return {name: _mean(value.fetch(columns=[column])[column].values)}


def by_source(name: str, value: RowSource, rows: RowSource, from_column: bool) -> Metrics:
    """As `mean_of`, for each source that has a scored row."""
    metrics: Metrics = {}
    for source, share in rows_by_source(rows, from_column).items():
        own = value.fetch(share)
        if scored_rows(own).any():
            metrics |= mean_of(f"{name}/{source}", LocalRows(own))
    return metrics


def rows_by_source(rows: RowSource, from_column: bool = False) -> dict[str, list[int]]:
    """A mixture's sources, or else those that verl's column `data_source` names, if they are several."""
    names = []
    if columns.SOURCE in rows.columns:
        names = rows.fetch(columns=[columns.SOURCE])[columns.SOURCE]
    elif from_column and columns.RECORD in rows.columns:
        names = [lookup(record, "data_source") for record in rows.fetch(columns=[columns.RECORD])[columns.RECORD]]
        names = names if 1 < len(set(map(str, names))) <= _MOST_SOURCES else []
    found = defaultdict(list)
    for row, name in enumerate(names):
        if name:
            found[str(name)].append(row)
    return dict(found)


def of_rewards(name: str, rewards: RowSource) -> Metrics:
    totals = _scored_totals(rewards)
    spread = (totals.std(correction=0), totals.min(), totals.max()) if len(totals) else (None, None, None)
    named = zip(("std", "min", "max"), spread, strict=True)
    return {f"{name}/mean": _mean(totals)} | {f"{name}/{key}": it if it is None else float(it) for key, it in named}


def of_signal(prefix: str, rows: RowSource, *advantages: RowSource) -> Metrics:
    """The share of the prompts none of whose samples has an advantage."""
    signal = torch.stack([each.fetch(columns=[columns.SIGNAL])[columns.SIGNAL] for each in advantages]).any(0)
    sizes = group_sizes(rows.fetch(columns=[columns.GROUP])[columns.GROUP])
    return {f"{prefix}/no_signal": fmean(not group.any() for group in signal.split(sizes)) if sizes else None}


def of_samples(prefix: str, samples: RowSource) -> Metrics:
    batch = fetch_present(samples, columns.TRAINED, columns.FINISHED, columns.SAMPLED_LOG_PROBS, columns.AGE)
    ages = batch[columns.AGE].values if columns.AGE in batch else None
    oldest = (
        {}
        if ages is None
        else {f"{prefix}/age": _mean(ages), f"{prefix}/oldest": int(ages.max()) if len(ages) else None}
    )
    return oldest | {
        f"{prefix}/response_length": _mean(batch[columns.TRAINED]),
        f"{prefix}/longest": max(batch[columns.TRAINED].tolist(), default=None),
        f"{prefix}/truncated": _mean(~batch[columns.FINISHED]),
        # The sampled tokens' mean surprise estimates the entropy at no cost.
        f"{prefix}/entropy": _mean(-batch[columns.SAMPLED_LOG_PROBS].values),
    }


def of_episodes(prefix: str, episodes: RowSource, with_truncated: bool) -> Metrics:
    """Under a validation's prefix, `of_samples` has logged the truncated ones."""
    batch = episodes.fetch(columns=[columns.EPISODE, columns.SEGMENTS, columns.FINISHED])
    counts = {
        name: torch.tensor([it[name] for it in batch[columns.EPISODE]])
        for name in ("turns", "tool_errors", "retries", "fell_back")
    }
    return {
        f"{prefix}/turns": _mean(counts["turns"]),
        f"{prefix}/tool_errors": _mean(counts["tool_errors"]),
        f"{prefix}/segments": _mean(batch[columns.SEGMENTS].lengths),
        **({f"{prefix}/truncated": _mean(~batch[columns.FINISHED])} if with_truncated else {}),
        f"{prefix}/retries": int(counts["retries"].sum()),
        f"{prefix}/fallbacks": int(counts["fell_back"].sum()),
    }


def faults_of(environment: str, episodes: RowSource, is_confined: bool) -> list[Fallback]:
    """A traceback may quote data, so on a site it stays there."""
    batch = episodes.fetch(columns=[columns.EPISODE, columns.ORIGIN])
    faults = merged(
        Fallback(
            role=environment, rows=1, failure=it["what"], origin=origin, detail=it["detail"], outcome=it["outcome"]
        )
        for account, origin in zip(batch[columns.EPISODE], batch[columns.ORIGIN], strict=True)
        for it in account["faults"]
    )
    if not is_confined:
        return faults
    for each in faults:
        print(f"environment `{environment}`: {each.failure} on {each.origin}\n{each.detail}", flush=True)
    return [replace(each, detail=f"See site-{os.getpid()}.log on {socket.gethostname()}") for each in faults]


def of_reward_parts(prefix: str, rewards: RowSource) -> Metrics:
    found = defaultdict(list)
    batch = fetch_present(rewards, columns.REWARD_PARTS, columns.REWARD_METRICS, columns.UNSCORED)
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


def of_filter(prefix: str, kept: RowSource, sides: int, refills: int) -> Metrics:
    return {f"{prefix}/rows": len(kept) // sides, f"{prefix}/refills": refills}


def fetch_present(source: RowSource, *names: str, rows: list[int] | None = None) -> Batch:
    return source.fetch(rows, [name for name in names if name in source.columns])


def _scored_totals(value: RowSource) -> Tensor:
    rewards = fetch_present(value, columns.REWARD, columns.TOKEN_REWARDS, columns.UNSCORED)
    scored = scored_rows(rewards)
    return row_totals(rewards)[scored] if scored.any() else row_totals(rewards)


def _mean(values: Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None
