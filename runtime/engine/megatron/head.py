"""From hidden states to log-probs, entropy or values, at the targets alone. No rank holds the whole vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from distrl.compiler.plan.kernels import Kernels
from distrl.runtime.engine.log_probs import Softmax, log_probs
from distrl.runtime.engine.packing import Packed
from distrl.runtime.kernels.matmul import linear
from distrl.runtime.transfer import upload


@dataclass(frozen=True)
class Head:
    weight: Tensor
    scalar: bool
    vocab: int
    groups: Any
    kernels: Kernels

    def score(self, hidden: Tensor, packed: Packed, temperature: float, entropy: bool) -> tuple[Tensor, Tensor | None]:
        """One fp32 number for each of the micro-batch's targets, the same on every tp and cp rank."""
        # Every tp rank has a part of a vocabulary's gradient, but the whole of a scalar head's.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=not self.scalar, group=self.groups.tp
        )
        hidden = hidden.squeeze(1).index_select(0, packed.sources)
        if self.scalar:
            values = torch.nn.functional.linear(hidden.float(), self.weight.float())
            results = values.index_select(0, upload(packed.predictors, hidden.device))
        else:
            first = self.groups.tp.rank() * len(self.weight)
            softmax = Softmax(max(self.vocab - first, 0), float(temperature), entropy, self.groups.tp)
            results = log_probs(hidden, self.weight, packed.predictors, packed.labels - first, softmax, self.kernels)
        results = results.new_zeros(sum(packed.counts), results.shape[1]).index_copy(0, packed.places, results)
        # Every cp rank computes the same loss on whole rows, and takes the gradient of its own targets.
        results = tensor_parallel.reduce_from_tensor_model_parallel_region(results, group=self.groups.cp)
        return results[:, 0], results[:, 1] if entropy and not self.scalar else None

    def all_logits(self, hidden: Tensor) -> Tensor:
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(linear(hidden, self.weight), self.groups.tp)
        whole: Tensor = logits[:, : self.vocab].float()
        return whole
