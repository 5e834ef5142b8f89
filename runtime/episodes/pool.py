"""Spreads a replica's episodes of one environment over its processes, and retries, falls back or stops on a failure."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from distrl.runtime.episodes.process import PlayerProcess
from distrl.runtime.episodes.protocol import Ended, Episode, Fault, Sampled, Setup, Start, TurnRequest, new_account
from distrl.runtime.errors import InputError, RewardError
from distrl.runtime.generation.protocol import Completion, Request
from distrl.runtime.redaction import redacted

_MOST_APART = 2  # further processes at a time, for the episodes that may have crashed one
_MOST_DISTURBANCES = 3  # after which an episode is a suspect, though it was waiting each time

Later = Callable[[Callable[[], None]], None]  # has the generator's own thread do something
Submit = Callable[[Request, Callable[[Completion], None]], None]


@dataclass(eq=False)
class EpisodeJob:
    start: Start
    origin: str
    sampling: Request  # of its turns, but for their prompts, seeds and limits
    finish: Callable[[Episode], None]
    faults: list[Fault] = field(default_factory=list)
    disturbances: int = 0


@dataclass(eq=False)
class _Try:
    job: EpisodeJob
    waiting: int = 0  # of its turns, those that the generator has


class EpisodePool:
    def __init__(self, name: str, setup: Setup, most_open: int | None, later: Later, submit: Submit) -> None:
        self._name, self._setup, self._role = name, setup, setup.role
        self._most_open, self._later, self._submit = most_open, later, submit
        self._ids, self._open = count(), 0
        self._queue: list[tuple[int, int, EpisodeJob]] = []
        self._tries: dict[PlayerProcess, dict[int, _Try]] = {}
        self._regular = [self._new_process(rank) for rank in range(self._role.workers)]
        self._apart: dict[PlayerProcess, int] = {}  # with the number of episodes that each was given
        self._suspects: list[list[EpisodeJob]] = []

    @property
    def is_loaded(self) -> bool:
        return all(process.is_loaded for process in self._regular)

    def add(self, job: EpisodeJob) -> None:
        heapq.heappush(self._queue, (job.sampling.priority, next(self._ids), job))
        self._open_more()

    def close(self) -> None:
        for process in self._tries:
            process.send(None)
        while self._tries:
            self._tries.popitem()[0].close()

    def _open_more(self) -> None:
        while self._queue and (self._most_open is None or self._open < self._most_open):
            self._open += 1
            self._begin(heapq.heappop(self._queue)[2])
        while self._suspects and len(self._apart) < _MOST_APART:
            jobs, process = self._suspects.pop(), self._new_process(self._role.workers + len(self._apart))
            self._apart[process] = len(jobs)
            for job in jobs:
                self._begin(job, process)

    def _begin(self, job: EpisodeJob, process: PlayerProcess | None = None) -> None:
        process, id = process or min(self._regular, key=lambda it: len(self._tries[it])), next(self._ids)
        self._tries[process][id] = _Try(job)
        process.send(replace(job.start, id=id))

    def _new_process(self, rank: int) -> PlayerProcess:
        process = PlayerProcess(self._name, rank, self._setup, lambda *it: self._later(partial(self._receive, *it)))
        self._tries[process] = {}
        return process

    def _receive(self, process: PlayerProcess, message: Any) -> None:
        if process not in self._tries:
            return
        match message:
            case "loaded":
                process.is_loaded = True
            case InputError():
                raise self._error(str(message))
            case TurnRequest():
                self._sample(process, message)
            case Ended(id, result):
                job = self._tries[process].pop(id).job
                if isinstance(result, Episode):
                    self._finish(job, result)
                elif self._may_retry(job, result):
                    self._begin(job, process)
                if process in self._apart and not self._tries[process]:
                    del self._apart[process], self._tries[process]
                    process.close()
            case None:
                self._replace(process)
        self._open_more()

    def _sample(self, process: PlayerProcess, turn: TurnRequest) -> None:
        def answer(it: Completion) -> None:
            attempt.waiting -= 1
            drawn: dict[str, Any] = {"tokens": it.tokens, "log_probs": it.log_probs, "versions": it.versions}
            experts = None if it.experts is None else it.experts.numpy()
            process.send(Sampled(request=turn.id, is_cut=it.finish_reason != "stop", experts=experts, **drawn))

        attempt = self._tries[process][turn.episode]
        attempt.waiting += 1
        most, sampling = turn.max_new_tokens, attempt.job.sampling
        limits: dict[str, Any] = {"max_new_tokens": most, "min_new_tokens": min(sampling.min_new_tokens, most)}
        self._submit(replace(sampling, prompt=turn.context, seeds=[turn.seed], stop=turn.stop, **limits), answer)

    def _replace(self, process: PlayerProcess) -> None:
        """An episode is at fault only if it was alone. So suspects are halved, and nobody else loses a try."""
        fault, tries = process.death(self._role.timeout), list(self._tries.pop(process).values())
        process.close()
        if not process.is_loaded:
            raise self._error(f"while its files were imported, {fault['what']}\n{fault['detail']}")
        if (given := self._apart.pop(process, None)) is None:
            self._regular[process.rank] = self._new_process(process.rank)
        if given == 1:
            self._suspects += [[it.job] for it in tries if self._may_retry(it.job, fault)]
            return
        suspects = []
        for each in tries:
            each.job.disturbances += 1
            if each.waiting and each.job.disturbances < _MOST_DISTURBANCES:
                self._begin(each.job)
            else:
                suspects.append(each.job)
        self._suspects += filter(None, (suspects[1::2], suspects[::2]))

    def _may_retry(self, job: EpisodeJob, fault: Fault) -> bool:
        role, tries = self._role, len(job.faults) + 1
        if tries <= role.retries:
            job.faults.append(_with_outcome(fault, "the episode was played again"))
            return True
        if role.fallback is None:
            after = f", after {tries} tries" * (tries > 1)
            raise self._error(f"{fault['what']} on {job.origin}{after}\n{fault['detail']}")
        account = new_account()
        account["reward"], account["fell_back"] = role.fallback, True
        account["faults"].append(_with_outcome(fault, "the episode got its `fallback`"))
        self._finish(job, Episode(account=account))
        return False

    def _finish(self, job: EpisodeJob, episode: Episode) -> None:
        episode.account["retries"] = len(job.faults)
        episode.account["faults"][:0] = job.faults
        self._open -= 1
        job.finish(episode)

    def _error(self, text: str) -> RewardError:
        return RewardError(redacted(f"environment `{self._name}`: {text}".rstrip()))


def _with_outcome(fault: Fault, outcome: str) -> Fault:
    return Fault(what=fault["what"], detail=fault["detail"], outcome=outcome)
