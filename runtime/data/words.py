"""Tokenizes each word once. Most of a tokenizer's time goes into splitting text whose words it has seen before."""

import json
import re
import sys
from array import array
from itertools import chain
from typing import Any

from distrl.runtime.data.template import any_of

_SIGN = r"\x00-/:-@\[-`{-\x7f"  # ASCII, but for its letters and digits
_LETTER = r"0-9A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0400-\u045f"  # those that stay letters under NFC, in any Unicode
# A word, with the signs before it. It ends between a letter and a sign, or between other text and a space.
_WORD = re.compile(rf"[{_SIGN}]*+[^{_SIGN}]*+(?:(?<![{_LETTER}])(?!(?<=\S) )[{_SIGN}]++[^{_SIGN}]*+)*+")
_MOST_WORDS = 2**18  # about 40 MB
_LONGEST_WORD = 64
# Llama 3's and GLM's, Qwen's, and Qwen3.5's. As with GPT-2's, no match looks behind or runs past such an end.
_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{number}| ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letter, number in ((r"\p{L}", r"\p{N}{1,3}"), (r"\p{L}", r"\p{N}"), (r"[\p{L}\p{M}]", r"\p{N}"))
}


class WordCache:
    def __init__(self, backend: Any) -> None:
        self._backend, settings = backend, json.loads(backend.to_str())
        self.is_used = _keeps_words_apart(settings) and not backend.encode_special_tokens
        self.is_used &= max(backend.get_vocab().values()) <= sys.maxunicode
        self._added = re.compile(f"({any_of(it['content'] for it in settings['added_tokens']).pattern})")
        self._known: dict[str, str] = {}  # a character for each token, since texts join fastest

    def encode(self, texts: list[str]) -> list[bytes]:
        """Each text's tokens, as int32."""
        if not self.is_used:
            return [array("i", tokens).tobytes() for tokens in self._tokens(texts)]
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        known, rows = self._known, list(map(self._words, texts))
        new = list(set(chain.from_iterable(rows)).difference(known))
        known.update(zip(new, ("".join(map(chr, tokens)) for tokens in self._tokens(new)), strict=True))
        results = ["".join(map(known.__getitem__, words)).encode("utf-32", "surrogatepass")[4:] for words in rows]
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return results

    def _words(self, text: str) -> list[str]:
        words: list[str] = []
        for at, part in enumerate(self._added.split(text)):
            words += [part] if at % 2 else _WORD.findall(part)
        return words

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return [it.ids for it in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def _keeps_words_apart(tokenizer: dict[str, Any]) -> bool:
    """Whether cutting a text into words and added tokens is sure to change no token."""
    added, normalizers = tokenizer["added_tokens"], tokenizer["normalizer"]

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
        and all(step["type"] == "NFC" for step in steps(normalizers, "normalizers"))
        and not tokenizer["model"].get("dropout")
        and not any(it["lstrip"] or it["rstrip"] or it["single_word"] for it in added)
        and (not any(it["normalized"] for it in added) or (not normalizers and all(it["normalized"] for it in added)))
    )
