"""Writes and reads plan.json."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from distrl.compiler.plan.calls import Draw, Generate, Sync
from distrl.compiler.plan.formats import NewerFormatError
from distrl.compiler.plan.graph import inputs_of, role_of
from distrl.compiler.plan.migrations import PLAN_FORMAT
from distrl.compiler.plan.placement import Parallel, Part
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Edge, ModelRole, WorkerRole
from distrl.compiler.plan.secrets import concealed


class PlanFileError(Exception):
    """The file is not a plan that this version can run."""


class NewerPlanError(PlanFileError, NewerFormatError):
    """A later release wrote it."""


def plan_to_json(plan: Plan) -> str:
    """Equal plans give equal text."""
    return _adapter().dump_json(concealed(plan), indent=2).decode() + "\n"


def read_plan(path: Path) -> Plan:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise PlanFileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return plan_from_json(text, str(path))


def plan_from_json(text: str, name: str = "plan.json") -> Plan:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(name, f"it is not JSON ({error})") from None
    try:
        PLAN_FORMAT.version_of(document, name)
    except ValueError as error:
        raise PlanFileError(f"{name} is not a distrl plan: {error}") from None
    except NewerFormatError as error:
        raise NewerPlanError(error) from None
    try:
        PLAN_FORMAT.upgrade(document, name)
    except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise _damaged(name, f"it lacks parts of a plan ({error!r})") from None
    try:
        plan = _adapter().validate_json(json.dumps(document), strict=True)
    except ValidationError as error:
        raise _damaged(name, _first_fault(error)) from None
    if fault := next(_contradictions(plan), None):
        raise _damaged(name, fault)
    return concealed(plan)


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)


def _damaged(name: str, cause: str) -> PlanFileError:
    return PlanFileError(f"{name} is damaged: {cause}; compile the spec again")


def _first_fault(error: ValidationError) -> str:
    """A union reports each member's faults; those of the members whose tag does not match are noise."""
    faults = error.errors()
    other_members = {fault["loc"][:-1] for fault in faults if fault["loc"][-1:] in (("op",), ("kind",))}
    fault = next((fault for fault in faults if fault["loc"][:3] not in other_members), faults[0])
    path = fault["loc"][:2] + fault["loc"][3:] if fault["loc"][0] in ("calls", "roles") else fault["loc"]
    return f"`{'.'.join(map(str, path))}` {'is missing' if fault['type'] == 'missing' else 'has a wrong value'}"


def _layouts(sides: Iterable[ModelRole | Edge | Part]) -> list[tuple[str, Parallel]]:
    return [(side.processes, side.parallel) for side in sides]


def _contradictions(plan: Plan) -> Iterator[str]:
    for name, model in plan.models.items():
        kinds, pattern = model.architecture.kinds, model.architecture.pattern
        if not kinds or set(pattern) != set(range(len(kinds))):
            yield f"the layers of model `{name}` do not match its kinds of layer"
    for name, processes in plan.process_sets.items():
        for part in processes.devices:
            if part.pool not in plan.pools or not 0 <= part.start < part.stop <= sum(plan.pools[part.pool].nodes):
                yield f"process set `{name}` is on devices that no pool has"
    for name, role in plan.roles.items():
        if isinstance(role, ModelRole) and role.model not in plan.models:
            yield f"role `{name}` uses the unknown model `{role.model}`"
        parts = role.parts if isinstance(role, ModelRole) else ()
        if isinstance(role, ModelRole) and _layouts(parts) != _layouts(filter(None, (role, role.edge))):
            yield f"the parts of role `{name}` do not match its layout"
        for side in [role] if isinstance(role, WorkerRole) else parts:
            if side.processes not in plan.process_sets or plan.process_sets[side.processes].size != side.parallel.world:
                yield f"the layout of role `{name}` does not fill its processes"
    earlier: set[str] = set()
    for call in plan.calls:
        roles = {role_of(call), call.source if isinstance(call, Sync) else None} - {None}
        roles |= {call.environment} if isinstance(call, Generate) and call.environment else set()
        if not roles <= plan.roles.keys() or (isinstance(call, Draw) and call.data not in plan.data):
            yield f"call `{call.id}` names a role or data that the plan lacks"
        if not earlier.issuperset(inputs_of(call)):
            yield f"call `{call.id}` needs the result of a call that does not come before it"
        earlier.add(call.id)
