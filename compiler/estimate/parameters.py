"""Parameter counts: a whole model's, and what one rank holds."""

from functools import lru_cache
from typing import NamedTuple

from distrl.compiler.cost.base import Rank
from distrl.compiler.cost.layers import layer_costs
from distrl.compiler.estimate.stages import Stage
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.megatron_config import padded_vocab
from distrl.compiler.plan.placement import Parallel

_SCALAR_HEAD = ("critic", "reward_model")


class Held(NamedTuple):
    """One rank's parameters. The experts' are apart because they have their own dp groups."""

    dense: int
    expert: int = 0
    adapters: int = 0
    outside: int = 0  # the part of `dense` that is outside the layers

    @property
    def total(self) -> int:
        return self.dense + self.expert + self.adapters


def count_parameters(architecture: Architecture, kind: str = "policy") -> int:
    whole = Stage(0, (range(len(architecture.pattern)),), embedding=True, head=True)
    return held_parameters(architecture, kind, Parallel(), whole).total


def has_vocabulary_head(kind: str) -> bool:
    return kind not in _SCALAR_HEAD


def local_vocab(architecture: Architecture, tp: int) -> int:
    return padded_vocab(architecture.vocab, tp) // tp


@lru_cache(maxsize=256)
def held_parameters(
    architecture: Architecture, kind: str, parallel: Parallel, stage: Stage, lora_rank: int = 0
) -> Held:
    hidden = architecture.hidden
    norm, table = hidden * (2 if architecture.norm == "layer" else 1), local_vocab(architecture, parallel.tp) * hidden
    outside = table + (0 if architecture.rope else architecture.context * hidden) if stage.embedding else 0
    if stage.head:
        outside += norm
        if not has_vocabulary_head(kind):
            outside += hidden
        elif not (architecture.tied and stage.embedding):  # a tied head on another rank is a copy
            outside += table
    dense, expert, adapted = outside, 0, 0
    for mixer, feed_forward, times in layer_costs(architecture, Rank(parallel), stage.spans):
        dense += times * (2 * norm + mixer.parameters + feed_forward.parameters)
        expert += times * feed_forward.expert_parameters
        adapted += times * (mixer.adapted_widths + feed_forward.adapted_widths)
    return Held(dense, expert, lora_rank * adapted, outside)


def largest_matrix(architecture: Architecture) -> int:
    """In a layer."""
    return max(max(it.mixer.largest_matrix, it.feed_forward.largest_matrix) for it in layer_costs(architecture, Rank()))
