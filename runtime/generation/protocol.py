"""What a generator's worker and a generation engine say to each other. It names no engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor

from distrl.runtime import progress
from distrl.runtime.weights.slices import Views

FinishReason = Literal["stop", "length", "abort"]
Detokenize = Callable[[Sequence[int]], str]  # with special tokens


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What all of an engine's requests have in common."""

    end_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()  # a completion ends with the token that finishes one of these texts
    token_limit: int | None = None  # ids from here on are never drawn: the tokenizer has no text for them


@dataclass(frozen=True, kw_only=True)
class Request:
    id: int
    prompt: Sequence[int]
    seeds: Sequence[int]  # one for each completion, below 2**63; its tokens depend on nothing else that is random
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()  # beside the engine's own
    priority: int = 0  # the lowest is served first, and preempted last
    cache_salt: int = 0  # only requests with the same one share a cached prefix


@dataclass(frozen=True, kw_only=True)
class Completion:
    request: int
    index: int  # of its seed
    tokens: list[int]  # the end token included
    # In the distribution that was sampled, after its cuts. Greedy ones are at temperature 1, without top_p and top_k.
    log_probs: list[float]
    versions: list[int]  # of the weights that drew each token
    finish_reason: FinishReason
    # Where the plan asks: those of the prompt's tokens and of all these but the last, as in a training `Row`.
    experts: Tensor | None = field(default=None, compare=False)


class Generator(Protocol):
    """One rank of an engine that lasts as long as the run. The tp ranks of a replica all make the same calls."""

    def submit(self, request: Request) -> None:
        """Queues the request, or raises InputError if it could never be served."""

    def busy(self) -> bool:
        """Whether `step` has work to do."""

    def step(self) -> list[Completion]:
        """Does a small piece of work, and gives the completions that ended in it."""

    def abort(self, request: int) -> list[Completion]:
        """Ends the request, and gives its open completions as far as they have come."""

    def sleep(self) -> None:
        """Frees the cache, and the weights if the role parks them, for other roles on the same devices."""

    def wake(self) -> None: ...

    def weights(self) -> Views:
        """This rank's slices of the weights that training changes, to be read or written."""

    def weights_changed(self, version: int, keep_cache: bool = False) -> None:
        """Follows every write to the weights. Without `keep_cache`, nothing that older ones computed is used again."""

    def close(self) -> None: ...


def generate(generator: Generator, requests: Iterable[Request]) -> list[Completion]:
    """All completions, in the order of their requests' ids and their seeds."""
    for request in requests:
        generator.submit(request)
    completions = []
    while generator.busy():
        completions += generator.step()
        progress.advance()
    return sorted(completions, key=lambda completion: (completion.request, completion.index))


class Endings:
    """Decides where a completion ends, so that every engine ends it in the same place."""

    def __init__(self, sampling: Sampling, detokenize: Detokenize) -> None:
        self._sampling, self._detokenize = sampling, detokenize

    def reason(self, request: Request, tokens: Sequence[int], drawn: int) -> FinishReason | None:
        """`tokens` ends with the `drawn` tokens of the completion so far."""
        if tokens[-1] in self._sampling.end_tokens:
            return "stop"
        if (stop := self._sampling.stop + request.stop) and drawn >= request.min_new_tokens:
            # A token holds at least one byte, so a stop text that just ended lies within this many.
            reach = max(len(text.encode()) + 1 for text in stop)
            tail = self._detokenize(tokens[-min(reach, drawn) :])
            if any(text in tail for text in stop):
                return "stop"
        return "length" if drawn == request.max_new_tokens else None
