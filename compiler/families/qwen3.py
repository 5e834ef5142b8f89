"""Qwen3's dense models."""

from distrl.compiler.families.config import Config
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.families.qwen2 import Qwen2, window_of
from distrl.compiler.plan.architecture import Attention

_ROWS = {
    "0.6B": decoder(28, 1024, 16, 8, 128, 3072, 151_936, tied=True),
    "1.7B": decoder(28, 2048, 16, 8, 128, 6144, 151_936, tied=True),
    "4B": decoder(36, 2560, 32, 8, 128, 9728, 151_936, tied=True),
    "8B": decoder(36, 4096, 32, 8, 128, 12_288, 151_936),
    "14B": decoder(40, 5120, 40, 8, 128, 17_408, 151_936),
    "32B": decoder(64, 5120, 64, 8, 128, 25_600, 151_936),
}


class Qwen3(Family):
    name, class_name = "qwen3", "Qwen3"
    assumed = Qwen2.assumed | {"head_dim": 128}

    def mixer(self, config: Config, layer: int) -> Attention:
        bias = bool(config.get("attention_bias"))
        return attention(config, qk_norm=True, qkv_bias=bias, out_bias=bias, window=window_of(config, layer))

    def releases(self) -> Releases:
        yield from released("Qwen/Qwen3-{}", _ROWS, "0.6B 1.7B 4B 8B 14B 32B", "", 40_960)
        yield from released("Qwen/Qwen3-{}", _ROWS, "0.6B 1.7B 4B 8B 14B", "-Base", 32_768)
        yield from released("Qwen/Qwen3-{}", _ROWS, "4B", "-Instruct-2507|-Thinking-2507", 262_144)


FAMILY = Qwen3()
