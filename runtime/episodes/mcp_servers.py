"""The tools of an MCP server. A process has one connection to it, and opens another when that is lost."""

import asyncio
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from distrl.compiler.plan.roles import is_url
from distrl.runtime.data.files import Record
from distrl.runtime.episodes.calling import CallFailure
from distrl.runtime.episodes.tools import ToolCall, schema_of, text_of
from distrl.runtime.errors import InputError

try:
    from mcp import Client, ConnectionClosedError, MCPError, StdioServerParameters
except ImportError:
    raise InputError('`mcp` needs the official client: pip install ".[mcp]" in a clone of distrl') from None


class McpServer:
    def __init__(self, target: str, folder: str | None) -> None:
        self._target, self._folder = target, folder
        self._connected: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task[None] | None = None

    async def tools(self, timeout: float) -> list["McpTool"]:
        found, cursor = list[Any](), None
        try:
            async with asyncio.timeout(timeout):
                while not found or cursor:
                    page = await (await self._client()).list_tools(cursor=cursor)
                    found, cursor = [*found, page.tools], page.next_cursor
        except Exception as error:
            cause = f"it did not answer within {timeout:g} s" if isinstance(error, TimeoutError) else _cause(error)
            raise InputError(f"the MCP server `{self._target}` gave no tools: {cause}") from None
        listed = (it for page in found for it in page)
        return [McpTool(self, schema_of(it.name, it.description or it.name, it.input_schema)) for it in listed]

    async def call(self, name: str, arguments: Record) -> str:
        client, holder = await self._client(), self._holder
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if holder and (isinstance(error, ConnectionClosedError) or not isinstance(error, MCPError)):
                holder.cancel()
            raise
        text = "\n".join(map(_text_of, result.content)) or text_of(result.structured_content or "")
        if result.is_error:
            raise CallFailure(f"`{name}` failed on its MCP server", text, text)
        return text

    async def _client(self) -> Client:
        if self._connected is None or self._holder is None or self._holder.done() or self._holder.cancelling():
            self._connected = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._connected))
        return await asyncio.shield(self._connected)

    async def _hold(self, connected: asyncio.Future[Client]) -> None:
        """A client must be left by the task that entered it."""
        try:
            async with Client(self._target if is_url(self._target) else self._command()) as client:
                connected.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not connected.done():
                connected.set_exception(ConnectionError(_cause(error)))

    def _command(self) -> StdioServerParameters:
        program, *arguments = shlex.split(self._target)
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])  # `python` is the run's own
        return StdioServerParameters(
            command=program, args=arguments, env={**os.environ, "PATH": path}, cwd=self._folder
        )


@dataclass
class McpTool:
    server: McpServer
    schema: Record

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        return partial(self.server.call, self.schema["function"]["name"], call.arguments)


def _text_of(part: Any) -> str:
    """The model reads text alone, so of an image it learns only that there was one."""
    own = getattr(part, "resource", part)
    return str(getattr(own, "text", getattr(own, "uri", f"[{part.type}]")))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
