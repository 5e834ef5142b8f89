"""Mixtral."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, count, size
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.families.names import Names
from distrl.compiler.plan.architecture import Architecture, Attention, Experts, Shape

_ROWS = {
    "8x7B": decoder(32, 4096, 32, 8, 128, 14_336, 32_000, num_local_experts=8),
    "8x22B": decoder(56, 6144, 48, 8, 128, 16_384, 32_000, num_local_experts=8),
}


class Mixtral(Family):
    name, class_name, is_mixture = "mixtral", "Mixtral", True
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def mixer(self, config: Config, layer: int) -> Attention:
        return attention(config, window=count(config, "sliding_window"))

    def feed_forward(self, config: Config, layer: int) -> Experts:
        return Experts(
            count=size(config, "num_experts" if "num_experts" in config else "num_local_experts"),
            top_k=size(config, "num_experts_per_tok"),
            width=size(config, "intermediate_size"),
            normalize=True,
        )

    def sizes(self, shape: Shape) -> dict[str, Any]:
        sizes = super().sizes(shape)
        del sizes["moe_intermediate_size"]
        return sizes | {"intermediate_size": shape.ffn, "num_local_experts": shape.experts}

    def names(self, architecture: Architecture) -> Names:
        return Names(mlp="block_sparse_moe", up=("w1", "w3"), down="w2")

    def releases(self) -> Releases:
        yield from released("mistralai/Mixtral-{}", _ROWS, "8x7B", "-v0.1|-Instruct-v0.1", 32_768)
        yield from released("mistralai/Mixtral-{}", _ROWS, "8x22B", "-v0.1", 65_536)
        larger = {"8x22B": _ROWS["8x22B"] | {"vocab_size": 32_768}}
        yield from released("mistralai/Mixtral-{}", larger, "8x22B", "-Instruct-v0.1", 65_536)


FAMILY = Mixtral()
