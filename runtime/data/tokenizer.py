"""A model's tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from distrl.compiler.plan.model import Model
from distrl.runtime.data import tokenizer_files
from distrl.runtime.data.files import Record
from distrl.runtime.data.records import BadRow, Content, Messages
from distrl.runtime.data.template import ChatTemplate
from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository, source_of, tokenizer_of

Span = tuple[int, int]  # of characters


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
        self.end_text: str = inner.eos_token or ""
        self.token_ids = {key: getattr(inner, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        self.template = ChatTemplate(inner, self.name) if inner.chat_template else None
        added = {index: token for index, token in inner.added_tokens_decoder.items() if token.content.strip()}
        self._added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_texts = tuple(token.content for token in added.values() if token.special)
        # What it puts before and after any text.
        probe = inner("a", return_special_tokens_mask=True)
        own = [index for index, special in enumerate(probe["special_tokens_mask"]) if not special] or [0]
        self.leading: list[int] = probe["input_ids"][: own[0]]
        self.trailing: list[int] = probe["input_ids"][own[-1] + 1 :]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token at which the model has finished, for training, the generator and the export alike."""
        own, others = _configured_ends(self._repository), []
        if self._source and self._source != self._repository:
            others = _configured_ends(self._source)
        # transformers reads the first list alone. Another may be a default that was never meant for this vocabulary.
        tokens = {token for listed in own + others for token in listed} & set(self._added.values())
        tokens |= {self._inner.eos_token_id, *(own[0] if own else ()), *map(self._added.get, self.turn_ends)}
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def turn_ends(self) -> dict[str, str]:
        return self.template.turn_ends(self.special_texts, self._added) if self.template else {}

    def encode(self, text: str, templated: bool = False) -> list[int]:
        return self.encode_all([text], templated)[0][0]

    def encode_all(self, texts: list[str], templated: bool) -> list[tuple[list[int], list[Span]]]:
        """Each text's tokens, and their characters. A chat template writes its own start token."""
        encoded = self._inner(
            texts,
            add_special_tokens=not templated,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=not special))

    def decode_all(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return [self.decode(tokens) for tokens in rows]

    def render(self, messages: Messages, record: Record, **options: Any) -> str:
        """A conversation as text, with the record's `tools` and `chat_template_kwargs` if it has them."""
        if not self.template:
            raise BadRow(f"it holds messages, but the tokenizer of {self.name} has no chat template")
        return self.template.render(messages, record, **options)

    def encode_scored(self, record: Record, completion: str) -> list[int]:
        """What a reward model reads: the record's prompt and a completion."""
        prompt: Content = record["prompt"]
        if isinstance(prompt, str):
            return self.encode(prompt + completion)
        messages = [*prompt, {"role": "assistant", "content": completion}]
        if prompt[-1]["role"] == "assistant":  # the generator went on with that message
            messages[-2:] = [prompt[-1] | {"content": prompt[-1]["content"] + completion}]
        if not self._inner.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        try:
            return self.encode(self.render(messages, record), templated=True)
        except BadRow as problem:
            raise InputError(f"a sample cannot be scored: {problem}") from None

    def save(self, folder: Path | str) -> None:
        added = {"add_bos_token": bool(self.leading), "add_eos_token": bool(self.trailing)}
        tokenizer_files.copy(self._folder, Path(folder), added)


def _configured_ends(repository: Repository) -> list[list[int]]:
    files = (repository.read_json(name) or {} for name in ("generation_config.json", "config.json"))
    values = (file.get("eos_token_id") for file in files)
    return [value if isinstance(value, list) else [value] for value in values if value is not None]
