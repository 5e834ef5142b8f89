"""Writes tools, calls and results into the messages' text, for a chat template that has no place for them."""

import json
from dataclasses import dataclass
from itertools import groupby

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages

_HOW = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class Writes:
    """What a template writes by itself."""

    tools: bool
    calls: bool
    results: bool
    system: bool


def with_tool_text(messages: Messages, tools: list[Record] | None, writes: Writes) -> Messages:
    if not writes.calls:
        messages = [_with_calls(it) if it.get("tool_calls") else it for it in messages]
    if not writes.results:
        runs = groupby(messages, lambda it: it["role"] == "tool")
        messages = [it for are_results, run in runs for it in ([_results(list(run))] if are_results else run)]
    if not tools or writes.tools or not messages:
        return messages
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    listing = "\n".join(["You can call these tools:", *schemas, *[_HOW] * (not writes.calls)])
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *rest]
    if writes.system:
        return [{"role": "system", "content": listing}, *messages]
    return [first | {"content": f"{listing}\n\n{first['content']}"}, *rest]


def _with_calls(message: Record) -> Record:
    def written(function: Record) -> str:
        arguments = function["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        name = json.dumps(function["name"], ensure_ascii=False)
        return f'<tool_call>{{"name": {name}, "arguments": {text}}}</tool_call>'

    parts = [message["content"], *(written(call["function"]) for call in message["tool_calls"])]
    return {key: it for key, it in message.items() if key != "tool_calls"} | {"content": "\n".join(filter(None, parts))}


def _results(messages: Messages) -> Record:
    return {"role": "user", "content": "\n".join(f"<tool_response>{it['content']}</tool_response>" for it in messages)}
