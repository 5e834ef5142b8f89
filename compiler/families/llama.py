"""Llama 3, and the many models that are published as Llamas."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, size
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.plan.architecture import Attention, Dense

_LLAMA = {
    "1B": decoder(16, 2048, 32, 8, 64, 8192, 128_256, tied=True),
    "3B": decoder(28, 3072, 24, 8, 128, 8192, 128_256, tied=True),
    "8B": decoder(32, 4096, 32, 8, 128, 14_336, 128_256),
    "70B": decoder(80, 8192, 64, 8, 128, 28_672, 128_256),
    "405B": decoder(126, 16_384, 128, 8, 128, 53_248, 128_256),
}
_SMOLLM2 = {
    "135M": decoder(30, 576, 9, 3, 64, 1536, 49_152, tied=True),
    "360M": decoder(32, 960, 15, 5, 64, 2560, 49_152, tied=True),
    "1.7B": decoder(24, 2048, 32, 32, 64, 8192, 49_152, tied=True),
}
_DEEPSEEK = {"7b": decoder(30, 4096, 32, 32, 128, 11_008, 102_400)}


class Llama(Family):
    name, class_name = "llama", "Llama"
    assumed: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}

    def mixer(self, config: Config, layer: int) -> Attention:
        bias = bool(config.get("attention_bias"))
        return attention(config, qkv_bias=bias, out_bias=bias)

    def feed_forward(self, config: Config, layer: int) -> Dense:
        return Dense(width=size(config, "intermediate_size"), bias=bool(config.get("mlp_bias")))

    def releases(self) -> Releases:
        yield from released("meta-llama/Meta-Llama-3-{}", _LLAMA, "8B 70B", "|-Instruct", 8192)
        yield from released("meta-llama/Meta-Llama-3.1-{}", _LLAMA, "8B 70B 405B", "|-Instruct", 131_072)
        yield from released("meta-llama/Llama-3.1-{}", _LLAMA, "8B 70B 405B", "|-Instruct", 131_072)
        yield from released("meta-llama/Llama-3.2-{}", _LLAMA, "1B 3B", "|-Instruct", 131_072)
        yield from released("meta-llama/Llama-3.3-{}", _LLAMA, "70B", "-Instruct", 131_072)
        yield from released("HuggingFaceTB/SmolLM2-{}", _SMOLLM2, "135M 360M 1.7B", "|-Instruct", 8192)
        yield from released("deepseek-ai/deepseek-llm-{}", _DEEPSEEK, "7b", "-base|-chat", 4096)


FAMILY = Llama()
