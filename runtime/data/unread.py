"""Refuses a row with a column that is plainly meant for the model, and has no way to reach it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.values import BadRow, has_value, keys_like, parsed

_WORDS_UNDER = ("content", "value", "text", "function", "name")  # of a message or a tool


def refuse_unread(
    row: FileRow, kind: str, source: tuple[str, ...], mapped: Mapping[str, str], for_rewards: Collection[str]
) -> None:
    """`source` is the format that the row was read by, and `mapped` the spec's `columns`."""
    record = row.record
    contents = [record[column] for column in row.form]
    texts = [text for it in contents for text in ([it] if isinstance(it, str) else [each["content"] for each in it])]
    for medium in ("image", "video", "audio"):
        if has_value(record, f"{medium}s") and any(f"<{medium}>" in text for text in texts):
            raise BadRow(f"its text refers to `{medium}s`, and the model reads text alone")
    for column, problem in _suspects(row, kind, source, mapped):
        for key in keys_like(record, column):
            if not has_value(record, key) or _is_said(record[key], texts):
                continue
            renamed = [theirs for ours, theirs in mapped.items() if ours != key]
            if not any(key in keys_like(record, name) for name in (*for_rewards, *renamed)):
                raise BadRow(f'`{key}` {problem}. To leave it out, write `columns {{ unused = "{key}" }}`')


def _suspects(row: FileRow, kind: str, source: tuple[str, ...], mapped: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The columns that such a row does not read, each with what to say if it has more than the row's texts."""
    record, plain_prompt = row.record, not row.places and row.form[0] == "prompt"
    if row.form == ("messages",) and record["messages"][-1]["role"] != "assistant":
        for column in ("completion", "response", "output", "answer"):
            mapping = f'`columns {{ prompt = "NAME", completion = "{column}" }}`, with the name of their column'
            yield column, f"is not among the messages, so it would not be trained. Write {mapping}"
    if kind == "examples" and mapped.keys().isdisjoint(source):
        alpaca = ["instruction", "output"] if keys_like(record, "instruction") and keys_like(record, "output") else []
        for column in ("messages", "conversations", *alpaca) if not row.places else ():
            problem = f"would not be trained, since the row is read by `{source[0]}`"
            yield column, f'{problem}. To train on it, write `columns {{ {column} = "{column}" }}`'
    if row.form == ("text",):
        return
    if not row.places and row.form[0] == "chosen":
        for column in ("question", "query", "input"):
            yield column, f'is in neither side of the pair. Write `columns {{ prompt = "{column}" }}`'
    if plain_prompt:
        reply = ', output = "NAME"' if "completion" in row.form else ""
        as_chat = f'To make a chat of the row, map the prompt with `columns {{ instruction = "NAME"{reply} }}`'
        # Beside a prompt, `input` is often a test of the program that is asked for.
        for column in ("system", "history", "tools", *(["input"] if kind != "prompts" else [])):
            if _has_its_form(column, record.get(column)):
                yield column, f"cannot reach the model, since `prompt` is plain text. {as_chat}"
    elif source[0] != "instruction" and _has_its_form("history", record.get("history")):
        yield "history", "is read beside `instruction` alone. Put its turns among the messages"
    yield "system_prompt", 'would not reach the model. Write `columns { system = "system_prompt" }`'
    if source[0] == "instruction" or mapped.get("prompt", "").casefold() == "instruction":
        yield "context", 'would not reach the model. Write `columns { input = "context" }`'


def _has_its_form(column: str, value: Any) -> bool:
    """A column of one of these names may also hold a label or a number."""
    if column == "tools":
        return isinstance(tools := parsed(value), list) and all(isinstance(tool, dict) for tool in tools)
    return isinstance(parsed(value), list) if column == "history" else isinstance(value, str)


def _is_said(value: Any, texts: list[str]) -> bool:
    if isinstance(value, dict):
        said = [value[key] for key in _WORDS_UNDER if value.get(key) is not None]
        return bool(said) and _is_said(said, texts)
    if isinstance(value, list | tuple):
        return all(_is_said(item, texts) for item in value)
    if any(str(value).strip() in text for text in texts):
        return True
    return isinstance(value, str) and isinstance(items := parsed(value), list) and _is_said(items, texts)
