"""DeepSeek-V3 and R1, Kimi K2 and Moonlight: latent attention, with the experts that GLM-4.5 also has."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, count, read_rope, rope_settings, size, yarn_gain
from distrl.compiler.families.family import Releases, decoder, released
from distrl.compiler.families.glm4_moe import Glm4Moe
from distrl.compiler.plan.architecture import LatentAttention, Rope, Shape

_V3 = decoder(61, 7168, 128, 128, 128, 18_432, 129_280, n_routed_experts=256, moe_intermediate_size=2048)
_ONE_GROUP = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MOONLIGHT = {"n_routed_experts": 64, "moe_intermediate_size": 1408, "n_shared_experts": 2, "num_experts_per_tok": 6}
_ROWS = {
    "V3": _V3,
    "R1": _V3,
    "K2": decoder(61, 7168, 64, 64, 128, 18_432, 163_840, n_routed_experts=384, moe_intermediate_size=2048)
    | _ONE_GROUP,
    "16B-A3B": decoder(27, 2048, 16, 16, 128, 11_264, 163_840, q_lora_rank=None) | _MOONLIGHT | _ONE_GROUP,
}


class DeepseekV3(Glm4Moe):
    name, class_name = "deepseek_v3", "DeepseekV3"
    aliases: ClassVar[tuple[str, ...]] = ("kimi_k2",)
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    fixed = Glm4Moe.fixed | {"attention_bias": (False,), "moe_layer_freq": (1,)}

    def mixer(self, config: Config, layer: int) -> LatentAttention:
        rope = rope_settings(config)
        is_sharpened = self.rope(config).scaling and rope.get("mscale_all_dim")
        return LatentAttention(
            heads=size(config, "num_attention_heads"),
            query_rank=count(config, "q_lora_rank"),
            latent_size=size(config, "kv_lora_rank"),
            plain_size=size(config, "qk_nope_head_dim"),
            rotary_size=size(config, "qk_rope_head_dim"),
            value_size=size(config, "v_head_dim"),
            sharpness=yarn_gain(rope, "mscale_all_dim") ** 2 if is_sharpened else 1.0,
            interleaved=bool(config.get("rope_interleave", True)),
        )

    def rope(self, config: Config) -> Rope:
        return read_rope(config, size(config, "qk_rope_head_dim"), partial=False)

    def sizes(self, shape: Shape) -> dict[str, Any]:
        sizes = super().sizes(shape)
        del sizes["head_dim"]
        return sizes | {"qk_nope_head_dim": shape.head_size}

    def further_sizes(self, shape: Shape) -> dict[str, Any]:
        """In DeepSeek-V3's proportions."""
        size = shape.head_size
        widths = {"q_lora_rank": 12 * size, "kv_lora_rank": 4 * size, "v_head_dim": size}
        return super().further_sizes(shape) | widths | {"qk_rope_head_dim": max(2, size // 4 * 2)}

    def releases(self) -> Releases:
        yield from released("deepseek-ai/DeepSeek-{}", _ROWS, "V3", "|.1", 163_840)
        yield from released("deepseek-ai/DeepSeek-{}", _ROWS, "R1", "", 163_840)
        yield from released("moonshotai/Kimi-{}", _ROWS, "K2", "-Instruct", 131_072)
        yield from released("moonshotai/Moonlight-{}", _ROWS, "16B-A3B", "|-Instruct", 8192)


FAMILY = DeepseekV3()
