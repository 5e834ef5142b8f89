"""Decides when each vLLM generator sleeps, and how much of its devices it takes."""

from dataclasses import replace
from math import ceil

from distrl.compiler.estimate.footprint import cache_bytes
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.devices import DEVICES
from distrl.compiler.plan.paging import in_flight, pool_tokens
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole, VllmLimits
from distrl.compiler.plan.vllm_config import BLOCK_TOKENS, batch_limits


def with_sleep(plan: Plan) -> Plan:
    """vLLM frees its cache by sleeping, which takes its weights off the device too."""
    sleepers = {name: role for name, role in plan.model_roles.items() if role.on_vllm and shares_devices(plan, name)}
    return replace(plan, roles=plan.roles | {name: replace(it, park=("weights",)) for name, it in sleepers.items()})


def with_vllm_limits(plan: Plan) -> Plan:
    """For a plan that has its estimates."""
    roles = dict(plan.roles)
    for name, role in plan.model_roles.items():
        if role.generation and role.on_vllm:
            roles[name] = replace(role, generation=replace(role.generation, vllm_limits=_limits(plan, name, role)))
    return replace(plan, roles=roles)


def _limits(plan: Plan, name: str, role: ModelRole) -> VllmLimits:
    generation, dp, architecture = role.generation, role.parallel.dp, plan.models[role.model].architecture
    assert generation is not None
    assert plan.estimate is not None
    samples = in_flight(plan.calls, name)
    longest = max((it.prompt_tokens + it.new_tokens for it in samples), default=generation.max_new_tokens + 1)
    rows = max((ceil(it.rows / dp) if it.rows else generation.cache_tokens for it in samples), default=1)
    sequences, tokens = batch_limits(generation, rows)
    # vLLM keeps one block for padding.
    blocks = ceil(max(longest, pool_tokens(generation.cache_tokens, dp, samples)) / BLOCK_TOKENS) + 1
    # vLLM's share is of the whole device, even where the pool's `memory` allows less.
    shares = [
        phase.held[name].total / max(usage.limit_bytes, DEVICES[plan.pools[usage.pool].device].memory_bytes or 0)
        for usage in plan.estimate.devices
        if name in usage.roles and usage.limit_bytes
        for phase in usage.phases
    ]
    estimated = [
        it.held[name].kv_cache for usage in plan.estimate.devices if name in usage.roles for it in usage.phases
    ]
    return VllmLimits(
        max_model_len=min(longest, architecture.context),
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        block_size=BLOCK_TOKENS,
        kv_cache_memory_bytes=max(blocks * BLOCK_TOKENS * cache_bytes(architecture, role), *estimated),
        gpu_memory_utilization=min(1.0, ceil(100 * max(shares)) / 100) if shares else None,
    )
