"""Tries each reward on the rows of its data. Two steps draw only a few, and a reward usually fails on an odd one."""

import time
from contextlib import closing
from dataclasses import dataclass

from distrl.compiler.plan.calls import Score
from distrl.compiler.plan.graph import data_of, environment_of, sampling_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.batch import LocalRows
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.executor.observer import Observer
from distrl.runtime.generation.protocol import Completion
from distrl.runtime.rewards.trainer_state import Position
from distrl.runtime.roles.data import DataWorker
from distrl.runtime.roles.reward import RewardWorker
from distrl.runtime.roles.sampling import samples_of

SECONDS = 20.0  # for all rewards together
_COMPLETION = "The answer is 42."
_MOST_PROMPTS = 256  # in one call


@dataclass(frozen=True, kw_only=True)
class Coverage:
    reward: str
    data: str
    scored: int
    rows: int


def try_rewards(plan: Plan, observer: Observer) -> list[Coverage]:
    by_id = {call.id: call for call in plan.calls}
    scorings = {
        (call.role, data_of(by_id, call.samples)): call
        for call in plan.calls
        if isinstance(call, Score)
        and isinstance(role := plan.roles[call.role], RewardRole)
        and not role.judge  # each question may cost money, and the pipeline asks a few
        and not environment_of(by_id, call.samples)  # no made-up episode would do; the pipeline plays real ones
    }
    if not scorings:
        return []
    reader = DataWorker(plan, None)
    return [_try(plan, reader, call, data, SECONDS / len(scorings), observer) for (_, data), call in scorings.items()]


def _try(plan: Plan, reader: DataWorker, call: Score, data: str, seconds: float, observer: Observer) -> Coverage:
    sampling = sampling_of({each.id: each for each in plan.calls}, call.samples)
    assert sampling is not None
    tokenizer, rows = Tokenizer(plan.model_of(sampling.role)), reader.describe()[data].rows
    tokens = tokenizer.encode(_COMPLETION)
    answer = Completion(
        request=0, index=0, tokens=tokens, log_probs=[0.0] * len(tokens), versions=[], finish_reason="stop"
    )
    with closing(RewardWorker(plan, call.role)) as reward:
        reward.prepare(data, reader.check_for(call.role, data, reward.needs()))
        deadline, scored = time.monotonic() + seconds, 0
        while scored < rows and time.monotonic() < deadline:
            # Calls grow slowly, so that a slow reward overruns the time by little.
            prompts = reader.draw(data, range(scored, min(rows, scored + min(scored // 4 + 1, _MOST_PROMPTS))))
            groups = [number for number in range(len(prompts)) for _ in range(sampling.n)]
            samples = samples_of(prompts.index(groups), groups, [answer] * len(groups), tokenizer)
            reward.score(call, LocalRows(samples), Position(1, 2, 1))
            scored += len(prompts)
        for fallback in reward.fallbacks():
            where = f"reward `{call.role}` {fallback.failure} on {fallback.origin}"
            observer.warn(f"{where}, and its `fallback` stood in\n{fallback.detail}".rstrip())
    return Coverage(reward=call.role, data=data, scored=scored, rows=rows)
