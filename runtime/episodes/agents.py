"""Plays an episode with an agent, which makes its own requests to the endpoint."""

import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.episodes.calling import CallFailure, FunctionRunner, named, with_columns
from distrl.runtime.episodes.endpoint import LIMIT_REACHED, AgentSession, Endpoint
from distrl.runtime.episodes.environment import reward_in
from distrl.runtime.episodes.protocol import Start
from distrl.runtime.episodes.transcript import Transcript
from distrl.runtime.episodes.turn_loop import USER_SEEDS
from distrl.runtime.user_code import load_symbol


class Agent:
    def __init__(self, role: EnvironmentRole, endpoint: Endpoint) -> None:
        assert role.agent is not None
        self._name, self._args, self._endpoint = role.agent.name, role.args, endpoint
        self._at_limit = role.fallback or 0.0
        self._function: Callable[..., Any] = load_symbol(role.agent)

    async def play(self, transcript: Transcript, start: Start, caller: FunctionRunner) -> None:
        session = AgentSession(transcript, start.record.get("chat_template_kwargs") or {}, time.monotonic())
        async with self._endpoint.serving(session) as key:
            given = named(self._function, {"seed": start.group_seed % USER_SEEDS})
            given |= {"base_url": self._endpoint.url, "api_key": key, **self._args}
            try:
                function = with_columns(self._function, deepcopy(start.record), given)
                result = await caller.call(self._name, function, since=session.own_time_since)
            except CallFailure as failure:
                # Clients raise at a limit, and some at a turn that was cut. Neither is the agent's fault.
                is_refusal = session.was_refused and LIMIT_REACHED in failure.detail
                if failure.timed_out or not (is_refusal or session.was_cut):
                    raise
                if not is_refusal:
                    transcript.account["faults"].append(failure.fault("after a cut turn that counts as truncation"))
                result = self._at_limit
        transcript.choose_main()
        transcript.account["reward"] = reward_in(self._name, result)
