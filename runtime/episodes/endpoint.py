"""The OpenAI-compatible server that agents talk to, on loopback, with a key for each episode."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from distrl.runtime.data.files import Record
from distrl.runtime.data.values import BadRow
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.episodes.openai_format import Refused, as_chunks, completion_of, read_request
from distrl.runtime.episodes.transcript import Transcript
from distrl.runtime.errors import InputError

LIMIT_REACHED = "the maximum context length of this episode is exceeded"  # clients know these words
_LARGEST_BODY = 64 * 2**20
_MODEL = "policy"


@dataclass
class AgentSession:
    transcript: Transcript
    template_kwargs: Record  # the row's
    answered: float  # when it last got a turn
    waiting: set[asyncio.Task[Any]] = field(default_factory=set)  # its requests that the generator has
    was_refused: bool = False  # at a limit
    was_cut: bool = False  # its latest turn, by a limit that is not the agent's own

    def own_time_since(self) -> float:
        """Time spent waiting for the generator never counts."""
        return time.monotonic() if self.waiting else self.answered


class Endpoint:
    """It has a thread and a loop of its own, so that it also answers an agent which blocks the other."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._sessions = chat, dict[str, AgentSession]()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True).start()
        self.url = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    @asynccontextmanager
    async def serving(self, session: AgentSession) -> AsyncIterator[str]:
        """Gives its key."""
        self._sessions[key := f"sk-{secrets.token_hex(24)}"] = session
        try:
            yield key
        finally:
            await self._on_own_loop(self._end(key))

    async def _on_own_loop(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _end(self, key: str) -> None:
        if waiting := list(self._sessions.pop(key).waiting):
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)

    async def _listen(self) -> str:
        application = web.Application(client_max_size=_LARGEST_BODY)
        application.router.add_route("*", "/{path:.*}", self._answer)
        # A client that gives up has not seen its turn, which must then not be trained.
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            key = request.headers.get("Authorization", "").removeprefix("Bearer ")
            content = await request.read() if key in self._sessions else b""
            if (session := self._sessions.get(key)) is None:
                raise Refused("the key is not that of an open episode", "invalid_api_key", 401)
            if (request.method, request.path) == ("GET", "/v1/models"):
                model = {"id": _MODEL, "object": "model", "created": 0, "owned_by": "distrl"}
                return web.json_response({"object": "list", "data": [model]})
            if (request.method, request.path) != ("POST", "/v1/chat/completions"):
                raise Refused(
                    f"distrl serves /v1/chat/completions and /v1/models, not {request.path}", "not_found", 404
                )
            return await self._complete(session, content)
        except Refused as refusal:
            error = {"message": refusal.message, "type": "invalid_request_error", "param": None, "code": refusal.code}
            return web.json_response({"error": error}, status=refusal.status)

    async def _complete(self, session: AgentSession, content: bytes) -> web.Response:
        asked, transcript = read_request(content, session.template_kwargs), session.transcript
        session.was_cut = False
        try:
            if asked.options["tools"]:
                self._chat.require_calls()
            context = transcript.context_for(asked.messages, asked.options)
        except (BadRow, InputError) as problem:
            raise Refused(f"the messages cannot be rendered: {problem}") from None
        if not transcript.has_turns_left or transcript.room_after(context) < 1:
            session.was_refused = transcript.truncated = True
            limit = "`max_tokens`" if transcript.has_turns_left else "`max_turns`"
            message = f"{LIMIT_REACHED}: it has reached its environment's {limit}"
            raise Refused(message, "context_length_exceeded")
        task = asyncio.current_task()
        assert task is not None
        session.waiting.add(task)
        try:
            turn = await transcript.take_turn(context, asked.max_tokens, asked.stop, asked.calls)
        finally:
            session.answered = time.monotonic()
            session.waiting.discard(task)
        session.was_cut = turn.is_cut and turn.tokens != asked.max_tokens
        completion = completion_of(asked.model or _MODEL, turn, len(context.tokens))
        if not asked.stream:
            return web.json_response(completion)
        events = [*map(json.dumps, as_chunks(completion, asked.stream_usage)), "[DONE]"]
        return web.Response(text="".join(f"data: {it}\n\n" for it in events), content_type="text/event-stream")
