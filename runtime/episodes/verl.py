"""verl's tools and interactions, called as verl calls them."""

import uuid
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from distrl.compiler.plan.roles import Symbol
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.records import lookup
from distrl.runtime.episodes.calling import named
from distrl.runtime.episodes.tools import Rewarded, ToolCall
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import call_symbol

_CONFIG_PATH = "tool_config_path"


class VerlTool:
    """Its `config` is the environment's `args`, over its entry in the file that `tool_config_path` names."""

    def __init__(self, symbol: Symbol, args: Record) -> None:
        entry = _entry(symbol, args[_CONFIG_PATH]) if _CONFIG_PATH in args else {}
        schema = entry.get("tool_schema")
        if schema:  # verl is no dependency of ours: the tool's own file has imported it
            schema = import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
        config = (entry.get("config") or {}) | {name: it for name, it in args.items() if name != _CONFIG_PATH}
        try:
            self._tool = call_symbol(symbol, config=config, tool_schema=schema)
        except InputError as error:
            advice = f'\nIf its schema is in a file of verl\'s, name that: `args {{ {_CONFIG_PATH} = "tools.yaml" }}`'
            raise InputError(f"{error}{'' if schema else advice}") from None
        self.schema: Record = self._tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        return partial(self._call, call)

    async def _call(self, call: ToolCall) -> Rewarded:
        own = (lookup(call.record, "extra_info.tools_kwargs") or {}).get(self.schema["function"]["name"]) or {}
        created = await self._tool.create(create_kwargs=own.get("create_kwargs") or {})
        instance = created[0] if isinstance(created, tuple) else created
        try:
            response, reward, _ = await self._tool.execute(instance, call.arguments)
        finally:
            await self._tool.release(instance)
        return Rewarded(getattr(response, "text", response) or "", reward or 0.0)


class Interaction:
    """One episode with a class that has verl's `generate_response`."""

    def __init__(self, kind: Any, args: Record, conversation: Callable[[], Messages]) -> None:
        self._inner, self._conversation, self._id = kind(dict(args)), conversation, uuid.uuid4().hex

    async def reset(self, extra_info: Record | None = None) -> None:
        self._kwargs = (extra_info or {}).get("interaction_kwargs") or {}
        await self._inner.start_interaction(self._id, **self._kwargs)

    async def step(self, reply: str) -> tuple[str, float, bool]:
        done, text, reward, _ = await self._inner.generate_response(self._id, self._conversation(), **self._kwargs)
        return text, reward or 0.0, done

    async def close(self) -> None:
        finalize = self._inner.finalize_interaction
        await finalize(**named(finalize, {"instance_id": self._id}))


def _entry(symbol: Symbol, name: str) -> Record:
    path = Path(symbol.file).parent / name
    try:
        entries = yaml.safe_load(path.read_bytes())["tools"]
        return dict(next(it for it in entries if it["class_name"].rpartition(".")[2] == symbol.name))
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read `{_CONFIG_PATH}`: {error}") from None
    except (LookupError, TypeError, StopIteration):
        raise InputError(f"{path} has no item in `tools` whose `class_name` ends in `{symbol.name}`") from None
