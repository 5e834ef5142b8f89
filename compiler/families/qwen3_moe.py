"""Qwen3's mixtures."""

from typing import Any, ClassVar

from distrl.compiler.families.config import BadConfig, Config, count, size
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.plan.architecture import Attention, Dense, Experts, FeedForward, Shape

_ROWS = {
    "30B-A3B": decoder(48, 2048, 32, 4, 128, 6144, 151_936, num_experts=128, moe_intermediate_size=768),
    "235B-A22B": decoder(94, 4096, 64, 4, 128, 12_288, 151_936, num_experts=128, moe_intermediate_size=1536),
}


class Qwen3Moe(Family):
    name, class_name, is_mixture = "qwen3_moe", "Qwen3Moe", True
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "sliding_window": 4096,
    }

    def mixer(self, config: Config, layer: int) -> Attention:
        bias = bool(config.get("attention_bias"))
        window = count(config, "sliding_window") if config.get("use_sliding_window") else 0
        return attention(config, qk_norm=True, qkv_bias=bias, out_bias=bias, window=window)

    def feed_forward(self, config: Config, layer: int) -> FeedForward:
        return sparse_feed_forward(config, layer)

    def sizes(self, shape: Shape) -> dict[str, Any]:
        return super().sizes(shape) | {"num_experts": shape.experts}

    def releases(self) -> Releases:
        yield from released("Qwen/Qwen3-{}", _ROWS, "30B-A3B 235B-A22B", "", 40_960)
        yield from released("Qwen/Qwen3-{}", _ROWS, "30B-A3B", "-Base", 32_768)
        yield from released("Qwen/Qwen3-{}", _ROWS, "30B-A3B 235B-A22B", "-Instruct-2507|-Thinking-2507", 262_144)


def sparse_feed_forward(config: Config, layer: int, **options: Any) -> FeedForward:
    if not isinstance(dense := config.get("mlp_only_layers") or [], list):
        raise BadConfig("`mlp_only_layers` must be a list")
    if layer in dense or (layer + 1) % size(config, "decoder_sparse_step", 1):
        return Dense(width=size(config, "intermediate_size"))
    return Experts(
        count=size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        top_k=size(config, "num_experts_per_tok"),
        width=size(config, "moe_intermediate_size"),
        normalize=bool(config.get("norm_topk_prob")),
        **options,
    )


FAMILY = Qwen3Moe()
