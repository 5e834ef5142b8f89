"""Builds the plan's roles. A role with a mistake, or without a known shape, is left out."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from distrl.compiler.context import Context
from distrl.compiler.estimate.parameters import count_parameters
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.graph.judges import rubric_of
from distrl.compiler.graph.workers import resolved_method
from distrl.compiler.layout.resolve import Request, resolve_layout
from distrl.compiler.plan.devices import DEVICES
from distrl.compiler.plan.model import Dtype
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import (
    Edge,
    EnvironmentRole,
    Generation,
    Lora,
    ModelRole,
    Optimizer,
    RewardRole,
    Role,
    Symbol,
    Training,
    WorkerRole,
    is_url,
)
from distrl.compiler.roles.layouts import BAD_EDGE, edge_request_of, request_of
from distrl.compiler.roles.lora import check_targets
from distrl.compiler.roles.megatron import megatron_settings
from distrl.compiler.roles.transformers import check_transformers
from distrl.compiler.roles.vllm import layout_fault, uses_vllm, vllm_layout, vllm_settings, with_spread_experts
from distrl.compiler.words import listed
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.edit import set_keys
from distrl.dsl.schema import roles

UNSUPPORTED_DTYPE = Check(
    "unsupported-dtype",
    "error",
    "A model's dtype is one that its device cannot compute in. On a GPU the default is bf16, which a V100 or T4 lacks.",
    example="""
      pool main { device = v100 }
    - model tiny { source = "HuggingFaceTB/SmolLM2-135M" }
    + model tiny { source = "HuggingFaceTB/SmolLM2-135M", dtype = fp16 }""",
    context=SUPERVISED,
)
_OPEN_KEYS = ("micro_batch", "recompute", "offload", "park", "distributed_optimizer")


class Roles:
    def __init__(self, context: Context, processes: Mapping[str, str]) -> None:
        self.resolved: dict[str, Role] = {}
        self.layouts: dict[str, Parallel] = {}  # by the key of a role or an edge; also where the shape is unknown
        self.requests: dict[str, Request] = {}
        self.open_keys: dict[str, frozenset[str]] = {}  # those that are `auto`
        self._context, self._processes = context, processes
        for name, block in context.spec.roles.items():
            with context.attempt():
                self.resolved[name] = self._role(name, block)

    def legal(self, role: str, parallel: Parallel) -> tuple[int, ...] | None:
        """The role's layers under these sizes, or None if it cannot have them."""
        edge = self.layouts.get(f"{role}.edge")
        if self._context.kind(role) == "generator" and parallel.pp * parallel.cp > 1:
            return None
        shape = self.requests[role].shape
        if shape and uses_vllm(self._context.spec.roles[role]) and layout_fault(shape, parallel):
            return None
        return None if edge and edge.dp > parallel.dp else self.requests[role].layers(parallel)

    def _role(self, name: str, block: roles.Role) -> Role:
        if isinstance(block, roles.Reward):
            rubric = rubric_of(self._context, name, block) if block.judge else None
            return replace(
                RewardRole(**dict(block)), function=block.function and Symbol(*block.function), rubric=rubric
            )
        if isinstance(block, roles.Environment):
            return _environment(self._context, block)
        if isinstance(block, roles.ModelRole):
            return self._model_role(name, block)
        methods = {method: resolved_method(self._context, name, block, method) for method in block.method}
        return WorkerRole(
            worker_class=Symbol(*block.worker_class),
            args=dict(block.args),
            methods=methods,
            parallel=self._lay_out(request_of(self._context, name, block)),
            processes=self._processes.get(name, ""),
        )

    def _lay_out(self, request: Request) -> Parallel:
        on_vllm = uses_vllm(self._context.spec.roles.get(request.owner))
        request = self.requests[request.owner] = with_spread_experts(self._context, request) if on_vllm else request
        layout = resolve_layout(self._context, request)
        self.layouts[request.owner] = (on_vllm and vllm_layout(self._context, request)) or layout
        return self.layouts[request.owner]

    def _model_role(self, name: str, block: roles.ModelRole) -> ModelRole:
        context, edge = self._context, None
        check_transformers(context, name, block)
        check_targets(context, name, block)
        megatron, dtype = megatron_settings(context, name, block), _dtype(context, name, block.model)
        generation = _generation(context, name, block) if isinstance(block, roles.Generator) else None
        if written_edge := getattr(block, "edge", None):
            with context.attempt():
                edge = self._edge(name, written_edge)
        parallel = self._lay_out(request_of(context, name, block))
        if edge and edge.parallel.dp > parallel.dp:
            raise Refusal(
                BAD_EDGE(
                    f"the edge of `{name}` has {edge.parallel.dp:,} replicas, and the role only dp = {parallel.dp:,}",
                    context.spec.mark(f"{name}.edge.pool"),
                    context.spec.mark(f"{name}.parallel.dp"),
                    help="raise the edge's `tp`, or give it fewer devices",
                )
            )
        request = self.requests[name]
        if request.architecture is None or (written_edge and not edge):
            raise Refusal
        automatic = {key for key in _OPEN_KEYS if getattr(block, key, None) == "auto"}
        if request.open_sizes or automatic:
            self.open_keys[name] = request.open_sizes | automatic
        kind = "reward_model" if isinstance(block, roles.RewardModel) else context.kind(name)
        return ModelRole(
            kind=cast(Any, kind),
            model=block.model,
            dtype=dtype,
            parameters=count_parameters(request.architecture, kind),
            processes=self._processes.get(name, ""),
            parallel=parallel,
            layers=request.layers(parallel) or (),
            micro_batch=_chosen(getattr(block, "micro_batch", None), 1),
            micro_tokens=getattr(block, "micro_tokens", None),
            park=_chosen(block.park, ()),
            training=_training(block) if isinstance(block, roles.TrainedRole) else None,
            generation=generation,
            edge=edge,
            megatron=megatron,
        )

    def _edge(self, name: str, block: roles.Edge) -> Edge:
        return Edge(
            parallel=self._lay_out(edge_request_of(self._context, name, block)),
            processes=self._processes.get(f"{name}.edge", ""),
            first_layers=block.first_layers,
            last_layers=block.last_layers,
            latency=block.latency,
            bandwidth=block.bandwidth,
        )


