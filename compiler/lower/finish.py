"""Fills in what follows once every role's layout is settled: estimates, schedules, rank tables and kernels."""

from dataclasses import replace

from distrl.compiler.estimate.annotate import with_estimates
from distrl.compiler.estimate.edge_time import lags_of
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.layout.parts import with_parts
from distrl.compiler.lower.vllm import with_vllm_limits
from distrl.compiler.plan.plan import Plan


def finished(plan: Plan) -> Plan:
    plan = with_vllm_limits(with_estimates(plan))
    roles, jobs = dict(plan.roles), jobs_of(plan)
    for name, role in plan.model_roles.items():
        if edge := role.edge:
            edge = replace(edge, lags=lags_of(jobs[name], role, edge))
        role = with_parts(name, replace(role, edge=edge))
        if not role.on_vllm:  # which brings its own
            parts = tuple(replace(part, kernels=jobs[name].kernels(role, part.on_edge)) for part in role.parts)
            if plan.models[role.model].architecture.on_transformers:  # its own code computes the experts
                parts = tuple(replace(it, kernels=replace(it.kernels, grouped_experts=False)) for it in parts)
            role = replace(role, parts=parts)
        roles[name] = role
    return replace(plan, roles=roles)
