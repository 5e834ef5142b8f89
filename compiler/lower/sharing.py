"""Gives a generator its policy's adapters, and the policy's own tensors where that cannot change a result."""

from dataclasses import replace

from distrl.compiler.lower.syncs import generations_of, is_current, policy_of
from distrl.compiler.plan.calls import Sync
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole


def with_shared_weights(plan: Plan) -> Plan:
    roles = dict(plan.roles)
    for name, role in plan.model_roles.items():
        if role.generation and (source := policy_of(plan.calls, name)):
            policy, lender = plan.model_roles[source], source if _can_share(plan, source, name) else None
            shared = replace(role.generation, shares_weights_with=lender, lora=policy.lora, policy_dtype=policy.dtype)
            roles[name] = replace(role, generation=replace(shared, replay_routing=policy.replays_routing))
    return replace(plan, roles=roles)


def _can_share(plan: Plan, policy: str, generator: str) -> bool:
    calls, roles = [call for call in plan.calls if not call.evaluates], plan.model_roles
    if not _hold_the_same_tensors(roles[policy], roles[generator]):
        return False
    if plan.model_of(policy).architecture.on_transformers and roles[policy].shards_weights:
        return False
    if any(isinstance(call, Sync) and call.role == generator and call.guards for call in calls):
        return False
    return all(is_current(calls, generator, place) for place in generations_of(calls, generator))


def _hold_the_same_tensors(policy: ModelRole, generator: ModelRole) -> bool:
    def tensors(role: ModelRole) -> tuple[object, ...]:
        sizes = role.parallel
        return role.processes, role.model, role.dtype, sizes.tp, sizes.pp, sizes.ep, sizes.expert_tp

    parked = "weights" in policy.park + generator.park
    return tensors(policy) == tensors(generator) and not (parked or policy.edge or generator.on_vllm)
