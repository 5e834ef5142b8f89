"""Turns a row of any format that we read into one of the few forms that are rendered."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import is_message, printed_messages, read_message, read_tools
from distrl.runtime.data.values import BadRow, as_switch, as_text, has_value, is_missing, parsed, present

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


def read_row(origin: str, record: Record, kind: str, columns: tuple[str, ...]) -> FileRow:
    """Changes the record."""
    if columns[0] == "input":  # OpenAI's pairs
        request = parsed(record["input"])
        if not isinstance(request, dict):
            raise BadRow("`input` must be an object with `messages`")
        record |= request | {"chosen": record[columns[1]], "rejected": record[columns[2]]}
        columns = ("messages", "chosen", "rejected")
    # A file may give the prompt of some pairs and leave it implicit in others.
    if kind == "pairs" and len(columns) == 3 and not has_value(record, columns[0]):
        columns = columns[1:]
    names = {"prompts": ("prompt",), "pairs": ("prompt", "chosen", "rejected")[-len(columns) :]}.get(kind, columns)
    form = ("messages",) if names[0] in ("conversations", "instruction") else names
    row = FileRow(origin, record, form, {})
    if columns[0] == "instruction":
        _read_alpaca(row, columns)
    for ours, theirs in zip(form, columns, strict=False):
        if theirs != "instruction":
            _read_content(row, ours, theirs)
    _read_system(row)
    _read_template_inputs(row, columns)
    return row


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
        row.places[ours] = places = list(_places(theirs, len(value)))
        row.record[ours] = [read_message(item, place) for item, place in zip(value, places, strict=True)]
    elif theirs in ("messages", "conversations"):
        raise BadRow(f'`{theirs}` must be a list such as [{{"role": "user", "content": "..."}}]')
    else:
        row.record[ours] = as_text(value, f"`{theirs}`", "text or a list of messages")


@lru_cache(1024)
def _places(column: str, messages: int) -> tuple[str, ...]:
    return tuple(f"message {at} of `{column}`" for at in range(1, messages + 1))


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


def with_input(record: Record, instruction: str) -> str:
    """Alpaca's question."""
    if not has_value(record, "input"):
        return instruction
    extra = as_text(record["input"], "`input`")
    return "\n".join(dict.fromkeys(filter(None, (instruction, extra))))


def _read_alpaca(row: FileRow, columns: tuple[str, ...]) -> None:
    record = row.record
    history = parsed(record["history"]) if has_value(record, "history") else []
    if not isinstance(history, list) or not all(isinstance(it, list | tuple) and len(it) == 2 for it in history):
        raise BadRow("`history` must be a list of pairs, each a question and its reply")
    turns = [
        (role, text, f"pair {index} of `history`")
        for index, pair in enumerate(history, 1)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    only_input = has_value(record, "input") and not has_value(record, "instruction")
    instruction = "" if only_input else as_text(_value(record, "instruction"), "`instruction`")
    turns.append(("user", with_input(record, instruction), "`instruction`"))
    if "output" in columns:
        turns.append(("assistant", _value(record, "output"), "`output`"))
    record[row.form[0]] = [{"role": role, "content": as_text(text, place)} for role, text, place in turns]
    row.places[row.form[0]] = [place for *_, place in turns]


def _read_system(row: FileRow) -> None:
    record = row.record
    if not row.places or not has_value(record, "system"):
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
    if has_value(record, "tools"):
        record["tools"] = read_tools(record["tools"], "`tools`", wrap=columns[0] in ("conversations", "instruction"))
    elif has_value(record, "functions") and columns[0] == "messages":  # OpenAI's earlier name
        record["tools"] = read_tools(record["functions"], "`functions`", wrap=True)
    elif record.get("tools"):
        record["tools"] = None
    options = parsed(record["chat_template_kwargs"]) if has_value(record, "chat_template_kwargs") else {}
    if not isinstance(options, dict):
        raise BadRow("`chat_template_kwargs` must be an object")
    if has_value(record, "enable_thinking"):
        options = {"enable_thinking": as_switch(record["enable_thinking"], "`enable_thinking`")} | options
    if options or record.get("chat_template_kwargs"):
        record["chat_template_kwargs"] = options
