"""A chat template, and what it does, as learnt from rendering a few made-up conversations."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.records import BadRow, Messages

_QUESTION = {"role": "user", "content": "the-question"}
_REPLY = {"role": "assistant", "content": "the-reply"}
_ARGUMENTS = {"the_key": "the-value"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one


class ChatTemplate:
    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer = tokenizer
        self.name = f"the chat template of {name}"
        self.source = str(tokenizer.chat_template)  # of all of them, if it has several

    def render(self, messages: Messages, record: Record, **options: Any) -> str:
        """A conversation as text, with the record's `tools` and `chat_template_kwargs` if it has them."""
        try:
            tools = record.get("tools") or None
            tools = json.loads(tools) if isinstance(tools, str) else tools
            options = (record.get("chat_template_kwargs") or {}) | options
            return self._apply([self._adapted(message) for message in messages], tools=tools, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"{self.name} refuses it: {error}") from None

    def turn_ends(self, special: Iterable[str], added: Iterable[str]) -> dict[str, str]:
        """The tokens that end an assistant's turn, each with the text that stands between it and a reply."""
        call = self._call_probe(*self._call_form)
        tails = [
            self._probe([_QUESTION, _REPLY]).partition(_REPLY["content"])[2],
            self._probe([_QUESTION, _REPLY] * 2).partition(_REPLY["content"])[2].partition(_QUESTION["content"])[0],
        ]
        patterns = [any_of(special), any_of(added)]
        found = [next((match for each in patterns if (match := each.search(tail))), None) for tail in tails]
        ends = {match[0]: match.string[: match.start()] for match in found if match}
        # A turn that calls a tool may have an end of its own, which is the last thing in it.
        closing = list(patterns[0].finditer(call.partition("the-value")[2]))
        if closing and found[0] and not any(match[0] in ends for match in closing):
            ends[closing[-1][0]] = ""
        # Where the last turn has one end, another may close only a part of a turn, such as its reasoning.
        if found[0] and found[1] and found[0][0] != found[1][0]:
            thought = self._probe([_QUESTION, _REPLY | dict.fromkeys(_REASONING_KEYS, "the-thought")])
            if found[1][0] in thought.partition("the-thought")[2].partition(_REPLY["content"])[0]:
                del ends[found[1][0]]
        return ends

    def framing(self, turns: int = 1) -> str:
        """What is written for questions and the replies between them."""
        return self._probe([_QUESTION, *[_REPLY, _QUESTION] * (turns - 1)])

    def _adapted(self, message: Record) -> Record:
        if message["role"] == "developer" and "developer" not in self.source:
            message = message | {"role": "system"}
        if "reasoning_content" in message:
            message = message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"])
        if "tool_calls" in message:
            message = message | {"tool_calls": [_shaped(call, *self._call_form) for call in message["tool_calls"]]}
        return message

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether it wants a call's name under `function`, and whether it wants the arguments as JSON text."""
        for form in ((True, False), (True, True), (False, False), (False, True)):
            text = self._call_probe(*form)
            if "the_tool" in text and "the-value" in text and repr(_ARGUMENTS) not in text:
                return form
        return True, False

    def _call_probe(self, nested: bool, as_text: bool) -> str:
        call = {"id": "call00001", "type": "function", "function": {"name": "the_tool", "arguments": _ARGUMENTS}}
        turn = {"role": "assistant", "content": "", "tool_calls": [_shaped(call, nested, as_text)]}
        # Some write calls only when there are tools.
        tool = {"name": "a", "description": "b", "parameters": {"type": "object", "properties": {}, "required": []}}
        return self._probe([_QUESTION, turn], tools=[{"type": "function", "function": tool}])

    def _probe(self, messages: Messages, **options: Any) -> str:
        with suppress(Exception):
            return self._apply(messages, **options)
        return ""

    def _apply(self, messages: Messages, **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _shaped(call: Record, nested: bool, as_text: bool) -> Record:
    if "function" not in call:
        return call
    function = call["function"]
    if as_text and not isinstance(function["arguments"], str):
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    others = {key: value for key, value in call.items() if key != "function"}
    return call | {"function": function} if nested else others | function
