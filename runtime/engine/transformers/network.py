"""Calls a model of transformers, and takes logits only where they are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distrl.compiler.plan.kernels import Kernels
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.engine.transformers import attention
from distrl.runtime.engine.transformers.batches import Inputs
from distrl.runtime.kernels.matmul import product
from distrl.runtime.weights.table import has_scalar_head
from distrl.runtime.weights.transformers.skeleton import Skeleton

T = TypeVar("T")
# Stands in for the model's head, and takes the head itself and its input.
HeadStandIn = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class Tail:
    """What a model does to its head's product."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class Network(nn.Module):
    """The root of FSDP2's tree, so whatever reads the head's weights runs inside `forward`."""

    def __init__(self, skeleton: Skeleton, kernels: Kernels) -> None:
        super().__init__()
        self.model, self.skeleton = skeleton.module, skeleton
        self.is_scalar = has_scalar_head(skeleton.role)
        self.attention = attention.PackedAttention(kernels)
        self.tail: Tail | None = None  # where our head equals the model's
        self._own_attention = skeleton.text_config._attn_implementation
        attention.serve(skeleton.decoder, self.attention)

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def hidden(self, inputs: Inputs) -> Tensor:
        """What the head reads: [tokens, width]."""
        if self.is_scalar:
            states: Tensor = self.skeleton.decoder(**self._arguments(inputs))[0]
            return states.flatten(0, 1)
        seen = []

        def keep(_: object, states: Tensor) -> Tensor:
            seen.append(states.flatten(0, -2))
            return states.new_zeros(1, 1, len(self.skeleton.head.weight))

        self.call(keep, **self._arguments(inputs))
        return seen[0]

    def own_logits(self, inputs: Inputs, places: Tensor) -> Tensor:
        """The model's own, for these of the batch's tokens."""
        arguments = self._arguments(inputs)
        output = self.call(lambda head, states: head(states.flatten(0, -2).index_select(0, places)[None]), **arguments)
        logits: Tensor = output.logits[0]
        return logits

    def with_product(self, inputs: Inputs, given: Tensor) -> Tensor:
        """The model's logits, had its head given these values."""
        logits: Tensor = self.call(lambda *_: given.clone(), **self._arguments(inputs)).logits
        return logits

    def logits(self, hidden: Tensor) -> Tensor:
        """Our head's, without gradients."""
        assert self.tail is not None
        return self.tail(product(hidden, self.skeleton.head.weight, self.skeleton.head.bias).float())

    def call(self, stand_in: HeadStandIn, **arguments: Any) -> Any:
        head = self.skeleton.head
        own = head.forward
        head.forward = lambda states: stand_in(own, states)
        try:
            return self.model(**arguments, return_dict=True)
        finally:
            head.forward = own

    def use_attention(self, packed: bool) -> None:
        # The public setter would also write to the configurations of a wrapper's other parts.
        self.skeleton.text_config._attn_implementation_internal = attention.NAME if packed else self._own_attention

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        self.use_attention(packed=isinstance(inputs, PackedBatch))
        if not isinstance(inputs, PackedBatch):
            return {"input_ids": inputs.tokens, "use_cache": False}
        self.attention.start(inputs)
        tokens = inputs.tokens[None]
        # Without a mask, transformers would read the positions back from the device to look for rows.
        mask = torch.ones_like(tokens, dtype=torch.bool)
        return {"input_ids": tokens, "position_ids": inputs.positions[None], "attention_mask": mask, "use_cache": False}
