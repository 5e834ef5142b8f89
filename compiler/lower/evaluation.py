"""An evaluation samples with its policy's latest weights, and leaves training's as they were."""

from collections.abc import Mapping, Sequence

from distrl.compiler.lower.syncs import is_current, needs_checkpoint, policy_of
from distrl.compiler.plan.calls import Call, Generate, Guard, MeasureLoss, Report, Sync


def with_fresh_weights(step: Sequence[Call], evaluation: Sequence[Call]) -> list[Call]:
    """The evaluation's calls, with a sync before each generator's first where the step leaves it behind."""
    calls: list[Call] = []
    synced: set[tuple[str, tuple[Guard, ...]]] = set()
    for call in evaluation:
        if isinstance(call, Generate) and (call.role, call.guards) not in synced:
            synced.add((call.role, call.guards))
            source = policy_of([*step, *evaluation], call.role)
            if source and _is_behind(step, call.role):
                temporary = needs_checkpoint(step, call.role)
                id = f"{call.id}.sync"
                calls.append(Sync(id=id, guards=call.guards, role=call.role, source=source, temporary=temporary))
        if not isinstance(call, Sync):  # one that is written there only names the generator's policy
            calls.append(call)
    return calls


def _is_behind(step: Sequence[Call], generator: str) -> bool:
    if any(isinstance(call, Sync) and call.role == generator and call.stream for call in step):
        return False
    return policy_of(step, generator) is None or not is_current(step, generator, len(step))


def best_is_lowest(by_id: Mapping[str, Call], metric: str) -> bool:
    name, *parts = metric.split("/")
    reported = (it.value.call for it in by_id.values() if isinstance(it, Report) and it.evaluates and it.name == name)
    is_loss = any(isinstance(by_id.get(id or ""), MeasureLoss) for id in reported)
    return is_loss and parts[-1:] not in (["accuracy"], ["margin"])
