"""The process that plays episodes. It renders and parses too, so that the generator's process only decodes."""

import asyncio
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection

from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.calling import CallFailure, FunctionRunner
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.episodes.environment import Environment
from distrl.runtime.episodes.protocol import Ended, Episode, Fault, Sampled, Setup, Start, TurnRequest
from distrl.runtime.episodes.transcript import Transcript
from distrl.runtime.episodes.turn_loop import TurnLoop
from distrl.runtime.errors import InputError
from distrl.runtime.redaction import redact_output, redacted

CLOSE_SECONDS = 10.0  # for the `close` of the episodes that are open when the run ends
_IMPORT_SECONDS = 300.0
_STUCK_SECONDS = 10.0  # beyond the `timeout`
_TICK_SECONDS = 0.5


class Player:
    """Its loop runs on the main thread, and the user's async code with it."""

    def __init__(self, connection: Connection, setup: Setup, stacks: int) -> None:
        self._connection, self._role, self._stacks = connection, setup.role, stacks
        self._sending, self._ids = threading.Lock(), count()
        self._turns: dict[int, Future[Sampled]] = {}
        self._episodes: set[asyncio.Task[None]] = set()
        self._chat, self._environment, self._agent = ChatFormat(Tokenizer(setup.model)), Environment(setup.role), None
        if setup.role.agent:
            from distrl.runtime.episodes.agents import Agent
            from distrl.runtime.episodes.endpoint import Endpoint

            self._agent = Agent(setup.role, Endpoint(self._chat))

    async def serve(self) -> None:
        await self._environment.connect()
        if self._environment.tools:
            self._chat.require_calls()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        threading.Thread(target=self._read, args=(loop, ended), name="reader", daemon=True).start()
        threading.Thread(target=self._watch, args=(loop,), name="watchdog", daemon=True).start()
        gc.freeze()  # spares each collection a walk through all that was imported
        self._send("loaded")
        await ended.wait()
        for episode in self._episodes:
            episode.cancel()
        if self._episodes:
            await asyncio.wait(self._episodes, timeout=CLOSE_SECONDS)

    async def _play(self, start: Start) -> None:
        transcript, caller = Transcript(self._chat, self._role, start, self._sample), FunctionRunner(self._role.timeout)
        result: Episode | Fault
        try:
            if self._agent:
                await self._agent.play(transcript, start, caller)
            else:
                await TurnLoop(self._environment, transcript, start, caller, self._chat.error_role).play()
            result = transcript.episode()
        except CallFailure as failure:
            result = failure.fault()
        except Exception as error:  # such as from the `__str__` of a tool's result
            result = CallFailure(f"it raised {type(error).__name__}", traceback.format_exc().rstrip()).fault()
        finally:
            caller.close()
        self._send(Ended(start.id, result))

    async def _sample(self, episode: int, context: list[int], seed: int, most: int, stop: tuple[str, ...]) -> Sampled:
        id = next(self._ids)
        self._turns[id] = future = Future[Sampled]()
        self._send(TurnRequest(id=id, episode=episode, context=context, seed=seed, max_new_tokens=most, stop=stop))
        return await asyncio.wrap_future(future)

    def _send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):
            self._connection.send(message)

    def _read(self, loop: asyncio.AbstractEventLoop, ended: asyncio.Event) -> None:
        def begin(start: Start) -> None:
            self._episodes.add(task := asyncio.create_task(self._play(start)))
            task.add_done_callback(self._episodes.discard)

        with suppress(EOFError, ConnectionError):
            while message := self._connection.recv():
                if isinstance(message, Start):
                    loop.call_soon_threadsafe(begin, message)
                elif (future := self._turns.pop(message.request)).set_running_or_notify_cancel():
                    future.set_result(message)
        self._turns.clear()
        loop.call_soon_threadsafe(ended.set)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Ends the process when code holds the loop or the GIL. The timer is a thread in C, which needs neither."""
        alive = threading.Event()
        alive.set()
        while True:
            if alive.is_set() or self._turns:  # an agent may block the loop while it waits for a turn
                faulthandler.dump_traceback_later(self._role.timeout + _STUCK_SECONDS, exit=True, file=self._stacks)
            if alive.is_set():
                alive.clear()
                loop.call_soon_threadsafe(alive.set)
            time.sleep(_TICK_SECONDS)


def main() -> None:
    channel, stacks = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(channel, False)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.dump_traceback_later(_IMPORT_SECONDS, exit=True, file=stacks)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # an agent's connection takes two
    for name in ("NO_PROXY", "no_proxy"):  # else clients would send the conversations through a proxy
        os.environ[name] = ",".join(
            filter(None, [os.environ.get(name) or os.environ.get(name.swapcase()), "127.0.0.1"])
        )
    with suppress(EOFError, ConnectionError):
        setup: Setup = (connection := Connection(channel)).recv()
        redact_output(setup.secrets)
        try:
            asyncio.new_event_loop().run_until_complete(Player(connection, setup, stacks).serve())
        except InputError as error:
            connection.send(InputError(redacted(str(error))))
    os.killpg(0, signal.SIGKILL)  # with its own children, even if the generator is gone
