"""A model: its architecture, and where its weights come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distrl.compiler.plan.architecture import Architecture, Shape

Dtype = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: Architecture
    # The source's config.json was not read, so what a spec cannot write, such as RoPE's base, may be a default.
    provisional: bool = False
    source: str | None = None  # a hub id, an absolute folder or a run's URL; without one the weights are random
    from_run: bool = False  # the source is a run or its checkpoint
    copy: str | None = None  # the model folder that a run then makes of it, when it first starts
    tokenizer: str | None = None
    # The hub commits of those two. A run fills them in when it first starts, and keeps them from then on.
    revision: str | None = None
    tokenizer_revision: str | None = None
    clock: str | None = None  # the time of that first start, which a chat template is told ever after
    chat_template: str | None = None  # its text, in place of the tokenizer's
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def shape(self) -> Shape:
        return self.architecture.shape


def fits_source(key: str, value: object, source: Shape) -> bool:
    """Whether a source's weights load into a shape with this value. A tied head can become a tensor of its own."""
    return key == "context" or value == getattr(source, key) or (key == "tied" and not value)
