"""A reward role: scores samples, and retries, falls back or stops when its function fails."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, Protocol

import torch

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime import columns
from distrl.runtime.batch import Batch
from distrl.runtime.errors import InputError, RewardError
from distrl.runtime.redaction import redacted
from distrl.runtime.rewards.conventions import Convention, RewardInput
from distrl.runtime.rewards.fallbacks import Fallback, merged
from distrl.runtime.rewards.processes import RewardProcesses
from distrl.runtime.rewards.results import Outcome, RewardFailure, Score
from distrl.runtime.rewards.trainer_state import Position, ScoreHistory, TrainerState

_SHOWN_CHARACTERS = 300
_DRY_RUN_ROWS = 4096  # at a time
_AT_THE_START = Position()


class Caller(Protocol):
    """Where a reward's function runs: in a run, on `RewardProcesses`."""

    convention: Convention
    state: bytes | None

    def run(self, calls: Sequence[tuple[int, dict[str, Any]]]) -> Generator[tuple[int, Outcome], None, None]: ...

    def close(self) -> None: ...


class Scorer:
    def __init__(
        self, name: str, role: RewardRole, caller: Callable[[str, RewardRole], Caller] = RewardProcesses
    ) -> None:
        self._name, self._role = name, role
        with named_errors(name):
            self._processes = caller(name, role)
        self.convention = self._processes.convention
        self._history = ScoreHistory() if self.convention.takes("trainer_state") else None
        self._fallbacks: list[Fallback] = []
        self.reads: tuple[str, ...] = (columns.RECORD, columns.ORIGIN, columns.COMPLETION)
        if self.convention.takes("tokens") or self._history:
            self.reads += (columns.TOKENS, columns.TARGETS)
        if self.convention.stateful:
            self._sync_state()

    def dry_run(self, rows: Batch) -> None:
        """Refuses data that has a row which could not be graded, by scoring each with an empty completion."""
        strict, before = replace(self._role, fallback=None), self._processes.state
        for start in range(0, len(rows), _DRY_RUN_ROWS):
            origins, records = (rows[name][start : start + _DRY_RUN_ROWS] for name in (columns.ORIGIN, columns.RECORD))
            samples = [RewardInput(origin, record, "", []) for origin, record in zip(origins, records, strict=True)]
            with named_errors(self._name):
                try:
                    scoring = _Scoring(self._processes, strict, samples, TrainerState(), ())
                    scoring.settle(self._calls(samples), strict.retries)
                except InputError as error:
                    raise InputError(f"in its dry run before the first step, {error}") from None
        self._processes.state = before

    def score(
        self,
        samples: Batch,
        position: Position = _AT_THE_START,
        all_columns: Sequence[str] = (),
        lasting: bool = True,
        others: Collection[int] | None = None,
    ) -> Batch:
        """`all_columns` are those of the samples' data. Unless it is `lasting`, the reward's state stays as it was.

        `others` are the rows of a mixture whose sources have other rewards.
        """
        given = dict(sorted({**fallbacks_of(samples), **dict.fromkeys(others or ())}.items()))
        samples = samples.index([row for row in range(len(samples)) if row not in given]) if given else samples
        rows = self.inputs(samples) if len(samples) else []
        tokens = len(samples[columns.TOKENS].values) if rows and self._history else 0
        state = (self._history or ScoreHistory()).state_at(position, len(rows), tokens)
        scoring, before = _Scoring(self._processes, self._role, rows, state, all_columns), self._processes.state
        with named_errors(self._name):
            scoring.settle(self._calls(rows), self._role.retries)
        scores = [scoring.scores[row] for row in range(len(rows))]
        if not lasting:
            self._processes.state = before
        elif self._history:
            self._history.add(position, tokens, _means(scores))
        self._fallbacks = merged(
            [*self._fallbacks]
            + [
                Fallback(role=self._name, rows=1, failure=it.what, origin=rows[row].origin, detail=redacted(it.detail))
                for row, it in sorted(scoring.fell_back.items())
            ]
        )
        counts = list(map(scoring.counts, range(len(rows))))
        for row, reward in given.items():
            scores.insert(row, Score(reward))
            counts.insert(row, {} if reward is None else {"fallback": 1.0})
        result: dict[str, Any] = {
            columns.REWARD: torch.tensor([score.value or 0.0 for score in scores], dtype=torch.float32),
            columns.REWARD_PARTS: [score.parts | own for score, own in zip(scores, counts, strict=True)],
            columns.REWARD_EXTRAS: [score.extras for score in scores],
        }
        if self.convention.style == "trl" or others is not None:
            result[columns.UNSCORED] = torch.tensor([score.value is None for score in scores], dtype=torch.bool)
        if self.convention.style == "trl":
            result[columns.REWARD_METRICS] = [score.metrics for score in scores]
        return Batch(result)

    def take_fallbacks(self) -> list[Fallback]:
        """Those since it was last asked."""
        taken, self._fallbacks = self._fallbacks, []
        return taken

    def state_dict(self) -> dict[str, Any]:
        own = {"own": self._processes.state} if self.convention.stateful else {}
        return own | ({"history": asdict(self._history)} if self._history else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._history and "history" in state:
            self._history = ScoreHistory(**state["history"])
        if "own" in state:
            if not self.convention.stateful:
                with named_errors(self._name):
                    raise InputError("the checkpoint holds its state, and it no longer has `load_state_dict`")
            self._processes.state = state["own"]
            self._sync_state()

    def close(self) -> None:
        self._processes.close()

    def _sync_state(self) -> None:
        """Has the reward's process load any state that it lacks, and save its own."""
        try:
            with named_errors(self._name):
                if self._role.workers > 1:
                    raise InputError(
                        f"it has a `state_dict`, and each of its {self._role.workers} `workers` would keep a state of "
                        "its own, so that the rewards would depend on their number and timing. Set `workers = 1`"
                    )
                list(self._processes.run([]))
        except RewardError:
            self.close()
            raise

    def inputs(self, batch: Batch) -> list[RewardInput]:
        tokens = [None] * len(batch)
        if self.convention.takes("tokens"):
            tokens = [
                row[mask].tolist() for row, mask in zip(batch[columns.TOKENS], batch[columns.TARGETS], strict=True)
            ]
        rows = zip(batch[columns.ORIGIN], batch[columns.RECORD], batch[columns.COMPLETION], tokens, strict=True)
        samples = [RewardInput(*row) for row in rows]
        if columns.MESSAGES not in batch:
            return samples
        played = zip(samples, batch[columns.MESSAGES], batch[columns.EPISODE], strict=True)
        return [replace(it, messages=messages, attributes=account["attributes"]) for it, messages, account in played]

    def _calls(self, samples: list[RewardInput]) -> list[range]:
        if not self.convention.batched:
            return _one_by_one(range(len(samples)))
        # One call for each process. A prompt's samples stay together, for functions that compare them.
        ends = [max(rows) + 1 for _, rows in groupby(range(len(samples)), lambda row: samples[row].origin)]
        parts = min(self._role.workers, len(ends))
        cuts = [ends[len(ends) * (part + 1) // parts - 1] for part in range(parts)]
        return [range(start, stop) for start, stop in pairwise([0, *cuts])]


def fallbacks_of(samples: Batch) -> dict[int, float]:
    """By row, the `fallback` of the episodes that failed, in which there is nothing to score."""
    accounts = samples[columns.EPISODE] if columns.EPISODE in samples.columns else ()
    return {row: it["reward"] for row, it in enumerate(accounts) if it["fell_back"]}


def rows_of_others(data: Data, role: str, samples: Batch) -> set[int] | None:
    """Those whose source the role does not score. None where it scores all of the data."""
    others = data.sources.keys() - data.scored_by(role)
    sources = samples[columns.SOURCE] if columns.SOURCE in samples.columns else ()
    return {row for row, source in enumerate(sources) if source in others} if others else None


@contextmanager
def named_errors(role: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RewardError(redacted(f"reward `{role}`: {error}")) from None


def _means(scores: list[Score]) -> dict[str, float]:
    found: dict[str, list[float]] = defaultdict(list)
    for score in scores:
        for name, values in [*score.metrics.items(), *([("reward", [score.value])] if score.value is not None else [])]:
            found[name] += values
    return {name: fmean(values) for name, values in found.items()}


class _Scoring:
    """The progress of one batch."""

    def __init__(
        self,
        processes: Caller,
        role: RewardRole,
        samples: list[RewardInput],
        state: TrainerState,
        all_columns: Sequence[str],
    ) -> None:
        self.scores: dict[int, Score] = {}
        self._processes, self._role, self._samples, self._state = processes, role, samples, state
        self._all_columns = all_columns
        self._retries: Counter[int] = Counter()
        self.fell_back: dict[int, RewardFailure] = {}

    def counts(self, row: int) -> dict[str, float]:
        counts = {"retries": float(self._retries[row])} if self._role.retries else {}
        if self._role.fallback is not None:
            counts["fallback"] = float(row in self.fell_back)
        return counts

    def settle(self, calls: list[range], retries: int) -> None:
        """Gives each row of the calls a score, or raises."""
        survives_failure = self._role.retries or self._role.fallback is not None
        if self._processes.convention.stateful and survives_failure and len(calls) > 1:
            for call in calls:  # so that one which fails is undone alone, and tried again in its turn
                self.settle([call], retries)
            return
        for _ in range(retries):
            calls = [rows for rows, failures in self._attempt(calls) if failures]
            self._retries.update(row for rows in calls for row in rows)
        suspects = []
        with closing(self._attempt(calls)) as attempts:
            for _, failures in attempts:
                for rows, failure in failures:
                    if len(rows) > 1 and failure.by_some_row:
                        suspects.append((rows, failure))
                    else:
                        self._give_up(rows, failure)
        for rows, failure in suspects:  # calling a batched function row by row shows which of them it fails on
            self.settle(_one_by_one(rows), retries=0)
            if self.fell_back.keys().isdisjoint(rows):
                self._give_up(rows, failure)

    def _attempt(self, calls: list[range]) -> Generator[tuple[range, list[tuple[range, RewardFailure]]], None, None]:
        if not calls:
            return
        convention = self._processes.convention
        arguments = [
            (len(rows), convention.arguments(self._samples[rows.start : rows.stop], self._state, self._all_columns))
            for rows in calls
        ]
        with closing(self._processes.run(arguments)) as outcomes:
            for position, outcome in outcomes:
                yield calls[position], self._record(calls[position], outcome)

    def _record(self, rows: range, outcome: Outcome) -> list[tuple[range, RewardFailure]]:
        if isinstance(outcome, RewardFailure):
            return [(rows, outcome)]
        results = dict(zip(rows, outcome, strict=True))
        self.scores |= {row: result for row, result in results.items() if isinstance(result, Score)}
        return [(range(row, row + 1), result) for row, result in results.items() if isinstance(result, RewardFailure)]

    def _give_up(self, rows: range, failure: RewardFailure) -> None:
        if self._role.fallback is None:
            raise InputError(self._describe(rows, failure))
        self.scores |= dict.fromkeys(rows, Score(self._role.fallback))
        self.fell_back |= dict.fromkeys(rows, failure)

    def _describe(self, rows: range, failure: RewardFailure) -> str:
        sample, role = self._samples[rows.start], self._role
        place = sample.origin if len(rows) == 1 else f"the {len(rows)} samples that start with one of {sample.origin}"
        lines = [f"`{role.function.name if role.function else role.rule or role.judge}` {failure.what} on {place}"]
        if role.retries:
            lines[0] += f", after {role.retries + 1} tries"
        if len(rows) == 1:
            cut = "..." if len(sample.completion) > _SHOWN_CHARACTERS else ""
            lines.append(f"completion: {sample.completion[:_SHOWN_CHARACTERS]!r}{cut}")
        return "\n".join(filter(None, [*lines, failure.detail]))


def _one_by_one(rows: range) -> list[range]:
    return [range(row, row + 1) for row in rows]
