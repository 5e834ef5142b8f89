"""Qwen3.5's mixtures, which add a shared expert with a gate."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, size
from distrl.compiler.families.family import Releases, decoder, released
from distrl.compiler.families.qwen3_5 import Qwen35, wrapped
from distrl.compiler.families.qwen3_moe import sparse_feed_forward
from distrl.compiler.plan.architecture import Dense, FeedForward, Shape

# Qwen3-Next has these settings, and Qwen3.5 ignores them.
_ALWAYS = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}

_LARGE = {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024, "linear_num_value_heads": 64}
_ROWS = {
    "35B-A3B": decoder(40, 2048, 16, 2, 256, 0, 248_320, num_experts=256, moe_intermediate_size=512),
    "122B-A10B": decoder(48, 3072, 32, 2, 256, 0, 248_320, num_experts=256) | _LARGE,
    "397B-A17B": decoder(60, 4096, 32, 2, 256, 0, 248_320, num_experts=512, num_experts_per_tok=10) | _LARGE,
}


class Qwen35Moe(Qwen35):
    name, class_name, is_mixture = "qwen3_5_moe", "Qwen3_5Moe", True
    aliases: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text",)
    assumed = Qwen35.assumed | {"num_key_value_heads": 2, "num_experts_per_tok": 8}

    def feed_forward(self, config: Config, layer: int) -> FeedForward:
        return with_shared_expert({**config, **_ALWAYS}, layer)

    def sizes(self, shape: Shape) -> dict[str, Any]:
        return super().sizes(shape) | {"num_experts": shape.experts}

    def further_sizes(self, shape: Shape) -> dict[str, Any]:
        return super().further_sizes(shape) | {"shared_expert_intermediate_size": shape.ffn}

    def releases(self) -> Releases:
        yield from wrapped(released("Qwen/Qwen3.5-{}", _ROWS, "35B-A3B 122B-A10B 397B-A17B", "", 262_144))


def with_shared_expert(config: Config, layer: int) -> FeedForward:
    shared = Dense(width=size(config, "shared_expert_intermediate_size", 512))
    return sparse_feed_forward(config, layer, shared=shared, shared_gate=True)


FAMILY = Qwen35Moe()
