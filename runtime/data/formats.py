"""Turns a row of any format that we read into one of the few forms that are rendered."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Content, is_message, printed_messages, read_message, read_tools
from distrl.runtime.data.values import BadRow, as_switch, as_text, is_missing, parsed, present

# The sets of columns that make a row of each kind. The first set that a file has is used.
FORMATS: dict[str, tuple[tuple[str, ...], ...]] = {
    "prompts": (("prompt",), ("instruction",)),
    "examples": (("prompt", "completion"), ("messages",), ("text",), ("conversations",), ("instruction", "output")),
    "pairs": (
        *((prompt, "chosen", "rejected") for prompt in ("prompt", "conversations", "messages", "instruction")),
        ("chosen", "rejected"),
        ("input", "preferred_output", "non_preferred_output"),
    ),
}
OPTIONAL = ("system", "input", "history", "tools", "functions", "enable_thinking", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class FileRow:
    origin: str
    record: Record
    form: tuple[str, ...]  # the columns that become its tokens
    places: dict[str, list[str]]  # for each of those that holds messages, where in the file's row each is from


def read_row(origin: str, record: Record, kind: str, columns: tuple[str, ...], others: Collection[str]) -> FileRow:
    """Changes the record. `others` are the columns that rewards read, which need not be meant for the model."""
    if columns[0] == "input":  # OpenAI's pairs
        request = parsed(record["input"])
        if not isinstance(request, dict):
            raise BadRow("`input` must be an object with `messages`")
        record |= request | {"chosen": record[columns[1]], "rejected": record[columns[2]]}
        columns = ("messages", "chosen", "rejected")
    # A file may give the prompt of some pairs and leave it implicit in others.
    if kind == "pairs" and len(columns) == 3 and not _has(record, columns[0]):
        columns = columns[1:]
    names = {"prompts": ("prompt",), "pairs": ("prompt", "chosen", "rejected")[-len(columns) :]}.get(kind, columns)
    form = ("messages",) if names[0] in ("conversations", "instruction") else names
    row = FileRow(origin, record, form, {})
    if columns[0] == "instruction":
        _read_alpaca(row, columns, others)
    for ours, theirs in zip(form, columns, strict=False):
        if theirs != "instruction":
            _read_content(row, ours, theirs)
    _read_system(row, others)
    _read_template_inputs(row, columns)
    _refuse_unread(row, others)
    return row


def _has(record: Record, column: str) -> bool:
    value = record.get(column)
    return not is_missing(value) and (value.strip() if isinstance(value, str) else value) not in ("", "[]", [], {})


def _value(record: Record, column: str) -> Any:
    if is_missing(record.get(column)):
        raise BadRow(f"`{column}` has no value. {present(record)}")
    return record[column]


def _read_content(row: FileRow, ours: str, theirs: str) -> None:
    value = _value(row.record, theirs)
    if isinstance(value, str):
        value = _saved_as_text(value, ours, theirs) or value
    if is_message(value):
        value = [value]
    if isinstance(value, list) and value:
        row.places[ours] = places = [sys.intern(f"message {at} of `{theirs}`") for at in range(1, len(value) + 1)]
        row.record[ours] = [read_message(item, place) for item, place in zip(value, places, strict=True)]
    elif theirs in ("messages", "conversations"):
        raise BadRow(f'`{theirs}` must be a list such as [{{"role": "user", "content": "..."}}]')
    else:
        row.record[ours] = as_text(value, f"`{theirs}`", "text or a list of messages")


def _saved_as_text(text: str, ours: str, theirs: str) -> list[Any] | None:
    if theirs in ("messages", "conversations") and isinstance(items := parsed(text), list):
        return items
    if ours in ("chosen", "rejected") and text.startswith("{"):  # ShareGPT's sides are one message each
        text = f"[{text}]" if is_message(parsed(text)) else text
    found = printed_messages(text, f"`{theirs}`")
    # A completion that begins with a question is a dialogue that the model is to write out.
    if found and ours == "completion" and read_message(found[0], f"message 1 of `{theirs}`")["role"] != "assistant":
        return None
    return found


def with_input(record: Record, instruction: str, others: Collection[str]) -> str:
    """Alpaca's question."""
    if not _has(record, "input") or "input" in others:
        return instruction
    extra = as_text(record["input"], "`input`")
    return "\n".join(dict.fromkeys(filter(None, (instruction, extra))))


