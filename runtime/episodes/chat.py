"""Turns messages into a context's tokens and sampled tokens into a message, with the model's own chat template."""

import json
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import REASONING_KEYS, Messages
from distrl.runtime.data.template import any_of
from distrl.runtime.data.tokenizer import Tokenizer, as_text
from distrl.runtime.data.values import BadRow, common_length
from distrl.runtime.episodes.parsing import CALL_SYNTAXES, CallSyntax, reasoning_tags, response_template
from distrl.runtime.errors import InputError

_MARK = f"m{secrets.token_hex(12)}m"  # no tool can know it
_OF_PROMPTS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # instructions name these, and mean the tokens
_TAIL = 16  # tokens, in which a template may have opened the reasoning
_QUESTION = {"role": "user", "content": "the-question"}
_REPLY = {"role": "assistant", "content": "the-reply"}
_FUNCTION = {"name": "the_tool", "arguments": {"key": "the-value"}}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "the_tool", "tool_call_id": "call00001", "content": "the-result"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]}
_WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "the_tool", "description": "b", "parameters": _SCHEMA}}]
}


@dataclass(frozen=True)
class Parsed:
    message: Record
    malformed: str | None = None  # why its tool call cannot be read


class ChatFormat:
    """`options` has a conversation's `tools` and `chat_template_kwargs`, as a data row does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.template is None:
            raise InputError(
                f"episodes are chats, but the tokenizer of {tokenizer.name} has no chat template. "
                "Set the model's `tokenizer` to one that has"
            )
        self.tokenizer, self._template = tokenizer, tokenizer.template
        self._in_results = any_of(tokenizer.control_texts)
        self._in_others = any_of({*tokenizer.control_texts} - {*_OF_PROMPTS})
        self._tags = reasoning_tags(self._template.source)
        self._takes_both = True  # reasoning and text beside a call
        both = _CALLING | {"content": "a", "reasoning_content": "b"}
        self._takes_both = bool(self._try([_QUESTION, both, _RESULT], _WITH_TOOLS))
        self._parser, self._syntax = self._find_parser()
        self._bridges = {
            False: self._has_bridge(_REPLY, _QUESTION | {"content": "the-result"}, {}),
            True: self._has_bridge(_CALLING, _RESULT, _WITH_TOOLS),
        }
        # Some templates write a result only after a call, and a malformed one is none.
        self.error_role = "tool" if "the-result" in self._try([_QUESTION, _REPLY, _RESULT], _WITH_TOOLS) else "user"

    def require_calls(self) -> None:
        if self._parser is None:
            raise InputError(
                f"no parser reads the tool calls that {self._template.name} writes. Set the model's `tokenizer` to a "
                "copy whose tokenizer_config.json has a `response_template`, as transformers documents it"
            )

    def encode(self, messages: Messages, options: Record) -> list[int]:
        """The whole context for the next turn."""
        return self.tokenizer.encode(self._render(messages, options), templated=True)

    def bridge(self, messages: Messages, turns: Collection[int], last_token: int, options: Record) -> list[int] | None:
        """The tokens from the last sampled turn's end to the next turn, or None if its segment cannot go on.

        `turns` has the places of the segment's sampled messages. It cannot go on where the template would drop their
        reasoning, or end the turn otherwise than the model did.
        """
        if not self._bridges["tool_calls" in messages[max(turns)]]:
            return None
        if (text := self._after_turn(messages, turns, options)) is None:
            return None
        tokens = self.tokenizer.encode(text, templated=True)
        if last_token not in self.tokenizer.end_tokens:  # a stop text ended the turn
            return tokens
        return tokens[1:] if tokens[0] == last_token else None

    def parse(self, context: list[int], tokens: list[int], tools: list[Record] | None) -> Parsed:
        """Without `tools`, what looks like a call is text."""
        try:
            message = self._read(context, tokens, self._parser if tools else None, tools)
            if tools and self._syntax and self._syntax.opening in message["content"]:
                raise ValueError("it does not have the form of a call")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            cause = error.__cause__ or str(error).partition("\n")[0]
            return Parsed(self._read(context, tokens, None, None), f"the tool call cannot be read: {cause}")
        return Parsed(message)

    def _read(self, context: list[int], tokens: list[int], parser: Record | None, tools: list[Record] | None) -> Record:
        if parser is None or parser is not self.tokenizer.response_template:
            tokens = tokens[:-1] if tokens[-1] in self.tokenizer.end_tokens else tokens
            tail = self.tokenizer.decode(context[-_TAIL:], special=True).rstrip()
            opening = self._tags[0] if self._tags and tail.endswith(self._tags[0]) else ""
            context = self.tokenizer.encode(opening, templated=True) if opening else []
        found = self.tokenizer.parse(tokens, parser or response_template(self._tags, None), context, tools)
        message = {"role": "assistant", "content": str(found.get("content") or "").strip()}
        if reasoning := next((found[key].strip() for key in REASONING_KEYS if found.get(key)), None):
            message["reasoning_content"] = reasoning
        calls = [it for each in found.get("tool_calls") or () for it in (each if isinstance(each, list) else [each])]
        return message | {"tool_calls": [_checked(call) for call in calls]} if calls else message

    def _after_turn(self, messages: Messages, turns: Collection[int], options: Record) -> str | None:
        """A mark stands for the turn's last value. The text is from the first end token behind it."""
        marked, thoughts = list(messages), [at for at in turns if messages[at].get("reasoning_content")]
        for at in thoughts:
            marked[at] = marked[at] | {"reasoning_content": f"t{_MARK[1:-1]}t{at}t"}
        turn = marked[max(turns)]
        if calls := turn.get("tool_calls"):
            functions = [call | {"function": call["function"] | {"arguments": {"key": _MARK}}} for call in calls]
            marked[max(turns)] = turn | {"content": "", "tool_calls": functions}
        else:
            marked[max(turns)] = turn | {"content": _MARK}
        before, found, after = self._try(marked, options).rpartition(_MARK)
        end = self.tokenizer.end.search(after)
        if not found or not end or any(marked[at]["reasoning_content"] not in before for at in thoughts):
            return None
        return after[end.start() :]

    def _has_bridge(self, turn: Record, answer: Record, options: Record) -> bool:
        """Not where no token ends a turn, or where later messages change how the first ones are written."""
        messages = [_QUESTION, turn, answer]
        first, whole, text = (
            self._try([_QUESTION], options),
            self._try(messages, options),
            self._after_turn(messages, [1], options),
        )
        is_stable = "the-question" in first[: common_length(first, whole)]
        return bool(text and is_stable and whole.endswith(text) and text.count("the-result") == 1)

    def _find_parser(self) -> tuple[Record | None, CallSyntax | None]:
        """The tokenizer's own, or else the first of ours that reads back a call which the template wrote."""
        if self._template.writes.calls and (own := self.tokenizer.response_template):
            return own, None
        first, whole = self._try([_QUESTION], _WITH_TOOLS), self._try([_QUESTION, _CALLING, _RESULT], _WITH_TOOLS)
        turn = whole[common_length(first, whole) :] if whole.startswith(first) else whole.partition("the-question")[2]
        before, found, after = turn.partition("the-value")
        written = self.tokenizer.encode(before + found + self.tokenizer.end.split(after)[0], templated=True)
        for syntax in CALL_SYNTAXES if found else ():
            with suppress(ValueError, LookupError, TypeError):
                parser = response_template(self._tags, syntax)
                calls = self._read([], written, parser, _WITH_TOOLS["tools"]).get("tool_calls", ())
                if [call["function"] for call in calls] == [_FUNCTION]:
                    return parser, syntax
        return None, None

    def _try(self, messages: Messages, options: Record) -> str:
        with suppress(BadRow):
            return self._render(messages, options)
        return ""

    def _render(self, messages: Messages, options: Record) -> str:
        """No message can hold a token that opens or closes a turn, so none can forge one."""
        messages = messages if self._takes_both else [*map(_without_preamble, messages)]
        safe = [as_text(it, self._in_results if it["role"] == "tool" else self._in_others) for it in messages]
        options = options | {"tools": as_text(options.get("tools"), self._in_others)}
        return self._template.render(safe, options, add_generation_prompt=True)


def _without_preamble(message: Record) -> Record:
    if not message.get("tool_calls") or not message.get("reasoning_content") or not message["content"]:
        return message
    return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n{message['content']}"}


def _checked(call: Record) -> Record:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it has no `name`")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if not isinstance(arguments, dict):
        raise ValueError("its `arguments` are no JSON object")
    json.dumps(function, ensure_ascii=False).encode()  # JSON can spell half a character, which no tokenizer takes
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
