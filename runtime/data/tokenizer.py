"""A model's tokenizer."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from distrl.compiler.plan.model import Model
from distrl.runtime.data import tokenizer_files
from distrl.runtime.data.files import Record
from distrl.runtime.data.frames import Frame
from distrl.runtime.data.messages import Content
from distrl.runtime.data.spelling import Speller, Spelt
from distrl.runtime.data.template import BREAK, ChatTemplate, any_of
from distrl.runtime.data.values import BadRow, common_length, with_texts
from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository, source_of, tokenizer_of

Span = tuple[int, int]  # of characters

# Vocabularies lack some control characters, and SentencePiece writes a space as U+2581.
_INVISIBLE = re.compile(f"[\\x00-\\x08\\x0e-\\x1f\\x7f-\\x84\\x86-\\x9f{BREAK}]")


def has_tokenizer(model: Model) -> bool:
    return bool(model.tokenizer or model.source)


class Tokenizer:
    def __init__(self, model: Model) -> None:
        repository = tokenizer_of(model)
        if repository is None:
            raise InputError("a model without `source` has no tokenizer to read or write text: set its `tokenizer`")
        self.name = repository.name
        self._repository, self._source = repository, source_of(model)
        self._folder = tokenizer_files.fetch(repository)
        self._inner = inner = tokenizer_files.load(self._folder, self.name)
        self.size: int = len(inner)
        self.token_ids = {key: getattr(inner, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        self._own_template = model.chat_template
        inner.chat_template = model.chat_template or inner.chat_template
        name = "the spec's `chat_template`" if model.chat_template else f"the chat template of {self.name}"
        self.template = (
            ChatTemplate(inner, name, model.clock, model.chat_template_kwargs) if inner.chat_template else None
        )
        self.require_variables(model.chat_template_kwargs)
        self.frames: dict[object, Frame | None] = {}  # by the roles of a chat
        added = {index: token for index, token in inner.added_tokens_decoder.items() if token.content.strip()}
        self._added: dict[str, int] = {token.content: index for index, token in added.items()}
        self._special_texts = [token.content for token in added.values() if token.special]
        self.special = any_of(self._special_texts)
        # What it puts before and after any text.
        probe = inner("a", return_special_tokens_mask=True)
        own = [index for index, special in enumerate(probe["special_tokens_mask"]) if not special] or [0]
        self._leading: list[int] = probe["input_ids"][: own[0]]
        self._trailing: list[int] = probe["input_ids"][own[-1] + 1 :]

    def require_variables(self, names: Iterable[str]) -> None:
        """A template ignores one that it does not know, such as a misspelt one."""
        for name in names:
            if not self.template or not re.search(rf"\b{re.escape(name)}\b", self.template.source):
                template = self.template.name if self.template else f"{self.name} has no chat template, and so"
                raise InputError(f"`chat_template_kwargs` sets `{name}`, but {template} never reads it")

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides a text's tokens."""
        named = self._inner.special_tokens_map, self._inner.split_special_tokens, self._leading, self._trailing
        settings = self.template and self.template.identity, sorted(self.end_tokens), named
        return hashlib.sha256(f"{self._inner.backend_tokenizer.to_str()}{settings}".encode()).hexdigest()

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token at which the model has finished, for training, the generator and the export alike."""
        return self._configured_ends | {self._added[text] for text in self.turn_ends}

    @cached_property
    def turn_ends(self) -> dict[str, str]:
        known = [text for text, token in self._added.items() if token in self._configured_ends]
        return self.template.turn_ends(known, self._special_texts, self._added) if self.template else {}

    @cached_property
    def _configured_ends(self) -> frozenset[int]:
        own, others = _eos_lists(self._repository), []
        if self._source and self._source != self._repository:
            others = _eos_lists(self._source)
        # transformers reads the first list alone. Another may be a default that was never meant for this vocabulary.
        tokens = {token for listed in own + others for token in listed} & set(self._added.values())
        tokens |= {self._inner.eos_token_id, *(own[0] if own else ())}
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def end_text(self) -> str:
        return str(self._inner.eos_token or next(iter(self._end_texts), ""))

    @cached_property
    def end(self) -> re.Pattern[str]:
        return any_of(self._end_texts)

    @cached_property
    def _end_texts(self) -> list[str]:
        return [text for text, token in self._added.items() if token in self.end_tokens]

    @cached_property
    def _start_text(self) -> str:
        """The token that begins a text, if there is one. Some tokenizers call the opening of each turn their `bos`."""
        if self._leading:
            return self.decode(self._leading, special=True)
        bos = self._inner.bos_token
        return str(bos) if bos and self.template and self.template.framing(2).count(bos) == 1 else ""

    @cached_property
    def _delimiters(self) -> re.Pattern[str]:
        """The special tokens that begin and end texts and turns."""
        framing = self.special.findall(self.template.framing()) if self.template else []
        return any_of({*framing, *self._end_texts, self._start_text} - {"", "<think>", "</think>"})

    def without_start(self, text: str) -> str:
        while self._start_text and text.lstrip().startswith(self._start_text):
            text = text.lstrip().removeprefix(self._start_text)
        return text

    def with_one_start(self, text: str) -> str:
        """A text that has the start token keeps one. To any other, `encode` adds it if the tokenizer does."""
        rest = self.without_start(text)
        return text if len(rest) == len(text) else self._start_text + rest

    def split_end(self, text: str) -> tuple[str, str]:
        """A text, and the end tokens that close it: each once, with the space after it."""
        ends: dict[str, str] = {}
        while end := next(filter(text.rstrip().endswith, self._end_texts), None):
            text, _, space = text.rpartition(end)
            ends[end] = space
        return text, "".join(end + space for end, space in reversed(ends.items()))

    def is_rendered(self, content: str) -> bool:
        opening = self._delimiters.match(content := content.lstrip())
        return bool(opening and not self.end.match(content) and self.end.search(content) and "\n" in content)

    def as_content(self, message: Record) -> Record:
        """The template starts and ends a message. A token for that within one is something that it talks about."""
        content = self.without_start(message["content"]) if message["role"] != "tool" else message["content"]
        if message["role"] == "assistant":
            content = self.split_end(content)[0]
        return dict(as_text(message | {"content": content}, self._delimiters))

    @cached_property
    def control_texts(self) -> list[str]:
        """The special tokens, and the other added ones that the template writes."""
        source = self.template.source + self.template.framing(2) if self.template else ""
        return [*self._special_texts, *(text for text in self._added if text in source)]

    @property
    def response_template(self) -> Record | None:
        """How the tokenizer's own files say to parse what the model writes."""
        return getattr(self._inner, "response_template", None)

    def parse(self, tokens: list[int], template: Record, prefix: list[int], tools: list[Record] | None) -> Record:
        """A tag that is spelt out in other tokens than its own stays text."""
        return dict(self._inner.parse_response(tokens, template, prefix=prefix, tools=tools)) if tokens else {}

    def encode(self, text: str, templated: bool = False) -> list[int]:
        return self.encode_all([text], [templated])[0][0]

    def encode_all(self, texts: list[str], templated: Sequence[bool]) -> list[tuple[list[int], list[Span]]]:
        """Each text's tokens, and their characters. A chat template writes its own start token."""
        encoded = self._inner(
            texts, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False, verbose=False
        )
        results = []
        for text, whole, tokens, spans in zip(
            texts, templated, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            if BREAK in text:
                kept = [index for index, (start, end) in enumerate(spans) if text[start:end] != BREAK]
                tokens, spans = [tokens[index] for index in kept], [spans[index] for index in kept]
            start = [] if whole or tokens[: len(self._leading)] == self._leading else self._leading
            results.append((start + tokens, [(0, 0)] * len(start) + spans))
        return results

    def spell_all(self, texts: list[str], templated: Sequence[bool]) -> list[Spelt | None]:
        """As `encode_all`, but faster, and None for any text that its tokens do not spell exactly."""
        if not self._speller.works:
            return [None] * len(texts)
        results, leading = list(self._speller.spell(texts)), np.array(self._leading, np.int32)
        for at, (text, whole, found) in enumerate(zip(texts, templated, results, strict=True)):
            if BREAK in text:
                results[at] = None
            elif found and not whole and found[0][: len(leading)].tolist() != self._leading:
                results[at] = np.concatenate([leading, found[0]]), np.concatenate([leading * 0, found[1]])
        return results

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._inner)

    def check_round_trip(self, text: str, tokens: Sequence[int]) -> None:
        """That the tokens say what the text does, but for what the tokenizer normalises on purpose."""
        decoded = self.decode(tokens, special=True)
        if decoded in (text, self._start_text + text):
            return
        wanted, found = (self._words(self.without_start(each)) for each in (text, decoded))
        # A decoder may put spaces between tokens, but it cannot give back those that were lost.
        if "".join(wanted) == "".join(found) and len(found) >= len(wanted):
            return
        same = common_length(" ".join(wanted), " ".join(found))
        raise BadRow(
            f"the tokenizer of {self.name} does not give its text back: the tokens say something else from about "
            f"character {same + 1} on. Either its vocabulary cannot write that, or this version of transformers "
            "misreads its files"
        )

    def _words(self, text: str) -> list[str]:
        text = _INVISIBLE.sub("", self._any_added.sub(r" \g<0> ", text.replace(BREAK, "")))
        if normalizer := self._inner.backend_tokenizer.normalizer:
            text = normalizer.normalize_str(text)
        return unicodedata.normalize("NFKC", text).replace("\u2581", " ").split()

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return any_of(self._added)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        if not special and tokens and tokens[-1] in map(self._added.get, self.turn_ends):
            tokens = tokens[:-1]  # not every tokenizer calls it special
        return str(self._inner.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    @cached_property
    def added_tokens(self) -> frozenset[int]:
        """The special ones, and others that stand for a tag such as `<think>`."""
        return frozenset(self._added.values())

    def decode_all(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return [self.decode(tokens) for tokens in rows]

    def encode_scored(self, record: Record, completion: str) -> list[int]:
        """What a reward model reads: the record's prompt and a completion."""
        prompt: Content = record["prompt"]
        if not isinstance(prompt, str):
            messages = [*prompt, {"role": "assistant", "content": completion}]
            if prompt[-1]["role"] == "assistant":  # the generator went on with that message
                messages[-2:] = [prompt[-1] | {"content": prompt[-1]["content"] + completion}]
            if self.template:
                try:
                    return self.encode(self.template.render([*map(self.as_content, messages)], record), templated=True)
                except BadRow as problem:
                    raise InputError(f"a sample cannot be scored: {problem}") from None
            prompt, completion = "\n\n".join(message["content"] for message in messages), ""
        tokens = self.encode(self.with_one_start(prompt) + completion)
        # A classifier whose tokenizer closes every text was trained to score that token.
        return tokens if tokens[len(tokens) - len(self._trailing) :] == self._trailing else tokens + self._trailing

    def save(self, folder: Path | str) -> None:
        added = {"add_bos_token": bool(self._leading), "add_eos_token": bool(self._trailing)}
        tokenizer_files.copy(self._folder, Path(folder), added, self._own_template)


def as_text(value: Any, tokens: re.Pattern[str]) -> Any:
    """With these tokens' texts, however deep, marked to be encoded as any other text is."""
    return with_texts(value, partial(tokens.sub, lambda it: it[0][0] + BREAK + it[0][1:]))


def _eos_lists(repository: Repository) -> list[list[int]]:
    files = (repository.read_json(name) or {} for name in ("generation_config.json", "config.json"))
    values = (file.get("eos_token_id", file.get("text_config", {}).get("eos_token_id")) for file in files)
    return [value if isinstance(value, list) else [value] for value in values if value is not None]
