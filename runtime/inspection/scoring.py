"""Scores completions that the user gives, or the gold answers, as a run scores its samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import columns, redaction
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.data.formats import FileRow
from distrl.runtime.executor.variables import revealed
from distrl.runtime.inspection.gold import Gold
from distrl.runtime.inspection.in_process import InProcess
from distrl.runtime.inspection.survey import Survey
from distrl.runtime.rewards.scorer import Scorer, named_errors


@dataclass(frozen=True, kw_only=True)
class Scored:
    index: int
    given: str
    completion: str  # as the reward got it: decoded from its tokens, without the special ones
    value: float | None  # None where the reward does not apply
    parts: dict[str, float]
    metrics: dict[str, list[float]]
    extras: dict[str, Any]

    def reaches(self, full: float) -> bool:
        return self.value is not None and self.value >= full - 1e-6 * abs(full)  # rewards are fp32


class Judge:
    """One reward, loaded in this process, with one data's rows."""

    def __init__(self, plan: Plan, name: str, survey: Survey) -> None:
        # Only this role's variables need be set.
        role = revealed(replace(plan, roles={name: plan.roles[name]}, calls=(), process_sets={})).roles[name]
        assert isinstance(role, RewardRole)
        assert survey.fitter is not None
        redaction.redact_output([])
        self.name, self._role, self._survey, self._fitter = name, role, survey, survey.fitter
        with named_errors(name):
            self._caller = InProcess(name, role)
        self._scorer = Scorer(name, role, lambda *_: self._caller)
        self._columns = list(dict.fromkeys(column for row in survey.rows for column in row.record))

    def prepare(self, indices: Sequence[int]) -> None:
        """What a run checks before its first step. A dry run gets these rows alone."""
        with named_errors(self.name):
            self._survey.check_for(self._role, self._scorer.convention.columns)
        if self._scorer.convention.dry_run:
            self._scorer.dry_run(Batch(_records([self._survey.rows[index] for index in indices])))

    def gold_column(self, gold: Gold) -> str:
        with named_errors(self.name):
            return gold.column_for(self._role, self._scorer.convention.columns, self._survey.rows)

    def score(self, indices: Sequence[int], completions: Callable[[FileRow], Sequence[str]]) -> Iterator[Scored]:
        """A row's completions are one group, and a function that takes lists gets a batch of groups."""
        size = self._survey.data.batch or len(indices) or 1
        for start in range(0, len(indices), size):
            given = [(at, text) for at in indices[start : start + size] for text in completions(self._survey.rows[at])]
            if not given:
                continue
            samples = self._samples([self._survey.rows[index] for index, _ in given], [text for _, text in given])
            result = self._scorer.score(samples, all_columns=self._columns)
            for row, (index, text) in enumerate(given):
                unscored = columns.UNSCORED in result and result[columns.UNSCORED][row]
                yield Scored(
                    index=index,
                    given=text,
                    completion=samples[columns.COMPLETION][row],
                    value=None if unscored else float(result[columns.REWARD][row]),
                    parts=result[columns.REWARD_PARTS][row],
                    metrics=result[columns.REWARD_METRICS][row] if columns.REWARD_METRICS in result else {},
                    extras=result[columns.REWARD_EXTRAS][row],
                )

    def warnings(self) -> list[str]:
        found = [
            f"reward `{self.name}` {it.failure} on {it.origin}, and its `fallback` stood in\n{it.detail}".rstrip()
            for it in self._scorer.take_fallbacks()
        ]
        if self._caller.slowest > self._role.timeout:
            found.append(
                f"a call of reward `{self.name}` took {self._caller.slowest:.1f} s, "
                f"and a run would end it at its `timeout` of {self._role.timeout:g} s"
            )
        return found

    def _samples(self, rows: list[FileRow], texts: list[str]) -> Batch:
        """As if the generator had sampled the texts' tokens, and then stopped."""
        tokenizer = self._fitter.tokenizer
        replies = []
        for row, (tokens, _) in zip(rows, tokenizer.encode_all(texts, [True] * len(texts)), strict=True):
            end = next(iter(tokenizer.turn_ends if row.places else ()), tokenizer.end_text)
            ended = tokens and tokens[-1] in tokenizer.end_tokens
            replies.append(tokens if ended else tokens + tokenizer.encode(end, templated=True))
        samples = _records(rows) | {columns.COMPLETION: tokenizer.decode_all(replies)}
        if columns.TOKENS in self._scorer.reads:
            prompts = [sides[0].tokens.tolist() for sides, _ in self._fitter.fit(rows)]
            both = list(zip(prompts, replies, strict=True))
            targets = [torch.arange(len(prompt) + len(reply)) >= len(prompt) for prompt, reply in both]
            samples[columns.TOKENS] = Ragged.from_rows([torch.tensor(a + b) for a, b in both], torch.int64)
            samples[columns.TARGETS] = Ragged.from_rows(targets, torch.bool)
        return Batch(samples)


def _records(rows: Sequence[FileRow]) -> dict[str, Any]:
    return {columns.RECORD: [row.record for row in rows], columns.ORIGIN: [row.origin for row in rows]}
