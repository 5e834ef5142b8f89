"""An environment's tools and class, loaded, and what the results of that class's methods mean."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from distrl.compiler.plan.conventions import NOT_TOOLS, STEPS
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages, is_message, read_message
from distrl.runtime.data.values import BadRow
from distrl.runtime.episodes.calling import CallFailure, named
from distrl.runtime.episodes.tools import FunctionTool, Tool, text_of
from distrl.runtime.episodes.verl import Interaction, VerlTool
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import load_symbol

_START_SECONDS = 120.0  # an MCP server's command may install it first
_LARGEST_FP32 = 3.4e38
_LONGEST_ATTRIBUTE = 1000


class Environment:
    def __init__(self, role: EnvironmentRole) -> None:
        self.role, self.tools = role, dict[str, Tool]()
        for symbol in role.tools:
            tool = load_symbol(symbol)
            self._add(
                VerlTool(symbol, role.args) if inspect.isclass(tool) else FunctionTool(symbol.name, tool, role.args)
            )
        self._kind = kind = role.environment_class and load_symbol(role.environment_class)
        methods = inspect.getmembers(kind, inspect.isfunction) if kind else []
        # What its constructor opens must belong to the loop or the thread on which its turns are answered.
        answering = [it for name, it in methods if name in STEPS] or [
            it for name, it in methods if name not in NOT_TOOLS
        ]
        self.is_async = any(map(inspect.iscoroutinefunction, answering))
        for name, method in methods if not any(hasattr(kind, it) for it in STEPS) else ():
            if not name.startswith("_") and name not in NOT_TOOLS:
                is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
                self._add(FunctionTool(name, method, role.args, is_method=not is_static))

    async def connect(self) -> None:
        for target in self.role.mcp:
            from distrl.runtime.episodes.mcp_servers import McpServer

            for tool in await McpServer(target, self.role.folder).tools(max(self.role.timeout, _START_SECONDS)):
                self._add(tool)

    def constructor(self, conversation: Callable[[], Messages]) -> Callable[[], Any] | None:
        kind, args = self._kind, self.role.args
        if hasattr(kind, "generate_response") and not hasattr(kind, "step"):
            return partial(Interaction, kind, args, conversation)
        return partial(kind, **named(kind, args, args)) if kind else None

    def _add(self, tool: Tool) -> None:
        name = tool.schema["function"]["name"]
        if self.tools.setdefault(name, tool) is not tool:
            raise InputError(f"it has two tools named `{name}`")


def opened(prompt: Messages, given: Any) -> Messages:
    """The first messages, with what `reset` returned."""
    if given is None:
        return prompt
    if isinstance(given, tuple):
        raise CallFailure("`reset` returned a tuple", "Return the observation alone, as text or messages")
    if not _are_messages(given):
        last = max((place for place, it in enumerate(prompt) if it["role"] == "user"), default=None)
        text = observed("reset", given)[0]["content"]
        if last is None:
            return [*prompt, {"role": "user", "content": text}]
        return [*prompt[:last], prompt[last] | {"content": prompt[last]["content"] + text}, *prompt[last + 1 :]]
    messages = observed("reset", given)
    return messages if messages[0]["role"] == "system" or messages[: len(prompt)] == prompt else prompt + messages


def observed(method: str, given: Any) -> Messages:
    """Messages stay as they are, and anything else is the user's next one."""
    if given is None:
        return []
    has_parts = isinstance(given, list) and given and all(isinstance(it, dict) and "type" in it for it in given)
    items = given if _are_messages(given) else [given] if is_message(given) else None
    try:
        items = items or [{"role": "user", "content": given if has_parts else text_of(given)}]
        return [read_message(item, f"message {number}") for number, item in enumerate(items, 1)]
    except BadRow as problem:
        raise CallFailure(f"`{method}` returned what is no message", str(problem)) from None


def stepped(given: Any) -> tuple[Messages, float, bool]:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise CallFailure("`step` did not return (observation, reward, done)", f"It returned {given!r:.200}")
    return observed("step", given[0]), reward_in("step", given[1]) or 0.0, bool(given[2])


def reward_in(function: str, given: Any) -> float | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(given, str) and math.isfinite(reward := float(given)) and abs(reward) < _LARGEST_FP32:
            return reward
    raise CallFailure(f"`{function}` returned a reward that is no finite number", f"It is {given!r:.200}")


def attributes_of(instance: Any) -> Record:
    """TRL's reward functions read these from their `environments`."""
    public = {name: it for name, it in getattr(instance, "__dict__", {}).items() if not name.startswith("_")}
    plain = {name: it for name, it in public.items() if type(it) in (bool, int, float, str, type(None))}
    return {name: it[:_LONGEST_ATTRIBUTE] if isinstance(it, str) else it for name, it in plain.items()}


def _are_messages(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(map(is_message, given))
