"""Finds the cost of each kind of layer."""

from functools import lru_cache
from typing import NamedTuple

from distrl.compiler.cost.attention import AttentionCost
from distrl.compiler.cost.base import FeedForwardCost, MixerCost, Rank
from distrl.compiler.cost.delta_net import DeltaNetCost
from distrl.compiler.cost.dense import DenseCost
from distrl.compiler.cost.experts import ExpertsCost
from distrl.compiler.cost.latent_attention import LatentAttentionCost
from distrl.compiler.plan.architecture import (
    Architecture,
    Attention,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    LatentAttention,
    Mixer,
)


class LayerCost(NamedTuple):
    mixer: MixerCost
    feed_forward: FeedForwardCost
    times: int  # that such a layer occurs


@lru_cache(maxsize=4096)
def layer_costs(
    architecture: Architecture, rank: Rank, spans: tuple[range, ...] | None = None
) -> tuple[LayerCost, ...]:
    """Of the layers in the spans, or of all."""
    return tuple(
        LayerCost(_mixer(it.mixer, architecture, rank), _feed_forward(it.feed_forward, architecture, rank), times)
        for it, times in architecture.counts(spans)
    )


def _mixer(kind: Mixer, architecture: Architecture, rank: Rank) -> MixerCost:
    match kind:
        case Attention():
            return AttentionCost(kind, architecture, rank)
        case LatentAttention():
            return LatentAttentionCost(kind, architecture, rank)
        case DeltaNet():
            return DeltaNetCost(kind, architecture, rank)


def _feed_forward(kind: FeedForward, architecture: Architecture, rank: Rank) -> FeedForwardCost:
    match kind:
        case Dense():
            return DenseCost(kind, architecture, rank)
        case Experts():
            return ExpertsCost(kind, architecture, rank)
