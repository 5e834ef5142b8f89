"""Turns rows into tokens and targets, and fits them into `max_tokens`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from distrl.runtime import progress
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.rendering import Text, render
from distrl.runtime.data.tokenizer import Span, Tokenizer
from distrl.runtime.data.values import BadRow, at_row
from distrl.runtime.errors import InputError

# A tokenizer takes some hundred bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE = 1 << 17
_OVERLAP = 256  # characters on each side of a window, so that its tokens are those of the whole text


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: NDArray[np.int32]
    targets: NDArray[np.bool_]
    whole: bool = True  # or only the start of a text that is too long
    checked: bool = True  # or work was spared, or a fault overlooked, since it is too long

    def cut(self, part: slice) -> "Encoded":
        targets = self.targets[part].copy()
        targets[:1] = False  # nothing predicts the first token
        return Encoded(self.tokens[part].copy(), targets)


Sides = tuple[Encoded, ...]  # one, or the two of a pair


def encode_rows(rows: list[FileRow], tokenizer: Tokenizer, limit: int, enough: int | None) -> list[Sides]:
    """A row of more than `enough` tokens will not be used, so it may be encoded only far enough to show that."""

    def unusable(text: str) -> bool:
        return enough is not None and len(_by_windows(Text(text, templated=True), tokenizer, enough).tokens) > enough

    encoded: list[Sides] = []
    for group in _rendered_groups(rows, tokenizer, unusable):
        short = [text for _, sides in group for text in sides if len(text.text) <= _CHARACTERS_AT_ONCE]
        results = iter(_encode(short, tokenizer))
        for row, sides in group:
            done = []
            for text in sides:
                if len(text.text) <= _CHARACTERS_AT_ONCE:
                    side, is_exact = next(results)
                elif len((side := _by_windows(text, tokenizer, enough)).tokens) <= limit:
                    ((side, is_exact),) = _encode([text], tokenizer)
                else:
                    done.append(replace(side, checked=False))
                    continue
                try:
                    if not is_exact:
                        tokenizer.check_round_trip(text.text, side.tokens.tolist())
                except BadRow as problem:
                    if enough is None or len(side.tokens) <= limit:
                        raise InputError(f"{row.origin}: {problem}") from None
                    side = replace(side, checked=False)
                done.append(side if text.marked else replace(side, checked=False))
            encoded.append(tuple(done))
    return encoded


def naming(row: FileRow) -> AbstractContextManager[None]:
    progress.advance()
    return at_row(row.origin)


def length(sides: Sides) -> int:
    return max(len(side.tokens) for side in sides)


def truncate(sides: Sides, limit: int, left: bool) -> Sides:
    # Both sides of a pair lose the same start, so that they still answer the same prompt.
    part = slice(length(sides) - limit, None) if left else slice(limit)
    return tuple(side.cut(part) for side in sides)


def shared_tokens(sides: Sides) -> int:
    """How many leading tokens a pair's sides have in common before either has a target."""
    if len(sides) == 1:
        return 0
    first, second = sides
    both = min(len(first.tokens), len(second.tokens))
    return int(np.argmax((first.tokens[:both] != second.tokens[:both]) | first.targets[:both] | second.targets[:both]))


def _rendered_groups(
    rows: list[FileRow], tokenizer: Tokenizer, unusable: Callable[[str], bool]
) -> Iterator[list[tuple[FileRow, tuple[Text, ...]]]]:
    group, size = [], 0
    for row in rows:
        with naming(row):
            sides = render(row, tokenizer, unusable)
        group.append((row, sides))
        size += sum(len(text.text) for text in sides)
        if size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def _encode(texts: list[Text], tokenizer: Tokenizer) -> list[tuple[Encoded, bool]]:
    """With whether its tokens are known to spell the text."""
    if not texts:
        return []
    spelt = tokenizer.spell_all([text.text for text in texts], [text.templated for text in texts])
    others = [text for text, it in zip(texts, spelt, strict=True) if it is None]
    rest = iter(tokenizer.encode_all([it.text for it in others], [it.templated for it in others]) if others else ())
    results = []
    for text, found in zip(texts, spelt, strict=True):
        if found is None:
            tokens, spans = next(rest)
            encoded = _mark(text, tokens, _spans(spans))
        else:
            encoded = _mark_bytes(text, *found)
        encoded.targets[:1] = False  # nothing predicts the first token
        results.append((encoded, found is not None))
    return results


def _mark_bytes(text: Text, tokens: NDArray[np.int32], ends: NDArray[np.int64]) -> Encoded:
    """`ends` counts the text's bytes up to each token's end."""
    targets, plain = np.zeros(len(tokens), dtype=np.bool_), text.text.isascii()
    for span in text.trained:
        start, end = span if plain else (len(text.text[:at].encode()) for at in span)
        targets[ends.searchsorted(start, "right") : ends.searchsorted(end) + 1] = end > start
    return Encoded(tokens, targets)


def _by_windows(text: Text, tokenizer: Tokenizer, enough: int | None) -> Encoded:
    parts, count, end = [], 0, 0
    for start in range(0, len(text.text), _CHARACTERS_AT_ONCE):
        progress.advance()
        left, end = max(0, start - _OVERLAP), start + _CHARACTERS_AT_ONCE
        ((tokens, found),) = tokenizer.encode_all([text.text[left : end + _OVERLAP]], [text.templated or start > 0])
        spans = _spans(found) + left
        own = (spans[:, 0] >= start) & (spans[:, 0] < end)
        parts.append(_mark(text, np.array(tokens)[own].tolist(), spans[own]))
        count += int(own.sum())
        if enough is not None and count > enough:
            break
    tokens_and_targets = np.concatenate([it.tokens for it in parts]), np.concatenate([it.targets for it in parts])
    return replace(Encoded(*tokens_and_targets).cut(slice(None)), whole=end >= len(text.text))


def _spans(spans: list[Span]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(spans)).reshape(-1, 2)


def _mark(text: Text, tokens: list[int], spans: NDArray[np.int64]) -> Encoded:
    targets = np.zeros(len(tokens), dtype=np.bool_)
    for start, end in text.trained:
        targets |= (spans[:, 1] > start) & (spans[:, 0] < end)
    return Encoded(np.array(tokens, dtype=np.int32), targets)
