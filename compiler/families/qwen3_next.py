"""Qwen3-Next: the layers of Qwen3.5's mixtures, with a delta net's projections stored in two matrices."""

from distrl.compiler.families.config import Config
from distrl.compiler.families.family import Releases, decoder
from distrl.compiler.families.names import Names
from distrl.compiler.families.qwen3_5_moe import Qwen35Moe, with_shared_expert
from distrl.compiler.plan.architecture import Architecture, FeedForward

_80B = decoder(48, 2048, 16, 2, 256, 5120, 151_936, num_experts=512, moe_intermediate_size=512)


class Qwen3Next(Qwen35Moe):
    name, class_name, aliases = "qwen3_next", "Qwen3Next", ()
    assumed = Qwen35Moe.assumed | {"num_experts_per_tok": 10, "norm_topk_prob": True}

    def feed_forward(self, config: Config, layer: int) -> FeedForward:
        return with_shared_expert(config, layer)

    def names(self, architecture: Architecture) -> Names:
        return Names(shared_expert="shared_expert", delta_inputs=("in_proj_qkvz",) * 4 + ("in_proj_ba",) * 2)

    def releases(self) -> Releases:
        yield "Qwen/Qwen3-Next-80B-A3B-Instruct", _80B | {"max_position_embeddings": 262_144}


FAMILY = Qwen3Next()
