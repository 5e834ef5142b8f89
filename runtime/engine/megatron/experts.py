"""A mixture of experts. Each rank keeps its experts' matrices one after another, in two 2-D weights."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from distrl.compiler.plan.architecture import Experts
from distrl.runtime.engine.megatron.dense import DenseFeedForward
from distrl.runtime.engine.megatron.projections import LocalLinear, replicated
from distrl.runtime.engine.megatron.routing import Route
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.kernels import matmul, swiglu
from distrl.runtime.weights.shards import FIXED


class Router(TopKRouter):  # type: ignore[misc]
    def __init__(self, kind: Experts, config: Any, groups: Any) -> None:
        super().__init__(config, groups)
        self._kind = kind
        if kind.router == "sigmoid":
            self.register_buffer(FIXED, torch.empty(kind.count))

    def choose(self, tokens: Tensor, experts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts. Those may be given: by the sampler, or by a layer's first pass."""
        config, trains = self.config, self.training and torch.is_grad_enabled()
        has_losses = config.moe_aux_loss_coeff or config.moe_z_loss_coeff is not None
        if config.moe_expert_capacity_factor is not None or (trains and has_losses):
            weights, experts = self._best(self(tokens[:, None])[0], experts)  # a dropped token has a weight of 0
            return weights.float(), experts
        is_plain = tokens.is_cpu or config.moe_router_dtype != "fp32"
        logits = self.gating(tokens) if is_plain else matmul.linear(tokens, self.weight, in_fp32=True)
        if self._kind.router == "sigmoid":
            return self._by_sigmoid(logits.sigmoid(), experts)
        best, experts = self._best(logits if self._kind.normalize else logits.softmax(1), experts)
        return (best.softmax(1) if self._kind.normalize else best).float(), experts

    def _best(self, scores: Tensor, experts: Tensor | None) -> tuple[Tensor, Tensor]:
        return scores.topk(self.topk) if experts is None else (scores.gather(1, experts), experts)

    def _by_sigmoid(self, scores: Tensor, experts: Tensor | None) -> tuple[Tensor, Tensor]:
        kind = self._kind
        if experts is None:
            biased = scores.detach() + getattr(self, FIXED)
            if kind.top_groups < kind.groups:  # a group is as good as its two best experts
                grouped = biased.view(len(biased), kind.groups, -1)
                worst = grouped.topk(2).values.sum(2).topk(kind.groups - kind.top_groups, largest=False).indices
                grouped.scatter_(1, worst[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf)
            experts = biased.topk(kind.top_k).indices
        weights = scores.gather(1, experts)
        if kind.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return (weights * kind.scale).float(), experts


class Mixture(nn.Module):
    def __init__(self, kind: Experts, config: Any, groups: Any, layer: int) -> None:
        super().__init__()
        self._config, self._group = config, groups.tp_ep
        self._place = config.architecture.routed_layers.index(layer)
        self._share = groups.tp.rank() if config.sequence_parallel else 0  # of the batch's tokens, which this rank has
        self.router = Router(kind, config, groups)
        self.router.set_layer_number(min(layer + 1, config.num_layers))
        local = kind.count // config.expert_model_parallel_size
        inner, hidden = kind.width // config.expert_tensor_parallel_size, config.hidden_size
        self.experts = nn.ParameterDict(
            {"fc1": torch.empty(local * 2 * inner, hidden), "fc2": torch.empty(local * hidden, inner)}
        )
        # Experts have replicas of their own under ep, and also when their tp differs from the rest's.
        alike = config.expert_model_parallel_size == 1 and config.expert_tensor_parallel_size == groups.tp.size()
        for weight in self.experts.values():
            vars(weight).update(tensor_model_parallel=True, allreduce=alike)
        # A generator's tp ranks have the same tokens. If they have all experts too, no token need travel.
        self.replicated = not config.sequence_parallel and groups.tp.size() % self._group.size() == 0
        self.shared = DenseFeedForward(kind.shared, config, groups) if kind.shared else None
        self.shared_gate = LocalLinear(replicated(config, 1, hidden)) if kind.shared_gate else None

    def forward(self, hidden: Tensor, batch: PackedBatch, unread: bool) -> tuple[Tensor, None]:
        tokens = hidden.squeeze(1)
        weights, route = self._route(tokens, batch)
        inputs = tokens, weights, self.experts["fc1"], self.experts["fc2"]
        outputs = _Experts.apply(*inputs, route, self._config.kernels, unread)[:, None]  # type: ignore[no-untyped-call]
        if self.shared is None:
            return outputs, None
        if self.shared_gate is None:
            return outputs + self.shared(hidden, batch, unread)[0], None
        return torch.addcmul(outputs, self.shared(hidden, batch, False)[0], self.shared_gate(hidden).sigmoid()), None

    def _route(self, tokens: Tensor, batch: PackedBatch) -> tuple[Tensor, Route]:
        if route := batch.routes.pop(self._place, None):
            return self.router.choose(tokens, route.experts)[0], route
        first = self._share * len(tokens)
        given = None if batch.replayed is None else batch.replayed[first : first + len(tokens), self._place].long()
        weights, experts = self.router.choose(tokens, given)
        batch.note_experts(self._place, first, experts)
        route = Route(experts, self._config, self._group, self.replicated)
        if self.training and self._config.recompute_granularity == "full":
            batch.routes[self._place] = route
        return weights, route


class _Experts(torch.autograd.Function):
    """The router's weights scale the activations, so the backward pass needs no expert's output."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor, route: Route, kernels: Any, unread: bool
    ) -> Tensor:
        rows, scales = route.spread(tokens), route.spread_weights(weights)
        inner = _multiply(rows, fc1, route, kernels.grouped_experts, forward=True)
        activated = swiglu.activate(inner, scales, kernels.fused)
        ctx.save_for_backward(inner, scales, *((rows, activated) if fc1.requires_grad else (None, None)))
        ctx.settings = fc1, fc2, route, kernels
        if unread:
            return torch.empty_like(tokens)
        return route.collect(_multiply(activated, fc2, route, kernels.grouped_experts, forward=True))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inner, scales, rows, activated), (fc1, fc2, route, kernels) = ctx.saved_tensors, ctx.settings

        def through(weight: Tensor, gradient: Tensor, inputs: Tensor | None) -> Tensor:
            if inputs is not None:
                # One product for each expert, since a grouped one could only round to 16 bits and not add.
                totals = matmul.main_grad(weight).chunk(len(route.counts))
                for total, *parts in zip(totals, gradient.split(route.counts), inputs.split(route.counts), strict=True):
                    if len(parts[0]):
                        matmul.add_weight_gradient(total, *parts)
            return _multiply(gradient, weight, route, kernels.grouped_experts, forward=False)

        gradient = through(fc2, route.spread(gradient), activated)
        gradient, of_scales = swiglu.gradients(gradient, inner, scales, kernels.fused)
        gradient = through(fc1, gradient, rows)
        return route.collect(gradient), route.collect_weights(of_scales), None, None, None, None, None


def _multiply(rows: Tensor, weight: Tensor, route: Route, grouped: bool, forward: bool) -> Tensor:
    """Each row by its expert's matrix. Rows after the last expert's get no value."""
    matrices = weight.unflatten(0, (len(route.ends), -1))
    if grouped and len(rows):
        return nn.functional.grouped_mm(rows, matrices.mT if forward else matrices, offs=route.ends)
    outputs = rows.new_empty(len(rows), matrices.shape[1 if forward else 2])
    for expert, (start, stop) in enumerate(pairwise(accumulate(route.counts, initial=0))):
        if start < stop:
            outputs[start:stop] = (matmul.product if forward else matmul.input_gradient)(
                rows[start:stop], matrices[expert]
            )
    return outputs
