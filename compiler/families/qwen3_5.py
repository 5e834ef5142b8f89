"""Qwen3.5's dense models: gated delta nets in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Any, ClassVar

from distrl.compiler.families.config import BadConfig, Config, layer_type, read_rope, size
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.families.names import Names
from distrl.compiler.plan.architecture import Architecture, DeltaNet, Mixer, Rope, Shape

_WRAPPED = Names(
    embedding="model.language_model.embed_tokens.weight",
    layers="model.language_model.layers",
    final_norm="model.language_model.norm",
    untrained="model.visual.",
    shared_expert="shared_expert",
)

_ROWS = {
    "0.8B": decoder(24, 1024, 8, 2, 256, 3584, 248_320, tied=True, linear_num_value_heads=16),
    "2B": decoder(24, 2048, 8, 2, 256, 6144, 248_320, tied=True, linear_num_value_heads=16),
    "4B": decoder(32, 2560, 16, 4, 256, 9216, 248_320, tied=True),
    "9B": decoder(32, 4096, 16, 4, 256, 12_288, 248_320),
    "27B": decoder(64, 5120, 24, 4, 256, 17_408, 248_320, linear_num_value_heads=48),
}


class Qwen35(Family):
    name, class_name, norm = "qwen3_5", "Qwen3_5", "zero_centred_rms"
    aliases: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }

    fixed = Family.fixed | {"attn_output_gate": (True,)}

    def read(self, config: Config) -> Architecture:
        if (text := config.get("text_config")) is None:
            return super().read(config)
        if not isinstance(text, dict):
            raise BadConfig("`text_config` must be an object")
        if text.get("quantization_config") is not None:
            raise BadConfig("a `quantization_config` inside `text_config` is not supported")
        inner = super().read(text)
        return replace(inner, wrapped=True, tied=bool(config.get("tie_word_embeddings", inner.tied)))

    def mixer(self, config: Config, layer: int) -> Mixer:
        listed = layer_type(config, "layer_types", layer, ("full_attention", "linear_attention"))
        if listed == "full_attention" if listed else (layer + 1) % size(config, "full_attention_interval", 4) == 0:
            bias = bool(config.get("attention_bias"))
            return attention(config, qk_norm=True, gated=True, qkv_bias=bias, out_bias=bias)
        keys, values = size(config, "linear_num_key_heads", 16), size(config, "linear_num_value_heads", 32)
        if values % keys:
            raise BadConfig(f"`linear_num_value_heads` ({values}) must divide by `linear_num_key_heads` ({keys})")
        return DeltaNet(
            key_heads=keys,
            value_heads=values,
            key_size=size(config, "linear_key_head_dim", 128),
            value_size=size(config, "linear_value_head_dim", 128),
            taps=size(config, "linear_conv_kernel_dim", 4),
        )

    def rope(self, config: Config) -> Rope:
        return read_rope(config, attention(config).head_size, partial=True)

    def further_sizes(self, shape: Shape) -> dict[str, Any]:
        heads = {"linear_num_key_heads": shape.heads, "linear_num_value_heads": 2 * shape.heads}
        widths = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), shape.head_size // 2)
        text = {"model_type": next(iter(self.aliases), self.name), "full_attention_interval": min(4, shape.layers)}
        return heads | widths | text

    def names(self, architecture: Architecture) -> Names:
        return _WRAPPED if architecture.wrapped else Names(shared_expert="shared_expert")

    def model_class(self, scalar_head: bool, wrapped: bool) -> str:
        if wrapped:
            return self.class_name + ("ForSequenceClassification" if scalar_head else "ForConditionalGeneration")
        return super().model_class(scalar_head, wrapped)

    def releases(self) -> Releases:
        yield from wrapped(released("Qwen/Qwen3.5-{}", _ROWS, "0.8B 2B 4B 9B 27B", "", 262_144))


def wrapped(releases: Releases) -> Releases:
    for source, text in releases:
        yield source, {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}


FAMILY = Qwen35()
