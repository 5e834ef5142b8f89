"""The worker for all that sees a whole batch: arithmetic, filters, advantages, the user's steps and summaries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distrl.compiler.plan.calls import (
    Advantage,
    Combine,
    Conform,
    Field,
    Filter,
    Function,
    GroupScore,
    MeasureLoss,
    Overlong,
    Score,
)
from distrl.compiler.plan.roles import Symbol
from distrl.runtime import columns
from distrl.runtime.algorithms import arithmetic
from distrl.runtime.algorithms.advantages import compute_advantages
from distrl.runtime.algorithms.choosing import kept_rows
from distrl.runtime.algorithms.custom_step import as_argument, call_step
from distrl.runtime.algorithms.fields import field_of
from distrl.runtime.algorithms.measures import group_scores, loss_on
from distrl.runtime.algorithms.returned import samples_in, values_in
from distrl.runtime.algorithms.rewards import overlong
from distrl.runtime.algorithms.segments import longest_segments
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.episodes.rows import rewards_of
from distrl.runtime.errors import InputError
from distrl.runtime.roles.functions import with_local_function
from distrl.runtime.roles.reports import StepContext
from distrl.runtime.roles.summaries import rows_by_source
from distrl.runtime.seeds import random_for
from distrl.runtime.user_code import parameters_of
from distrl.runtime.workers.shipping import local_symbol
from distrl.runtime.workers.worker import Worker


class AdvantageWorker(Worker):
    def __init__(self, functions: Sequence[Symbol] = ()) -> None:
        # A state goes by its file's name, so that a run resumes after its folder has moved.
        files = sorted({it.file for it in functions if "state" in parameters_of(local_symbol(it))})
        names = [Path(file).name for file in files]
        self._state_names = {
            file: name if names.count(name) == 1 else file for file, name in zip(files, names, strict=True)
        }
        self._states: dict[str, dict[str, Any]] = {name: {} for name in self._state_names.values()}

    def combine(self, call: Combine, rows: RowSource, inputs: Mapping[str, Batch]) -> Batch:
        return arithmetic.compute(call, _trained(rows), inputs)

    def field(self, call: Field, rows: RowSource) -> Batch:
        return field_of(call, rows)

    def overlong(self, call: Overlong, samples: RowSource) -> Batch:
        are_episodes = columns.SEGMENTS in samples.columns
        lengths = longest_segments(samples.fetch(columns=[columns.SEGMENTS])) if are_episodes else _trained(samples)
        return overlong(lengths, call.limit, call.buffer)

    def score(self, call: Score, episodes: RowSource) -> Batch:
        """The rewards that their environment gave."""
        assert call.result is not None
        return rewards_of(episodes, by_turn=call.result.grain == "both")

    def group_score(self, call: GroupScore, samples: RowSource, rewards: Batch) -> Batch:
        return group_scores(call, samples.fetch(columns=[columns.GROUP])[columns.GROUP], rewards)

    def measure_loss(
        self, call: MeasureLoss, rows: RowSource, scores: Batch, inputs: Mapping[str, RowSource], pairs: bool
    ) -> dict[str, float]:
        """The loss has the empty key, and a source's is under that source's name."""
        call, metrics = replace(call, loss=tuple(map(with_local_function, call.loss))), {}
        for source, share in ({"": list(range(len(rows)))} | rows_by_source(rows)).items():
            for name, value in loss_on(call, rows, share, scores, inputs, pairs).items():
                metrics["/".join(filter(None, (source, "" if name == "loss" else name)))] = value
        return metrics

    def advantages(self, call: Advantage, samples: RowSource, rewards: Batch, values: Batch | None) -> Batch:
        sizes = samples.fetch(columns=[columns.TRAINED, columns.GROUP])
        return compute_advantages(with_local_function(call), sizes, rewards, values)

    def keep(self, call: Filter, samples: Batch, rewards: Batch, earlier: Batch | None) -> Batch:
        """Adds to the samples kept so far, up to one batch's worth. Their rewards travel with them."""
        fresh = _with_rewards(samples, rewards).index(kept_rows(call, samples, rewards))
        if earlier is not None and len(earlier):
            first_group = earlier[columns.GROUP].max() + 1
            fresh = Batch.concat([earlier, fresh.with_columns({columns.GROUP: fresh[columns.GROUP] + first_group})])
        return fresh.index(torch.arange(min(len(fresh), len(samples))))

    def kept_rewards(self, kept: RowSource, rows: RowSource | None = None, rewards: Batch | None = None) -> Batch:
        if rows is not None and rewards is not None:
            own, earlier = (each.fetch(columns=[columns.SAMPLE])[columns.SAMPLE].tolist() for each in (kept, rows))
            places = {sample: place for place, sample in enumerate(earlier)}
            return rewards.index([places[sample] for sample in own])
        if columns.REWARD not in kept.columns:
            raise InputError("`rewards_of` needs the column `reward` in the batch that a step of your own returns")
        return kept.fetch(columns=[name for name in columns.OF_REWARDS if name in kept.columns])

    def function(self, call: Function, values: Mapping[str, Any], rows: RowSource | None, context: StepContext) -> Any:
        given = {name: as_argument(value, context.types.get(name)) for name, value in values.items()}
        offered = {"step": context.step, "rng": random_for(context.seed, call.id, context.step, context.refill)}
        if rows is not None:
            offered |= {"ids": rows.fetch(columns=[columns.ID])[columns.ID].clone(), "data_rows": context.data_rows}
        if name := self._state_names.get(call.function.file):
            offered["state"] = self._states[name]
        return call_step(with_local_function(call), given, offered)

    def conform(self, call: Conform, returned: object, rows: RowSource, rewards: Batch | None) -> Batch:
        if call.result is None or call.result.type != "samples":
            return values_in(call, returned, _trained(rows))
        return samples_in(call, returned, _with_rewards(rows.fetch(), rewards))

    def summarize(self, summary: Callable[..., Any], *args: Any) -> Any:
        """Reduces rows to a few numbers here, so that the rows never reach the driver."""
        return summary(*args)

    def state_dict(self) -> dict[str, Any]:
        return {"own": self._states} if self._states else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if lost := [name for name, it in state["own"].items() if it and name not in self._states]:
            raise InputError(f"the checkpoint holds the `state` of {lost[0]}, in which no step names `state` any more")
        self._states |= {name: it for name, it in state["own"].items() if name in self._states}


def _trained(rows: RowSource) -> Tensor:
    """Prompts have no trained tokens."""
    if columns.TRAINED not in rows.columns:
        return torch.zeros(len(rows), dtype=torch.int64)
    lengths: Tensor = rows.fetch(columns=[columns.TRAINED])[columns.TRAINED]
    return lengths


def _with_rewards(samples: Batch, rewards: Batch | None) -> Batch:
    """In place of an earlier filter's. Every refill has the same columns, though only some may have unscored rows."""
    samples = samples.select(name for name in samples.columns if name not in columns.OF_REWARDS)
    if rewards is None:
        return samples
    own = {name: rewards[name] for name in columns.OF_REWARDS if name in rewards}
    return samples.with_columns({columns.UNSCORED: torch.zeros(len(rewards), dtype=torch.bool)} | own)
