"""The prompts of all runs, each stored once."""

import json
import os
from collections import defaultdict
from hashlib import blake2b
from typing import Any

from distrl.cli.reporting.blocks import Blocks
from distrl.cli.reporting.secrecy import safe_text

_PREVIEW = 140
_LONGEST_OPENING = 4000
_SHORTEST_OPENING = 40  # a shorter one leaves room for what tells the prompts apart


class Prompts:
    """A stored prompt is a list of [speaker, text]. Plain text has no speaker."""

    def __init__(self) -> None:
        self.blocks = Blocks()
        self._numbers: dict[bytes, int] = {}
        self._questions: list[tuple[str | None, str]] = []

    def number(self, prompt: Any, data: str | None) -> int:
        key = blake2b(json.dumps(prompt).encode(), digest_size=16).digest()
        if key not in self._numbers:
            messages = [(speaker, safe_text(text)) for speaker, text in _messages(prompt)]
            self._numbers[key] = self.blocks.append(messages)
            question = next((text for speaker, text in reversed(messages) if speaker == "user"), messages[-1][1])
            self._questions.append((data, " ".join(question.split())[: _LONGEST_OPENING + _PREVIEW]))
        return self._numbers[key]

    def previews(self) -> list[str]:
        """A line for each, without the instructions that open all prompts of its data."""
        by_data = defaultdict(set)
        for data, question in self._questions:
            by_data[data].add(question)
        cuts = {data: _opening(list(questions)) for data, questions in by_data.items()}
        return ["… " * bool(cuts[data]) + text[cuts[data] :][:_PREVIEW] for data, text in self._questions]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _messages(prompt: Any) -> list[tuple[str | None, str]]:
    if not (isinstance(prompt, list) and prompt and all(isinstance(it, dict) for it in prompt)):
        return [(None, as_text(prompt))]
    return [(str(message.get("role", "")), _content(message)) for message in prompt]


def _content(message: dict[str, Any]) -> str:
    """With its other fields, such as tool calls."""
    fields = {name: as_text(value) for name, value in message.items() if name != "role" and value is not None}
    return "\n".join(text if name == "content" else f"{name}: {text}" for name, text in fields.items())


def _opening(questions: list[str]) -> int:
    shared = os.path.commonprefix(questions)  # noqa: RUF071 (these are no paths)
    length = shared[:_LONGEST_OPENING].rfind(" ") + 1
    return length if len(questions) > 1 and length >= _SHORTEST_OPENING else 0
