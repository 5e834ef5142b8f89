"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of which are dense."""

from distrl.compiler.families.config import Config, layer_type
from distrl.compiler.families.deepseek_v3 import DeepseekV3
from distrl.compiler.families.family import Releases, decoder

_FLASH = decoder(47, 2048, 20, 20, 192, 10_240, 154_880, n_routed_experts=64, moe_intermediate_size=1536)


class Glm4MoeLite(DeepseekV3):
    name, class_name, aliases = "glm4_moe_lite", "Glm4MoeLite", ()
    assumed = DeepseekV3.assumed | {
        "max_position_embeddings": 202_752,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rms_norm_eps": 1e-5,
    }

    def is_dense(self, config: Config, layer: int) -> bool:
        listed = layer_type(config, "mlp_layer_types", layer, ("dense", "sparse"))
        return listed == "dense" if listed else layer == 0

    def releases(self) -> Releases:
        yield "zai-org/GLM-4.7-Flash", _FLASH


FAMILY = Glm4MoeLite()
