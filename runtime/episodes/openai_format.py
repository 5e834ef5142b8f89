"""Reads a chat completion's request, and writes its answer. The generator's role sets the sampling."""

import json
import time
import uuid
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages, read_message
from distrl.runtime.data.values import BadRow
from distrl.runtime.episodes.transcript import SampledTurn

_FORCED = "the sampler cannot be held to a format, since the policy would be trained on tokens that it did not choose"


class Refused(Exception):
    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        self.message, self.code, self.status = message, code, status


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: dict[str, Any]


class _Body(BaseModel):
    model: str | None = None
    messages: list[dict[str, Any]]
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    functions: Any = None
    response_format: dict[str, Any] | None = None
    n: int | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Asked:
    model: str | None
    messages: Messages
    options: Record
    calls: bool
    max_tokens: int | None
    stop: tuple[str, ...]
    stream: bool
    stream_usage: bool


def read_request(content: bytes, template_kwargs: Record) -> Asked:
    try:
        body = _Body.model_validate_json(content)
        filled = (it | {"content": it.get("content") or ""} for it in body.messages)
        messages = [read_message(it, f"message {number}") for number, it in enumerate(filled, 1)]
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"`{'.'.join(map(str, first['loc'])) or 'the body'}` is wrong: {first['msg']}") from None
    except BadRow as problem:
        raise Refused(str(problem)) from None
    if not messages:
        raise Refused("`messages` is empty")
    if body.n not in (None, 1):
        raise Refused("`n` must be 1: the pipeline's own `n` says how many episodes a prompt gets")
    if (body.response_format or {}).get("type", "text") != "text":
        raise Refused(f"`response_format` must be text: {_FORCED}")
    if body.tool_choice not in (None, "auto", "none"):
        raise Refused(f"`tool_choice` must be auto or none: {_FORCED}")
    if body.functions:
        raise Refused("`functions` is not served: give `tools`")
    tools = [it.model_dump() for it in body.tools or ()]
    return Asked(
        model=body.model,
        messages=messages,
        options={"tools": tools or None, "chat_template_kwargs": template_kwargs | (body.chat_template_kwargs or {})},
        calls=body.tool_choice != "none",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ())),
        stream=bool(body.stream),
        stream_usage=bool((body.stream_options or {}).get("include_usage")),
    )


def completion_of(model: str, turn: SampledTurn, prompt_tokens: int) -> Record:
    message = dict(turn.message)
    if calls := message.get("tool_calls"):
        functions = (
            it["function"] | {"arguments": json.dumps(it["function"]["arguments"], ensure_ascii=False)} for it in calls
        )
        message["tool_calls"] = [call | {"function": it} for call, it in zip(calls, functions, strict=True)]
        message["content"] = message["content"] or None
    reason = "length" if turn.is_cut else "tool_calls" if calls else "stop"
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": turn.tokens,
        "total_tokens": prompt_tokens + turn.tokens,
    }
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": usage,
    }


def as_chunks(completion: Record, with_usage: bool) -> list[Record]:
    """The whole turn is one chunk."""
    (choice,) = completion["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    chunk = completion | {"object": "chat.completion.chunk"}
    own = chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}], "usage": None}
    return [own, chunk | {"choices": []}] if with_usage else [own]
