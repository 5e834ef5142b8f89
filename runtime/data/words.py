"""Tokenizes each word once. Most of a tokenizer's time goes into splitting text whose words it has seen before."""

import json
import re
from array import array
from itertools import chain, filterfalse
from typing import Any

_CUT = re.compile(r"(?<=\S)(?= )")
_MOST_WORDS = 2**18  # about 40 MB
_LONGEST_WORD = 48
# Llama 3's and GLM's, Qwen's, and Qwen3.5's. As with GPT-2's, no match looks behind or runs from a word into a space.
_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{number}| ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letter, number in ((r"\p{L}", r"\p{N}{1,3}"), (r"\p{L}", r"\p{N}"), (r"[\p{L}\p{M}]", r"\p{N}"))
}


class WordCache:
    def __init__(self, backend: Any) -> None:
        self._backend, self.is_used = backend, _keeps_words_apart(json.loads(backend.to_str()))
        self._known: dict[str, bytes] = {}

    def encode(self, texts: list[str]) -> list[bytes]:
        """Each text's tokens, as int32."""
        if not self.is_used:
            return self._encoded(texts)
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        known, rows = self._known, list(map(_CUT.split, texts))
        new = list(set(filterfalse(known.__contains__, chain.from_iterable(rows))))
        known.update(zip(new, self._encoded(new), strict=True))
        results = [b"".join(map(known.__getitem__, words)) for words in rows]
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return results

    def _encoded(self, texts: list[str]) -> list[bytes]:
        return [array("i", it.ids).tobytes() for it in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def _keeps_words_apart(tokenizer: dict[str, Any]) -> bool:
    """Whether cutting a text between a word and the next space is sure to change no token."""

    def steps(part: Any, key: str) -> list[Any]:
        return part.get(key, [part]) if part else []

    def splits(step: Any) -> bool:
        if step["type"] == "Split":
            return step["pattern"].get("Regex") in _PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
        return bool(step["type"] == "ByteLevel" and step["use_regex"])

    *earlier, last = steps(tokenizer["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    return (
        last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and any(map(splits, [*earlier, last]))
        and all(step["type"] == "Digits" or (step["type"] == "Split" and splits(step)) for step in earlier)
        and all(step["type"] == "NFC" for step in steps(tokenizer["normalizer"], "normalizers"))
        and not tokenizer["model"].get("dropout")
        and not any(" " in it["content"] or it["rstrip"] or it["single_word"] for it in tokenizer["added_tokens"])
    )