def _read_alpaca(row: FileRow, columns: tuple[str, ...], others: Collection[str]) -> None:
    record = row.record
    history = parsed(record["history"]) if _has(record, "history") else []
    if not isinstance(history, list) or not all(isinstance(it, list | tuple) and len(it) == 2 for it in history):
        raise BadRow("`history` must be a list of pairs, each a question and its reply")
    turns = [
        (role, text, f"pair {index} of `history`")
        for index, pair in enumerate(history, 1)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    only_input = _has(record, "input") and not _has(record, "instruction")
    instruction = "" if only_input else as_text(_value(record, "instruction"), "`instruction`")
    turns.append(("user", with_input(record, instruction, others), "`instruction`"))
    if "output" in columns:
        turns.append(("assistant", _value(record, "output"), "`output`"))
    record[row.form[0]] = [{"role": role, "content": as_text(text, place)} for role, text, place in turns]
    row.places[row.form[0]] = [place for *_, place in turns]


def _read_system(row: FileRow, others: Collection[str]) -> None:
    record = row.record
    if not row.places or not _has(record, "system") or "system" in others:
        return
    system = read_message({"role": "system", "content": record["system"]}, "`system`")
    first = row.form[0]
    if isinstance(record[first], str):
        record[first], row.places[first] = [{"role": "user", "content": record[first]}], [f"`{first}`"]
    for column, places in row.places.items():
        opening = record[column][0]
        if opening["role"] in ("system", "developer"):
            if system["content"].strip() not in opening["content"]:
                raise BadRow(f"`system` and {places[0]} are two different system prompts: keep one")
        elif column == first or (column in ("chosen", "rejected") and opening["role"] == "user"):
            record[column].insert(0, system)
            places.insert(0, "`system`")


def _read_template_inputs(row: FileRow, columns: tuple[str, ...]) -> None:
    record = row.record
    if not row.places:
        return
    if _has(record, "tools"):
        record["tools"] = read_tools(record["tools"], "`tools`", wrap=columns[0] in ("conversations", "instruction"))
    elif _has(record, "functions") and columns[0] == "messages":  # OpenAI's earlier name
        record["tools"] = read_tools(record["functions"], "`functions`", wrap=True)
    elif record.get("tools"):
        record["tools"] = None
    options = parsed(record["chat_template_kwargs"]) if _has(record, "chat_template_kwargs") else {}
    if not isinstance(options, dict):
        raise BadRow("`chat_template_kwargs` must be an object")
    if _has(record, "enable_thinking"):
        options = {"enable_thinking": as_switch(record["enable_thinking"], "`enable_thinking`")} | options
    if options or record.get("chat_template_kwargs"):
        record["chat_template_kwargs"] = options


def _refuse_unread(row: FileRow, others: Collection[str]) -> None:
    """Columns that are plainly meant for the model, and have no way to reach it."""
    record = row.record
    contents: list[Content] = [record[column] for column in row.form]
    texts = [text for it in contents for text in ([it] if isinstance(it, str) else [each["content"] for each in it])]

    def unread(column: str) -> bool:
        if not _has(record, column) or column in others:
            return False
        value = record[column]
        return not isinstance(value, str) or not any(value.strip() in text for text in texts)

    for medium in ("image", "video", "audio"):
        if _has(record, f"{medium}s") and any(f"<{medium}>" in text for text in texts):
            raise BadRow(f"its text refers to `{medium}s`, and the model reads text alone")
    unanswered = row.form == ("messages",) and record["messages"][-1]["role"] != "assistant"
    if unanswered and (found := next(filter(unread, ("completion", "response", "output", "answer")), None)):
        raise BadRow(
            f"`{found}` is not among the messages, so it would not be trained. "
            f'Write `columns {{ prompt = "NAME", completion = "{found}" }}`, with the name of their column'
        )
    if row.places or row.form == ("text",):
        return
    if row.form[0] == "chosen":
        if asked := next(filter(unread, ("question", "query", "input")), None):
            raise BadRow(f'`{asked}` is in neither side of the pair. Write `columns {{ prompt = "{asked}" }}`')
    elif column := next((it for it in ("system", "history") if unread(it) and _is_context(it, record[it])), None):
        reply = ', output = "NAME"' if "completion" in row.form else ""
        raise BadRow(
            f"`{column}` cannot reach the model, since `prompt` is plain text. To make a chat of the row, map the "
            f'prompt with `columns {{ instruction = "NAME"{reply} }}`; to leave `{column}` out, rename it in the file'
        )


def _is_context(column: str, value: Any) -> bool:
    return isinstance(value, str) if column == "system" else isinstance(parsed(value), list)
