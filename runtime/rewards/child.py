"""The process in which a reward function runs, on the main thread so that it may use signals."""

import asyncio
import faulthandler
import fcntl
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from distrl.compiler.plan.conventions import answer_column
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.errors import InputError
from distrl.runtime.redaction import redact_output
from distrl.runtime.rewards import rules
from distrl.runtime.rewards.conventions import LOGGERS, Convention, Parameter, convention_of
from distrl.runtime.rewards.judges import judge_of
from distrl.runtime.rewards.results import CallLog, Outcome, RewardFailure, read_result
from distrl.runtime.user_code import call_symbol, load_symbol, user_traceback

SHOW_STACK = signal.SIGUSR2
# The ids of the calls that go to a reward's `load_state_dict` and `state_dict`. The state travels as bytes.
LOAD, SAVE = -1, -2


@dataclass(frozen=True)
class RewardCall:
    id: int
    rows: int
    arguments: bytes  # pickled one by one, so that a function which changes them harms no other call


class Server:
    def __init__(self, connection: Connection, name: str, role: RewardRole) -> None:
        self._connection, self._name, self._timeout = connection, name, role.timeout
        self._function, self.convention = _load(role)
        self._keeper = _state_keeper(self._function)
        if self._keeper is not None:
            self._user_state = import_module("distrl.runtime.user_state")  # it needs torch, which others are spared
            # Calls that overlap would change the state in an order that differs from run to run.
            self.convention = replace(self.convention, stateful=True, concurrent=False)
        self._runner = asyncio.Runner()  # one loop for all calls, since clients and locks are tied to theirs

    def serve(self, calls: list[RewardCall]) -> None:
        if self.convention.concurrent:
            self._runner.run(self._serve_together(calls))
            return
        for call in calls:
            try:
                outcome = self._serve_state(call) if call.id in (LOAD, SAVE) else self._serve_one(call)
            except BaseException as error:
                outcome = _raised(error)
            self._connection.send((call.id, outcome))

    def _serve_one(self, call: RewardCall) -> Outcome:
        log = CallLog()
        return log.added_to(read_result(self._finished(self._start(call, log)), call.rows, self.convention))

    def _serve_state(self, call: RewardCall) -> bytes | RewardFailure:
        if call.id == LOAD:
            self._finished(self._keeper.load_state_dict(self._user_state.from_bytes(call.arguments)))
            return b""
        state = self._finished(self._keeper.state_dict())
        try:
            return bytes(self._user_state.to_bytes(state, self._name))
        except InputError as error:
            return RewardFailure("returned what a checkpoint cannot hold", str(error))

    def _finished(self, result: Any) -> Any:
        """An async function may be behind a plain decorator, or have state."""
        return self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result

    async def _serve_together(self, calls: list[RewardCall]) -> None:
        await asyncio.gather(*map(self._serve_async, calls))

    async def _serve_async(self, call: RewardCall) -> None:
        outcome: Outcome
        log = CallLog()
        try:
            async with asyncio.timeout(self._timeout) as limit:
                result = await self._start(call, log)
            outcome = log.added_to(read_result(result, call.rows, self.convention))
        except BaseException as error:
            outcome = timed_out(self._timeout) if limit.expired() else _raised(error)
        self._connection.send((call.id, outcome))

    def _start(self, call: RewardCall, log: CallLog) -> Any:
        loggers = {name: getattr(log, name) for name in LOGGERS if self.convention.takes(name)}
        return self._function(**pickle.loads(call.arguments), **loggers, **self.convention.constants)


def timed_out(seconds: float, stack: str = "") -> RewardFailure:
    return RewardFailure(f"did not return within its `timeout` of {seconds:g} s", stack)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _raised(error: BaseException) -> RewardFailure:
    return RewardFailure(f"raised {type(error).__name__}", user_traceback(error))


def _load(role: RewardRole) -> tuple[Callable[..., Any], Convention]:
    if role.judge is not None:
        return judge_of(role)
    if role.function is not None:
        function = load_symbol(role.function)
        if not inspect.isclass(function):
            return function, convention_of(function, role.args, role.reads_episodes)
        instance = call_symbol(role.function, **role.args)
        if not callable(instance):
            raise InputError(f"the class `{role.function.name}` has no method `__call__`")
        return instance, convention_of(instance, {}, role.reads_episodes)
    rules.check_rule(role)
    function = getattr(rules, str(role.rule))
    convention = convention_of(function, {name: value for name, value in role.args.items() if name != "column"})
    answer = {"answer": Parameter(column)} if (column := answer_column(role)) else {}
    function = rules.with_answer(str(role.rule)) if role.gives_answers else function
    return function, replace(convention, parameters=convention.parameters | answer)


def _state_keeper(function: Any) -> Any:
    """The object behind the function that has `state_dict` and `load_state_dict`, or None."""
    methods = ("state_dict", "load_state_dict")
    if has := [name for name in methods if hasattr(function, name)]:
        if lacks := [name for name in methods if name not in has]:
            raise InputError(f"it has `{has[0]}` and no `{lacks[0]}`, and a checkpoint of its state needs both")
        return function
    if isinstance(function, partial):
        return _state_keeper(function.func)
    behind = function.__self__ if inspect.ismethod(function) else getattr(function, "__wrapped__", None)
    return None if behind is None else _state_keeper(behind)


def _die_with_parent(lifeline: int) -> None:
    """Has the kernel kill this process group once the pipe closes: no thread of ours could interrupt a stuck regex."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    channel, lifeline, stacks = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(channel, False)
    _die_with_parent(lifeline)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(SHOW_STACK, stacks, all_threads=False, chain=True)
    with suppress(EOFError, ConnectionError), Connection(channel) as connection:
        name, role, secrets = connection.recv()
        redact_output(secrets)
        try:
            server = Server(connection, name, role)
        except InputError as error:
            connection.send(error)
            return
        connection.send(server.convention)
        while True:
            server.serve(connection.recv())
