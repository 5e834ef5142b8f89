"""The engines' units of work, which the estimates count in too."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.calls import Call, Value
from distrl.compiler.plan.graph import generations
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.placement import Parallel

ASSUMED_ROWS = 1000  # of a batch whose size is known only when its file is read
SYNC_BUCKET_BYTES = 64 * 2**20  # of weights that are on their way at a time
PAGE_TOKENS = 16
# These bound activations and logits, which the cache's budget does not count.
PREFILL_TOKENS = 4096  # new tokens in one prefill pass
PREFIX_TOKENS = 4 * PREFILL_TOKENS  # cached tokens that one such pass reads, unless a single row has more
GATHERED_TOKENS = 2**18  # that plain latent attention copies from the cache at a time, likewise
DECODE_ROWS = 1024  # completions that are decoded together
DRAW_ROWS = 256  # completions whose logits exist at a time


def in_lockstep(parallel: Parallel) -> bool:
    """Whether a generator's experts are spread over dp replicas, which then all take part in every pass."""
    return parallel.tp % (parallel.ep * parallel.expert_tp) != 0


def decodes_in_graphs(kernels: Kernels, architecture: Architecture, parallel: Parallel) -> bool:
    """A CUDA graph cannot read the experts' loads, as an all-to-all or a product for each expert must."""
    return kernels.fused and (not architecture.experts or (kernels.grouped_experts and not in_lockstep(parallel)))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def paged_tokens(rows: int, group: int, prompt: int, new: int) -> int:
    """The room that rows take at their longest. A group shares its prompt's full pages, and copies the last one."""
    own = pages_for(min(prompt, PAGE_TOKENS - 1) + new)
    return (-(-rows // group) * (prompt // PAGE_TOKENS) + rows * own) * PAGE_TOKENS


def in_flight(calls: Iterable[Call], generator: str) -> list[Value]:
    """For each of its calls, the samples that can be under way together."""
    sampled = ((call.result, call.ahead + 1) for call in generations(calls, generator) if call.result)
    return [replace(value, rows=value.rows and value.rows * batches) for value, batches in sampled]


def pool_tokens(cache_tokens: int, dp: int, samples: Iterable[Value]) -> int:
    """What a replica allocates: `cache_tokens`, or less if that holds all that any of its calls samples."""
    needs = (
        paged_tokens(-(-it.rows // dp), it.group, it.prompt_tokens, it.new_tokens) if it.rows else cache_tokens
        for it in samples
    )
    return min(cache_tokens, max(needs, default=cache_tokens))


def state_slots(cache_tokens: int, dp: int, samples: Iterable[Value]) -> int:
    """The rows for which a replica keeps a recurrent state: as many as its cache holds at their greatest length."""

    def held(it: Value) -> int:
        counts = range(1, min(-(-(it.rows or ASSUMED_ROWS * it.group) // dp), DECODE_ROWS) + 1)
        return bisect_right(
            counts, cache_tokens, key=lambda n: paged_tokens(n, it.group, it.prompt_tokens, it.new_tokens)
        )

    return max([1, *map(held, samples)])
