"""The native engine's units of work, which the estimates count in too."""

from collections.abc import Iterable

from distrl.compiler.plan.calls import Value

PAGE_TOKENS = 16
# These bound activations and logits, which the cache's budget does not count.
PREFILL_TOKENS = 4096  # new tokens in one prefill pass
PREFIX_TOKENS = 4 * PREFILL_TOKENS  # cached tokens that one such pass reads, unless a single row has more
DECODE_ROWS = 1024  # completions that are decoded together
DRAW_ROWS = 256  # completions whose logits exist at a time
LOGIT_ROWS = 1024  # the same for the targets of a pass that needs no gradient


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def paged_tokens(rows: int, group: int, prompt: int, new: int) -> int:
    """The room that rows take at their longest. A group shares its prompt's full pages, and copies the last one."""
    own = pages_for(min(prompt, PAGE_TOKENS - 1) + new)
    return (-(-rows // group) * (prompt // PAGE_TOKENS) + rows * own) * PAGE_TOKENS


def pool_tokens(cache_tokens: int, dp: int, samples: Iterable[Value]) -> int:
    """What a replica allocates: `cache_tokens`, or less if that holds all that any of its calls samples."""
    needs = (
        paged_tokens(-(-it.rows // dp), it.group, it.prompt_tokens, it.new_tokens) if it.rows else cache_tokens
        for it in samples
    )
    return min(cache_tokens, max(needs, default=cache_tokens))
