"""Which roles are on the same devices."""

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless


def shares_devices(plan: Plan, name: str) -> bool:
    """Whether another role needs this one's memory between its calls."""
    own = plan.process_sets[plan.model_roles[name].processes].devices
    sets = [role.processes for other, role in plan.roles.items() if other != name and not isinstance(role, Deviceless)]
    sets += [role.edge.processes for role in plan.model_roles.values() if role.edge]
    theirs = [part for processes in sets for part in plan.process_sets[processes].devices]
    return any(a.pool == b.pool and a.start < b.stop and b.start < a.stop for a in own for b in theirs)
