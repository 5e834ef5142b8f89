"""From hidden states to log-probs, entropy or values, at the targets alone. No rank holds the whole vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from distrl.compiler.plan.paging import LOGIT_ROWS
from distrl.runtime.engine.packing import Packed
from distrl.runtime.kernels.matmul import linear

# Finite, so that its product with a probability of zero is zero.
_IMPOSSIBLE = -1e20


@dataclass(frozen=True)
class Head:
    weight: Tensor
    scalar: bool
    vocab: int
    groups: Any

    def score(self, hidden: Tensor, packed: Packed, temperature: float, entropy: bool) -> tuple[Tensor, Tensor | None]:
        """One fp32 number for each of the micro-batch's targets, the same on every tp and cp rank."""
        # Every tp rank has a part of a vocabulary's gradient, but the whole of a scalar head's.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=not self.scalar, group=self.groups.tp
        )
        hidden = hidden.squeeze(1).index_select(0, packed.sources)
        if self.scalar:
            results = torch.nn.functional.linear(hidden.float(), self.weight.float())[packed.predictors]
        elif torch.is_grad_enabled():
            results = self._log_probs(hidden, packed.predictors, packed.labels, temperature, entropy)
        else:
            slices = []
            for number, piece in enumerate(hidden.split(LOGIT_ROWS)):
                inside = packed.predictors // LOGIT_ROWS == number
                predictors, labels = packed.predictors[inside] % LOGIT_ROWS, packed.labels[inside]
                slices.append(self._log_probs(piece, predictors, labels, temperature, entropy))
            results = torch.cat(slices)
        results = results.new_zeros(sum(packed.counts), results.shape[1]).index_copy(0, packed.places, results)
        # Every cp rank computes the same loss on whole rows, and takes the gradient of its own targets.
        results = tensor_parallel.reduce_from_tensor_model_parallel_region(results, group=self.groups.cp)
        return results[:, 0], results[:, 1] if entropy and not self.scalar else None

    def all_logits(self, hidden: Tensor) -> Tensor:
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(linear(hidden, self.weight), self.groups.tp)
        whole: Tensor = logits[:, : self.vocab].float()
        return whole

    def _log_probs(self, hidden: Tensor, rows: Tensor, labels: Tensor, temperature: float, entropy: bool) -> Tensor:
        first = self.groups.tp.rank() * len(self.weight)
        logits = linear(hidden, self.weight).float()
        results: Tensor = _LogProbs.apply(  # type: ignore[no-untyped-call]
            logits, (rows, labels - first), max(self.vocab - first, 0), temperature, entropy, self.groups.tp
        )
        return results


class _LogProbs(torch.autograd.Function):
    """Columns of log-probs and, if asked, entropy. It works in the logits' own memory, the largest in a pass."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, at: tuple[Tensor, Tensor], real: int, temperature: float, entropy: bool, group: Any
    ) -> Tensor:
        """`at` has each target's row and column. Columns from `real` on are padding."""
        logits, (rows, labels) = logits.detach(), at
        if temperature != 1:
            logits /= temperature
        logits[:, real:] = _IMPOSSIBLE
        logits -= _reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX, group)
        here = (labels >= 0) & (labels < logits.shape[1])
        labels = labels * here
        chosen = _reduce(logits[rows, labels] * here, dist.ReduceOp.SUM, group)[:, None]
        weights = logits.exp() if entropy else logits.exp_()
        total = _reduce(weights.sum(1, keepdim=True), dist.ReduceOp.SUM, group)
        mean = _reduce(weights.mul_(logits).sum(1, keepdim=True), dist.ReduceOp.SUM, group) / total if entropy else None
        ctx.save_for_backward(logits, rows, labels, here, total, mean)
        ctx.temperature = temperature
        log_probs = chosen - total.log()[rows]
        return log_probs if mean is None else torch.cat([log_probs, (total.log() - mean)[rows]], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, rows, labels, here, total, mean = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        by_row = -gradient.new_zeros(len(kept), gradient.shape[1]).index_add_(0, rows, gradient) / total
        if mean is None:
            result = kept.mul_(by_row)
        else:
            result = kept.exp()
            result.mul_(kept.sub_(mean).mul_(by_row[:, 1:]).add_(by_row[:, :1]))
        return result.index_put_((rows, labels), gradient[:, 0] * here, accumulate=True), None, None, None, None, None


def _reduce(values: Tensor, operation: Any, group: Any) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(values, operation, group)
    return values
