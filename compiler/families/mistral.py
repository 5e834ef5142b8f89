"""Mistral: a Llama whose attention may have a sliding window."""

from typing import Any, ClassVar

from distrl.compiler.families.config import Config, count
from distrl.compiler.families.family import Family, Releases, attention, decoder, released
from distrl.compiler.plan.architecture import Attention

_ROWS = {
    "v0.1": decoder(32, 4096, 32, 8, 128, 14_336, 32_000),
    "Instruct-v0.3": decoder(32, 4096, 32, 8, 128, 14_336, 32_768, sliding_window=None),
}


class Mistral(Family):
    name, class_name = "mistral", "Mistral"
    assumed: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    fixed = Family.fixed | {"layer_types": ()}  # transformers reads such a file as another model

    def mixer(self, config: Config, layer: int) -> Attention:
        return attention(config, window=count(config, "sliding_window"))

    def releases(self) -> Releases:
        yield from released("mistralai/Mistral-7B-{}", _ROWS, "v0.1 Instruct-v0.3", "", 32_768)


FAMILY = Mistral()
