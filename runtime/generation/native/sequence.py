"""A completion under way."""

import hashlib
from array import array
from dataclasses import dataclass, field

from torch import Tensor

from distrl.compiler.plan.paging import PAGE_TOKENS
from distrl.runtime.generation.protocol import Completion, FinishReason, Request


@dataclass(eq=False)
class Sample:
    index: int  # of its seed in the request
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Sequence:
    """A prompt and the tokens after it. Samples that have drawn the same so far share one, and are computed once."""

    request: Request
    samples: list[Sample]
    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # the one with its recurrent state, if the model has such
    computed: int = 0  # the leading tokens whose keys and values are in its pages
    published: int = 0  # the leading pages that others can look up
    _digests: list[bytes] = field(default_factory=list)

    @property
    def drawn(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - self.drawn

    def digests(self, pages: int) -> list[bytes]:
        """For each of its first pages, a digest of all the tokens up to that page's end."""
        for page in range(len(self._digests), pages):
            tokens = array("q", self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]).tobytes()
            before = self._digests[-1] if page else self.request.cache_salt.to_bytes(8)
            self._digests.append(hashlib.sha256(before + tokens).digest())
        return self._digests[:pages]

    def fork(self, samples: list[Sample]) -> "Sequence":
        tokens, pages, digests = list(self.tokens), list(self.pages), list(self._digests)
        return Sequence(self.request, samples, tokens, pages, list(self.slots), self.computed, self.published, digests)

    def completions(self, reason: FinishReason, experts: Tensor | None = None) -> list[Completion]:
        return [
            Completion(
                request=self.request.id,
                index=sample.index,
                tokens=self.tokens[len(self.request.prompt) :],
                log_probs=sample.log_probs,
                versions=sample.versions,
                finish_reason=reason,
                experts=experts,
            )
            for sample in self.samples
        ]
