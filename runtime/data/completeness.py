"""Checks that a chat template writes out all that a conversation holds.

Templates trim and escape text, and leave out the reasoning of turns that are only context, on purpose.
None of that is a loss.
"""

import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import ROLES, Messages
from distrl.runtime.data.template import ChatTemplate
from distrl.runtime.data.values import BadRow, is_number

# Templates take these out of a text, and write them again in their own way or act on them.
_DIRECTIVES = re.compile(r"</?think>|/(?:no_?)?think\b|/system_override\b")
_REASONING, _CONTENT = "the reasoning", "the content"
_LAYOUT = dict.fromkeys(map(ord, " \t\r\n\\\"'"))


@dataclass(frozen=True, slots=True)
class Piece:
    what: str  # "the content", for a message that goes on "of message 2"
    text: str
    verbatim: bool = False

    @property
    def reasoning(self) -> bool:
        return self.what == _REASONING


def pieces(message: Record) -> list[Piece]:
    """All that a message says. An empty one has none."""
    content, thoughts = message["content"], [message.get("reasoning_content", "")]
    if message["role"] == "assistant":
        thought, _, content = content.rpartition("</think>")
        thoughts.append(thought)
    found = [Piece(_REASONING, part) for text in thoughts for part in _DIRECTIVES.split(text)]
    found += [Piece(_CONTENT, part) for part in _DIRECTIVES.split(content)]
    for index, call in enumerate(message.get("tool_calls", ()), 1):
        arguments, what = call["function"]["arguments"], f"the `arguments` of tool call {index}"
        found.append(Piece(f"tool call {index}", call["function"]["name"]))
        if isinstance(arguments, str):
            found.append(Piece(what, arguments, verbatim=True))
        else:
            found += [Piece(what, leaf) for leaf in _leaves(arguments)]
    return [piece for piece in found if piece.text.strip()]


def shows(template: ChatTemplate, text: str, piece: Piece) -> bool:
    wanted = piece.text.strip()
    if wanted in text or piece.verbatim:
        return wanted in text
    text, unescaped = _bare(text), _bare(html.unescape(text))

    def spelt(part: str) -> bool:
        spellings = (part, json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part))
        return any(_bare(spelling) in text for spelling in spellings) or _bare(part) in unescaped

    return spelt(wanted) or all(map(spelt, template.separators.split(wanted)))


def shown_until_followed(template: ChatTemplate, messages: Messages, at: int, record: Record, piece: Piece) -> bool:
    """Whether it is an assistant's text that the template drops only from earlier turns, as it does in serving."""
    earlier = messages[at]["role"] == "assistant" and at < len(messages) - 1
    if not earlier or piece.what not in (_REASONING, _CONTENT):
        return False
    return shows(template, template.render(messages[: at + 1], record), piece)


def left_out(template: ChatTemplate, piece: Piece, place: str) -> BadRow:
    if piece.verbatim:
        return BadRow(
            f"{piece.what} of {place} are no JSON object, and {template.name} does not write them as they are"
        )
    return _lost(template, f"{piece.what} of {place}")


def check_context(
    template: ChatTemplate, messages: Messages, places: list[str], record: Record, text: str, tools: bool = True
) -> None:
    """Everything but reasoning must be in `text`, and not only because another message happens to say the same."""
    marks: dict[str, str] = {}

    def mark(value: Any, what: str) -> Any:
        if not isinstance(value, str) or not value.strip():
            return value
        marks[key := f"qz{len(marks)}zq"] = what
        return value + key

    marked, altered = [], []
    for at, (message, place) in enumerate(zip(messages, places, strict=True)):
        role = message["role"]
        if role not in ROLES and role not in text and not re.search(f"[\"']{re.escape(role)}[\"']", template.source):
            raise BadRow(f"{place} has a role that {template.name} does not know. The usual are {', '.join(ROLES)}")
        own = [piece for piece in pieces(message) if not piece.reasoning]
        # An earlier turn may lose its start, which is reasoning in the template's own tags. Its mark must be there.
        for piece in own:
            if not shows(template, text, piece) and not shown_until_followed(template, messages, at, record, piece):
                altered.append(left_out(template, piece, place))
        copy = dict(message)
        if any(piece.what == _CONTENT for piece in own):
            copy["content"] = mark(message["content"], f"the content of {place}")
        for index, call in enumerate(message.get("tool_calls", ())):
            function, what = call["function"], f"tool call {index + 1} of {place}"
            name, arguments = mark(function["name"], what), function["arguments"]
            if isinstance(arguments, dict):
                arguments = {key: mark(value, f"the `arguments` of {what}") for key, value in arguments.items()}
            call = call | {"function": {"name": name, "arguments": arguments}}
            copy["tool_calls"] = [*copy["tool_calls"][:index], call, *copy["tool_calls"][index + 1 :]]
        marked.append(copy)
    if tools and record.get("tools"):
        listed = []
        for index, tool in enumerate(record["tools"], 1):
            schema, what = tool.get("function", tool), f"tool {index} of `tools`"
            if isinstance(schema, dict):
                schema = schema | {key: mark(schema[key], what) for key in ("name", "description") if key in schema}
            listed.append(tool | {"function": schema} if "function" in tool else schema)
        record = record | {"tools": listed}
    found = set(re.findall(r"qz\d+zq", template.render(marked, record).lower()))
    if missing := next((what for key, what in marks.items() if key not in found), None):
        raise _lost(template, missing)
    if altered:
        raise altered[0]


def _lost(template: ChatTemplate, what: str) -> BadRow:
    return BadRow(
        f"{template.name} leaves out {what}, so the model would never see it. "
        "Take it out of the data, or set the model's `tokenizer` to one whose template writes it"
    )


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str) or is_number(value):
        yield str(value)


def _bare(text: str) -> str:
    return text.translate(_LAYOUT).casefold()
