"""A tiny model with every kind of layer that a real one has."""

from dataclasses import replace

from distrl.compiler.plan.architecture import (
    Architecture,
    Attention,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Mixer,
    patterned,
)

_WIDTH, _HEADS, _HEAD_SIZE = 64, 8, 8


def tiny_architecture(architecture: Architecture, layers: int) -> Architecture:
    kinds = [Layer(_mixer(each.mixer), _feed_forward(each.feed_forward)) for each in architecture.kinds]
    distinct, pattern = patterned(kinds[place * len(kinds) // layers] for place in range(layers))
    rope = architecture.rope
    if rope:
        is_whole = any(isinstance(it, Attention) and it.head_size == rope.channels for it in architecture.mixers)
        rope = replace(rope, channels=_HEAD_SIZE if is_whole else _HEAD_SIZE // 2)
    return replace(architecture, hidden=_WIDTH, kinds=distinct, pattern=pattern, rope=rope, wrapped=False)


def _mixer(kind: Mixer) -> Mixer:
    size = _HEAD_SIZE
    match kind:
        case Attention():
            return replace(kind, heads=_HEADS, kv_heads=_HEADS if kind.kv_heads == kind.heads else 2, head_size=size)
        case LatentAttention():
            narrow = replace(kind, query_rank=min(kind.query_rank, 2 * size), latent_size=2 * size)
            return replace(narrow, heads=_HEADS, plain_size=size, rotary_size=size // 2, value_size=size)
        case DeltaNet():
            return replace(kind, key_heads=_HEADS, value_heads=_HEADS, key_size=size, value_size=size)


def _feed_forward(kind: FeedForward) -> FeedForward:
    match kind:
        case Dense():
            return replace(kind, width=_WIDTH)
        case Experts():
            shared = kind.shared and replace(kind.shared, width=_WIDTH)
            return replace(
                kind, count=4, top_k=2, width=_WIDTH, groups=min(kind.groups, 2), top_groups=1, shared=shared
            )
