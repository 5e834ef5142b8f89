"""A reference that syncs holds what its policy trains. One that stands still beside a LoRA policy needs no weights."""

from dataclasses import replace

from distrl.compiler.lower.syncs import policy_of
from distrl.compiler.plan.calls import Call, Infer, Sync
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Following, ModelRole


def with_references(plan: Plan) -> Plan:
    roles, stand_ins = dict(plan.roles), {}
    for name, role in plan.model_roles.items():
        if role.kind != "reference":
            continue
        if source := policy_of(plan.calls, name):
            syncs = (call for call in plan.calls if isinstance(call, Sync) and call.role == name)
            averages = any(call.mix < 1 or call.schedules for call in syncs)
            roles[name] = replace(role, following=Following(lora=plan.model_roles[source].lora, averages=averages))
        elif policy := next((it for it, other in plan.model_roles.items() if _stands_in(plan, other, role)), None):
            stand_ins[name] = policy
            del roles[name]

    def moved(call: Call) -> Call:
        if isinstance(call, Infer) and call.role in stand_ins:
            return replace(call, role=stand_ins[call.role], adapters=False)
        return call

    return replace(plan, roles=roles, calls=tuple(map(moved, plan.calls)))


def _stands_in(plan: Plan, policy: ModelRole, reference: ModelRole) -> bool:
    """Its adapters turned off, the policy computes the same on the same devices, whatever the two layouts are."""

    def computes(role: ModelRole) -> tuple[object, ...]:
        return role.processes, plan.models[role.model], role.dtype, role.megatron, role.edge

    return bool(policy.training and policy.lora and not policy.edge) and computes(policy) == computes(reference)
