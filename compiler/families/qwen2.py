"""Qwen2 and Qwen2.5."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, count, layer_type
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.plan.architecture import Attention

_ROWS = {
    "0.5B": decoder(24, 896, 14, 2, 64, 4864, 151_936, tied=True),
    "1.5B": decoder(28, 1536, 12, 2, 128, 8960, 151_936, tied=True),
    "3B": decoder(36, 2048, 16, 2, 128, 11_008, 151_936, tied=True),
    "7B": decoder(28, 3584, 28, 4, 128, 18_944, 152_064),
    "14B": decoder(48, 5120, 40, 8, 128, 13_824, 152_064),
    "32B": decoder(64, 5120, 40, 8, 128, 27_648, 152_064),
    "72B": decoder(80, 8192, 64, 8, 128, 29_568, 152_064),
}


class Qwen2(Family):
    name, class_name = "qwen2", "Qwen2"
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def mixer(self, config: Config, layer: int) -> Attention:
        return attention(config, qkv_bias=True, window=window_of(config, layer))

    def releases(self) -> Releases:
        yield from released("Qwen/Qwen2-{}", _ROWS, "0.5B 1.5B 7B 72B", "", 131_072)
        yield from released("Qwen/Qwen2-{}", _ROWS, "0.5B 1.5B 7B 72B", "-Instruct", 32_768)
        yield from released("Qwen/Qwen2.5-{}", _ROWS, "0.5B 3B", "", 32_768)
        yield from released("Qwen/Qwen2.5-{}", _ROWS, "1.5B 7B 14B 32B 72B", "", 131_072)
        yield from released("Qwen/Qwen2.5-{}", _ROWS, "0.5B 1.5B 3B 7B 14B 32B 72B", "-Instruct", 32_768)
        yield from released("Qwen/Qwen2.5-Math-{}", _ROWS, "1.5B 7B 72B", "|-Instruct", 4096)
        yield from released("Qwen/Qwen2.5-Coder-{}", _ROWS, "0.5B 1.5B 3B 7B 14B 32B", "|-Instruct", 32_768)


def window_of(config: Config, layer: int) -> int:
    listed = layer_type(config, "layer_types", layer, ("full_attention", "sliding_attention"))
    slides = listed == "sliding_attention" if listed else layer >= count(config, "max_window_layers")
    return count(config, "sliding_window") if slides and config.get("use_sliding_window") else 0


FAMILY = Qwen2()
