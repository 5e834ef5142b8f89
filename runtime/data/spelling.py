"""Tokenizes without asking for offsets or decoding again, which together take longer than the tokens themselves.

Where each token stands for fixed bytes, putting those together shows both that the tokens spell the text and where in
it each one ends.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrl.runtime.data.arrays import as_arrow, as_binary
from distrl.runtime.data.words import WordCache

Spelt = tuple[NDArray[np.int32], NDArray[np.int64]]  # tokens, and the text's bytes up to the end of each

_PROBE = "An  odd text,\n\n with é 二 "
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write each byte as a visible character: itself, or else the next that is free from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_AS_BYTE = {256 + at: byte for at, byte in enumerate(byte for byte in range(256) if byte not in _VISIBLE)}


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        probed = tokenizer(_PROBE, add_special_tokens=False, return_offsets_mapping=True)
        backend = tokenizer.backend_tokenizer
        self._words = WordCache(backend)
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        by_bytes = "Ġ" in "".join(map(backend.id_to_token, probed["input_ids"]))
        pieces = {index: _bytes_of(piece, by_bytes) for piece, index in backend.get_vocab().items()}
        pieces |= {index: text.encode() for index, text in added.items()}
        self._pieces = as_binary([pieces.get(index, b"") for index in range(max(pieces) + 1)])
        # Some tokenizers add a space in front, or leave spaces out of their offsets.
        covered = {at for start, end in probed["offset_mapping"] for at in range(start, end)}
        self.works = len(covered) == len(_PROBE) and next(self.spell([_PROBE])) is not None

    def spell(self, texts: list[str]) -> Iterator[Spelt | None]:
        """None for a text that its tokens do not spell exactly."""
        rows = self._words.encode(texts)
        tokens = np.frombuffer(bytearray().join(rows), np.int32)
        _, offsets, content = self._pieces.take(as_arrow(tokens)).buffers()
        ends, spelt, at = np.frombuffer(offsets, np.int64), content.to_pybytes(), 0
        for text, row in zip(texts, rows, strict=True):
            start, at = at, at + len(row) // tokens.itemsize
            is_exact = spelt[ends[start] : ends[at]] == text.encode()
            yield (tokens[start:at], ends[start + 1 : at + 1] - ends[start]) if is_exact else None


def _bytes_of(piece: str, by_bytes: bool) -> bytes:
    if by_bytes:
        return piece.translate(_AS_BYTE).encode("latin-1", "replace")
    return bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(piece)) else piece.replace("\u2581", " ").encode()
