"""A model's architecture as data: a list of layers, each a mixer of tokens and a feed-forward, by kind."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

TRANSFORMERS = "transformers"  # the family of every model that the transformers engine runs


@dataclass(frozen=True, kw_only=True)
class Attention:
    kind: Literal["attention"] = "attention"
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0  # the keys that a token sees, its own among them; 0 is all
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # the queries' projection also gives a sigmoid gate for each head's output

    splits_tokens: ClassVar = True  # over cp ranks

    @property
    def kernel_width(self) -> int:
        """Of the heads that flash attention is given."""
        return self.head_size


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Keys and values are expanded from one narrow vector for each token, which is all that is cached."""

    kind: Literal["latent_attention"] = "latent_attention"
    heads: int
    query_rank: int  # 0 where queries are not compressed
    latent_size: int
    plain_size: int  # of a query or key, the channels without positions
    rotary_size: int  # and those with, which all heads' keys share
    value_size: int
    sharpness: float = 1.0  # a factor on the scores
    interleaved: bool = True  # RoPE turns neighbouring channels together

    splits_tokens: ClassVar = True

    @property
    def kernel_width(self) -> int:
        return max(self.plain_size + self.rotary_size, self.value_size)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A gated delta net: a short convolution, and a recurrent state for each row in place of a KV cache."""

    kind: Literal["delta_net"] = "delta_net"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    splits_tokens: ClassVar = False
    kernel_width: ClassVar = 0

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True, kw_only=True)
class Dense:
    kind: Literal["dense"] = "dense"
    width: int
    activation: Literal["swiglu", "gelu_tanh"] = "swiglu"
    bias: bool = False

    @property
    def up_width(self) -> int:
        """Of the first projection, which holds the gate too."""
        return self.width * (2 if self.activation == "swiglu" else 1)


@dataclass(frozen=True, kw_only=True)
class Experts:
    kind: Literal["experts"] = "experts"
    count: int
    top_k: int
    width: int  # of each
    # A sigmoid router chooses by its scores plus a bias that training leaves alone, and weights by the scores.
    router: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False  # the chosen experts' weights are scaled to sum to 1
    scale: float = 1.0  # and then by this
    groups: int = 1
    top_groups: int = 1  # that a token's experts come from
    shared: Dense | None = None  # takes every token
    shared_gate: bool = False


Mixer = Attention | LatentAttention | DeltaNet
FeedForward = Dense | Experts


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 0
    # Frequencies that turn fewer than `slow_turns` times in the original context are divided by `factor`,
    # those that turn more than `fast_turns` times are kept, and those between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    attention_factor: float = 1.0
    truncate: bool = True  # YaRN's blend starts and ends at whole channels


@dataclass(frozen=True, kw_only=True)
class Rope:
    channels: int  # of a head, those that turn
    base: float = 10_000.0
    scaling: RopeScaling | None = None


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes that a spec can write."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int  # in latent attention, without the rotary channels
    ffn: int  # per expert in a mixture
    vocab: int
    context: int
    tied: bool
    experts: int = 0  # 0 in a dense model
    top_k: int = 0


LayerCounts = tuple[tuple[Layer, int], ...]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    hidden: int
    vocab: int
    context: int
    tied: bool
    kinds: tuple[Layer, ...]  # the distinct layers
    pattern: tuple[int, ...]  # for each layer, its place in `kinds`
    rope: Rope | None  # None where positions are learned
    norm: Literal["rms", "zero_centred_rms", "layer"] = "rms"  # a zero-centred gain is stored less 1
    norm_eps: float = 1e-6
    init_std: float = 0.02
    wrapped: bool = False  # it is the text model inside one that also sees
    model_type: str | None = None  # on the transformers engine, where the layers here are a guess

    def __hash__(self) -> int:
        """The search's caches ask often, and hashing every layer would show in a compile's time."""
        return hash((self.family, self.hidden, len(self.pattern)))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.kinds[place] for place in self.pattern)

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        return tuple(dict.fromkeys(kind.mixer for kind in self.kinds))

    @cached_property
    def experts(self) -> Experts | None:
        """All layers that have experts have the same."""
        return next((it.feed_forward for it in self.kinds if isinstance(it.feed_forward, Experts)), None)

    @cached_property
    def dense(self) -> tuple[Dense, ...]:
        """The feed-forwards that tp cuts: those of dense layers, and shared experts."""
        found = (it if isinstance(it, Dense) else it.shared for it in (kind.feed_forward for kind in self.kinds))
        return tuple(dict.fromkeys(filter(None, found)))

    @cached_property
    def routed_layers(self) -> tuple[int, ...]:
        return tuple(place for place, it in enumerate(self.layers) if isinstance(it.feed_forward, Experts))

    @property
    def on_transformers(self) -> bool:
        return self.family == TRANSFORMERS

    @property
    def has_untrained_tensors(self) -> bool:
        """A router's bias or a vision tower, which no checkpoint holds. A model of transformers may have either."""
        return self.on_transformers or self.wrapped or (self.experts is not None and self.experts.router == "sigmoid")

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(mixer, DeltaNet) for mixer in self.mixers)

    @cached_property
    def shape(self) -> Shape:
        mixer, experts = min(self.mixers, key=lambda it: isinstance(it, DeltaNet)), self.experts
        match mixer:
            case Attention():
                heads, kv_heads, size = mixer.heads, mixer.kv_heads, mixer.head_size
            case LatentAttention():
                heads, kv_heads, size = mixer.heads, mixer.heads, mixer.plain_size
            case DeltaNet():
                heads, kv_heads, size = mixer.value_heads, mixer.key_heads, mixer.key_size
        return Shape(
            family=self.family,
            layers=len(self.pattern),
            hidden=self.hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            ffn=(experts or self.dense[0]).width,
            vocab=self.vocab,
            context=self.context,
            tied=self.tied,
            experts=experts.count if experts else 0,
            top_k=experts.top_k if experts else 0,
        )

    def counts(self, spans: Iterable[range] | None = None) -> LayerCounts:
        """How many layers of each kind lie in the spans, or in the whole model."""
        found = Counter[int]()
        for span in [range(len(self.pattern))] if spans is None else spans:
            found.update(self.pattern[span.start : span.stop])
        return tuple((self.kinds[place], found[place]) for place in sorted(found))


def patterned(layers: Iterable[Layer]) -> tuple[tuple[Layer, ...], tuple[int, ...]]:
    """An architecture's `kinds` and `pattern`."""
    places: dict[Layer, int] = {}
    pattern = tuple(places.setdefault(layer, len(places)) for layer in layers)
    return tuple(places), pattern
