"""From a pass to log-probs, entropy or values, at the targets alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from distrl.compiler.plan.kernels import LOGIT_ROWS, Kernels
from distrl.runtime.engine.log_probs import Softmax, log_probs
from distrl.runtime.engine.packing import Packed
from distrl.runtime.engine.transformers.batches import Alone, Inputs
from distrl.runtime.engine.transformers.network import Network
from distrl.runtime.transfer import upload


class Head:
    """One pass of the model, which can be scored at several temperatures."""

    def __init__(self, network: Network, inputs: Inputs, packed: Packed, kernels: Kernels) -> None:
        self._network, self._packed, self._kernels = network, packed, kernels
        if network.is_scalar or network.tail:
            self._states = network.hidden(inputs).index_select(0, packed.sources)
        else:
            self._states = network.own_logits(inputs, packed.sources)
        module = network.model.score if network.is_scalar else network.skeleton.head
        self._weight, self._bias = module.weight, getattr(module, "bias", None)

    def score(self, temperature: float, entropy: bool) -> tuple[Tensor, Tensor | None]:
        """One fp32 number for each of the micro-batch's targets."""
        packed, tail, states = self._packed, self._network.tail, self._states
        if self._network.is_scalar:
            values = functional.linear(states.float(), self._weight.float())
            results = values.index_select(0, upload(packed.predictors, states.device))
        elif tail and not tail.cap and self._bias is None and len(states):
            softmax = Softmax(len(self._weight), temperature / tail.scale, entropy, Alone())
            weight = _with_main_grad(self._weight)
            results = log_probs(states, weight, packed.predictors, packed.labels, softmax, self._kernels)
        else:
            results = self._in_slices(temperature, entropy)
        results = torch.zeros_like(results).index_copy(0, packed.places, results)
        return results[:, 0], results[:, 1] if entropy and not self._network.is_scalar else None

    def _in_slices(self, temperature: float, entropy: bool) -> Tensor:
        """The backward pass computes each slice again, so that only one is ever held in fp32."""
        tail, rows = self._network.tail, self._packed.predictors

        def of_slice(states: Tensor, at: Tensor) -> Tensor:
            logits = tail(functional.linear(states, self._weight, self._bias).float()) if tail else states.float()
            every = (logits / temperature).log_softmax(1)
            chosen = every[at[0], at[1]]
            # A model may rule tokens out with minus infinity.
            spread = [-(every.exp() * every.clamp(min=-1e4)).sum(1)[at[0]]] if entropy else []
            return torch.stack([chosen, *spread], 1)

        results, at = [], np.stack([rows, self._packed.labels])
        for number, piece in enumerate(self._states.split(LOGIT_ROWS)):
            own = upload(
                np.ascontiguousarray(at[:, rows // LOGIT_ROWS == number] - [[number * LOGIT_ROWS], [0]]), piece.device
            )
            again = len(self._states) > LOGIT_ROWS and torch.is_grad_enabled()
            results.append(checkpoint(of_slice, piece, own, use_reentrant=False) if again else of_slice(piece, own))
        return torch.cat(results)


def _with_main_grad(weight: Tensor) -> Tensor:
    """Our kernels add a weight's gradient to its `main_grad`, which FSDP2's weights lack."""
    if hasattr(weight, "main_grad") or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    total = torch.zeros_like(weight, dtype=torch.float32)
    result: Tensor = _Collected.apply(weight, total)  # type: ignore[no-untyped-call]
    vars(result)["main_grad"] = total
    return result


class _Collected(torch.autograd.Function):
    """Autograd reaches it after all users of its result, and it then hands on what they have added up."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total, ctx.dtype = total, weight.dtype
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor, None]:
        return ctx.total.to(ctx.dtype), None
