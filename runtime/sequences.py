"""What roles and a training engine say to each other. It names no engine, so another could take its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Row:
    tokens: Tensor  # int64
    # True at each token whose prediction counts: its log-prob, or the value just before it. Never the first token.
    targets: Tensor
    # Rows of one group start with the same `shared` tokens, none of them a target, which an engine may compute once.
    group: int = -1
    shared: int = 0
    # Those that the sampler chose, for the trainer to replay: [tokens but the last, layers with experts, top k].
    experts: Tensor | None = None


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
