"""Whether two models mean the same tokens by the same ids."""

import json
from typing import Literal, NamedTuple

from distrl.compiler.families.registry import catalogued
from distrl.compiler.models.sources import source_file
from distrl.compiler.plan.model import Model
from distrl.dsl.spec import Reader

_MOST_PADDING = 0.01


class Comparison(NamedTuple):
    verdict: Literal["same", "different", "unsure"]
    evidence: str = ""


def compare_vocabularies(writer: Model, reader: Model, read: Reader) -> Comparison:
    """Embeddings are often padded, so sizes decide only where the tokenizers are not at hand."""
    sizes = writer.shape.vocab, reader.shape.vocab
    by_size = f"their vocabularies have {sizes[0]:,} and {sizes[1]:,} tokens"
    if writer.tokenizer and writer.tokenizer == reader.tokenizer and sizes[0] == sizes[1]:
        return Comparison("same")
    written = _tokens(writer, read)
    if written and (known := _tokens(reader, read)):
        return _compare_tokens(written, known, sizes[1])
    stems = {model.shape.family[:4] for model in (writer, reader)}
    published = all(catalogued(model.tokenizer or "") for model in (writer, reader))
    if sizes[0] == sizes[1]:
        unrelated = len(stems) > 1 and writer.tokenizer and reader.tokenizer
        return Comparison("unsure", "they are of different families") if unrelated else Comparison("same")
    related = len(stems) == 1 or (writer.tokenizer and writer.tokenizer == reader.tokenizer)
    if not related or abs(sizes[0] - sizes[1]) > _MOST_PADDING * max(sizes):
        return Comparison("different", by_size)
    # Qwens whose vocabularies are this close have the same tokens.
    same = (published and stems == {"qwen"}) or (writer.tokenizer and writer.tokenizer == reader.tokenizer)
    return Comparison("same") if same else Comparison("unsure", f"{by_size}, which may be padding")


def needed_vocabulary(model: Model, read: Reader) -> int | None:
    """The rows that a tokenizer from elsewhere needs, where it is at hand and the embedding has fewer."""
    published = catalogued(model.tokenizer or "")
    if model.tokenizer == model.source or (published and published.vocab <= model.shape.vocab):
        return None
    needed = max(_tokens(model, read) or (), default=0) + 1
    return needed if needed > model.shape.vocab else None


def _compare_tokens(written: dict[int, str], known: dict[int, str], size: int) -> Comparison:
    """Added tokens that only one of them has are harmless, if the reader has room for them."""
    if (id := min((id for id, token in written.items() if known.get(id, token) != token), default=None)) is not None:
        return Comparison(
            "different", f"id {id:,} is {written[id]!r} for one tokenizer, and {known[id]!r} for the other"
        )
    if max(written) >= size:
        return Comparison("different", f"one tokenizer has ids up to {max(written):,}, and the reader {size:,} tokens")
    return Comparison("same")


def _tokens(model: Model, read: Reader) -> dict[int, str] | None:
    path = source_file(model.tokenizer, "tokenizer.json", read) if model.tokenizer else None
    if path is None:
        return None
    try:
        document = json.loads(path.read_bytes())  # far larger than the texts that `read` is for
        vocab = document["model"]["vocab"]
        pairs = vocab.items() if isinstance(vocab, dict) else ((token, id) for id, (token, _) in enumerate(vocab))
        added = {int(each["id"]): each["content"] for each in document.get("added_tokens") or ()}
        return {int(id): token for token, id in pairs} | added
    except (OSError, ValueError, LookupError, TypeError):
        return None
