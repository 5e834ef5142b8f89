"""The worker of one reward role. Its function runs in child processes."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from distrl.compiler.plan.calls import Ask, Score
from distrl.compiler.plan.graph import data_of, trained_on
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import columns
from distrl.runtime.batch import Batch, Ragged, RowSource
from distrl.runtime.data.tokenizer import Tokenizer, as_text
from distrl.runtime.rewards import judges
from distrl.runtime.rewards.fallbacks import Fallback
from distrl.runtime.rewards.scorer import Scorer, fallbacks_of, rows_of_others
from distrl.runtime.rewards.trainer_state import Position, TrainerState
from distrl.runtime.roles.functions import with_local_function
from distrl.runtime.roles.reports import RewardNeeds
from distrl.runtime.roles.summaries import fetch_present
from distrl.runtime.workers.worker import Worker


class RewardWorker(Worker):
    def __init__(self, plan: Plan, name: str) -> None:
        role = plan.roles[name]
        assert isinstance(role, RewardRole)
        self._plan, self._name, self._role, self._stays_on = plan, name, role, role.stays_on
        self._calls = {call.id: call for call in plan.calls}
        scorings = {call.id for call in plan.calls if isinstance(call, Score) and call.role == name}
        # A validation must not change the state from which the same role scores training's samples.
        self._lasting = (scorings & trained_on(self._calls)) or scorings
        self._columns_of: dict[str, list[str]] = {}
        self._scorer = Scorer(name, with_local_function(role))

    def needs(self) -> RewardNeeds:
        convention = self._scorer.convention
        return RewardNeeds(columns=tuple(convention.columns), dry_run=convention.dry_run)

    def prepare(self, data: str, checked: Batch) -> None:
        """Before the first step, with the result of `DataWorker.check_for` for each data that it scores."""
        self._columns_of[data] = checked.meta["columns"]
        self._scorer.dry_run(checked)

    def score(self, call: Score, samples: RowSource, position: Position, verdicts: RowSource | None = None) -> Batch:
        data, rows = data_of(self._calls, call.samples), self._fetch(samples)
        others = rows_of_others(self._plan.data[data], self._name, rows)
        if verdicts is not None:
            records, wanted = list(rows[columns.RECORD]), [columns.RECORD, columns.COMPLETION, columns.FINISHED]
            said = verdicts.fetch(columns=wanted)
            for asked, reply, finished in zip(*(said[it] for it in wanted), strict=True):
                judged = {judges.REPLY: reply, judges.FAULT: asked["fault"], judges.FINISHED: bool(finished)}
                records[asked["row"]] = records[asked["row"]] | judged
            rows = rows.with_columns({columns.RECORD: records})
        return self._scorer.score(rows, position, self._columns_of[data], call.id in self._lasting, others)

    def ask(self, call: Ask, samples: RowSource) -> Batch:
        """A question that is too long is the fault of its row, and a short one stands in for it."""
        assert call.result is not None
        rows, limit = self._fetch(samples), call.result.prompt_tokens
        others = rows_of_others(self._plan.data[data_of(self._calls, call.samples)], self._name, rows) or set()
        skipped, asked = others | fallbacks_of(rows).keys(), []
        for row, sample in enumerate(self._scorer.inputs(rows)):
            if row not in skipped:
                values = self._scorer.convention.arguments([sample], TrainerState(), ())
                tokens, fault = self._question(judges.question(str(self._role.rubric), values)), None
                if len(tokens) > limit:
                    fault = f"its question has {len(tokens)} tokens, and `max_prompt_tokens` in `args` is {limit}"
                asked.append((tokens[:1] if fault else tokens, {"row": row, "fault": fault}, sample.origin))
        # A generator needs a prompt, even if no row is this role's.
        prompts, records, origins = zip(*asked or [([0], {"row": 0, "fault": None}, "")], strict=True)
        ragged = Ragged.from_rows([torch.tensor(it) for it in prompts], torch.int64)
        by_row: dict[str, Any] = {
            columns.RECORD: list(records),
            columns.ORIGIN: list(origins),
            columns.ID: torch.arange(len(ragged)),
        }
        return Batch({columns.TOKENS: ragged, columns.LENGTH: ragged.lengths, **by_row})

    def _question(self, text: str) -> list[int]:
        """A special token in a sample stays text, so that it cannot end the question."""
        tokenizer = self._tokenizer
        text = as_text(text, tokenizer.special)
        if tokenizer.template is None:
            return tokenizer.encode(text)
        chat = tokenizer.template.render([{"role": "user", "content": text}], {}, add_generation_prompt=True)
        return tokenizer.encode(chat, templated=True)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._plan.model_of(str(self._role.judge)))

    def _fetch(self, samples: RowSource) -> Batch:
        return fetch_present(samples, *self._scorer.reads, columns.MESSAGES, columns.EPISODE, columns.SOURCE)

    def fallbacks(self) -> list[Fallback]:
        """A traceback may quote data, so on a site it stays there."""
        fallbacks = self._scorer.take_fallbacks()
        if self._stays_on is None:
            return fallbacks
        for each in fallbacks:
            print(f"reward `{self._name}` {each.failure} on {each.origin}\n{each.detail}", flush=True)
        return [replace(each, detail=f"See site-{os.getpid()}.log on {self.host}") for each in fallbacks]

    def state_dict(self) -> dict[str, Any]:
        return self._scorer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scorer.load_state_dict(state)

    def close(self) -> None:
        self._scorer.close()
