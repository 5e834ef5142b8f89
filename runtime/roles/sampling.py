"""One replica's share of a `generate`: its requests, and the rows that their results make."""

from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch

from distrl.compiler.plan.calls import Generate
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.plan import Plan
from distrl.runtime import columns
from distrl.runtime.batch import Batch, Placed, Ragged, RowSource, even_ranges
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.protocol import Start
from distrl.runtime.episodes.rollouts import Work
from distrl.runtime.episodes.rows import episode_rows, ragged
from distrl.runtime.generation.protocol import Completion, Request
from distrl.runtime.seeds import seed_of


class Share:
    """Shares are of samples, so that a few prompts with a large n still occupy every replica."""

    def __init__(self, plan: Plan, call: Generate, prompts: RowSource, dp_rank: int, draw: tuple[object, ...]) -> None:
        """`draw` tells these prompts from the call's others, and keys their seeds."""
        self._plan, self._call, self._prompts, self._role = plan, call, prompts, plan.model_roles[call.role]
        self._rows = even_ranges(len(prompts) * call.n, self._role.parallel.dp)[dp_rank]
        self._groups = [row // call.n for row in self._rows]
        self.key = (plan.experiment.seed, call.id, *draw)
        if call.evaluates:  # the same weights then get the same figure, in any step and from `distrl eval`
            self.key = (plan.experiment.seed, "evaluation", data_of({it.id: it for it in plan.calls}, call.id))

    def work(self, priority: int = 0) -> Work:
        call, own, first = self._call, self._own, self._rows.start
        if call.environment is None:
            groups = (list(rows) for _, rows in groupby(self._rows, lambda row: row // call.n))
            return Work([self._request(it, own[columns.TOKENS][it[0] - first].tolist(), priority) for it in groups])
        requests = [self._request([row], [], priority) for row in self._rows]
        starts = [
            Start(
                record=record,
                seed=it.seeds[0],
                group_seed=seed_of(*self.key, "group", group),
                turn_tokens=it.max_new_tokens,
            )
            for record, it, group in zip(own[columns.RECORD], requests, self._groups, strict=True)
        ]
        return Work(requests, call.environment, list(zip(starts, own[columns.ORIGIN], strict=True)))

    def placed(self, results: list[Any], tokenizer: Tokenizer, step: int, refill: int) -> Placed:
        """Of a completion or an episode for each row."""
        call, rows = self._call, self._rows
        most = (call.result and call.result.rows) or len(self._prompts) * call.n
        own = self._own.with_columns({columns.SAMPLE: torch.arange(rows.start, rows.stop) + refill * most})
        if call.ahead:
            versions = ragged([it.versions for it in results], np.int64)
            own = own.with_columns({columns.AGE: versions.with_values(step - 1 - versions.values)})
        if call.environment:
            return Placed(episode_rows(own, self._groups, results, self._no_experts()), rows)
        return Placed(samples_of(own, self._groups, results, tokenizer), rows)

    @cached_property
    def _own(self) -> Batch:
        kept = (columns.TOKENS, columns.RECORD, columns.ORIGIN, columns.ID, columns.SOURCE)
        return self._prompts.fetch(self._groups, [name for name in kept if name in self._prompts.columns])

    def _request(self, rows: list[int], prompt: list[int], priority: int) -> Request:
        call, generation = self._call, self._role.generation
        assert generation is not None
        assert call.result is not None
        top_p, top_k = generation.cuts_of(call.top_p, call.top_k)
        return Request(
            id=rows[0],
            prompt=prompt,
            seeds=[seed_of(*self.key, row) for row in rows],
            max_new_tokens=call.turn_tokens or call.result.new_tokens,
            min_new_tokens=generation.min_new_tokens,
            temperature=call.temperature,
            top_p=top_p,
            top_k=top_k,
            priority=priority,
        )

    def _no_experts(self) -> torch.Tensor | None:
        if not self._role.replays_routing:
            return None
        architecture = self._plan.model_of(self._call.role).architecture
        return torch.empty(0, len(architecture.routed_layers), architecture.shape.top_k, dtype=torch.int16)


def samples_of(prompts: Batch, groups: list[int], completions: list[Completion], tokenizer: Tokenizer) -> Batch:
    """`prompts` has a row for each completion."""
    shared = prompts[columns.TOKENS].lengths
    pairs = zip(prompts[columns.TOKENS], completions, strict=True)
    tokens = Ragged.from_rows([torch.cat([prompt, torch.tensor(it.tokens)]) for prompt, it in pairs], torch.int64)
    targets = [torch.arange(len(row)) >= start for row, start in zip(tokens, shared, strict=True)]
    log_probs = [torch.tensor(each.log_probs) for each in completions]
    finished = [each.finish_reason == "stop" for each in completions]
    if chosen := [each.experts for each in completions if each.experts is not None]:
        prompts = prompts.with_columns({columns.EXPERTS: Ragged.from_rows(chosen)})
    return prompts.with_columns(
        {
            columns.TOKENS: tokens,
            columns.LENGTH: tokens.lengths,
            columns.TARGETS: Ragged.from_rows(targets, torch.bool),
            columns.TRAINED: tokens.lengths - shared,
            columns.GROUP: torch.tensor(groups, dtype=torch.int64),
            columns.SHARED: shared,
            columns.COMPLETION: tokenizer.decode_all([each.tokens for each in completions]),
            columns.SAMPLED_LOG_PROBS: Ragged.from_rows(log_probs, torch.float32),
            columns.FINISHED: torch.tensor(finished, dtype=torch.bool),
        }
    )
