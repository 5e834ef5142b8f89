"""A chat template, and what it does, as learnt from rendering a few made-up conversations."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import product, starmap
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import REASONING_KEYS, Messages
from distrl.runtime.data.tool_text import Writes, with_tool_text
from distrl.runtime.data.values import BadRow, common_length, with_texts

# Put inside a special token's text, it keeps that text plain. Its own tokens are left out. Unicode never assigns it.
BREAK = "\ufdd0"
_ESCAPED_BREAK = json.dumps(BREAK)[1:-1]
_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_QUESTION = {"role": "user", "content": "the-question"}
_REPLY = {"role": "assistant", "content": "the-reply"}
_ARGUMENTS = {"the_key": "the-value"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "the_tool", "arguments": _ARGUMENTS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "a", "description": "the-purpose", "parameters": _NO_PARAMETERS}}]


@dataclass(frozen=True)
class _CallForm:
    """How a template wants tool calls, where it differs from what transformers recommends."""

    flat: bool  # the name and the arguments are not under `function`
    text_arguments: bool

    def of(self, message: Record) -> Record:
        return message | {"tool_calls": [self._call(call) for call in message["tool_calls"]]}

    def _call(self, call: Record) -> Record:
        function = call["function"]
        if self.text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        others = {key: value for key, value in call.items() if key != "function"}
        return others | (function if self.flat else {"function": function})


class ChatTemplate:
    def __init__(self, tokenizer: Any, name: str, clock: str | None = None, variables: Record | None = None) -> None:
        self._tokenizer, self._variables = tokenizer, variables or {}
        self._now = datetime.fromisoformat(clock) if clock else datetime.now()
        self.name = name
        self.source = str(tokenizer.chat_template)  # of all of them, if it has several
        # It takes a text apart at these, such as its own tags for reasoning, and need not write them again.
        self.separators = any_of(re.findall(r"""\.split\(["']([^"']+)["']\)""", self.source))

    @property
    def identity(self) -> str:
        """All that decides what it writes."""
        return f"{self.source}{self._variables}{[self._now.strftime(it[2]) for it in _NOW.finditer(self.source)]}"

    def render(self, messages: Messages, record: Record, **options: Any) -> str:
        """A conversation as text, with the record's `tools` and `chat_template_kwargs` if it has them."""
        try:
            options = {"tools": record.get("tools") or None} | (record.get("chat_template_kwargs") or {}) | options
            if options["tools"] or any(it["role"] == "tool" or "tool_calls" in it for it in messages):
                messages = with_tool_text(messages, options["tools"], self.writes)
            text = self._apply([*map(self._adapted, messages)], **options)
            if _ESCAPED_BREAK not in text:
                return text
            # Either `tojson` has escaped a break, or the row itself says so. Only the first changes with the break.
            other = self._apply([*map(self._adapted, _other_breaks(messages))], **_other_breaks(options))
            return re.sub(
                re.escape(_ESCAPED_BREAK), lambda it: it[0] if it[0] == other[slice(*it.span())] else BREAK, text
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"{self.name} refuses it: {error}") from None

    def turn_ends(self, known: Iterable[str], special: Iterable[str], added: Iterable[str]) -> dict[str, str]:
        """The tokens that end an assistant's turn, each with the text that stands between it and a reply.

        They are looked for among the model's `known` end tokens, then its special ones, then all that were added.
        """
        reply, specials, others = _REPLY["content"], any_of(special), any_of(added)
        last = self._probe([_QUESTION, _REPLY]).partition(reply)[2]
        earlier = self._probe([_QUESTION, _REPLY] * 2).partition(reply)[2].partition(_QUESTION["content"])[0]
        always = any_of(known).search(last[: common_length(last, earlier)])
        found = [always] if always else [specials.search(tail) or others.search(tail) for tail in (last, earlier)]
        # Where the last turn has one end, another may close only a part of a turn, such as its reasoning.
        thought = self._probe([_QUESTION, _REPLY | dict.fromkeys(REASONING_KEYS, "the-thought")])
        within = thought.partition("the-thought")[2].partition(reply)[0]
        ends = {it[0]: it.string[: it.start()] for it in found if it and (it is found[0] or it[0] not in within)}
        # A turn that calls a tool may have an end of its own, which is the last thing in it.
        closing = specials.findall(self._call_probe(self._call_form).partition("the-value")[2])
        if closing and found[0] and ends.keys().isdisjoint(closing):
            ends[closing[-1]] = ""
        return ends

    @cached_property
    def writes(self) -> Writes:
        form, result = self._call_form, {"role": "tool", "name": "the_tool", "tool_call_id": "call00001"}
        calls = "the_tool" in self._call_probe(form)
        turn = form.of(_CALLING) if calls else _REPLY
        return Writes(
            tools="the-purpose" in self._probe([_QUESTION], tools=_TOOLS),
            calls=calls,
            results="the-result" in self._probe([_QUESTION, turn, result | {"content": "the-result"}], tools=_TOOLS),
            system="the-rules" in self._probe([{"role": "system", "content": "the-rules"}, _QUESTION]),
        )

    def framing(self, turns: int = 1) -> str:
        """What is written for questions and the replies between them."""
        return self._probe([_QUESTION, *[_REPLY, _QUESTION] * (turns - 1)])

    def _adapted(self, message: Record) -> Record:
        if message["role"] == "developer" and "developer" not in self.source:
            message = message | {"role": "system"}
        if "reasoning_content" in message:  # each template reads one of these
            message = message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        return self._call_form.of(message) if "tool_calls" in message else message

    @cached_property
    def _call_form(self) -> _CallForm:
        def written(form: _CallForm) -> tuple[bool, bool]:
            text = self._call_probe(form)
            return "the_tool" in text, "the-value" in text and repr(_ARGUMENTS) not in text

        return max(starmap(_CallForm, product((False, True), repeat=2)), key=written)

    def _call_probe(self, form: _CallForm) -> str:
        return self._probe([_QUESTION, form.of(_CALLING)], tools=_TOOLS)  # some write calls only when there are tools

    def _probe(self, messages: Messages, **options: Any) -> str:
        with suppress(Exception):
            return self._apply(messages, **options)
        return ""

    def _apply(self, messages: Messages, **options: Any) -> str:
        options = self._variables | options
        if "strftime_now" in self.source:  # transformers passes a template no function, so the time is written in
            source = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
            options["chat_template"] = _NOW.sub(lambda call: json.dumps(self._now.strftime(call[2])), source)
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _other_breaks(value: Any) -> Any:
    return with_texts(value, lambda text: text.replace(BREAK, chr(ord(BREAK) + 1)))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