def _environment(context: Context, block: roles.Environment) -> EnvironmentRole:
    has_commands = not all(map(is_url, block.mcp))
    return replace(
        EnvironmentRole(**dict(block)),
        tools=tuple(Symbol(*tool) for tool in block.tools),
        environment_class=Symbol(*block.environment_class) if block.environment_class else None,
        agent=Symbol(*block.agent) if block.agent else None,
        folder=os.path.abspath((context.spec.source.path or Path()).parent) if has_commands else None,
    )


def _chosen(value: Any, placeholder: object) -> Any:
    return placeholder if value == "auto" else value


def _training(block: roles.TrainedRole) -> Training:
    training = Training(
        optimizer=Optimizer(**dict(block.optimizer)),
        recompute=_chosen(block.recompute, "none"),
        offload=_chosen(block.offload, ()),
        overlap_grad_reduce=block.overlap_grad_reduce,
        distributed_optimizer=_chosen(block.distributed_optimizer, False),
        replay_routing=isinstance(block, roles.Policy) and block.replay_routing,
    )
    lora = block.lora if isinstance(block, roles.Policy) else None
    adapters = Lora(rank=lora.rank, alpha=lora.alpha or 2.0 * lora.rank, targets=lora.targets) if lora else None
    return replace(training, lora=adapters)


def _generation(context: Context, role: str, block: roles.Generator) -> Generation:
    return Generation(
        max_new_tokens=block.max_new_tokens,
        cache_tokens=block.cache_tokens or 0,
        min_new_tokens=block.min_new_tokens,
        top_p=block.top_p,
        top_k=block.top_k,
        stop=block.stop,
        engine=block.engine,
        layout_independent=block.engine == "native",
        vllm=vllm_settings(context, role, block),
    )


def _dtype(context: Context, role: str, model: str) -> Dtype:
    spec, own = context.spec, context.devices.get(role, ())
    given = spec.models[model].dtype if model in spec.models and model not in spec.doubtful else "fp32"
    dtype: Dtype = given or ("bf16" if any(context.pools[part.pool].device != "cpu" for part in own) else "fp32")
    for part in (*own, *context.devices.get(f"{role}.edge", ())):
        device = DEVICES.get(context.pools[part.pool].device)
        if device and not device.supports(dtype):
            context.unsized.add(role)
            context.report(
                UNSUPPORTED_DTYPE(
                    f"`{model}` is in {dtype}, which the {device.name} devices of `{part.pool}` cannot compute in",
                    spec.mark(f"{model}.dtype", "" if given else f"{dtype} is the default on a GPU"),
                    spec.mark(f"{part.pool}.device"),
                    help=f"set `dtype` to {listed(reversed(device.flops), 'or')}",
                    fix=set_keys(spec, {f"{model}.dtype": "fp16"}),
                )
            )
    return dtype
