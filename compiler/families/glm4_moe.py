"""GLM-4.5 to 4.7: a sigmoid router, a shared expert, dense first layers and partial RoPE."""

from typing import Any, ClassVar

from distrl.compiler.families.config import BadConfig, Config, count, number, read_rope, size
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.plan.architecture import Dense, Experts, FeedForward, Mixer, Rope, Shape

_AIR = {"n_routed_experts": 128, "moe_intermediate_size": 1408, "attention_bias": True}
_LARGE = _AIR | {
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 3,
    "use_qk_norm": True,
}
_ROWS = {"4.5-Air": decoder(46, 4096, 96, 8, 128, 10_944, 151_552) | _AIR}
_ROWS |= dict.fromkeys(("4.5", "4.7"), decoder(92, 5120, 96, 8, 128, 12_288, 151_552) | _LARGE)


class Glm4Moe(Family):
    name, class_name, is_mixture = "glm4_moe", "Glm4Moe", True
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
    }

    fixed = Family.fixed | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def mixer(self, config: Config, layer: int) -> Mixer:
        return attention(config, qkv_bias=bool(config.get("attention_bias")), qk_norm=bool(config.get("use_qk_norm")))

    def feed_forward(self, config: Config, layer: int) -> FeedForward:
        if self.is_dense(config, layer):
            return Dense(width=size(config, "intermediate_size"))
        experts, groups = size(config, "n_routed_experts"), size(config, "n_group", 1)
        top_k, top_groups = size(config, "num_experts_per_tok"), size(config, "topk_group", 1)
        each = experts // groups
        if experts % groups or top_groups > groups or each * top_groups < top_k or each < min(groups, 2):
            raise BadConfig(
                f"a token cannot take {top_k} of {experts} experts from `topk_group` = {top_groups} "
                f"of `n_group` = {groups} equal groups, each of at least 2"
            )
        width, shared = size(config, "moe_intermediate_size"), count(config, "n_shared_experts")
        return Experts(
            count=experts,
            top_k=top_k,
            width=width,
            router="sigmoid",
            normalize=bool(config.get("norm_topk_prob")),
            scale=number(config, "routed_scaling_factor", 1),
            groups=groups,
            top_groups=top_groups,
            shared=Dense(width=shared * width) if shared else None,
        )

    def is_dense(self, config: Config, layer: int) -> bool:
        return layer < count(config, "first_k_dense_replace")

    def rope(self, config: Config) -> Rope:
        return read_rope(config, attention(config).head_size, partial=True)

    def sizes(self, shape: Shape) -> dict[str, Any]:
        return super().sizes(shape) | {"n_routed_experts": shape.experts}

    def further_sizes(self, shape: Shape) -> dict[str, Any]:
        dense = {"first_k_dense_replace": min(1, shape.layers - 1), "intermediate_size": (shape.top_k + 1) * shape.ffn}
        return dense | {"n_group": 1, "topk_group": 1}

    def releases(self) -> Releases:
        yield from released("zai-org/GLM-{}", _ROWS, "4.5-Air 4.5", "", 131_072)
        yield from released("zai-org/GLM-{}", _ROWS, "4.7", "", 202_752)


FAMILY = Glm4Moe()
