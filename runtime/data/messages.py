"""Puts messages, as OpenAI, ShareGPT and others save them, into the one form that chat templates read."""

import json
import re
from difflib import get_close_matches
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.values import BadRow, as_switch, as_text, is_missing, parsed

Messages = list[Record]
Content = str | Messages

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")  # OpenAI's, axolotl's two, ms-swift's, verl's
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("id", "call_id", "index", "type", "function", "name")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join([*ROLES, *_ALIASES])})["']""", re.IGNORECASE)


def printed_messages(text: str, place: str) -> list[Any] | None:
    """The messages that were saved as this text, as a data frame writes them into a CSV cell."""
    if not (_LIST_OF_OBJECTS.match(text) and _ROLE.search(text)):
        return None
    if isinstance(items := parsed(text), list):
        return items if any(is_message(item) for item in items) else None
    if isinstance(parsed(text[: text.rfind("}]") + 2]), list):  # a text that only begins by quoting some
        return None
    raise BadRow(f"{place} begins as a list of messages, but is neither JSON nor a Python literal. Was it cut off?")


def is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return {"from", "value"} <= item.keys() or (
        "role" in item and not item.keys().isdisjoint(("content", "tool_calls"))
    )


def read_message(item: Any, place: str) -> Record:
    if type(item) is dict and len(item) == 2 and item.get("role") in ROLES and type(item.get("content")) is str:
        # Nearly all are so, and need none of the work below.
        if not item["content"].isascii():
            as_text(item["content"], f"the content of {place}")
        return item.copy()
    # Parquet gives every message the keys of all the others, as nulls, which templates would take for values.
    message = {key: value for key, value in item.items() if not is_missing(value)} if isinstance(item, dict) else {}
    for ours, theirs in (("role", "from"), ("content", "value"), ("content", "refusal")):
        if message.get(ours, "") == "" and theirs in message:
            message[ours] = message.pop(theirs)
    said = ("content", "tool_calls", "function_call", *REASONING_KEYS)
    if not isinstance(message.get("role"), str) or message.keys().isdisjoint(said):
        raise BadRow(f"{place} needs `role` and `content`")
    typed = message["role"].strip().lower()
    message["role"] = typed if typed in ROLES else _ALIASES.get(typed, message["role"])
    if message["role"] not in ROLES and get_close_matches(typed, ["assistant"], cutoff=0.8):
        raise BadRow(f"the role of {place} is not quite `assistant`, so it would not be trained")

    calls = _listed(message.pop("tool_calls", [])) + _listed(message.pop("function_call", []))
    if typed in ("function_call", "tool_call") and not calls:
        calls = _listed(message.pop("content", ""))
    if calls:
        message["tool_calls"] = [_call(call, f"tool call {at} of {place}") for at, call in enumerate(calls, 1)]

    thoughts = [as_text(message.pop(key), f"`{key}` of {place}") for key in REASONING_KEYS if key in message]
    content = message.get("content", "")
    if message["role"] == "tool" and not isinstance(content, str) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        content, thought = _joined(content, place)
        thoughts.append(thought)
    message["content"] = as_text(content, f"the content of {place}")
    if reasoning := "\n".join(dict.fromkeys(filter(None, thoughts))):
        message["reasoning_content"] = reasoning

    weights = [as_switch(message.pop(key), f"`{key}` of {place}") for key in _WEIGHT_KEYS if key in message]
    return message if all(weights) else message | {"weight": 0}


def read_tools(value: Any, place: str, wrap: bool) -> list[Record]:
    """`wrap` is for formats that list bare functions, where templates expect each under `function`."""
    tools = _listed(value)
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"{place} must be a list of JSON schemas")
    return [{"type": "function", "function": tool} if wrap and "function" not in tool else tool for tool in tools]


def _listed(value: Any) -> list[Any]:
    value = parsed(value)
    return value if isinstance(value, list) else [value] if value else []


def _call(call: Any, place: str) -> Record:
    call = parsed(call)
    if isinstance(call, dict) and "function" not in call:
        own = {key: value for key, value in call.items() if key in ("id", "type")}
        call = {**own, "function": {key: call[key] for key in call if key not in own}}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f'{place} must be JSON such as {{"name": "...", "arguments": {{...}}}}')
    function = dict(function)
    arguments: Any = next(filter(None, [function.pop(key, None) for key in _ARGUMENT_KEYS]), {})
    if not arguments:
        others = [key for key, value in (call | function).items() if value and key not in _CALL_KEYS]
        if others:
            raise BadRow(f"{place} has `{others[0]}`, and no `arguments` beside its `name`")
    if isinstance(found := parsed(parsed(arguments)), dict):  # some logs have encoded it twice
        arguments = found
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _has_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _joined(parts: list[Any], place: str) -> tuple[str, str]:
    """The text of a content's parts, and their reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    for index, part in enumerate(parts, 1):
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise BadRow(f"part {index} of {place} is not text, and the model reads text alone")
        value = next((part[key] for key in ("text", kind, "content", "value") if part.get(key) is not None), None)
        (texts if kind in _TEXT_PARTS else thoughts).append(as_text(value, f"part {index} of {place}"))
    return "".join(texts), "".join(thoughts)
