"""Gives each of a row's tokens its text."""

from dataclasses import dataclass

from distrl.runtime.data.encoding import Encoded
from distrl.runtime.data.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # a character of several tokens is in the last of them
    trained: bool
    special: bool


def tokens_of(side: Encoded, tokenizer: Tokenizer) -> list[Token]:
    """From the ids and not from the row's text, since the ids are what the model gets."""
    ids, tokens = side.tokens.tolist(), []
    context = start = 0
    for at, (id, trained) in enumerate(zip(ids, side.targets.tolist(), strict=True)):
        # Alone, a SentencePiece token loses its space, so each is decoded behind the one before.
        known = tokenizer.decode(ids[context:start], special=True)
        text = tokenizer.decode(ids[context : at + 1], special=True)[len(known) :]
        followed = at + 1 < len(ids) and ids[at + 1] not in tokenizer.added_tokens
        if text.endswith("\ufffd") and followed and at - start < 4 * _LONGEST_CHARACTER:
            text = ""
        else:
            context, start = start, at + 1
        tokens.append(Token(id, text, trained, id in tokenizer.added_tokens))
    return tokens
