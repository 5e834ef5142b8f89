"""Renders a conversation, and finds the assistant's turns in the text."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from distrl.runtime.data.completeness import check_context, left_out, pieces, shown_until_followed, shows
from distrl.runtime.data.files import Record
from distrl.runtime.data.frames import Frame, Marked, is_ordinary, slot
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.tokenizer import Span, Tokenizer
from distrl.runtime.data.values import BadRow, common_length

_PLACEHOLDER = "\ue000reply\ue000"  # private-use characters, which start and end no real reply
_MOST_FRAMES = 4096
_MANY_TURNS = 32  # finding each takes a rendering of all


@dataclass(frozen=True, slots=True)
class Turn:
    message: Record
    place: str  # where in the file's row it is from
    trained: bool = False
    given: int = 0  # characters of its content that were part of the prompt
    finished: bool = False

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def can_go_on(self) -> bool:
        return self.role == "assistant" and not self.finished and "tool_calls" not in self.message


class Chat:
    def __init__(self, turns: list[Turn], record: Record, tokenizer: Tokenizer) -> None:
        if not tokenizer.template:
            raise BadRow(
                f"it is a chat, but the tokenizer of {tokenizer.name} has no chat template. Set the model's "
                "`tokenizer` to one that has, or map plain text to `prompt` and `completion` with `columns`"
            )
        self._turns, self._record, self._tokenizer, self._template = turns, record, tokenizer, tokenizer.template
        for turn in turns:
            if tokenizer.is_rendered(turn.message["content"]):
                raise BadRow(
                    f"{turn.place} has been through a chat template already, and would go through it twice. "
                    "Give the whole row as text, or as plain messages"
                )
        self._messages = [tokenizer.as_content(turn.message) for turn in turns]

    def checked(self, tools: bool = True, **options: bool) -> str:
        text = self._render(self._messages, **options)
        places = [turn.place for turn in self._turns]
        check_context(self._template, self._messages, places, self._record, text, tools)
        return text

    def prompt(self) -> str:
        last = self._turns[-1]
        if last.role != "assistant":
            framed = self._framed(
                lambda chat: (chat.checked(add_generation_prompt=True), ()), add_generation_prompt=True
            )
            return framed[0] if framed else self.checked(add_generation_prompt=True)
        if not last.can_go_on:
            raise BadRow(f"{last.place} ends the prompt with a tool call, which cannot be continued: add its result")
        self.checked()
        *earlier, begun = self._messages
        content = begun["content"]
        if content.lstrip().startswith("<think>") and "</think>" not in content:
            # A template would close the reasoning, or open it a second time.
            header = self._render(earlier, add_generation_prompt=True)
            opening = header.rfind("<think>")
            ends_in_tags = opening >= 0 and header[opening:].split() in (["<think>"], ["<think>", "</think>"])
            return str((header[:opening] if ends_in_tags else header) + content)
        text, _, after = self._render([*earlier, begun | {"content": f"{content}{_PLACEHOLDER} "}]).partition(
            _PLACEHOLDER
        )
        if lost := next((piece for piece in pieces(begun) if not shows(self._template, text, piece)), None):
            raise left_out(self._template, lost, last.place)
        return text if after.startswith(" ") else text.rstrip()  # as the template trims

    def example(self, train_empty: bool, unusable: Callable[[str], bool]) -> tuple[str, tuple[Span, ...] | None]:
        """The text, and what the model writes in each trained turn: from its header's end through its end token."""
        if framed := self._framed(lambda chat: chat._marked(chat.checked(), train_empty)):
            return framed
        text = self.checked()
        return (text, None) if len(self._turns) > _MANY_TURNS and unusable(text) else self._marked(text, train_empty)

    def _framed(self, learn: Callable[["Chat"], Marked], **options: bool) -> Marked | None:
        """Most chats are plain texts in a frame that only their roles decide, and one rendering shows that."""
        contents = [message["content"] for message in self._messages]
        is_plain = all(len(it.message) == 2 and not it.given for it in self._turns) and all(map(is_ordinary, contents))
        if not is_plain or self._record.get("tools") or len(contents) > _MANY_TURNS:
            return None
        arguments, frames = self._record.get("chat_template_kwargs"), self._tokenizer.frames
        key = (*((turn.role, turn.trained) for turn in self._turns), repr(arguments), *options)
        if key not in frames:
            if len(frames) == _MOST_FRAMES:
                return None
            frames[key] = None
            turns = [replace(it, message=it.message | {"content": slot(at)}) for at, it in enumerate(self._turns)]
            with suppress(BadRow):
                chat = Chat(turns, self._record, self._tokenizer)
                frames[key] = Frame.of(len(turns), chat._render(chat._messages, **options), *learn(chat))
        return frame.fill(contents, self._render(self._messages, **options)) if (frame := frames[key]) else None

    def _marked(self, text: str, train_empty: bool) -> Marked:
        spans = []
        for index, turn in enumerate(self._turns):
            own = turn.message | {"content": turn.message["content"][turn.given :]}
            if not turn.trained or not (train_empty or pieces(self._tokenizer.as_content(own))):
                continue
            start, end, closed = self._span(index, text)
            if not closed and index == len(self._turns) - 1:  # or the model would never learn to stop
                text = text.rstrip() + self._tokenizer.end_text
                end = len(text)
            self._check_turn(index, text[start:end])
            spans.append((self._end_of_given(index, text) if turn.given else start, end))
        return text, tuple(spans)

    def _span(self, index: int, text: str) -> tuple[int, int, bool]:
        """Few templates mark a turn, and many render it differently once others follow it. So it is found as the part
        of the whole text that changes when a placeholder stands in for it. The flag says if an end token closes it.
        """
        earlier, later = self._messages[:index], self._messages[index + 1 :]
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        try:
            replaced = self._render([*earlier, stand_in, *later])
        except BadRow:  # a tool's result may need the call before it
            replaced = self._render([*earlier, stand_in])
        before, found, after = replaced.partition(_PLACEHOLDER)
        if not found:
            raise BadRow(f"{self._template.name} leaves out {self._turns[index].place}")
        start = common_length(before, text)
        if earlier:
            # Whatever follows the generation prompt is the model's to write, such as the opening of its reasoning.
            header = self._render(earlier, add_generation_prompt=True)
            if start != len(header) and text.startswith(header) and header != self._render(earlier):
                start = len(header)
        end = len(text) - common_length(after[::-1], text[start:][::-1])
        closing = self._tokenizer.end.search(text, start)
        if closing and text[end : closing.start()].strip() in "".join(self._tokenizer.turn_ends.values()):
            return start, closing.end(), True
        return start, end, False

    def _check_turn(self, index: int, written: str) -> None:
        """That a trained turn's span holds all of the turn."""
        place = self._turns[index].place
        for piece in pieces(self._messages[index]):
            if shows(self._template, written, piece):
                continue
            if shown_until_followed(self._template, self._messages, index, self._record, piece):
                raise BadRow(
                    f"{self._template.name} leaves out {piece.what} of {place} since other messages follow it, so the "
                    "turn would be trained without that. Give it `weight` 0 here and a row in which it is last, "
                    "or set the model's `tokenizer` to one whose template keeps it"
                )
            raise left_out(self._template, piece, place)

    def _end_of_given(self, index: int, text: str) -> int:
        turn = self._turns[index]
        content = turn.message["content"]
        split = turn.message | {"content": content[: turn.given] + _PLACEHOLDER + content[turn.given :]}
        messages = [*self._messages[:index], self._tokenizer.as_content(split), *self._messages[index + 1 :]]
        return common_length(self._render(messages).partition(_PLACEHOLDER)[0], text)

    def _render(self, messages: Messages, **options: bool) -> str:
        return self._template.render(messages, self._record, **options)
