"""A model's sizes, and where its weights come from."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gpt2"]
Dtype = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int  # per expert in a mixture
    vocab: int
    context: int
    tied: bool
    experts: int = 0  # 0 in a dense model
    top_k: int = 0


@dataclass(frozen=True, kw_only=True)
class Model:
    shape: Shape
    source: str | None = None  # a hub id or an absolute folder; without one the weights are random
    tokenizer: str | None = None
    # The hub commits of those two. A run fills them in when it first starts, and keeps them from then on.
    revision: str | None = None
    tokenizer_revision: str | None = None
    clock: str | None = None  # the time of that first start, which a chat template is told ever after


def fits_source(key: str, value: object, source: Shape) -> bool:
    """Whether a source's weights load into a shape with this value. A tied head can become a tensor of its own."""
    return key == "context" or value == getattr(source, key) or (key == "tied" and not value)
