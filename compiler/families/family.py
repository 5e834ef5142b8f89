"""What a family must say. The defaults are a dense decoder's, so a family overrides only where it differs."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from distrl.compiler.families.config import BadConfig, Config, UnsupportedSetting, layer_count, number, read_rope, size
from distrl.compiler.families.names import Names
from distrl.compiler.plan.architecture import (
    Architecture,
    Attention,
    Dense,
    FeedForward,
    Layer,
    Mixer,
    Rope,
    Shape,
    patterned,
)

Releases = Iterator[tuple[str, dict[str, Any]]]  # hub ids, each with the part of its config.json that is checked


class Family:
    name: ClassVar[str]  # also its `model_type`
    aliases: ClassVar[tuple[str, ...]] = ()  # other `model_type`s
    class_name: ClassVar[str]  # in transformers, without "ForCausalLM"
    is_mixture: ClassVar = False
    # What transformers assumes where config.json is silent.
    assumed: ClassVar[dict[str, Any]] = {}
    # Settings that change the maths, each with the only values that are computed here.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}
    norm: ClassVar[Literal["rms", "zero_centred_rms", "layer"]] = "rms"

    def read(self, config: Config) -> Architecture:
        config = self.assumed | dict(config)
        for key, allowed in (self.fixed | {"is_causal": (True,), "per_layer_config": ({},)}).items():
            if config.get(key) is not None and config[key] not in allowed:
                raise UnsupportedSetting(key, config[key], allowed)
        layers = range(layer_count(config, "num_hidden_layers"))
        kinds, pattern = patterned(Layer(self.mixer(config, it), self.feed_forward(config, it)) for it in layers)
        if self.is_mixture and all(isinstance(each.feed_forward, Dense) for each in kinds):
            raise BadConfig(
                f"its settings leave all {len(layers)} layers dense, and {self.name} is a mixture of experts"
            )
        return Architecture(
            family=self.name,
            hidden=size(config, "hidden_size"),
            vocab=size(config, "vocab_size"),
            context=size(config, "max_position_embeddings"),
            tied=bool(config.get("tie_word_embeddings")),
            kinds=kinds,
            pattern=pattern,
            rope=self.rope(config),
            norm=self.norm,
            norm_eps=number(config, "rms_norm_eps", 1e-6),
            init_std=number(config, "initializer_range", 0.02),
        )

    def mixer(self, config: Config, layer: int) -> Mixer:
        return attention(config)

    def feed_forward(self, config: Config, layer: int) -> FeedForward:
        return Dense(width=size(config, "intermediate_size"))

    def rope(self, config: Config) -> Rope | None:
        return read_rope(config, attention(config).head_size, partial=False)

    def sizes(self, shape: Shape) -> dict[str, Any]:
        """The keys of config.json that hold the shape, as every version of transformers spells them."""
        return {
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.hidden,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_size,
            "moe_intermediate_size" if self.is_mixture else "intermediate_size": shape.ffn,
            "vocab_size": shape.vocab,
            "max_position_embeddings": shape.context,
            "tie_word_embeddings": shape.tied,
        } | ({"num_experts_per_tok": shape.top_k} if self.is_mixture else {})

    def further_sizes(self, shape: Shape) -> dict[str, Any]:
        """For a model without a source: those that a spec cannot write, and whose defaults fit no other shape."""
        return {}

    def names(self, architecture: Architecture) -> Names:
        return Names()

    def model_class(self, scalar_head: bool, wrapped: bool) -> str:
        return self.class_name + ("ForSequenceClassification" if scalar_head else "ForCausalLM")

    def releases(self) -> Releases:
        """For the catalogue."""
        yield from ()


def attention(config: Config, **options: Any) -> Attention:
    heads = size(config, "num_attention_heads")
    head_size = size(config, "head_dim", size(config, "hidden_size") // heads or None)
    return Attention(heads=heads, kv_heads=size(config, "num_key_value_heads", heads), head_size=head_size, **options)


def decoder(*sizes: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    """A catalogue's row: layers, hidden size, heads, KV heads, head size, dense width and vocabulary."""
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size vocab_size"
    return dict(zip(keys.split(), sizes, strict=True)) | {"tie_word_embeddings": tied} | more


def released(pattern: str, rows: dict[str, dict[str, Any]], sizes: str, endings: str, context: int) -> Releases:
    """`sizes` are keys of `rows`, parted by spaces. `endings` are parted by "|"."""
    for each in sizes.split():
        for ending in endings.split("|"):
            yield pattern.format(each + ending), rows[each] | {"max_position_embeddings": context}
