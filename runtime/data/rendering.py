"""Turns a row into the text that the model reads, and marks the characters that it is trained to write."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from distrl.runtime.data.chats import Chat, Turn
from distrl.runtime.data.completeness import pieces
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.tokenizer import Span, Tokenizer
from distrl.runtime.data.values import BadRow, common_length

Part = str | list[Turn]


@dataclass(frozen=True)
class Text:
    text: str
    trained: tuple[Span, ...] = ()
    templated: bool = False
    marked: bool = True  # or it is too long for its trained parts to matter


def render(row: FileRow, tokenizer: Tokenizer, unusable: Callable[[str], bool]) -> tuple[Text, ...]:
    """One text, or the two of a pair. One that is `unusable` for its length may be left unmarked."""

    def continued(prompt: Part, completion: Part, rejected: bool = False) -> Text:
        if isinstance(prompt, str) and isinstance(completion, str):
            return _plain(prompt, completion, tokenizer, rejected)
        column = row.form[-1 if rejected or len(row.form) < 3 else 1]
        chat = Chat(_to_train(prompt, completion, column), row.record, tokenizer)
        text, spans = chat.example(rejected, unusable)
        return Text(text, spans or (), templated=True, marked=spans is not None)

    parts = [_part(row, column) for column in row.form]
    match row.form:
        case ("prompt",):
            return (_prompt(parts[0], row, tokenizer),)
        case ("messages",) | ("text",):
            return (continued("", parts[0]),)
        case ("prompt", "completion"):
            return (continued(parts[0], parts[1]),)
    prompt, chosen, rejected = _split_pair(parts[0] if len(parts) == 3 else "", parts[-2], parts[-1], tokenizer)
    # An empty reply is never taught, but it can be what the model is taught to avoid.
    return continued(prompt, chosen), continued(prompt, rejected, rejected=True)


def check_scored(row: FileRow, tokenizer: Tokenizer) -> None:
    """That a reward model with this tokenizer will read the whole of the row's prompt."""
    prompt = _part(row, "prompt")
    if isinstance(prompt, str):
        text = prompt
    elif tokenizer.template:
        reply = Turn({"role": "assistant", "content": "reply"}, "a sample")
        text = Chat(_joined(prompt, [reply]), row.record, tokenizer).checked(tools=False)
    else:
        text = "\n\n".join(turn.message["content"] for turn in prompt)
    tokenizer.check_round_trip(text, tokenizer.encode(text, templated=True))


def _part(row: FileRow, column: str) -> Part:
    content = row.record[column]
    if isinstance(content, str):
        return content
    return [Turn(message, place) for message, place in zip(content, row.places[column], strict=True)]


def _prompt(prompt: Part, row: FileRow, tokenizer: Tokenizer) -> Text:
    if not isinstance(prompt, str):
        return Text(Chat(prompt, row.record, tokenizer).prompt(), templated=True)
    if not prompt:
        raise BadRow("`prompt` is empty")
    return Text(tokenizer.with_one_start(prompt))


def _split_pair(prompt: Part, chosen: Part, rejected: Part, tokenizer: Tokenizer) -> tuple[Part, Part, Part]:
    """Many sets repeat the prompt inside both sides, whether or not they also have it as a column."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not prompt:
            common = common_length(chosen[:-1], rejected[:-1])
            # Two special tokens may begin alike.
            cut = (it.start() for it in tokenizer.special.finditer(chosen) if it.start() < common < it.end())
            common = next(cut, common)
            return chosen[:common], chosen[common:], rejected[common:]
        rendered = isinstance(prompt, str) and tokenizer.special.search(prompt)
        if rendered and isinstance(prompt, str) and chosen.startswith(prompt) and rejected.startswith(prompt):
            return prompt, chosen[len(prompt) :], rejected[len(prompt) :]
        return prompt, chosen, rejected
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise BadRow("`chosen` and `rejected` must both be text, or both be messages")
    if prompt and chosen[0].role not in ("system", "developer", "user"):
        return prompt, chosen, rejected
    both = zip(chosen[:-1], rejected[:-1], strict=False)
    shorter = min(len(chosen), len(rejected)) - 1
    common = next((index for index, (one, other) in enumerate(both) if one.message != other.message), shorter)
    said = "".join("".join(turn.message["content"].split()) for turn in chosen)
    asked = _turns(prompt, "user", "`prompt`") if prompt else []
    missing = [turn for turn in asked if "".join(turn.message["content"].split()) not in said]
    if missing and (isinstance(prompt, str) or missing != asked[: len(missing)]):
        raise BadRow(f"`chosen` is a whole conversation, and {missing[0].place} is not in it. Which is the prompt?")
    return [*missing, *(replace(turn, finished=True) for turn in chosen[:common])], chosen[common:], rejected[common:]


def _to_train(prompt: Part, completion: Part, column: str) -> list[Turn]:
    context = _turns(prompt, "user", "`prompt`") if prompt else []
    rest = _turns(completion, "assistant", f"`{column}`")
    if not any(turn.role == "assistant" for turn in rest):
        raise BadRow("it has no `assistant` message to train on")
    rest = [replace(turn, trained=turn.role == "assistant" and turn.message.get("weight") != 0) for turn in rest]
    last = max((index for index, turn in enumerate(rest) if turn.trained), default=len(rest) - 1)
    if any(piece.reasoning for piece in pieces(rest[last].message)):
        rest = rest[: last + 1]  # what follows teaches nothing, and would make templates drop this reasoning
    return _joined(context, rest)


def _turns(part: Part, role: str, place: str) -> list[Turn]:
    return [Turn({"role": role, "content": part}, place)] if isinstance(part, str) else part


def _joined(context: list[Turn], rest: list[Turn]) -> list[Turn]:
    """A prompt that ends in an assistant's message is continued."""
    if not context or not context[-1].can_go_on or rest[0].role != "assistant":
        return context + rest
    begun, reply = context[-1].message, rest[0].message
    message = {key: value for key, value in begun.items() if key != "weight"} | reply
    message["content"] = begun["content"] + reply["content"]
    return [*context[:-1], replace(rest[0], message=message, given=len(begun["content"])), *rest[1:]]


def _plain(prompt: str, completion: str, tokenizer: Tokenizer, train_empty: bool) -> Text:
    """Either may have been rendered already, with the tokens that start and end a text."""
    if prompt:
        prompt, completion = tokenizer.with_one_start(prompt), tokenizer.without_start(completion)
    else:
        completion = tokenizer.with_one_start(completion)
    body, ends = tokenizer.split_end(completion)
    if not train_empty and not tokenizer.without_start(body).strip():
        return Text(prompt + completion + tokenizer.end_text)
    if not ends:
        ends = next((end for end in tokenizer.turn_ends if end in prompt or end in body), tokenizer.end_text)
    text = prompt + body + ends
    return Text(text, ((len(prompt), len(text.rstrip() if ends else text)),))
