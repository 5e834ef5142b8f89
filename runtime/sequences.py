"""What roles and a language-model engine say to each other. It names no engine, so another could take its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Row:
    tokens: Tensor  # int64
    # True at each token whose prediction counts: its log-prob, or the value just before it. Never the first token.
    targets: Tensor
    # Rows of one group start with the same `shared` tokens, none of them a target, which an engine may compute once.
    group: int = -1
    shared: int = 0


@dataclass(frozen=True)
class Outputs:
    """A micro-batch's results in fp32: one number per target, row after row."""

    rows: Sequence[int]  # positions in the list that the engine was given
    scores: Tensor  # log-probs, or a scalar head's values
    entropy: Tensor | None = None
    # The same log-probs at another temperature. It is collective, so every rank that has these rows must ask.
    scores_at: Callable[[float], Tensor] | None = None


# Gives a micro-batch's share of the whole mini-batch's loss: the engine only adds the shares' gradients up.
Loss = Callable[[Outputs], Tensor]


@dataclass(frozen=True)
class Request:
    prompt: Tensor
    seeds: Sequence[int]  # one for each completion; its tokens depend on nothing else that is random


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    end_tokens: frozenset[int] = frozenset()
    token_limit: int | None = None  # ids from here on are never drawn: the tokenizer has no text for them
    should_stop: Callable[[Sequence[int]], bool] | None = None  # asked after each token, with the completion so far


@dataclass(frozen=True)
class Completion:
    tokens: Tensor  # the end token included
    log_probs: Tensor  # in the distribution that was sampled, after its cuts; when greedy, in the model's own
    finished: bool  # False when it ran into `max_new_tokens`


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]: ...

    def park(self) -> None: ...

    def wake(self) -> None: ...
