"""Adds the pass for the old log-probs of ratios and importance weights, where an update cannot give them itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distrl.compiler.lower.guards import covers
from distrl.compiler.lower.syncs import is_current, policy_of, updates_of
from distrl.compiler.plan.calls import Adopt, Call, Filter, Infer, Sync, Train
from distrl.compiler.plan.graph import ancestry, on_own_samples, role_of, sampling_of
from distrl.compiler.plan.guards import first_step
from distrl.compiler.plan.losses import has_old_ratio, has_policy_gradient, on_samples


def with_old_log_probs(written: Sequence[Call]) -> list[Call]:
    by_id = {call.id: call for call in written}
    calls = [_at_its_temperature(by_id, call) if isinstance(call, Train) else call for call in written]
    for train in [call for call in calls if isinstance(call, Train) and _needs_old_log_probs(by_id, call)]:
        _hoist_rows(calls, train)
        rows = next(index for index, call in enumerate(calls) if call.id == train.rows)
        later = (index for index in updates_of(calls, train.role) if index > rows)
        place = next(at for at in later if calls[at] is train or first_step(calls[at].guards + train.guards))
        if calls[place] is train and train.updates * train.epochs == 1:
            continue
        old = next((call for call in calls[rows:place] if _gives_old_log_probs(call, train)), None)
        if old is None:
            value = calls[rows].result
            old = Infer(
                id=f"{train.id}.old_log_probs",
                guards=train.guards,
                role=train.role,
                rows=train.rows,
                temperature=train.temperature,
                schedules={name: it for name, it in train.schedules.items() if name == "temperature"},
                result=value and replace(value, type="log_probs", names=()),
            )
            calls.insert(place, old)
        calls[calls.index(train)] = replace(train, old_log_probs=old.id)
    return calls


def with_staleness(calls: Sequence[Call]) -> list[Call]:
    """Marks the updates whose samples can come from other weights than their old log-probs do."""
    by_id = {call.id: call for call in calls}

    def marked(train: Call) -> Call:
        if not isinstance(train, Train) or (sampling := sampling_of(by_id, train.rows)) is None:
            return train
        if not (has_policy_gradient(train.loss) or on_own_samples(by_id, train)):
            return train
        sampled, measured = calls.index(sampling), calls.index(by_id[train.old_log_probs or train.id])
        fresh = (
            policy_of(calls, sampling.role) == train.role
            and is_current(calls, sampling.role, sampled)
            and not any(sampled < update < measured for update in updates_of(calls, train.role))
        )
        return replace(train, stale_samples=not fresh)

    return list(map(marked, calls))


def _at_its_temperature(by_id: Mapping[str, Call], train: Train) -> Train:
    sampled = on_samples(by_id, train)
    if sampled and any(sampled.tempered):
        return train
    return replace(
        train, temperature=1.0, schedules={name: it for name, it in train.schedules.items() if name != "temperature"}
    )


def _needs_old_log_probs(by_id: Mapping[str, Call], train: Train) -> bool:
    sampled = on_samples(by_id, train)
    is_named = any(term.reads_old for term in train.loss)
    return is_named or has_old_ratio(train.loss) or bool(sampled and any(sampled.weighted))


def _gives_old_log_probs(call: Call, train: Train) -> bool:
    return (
        isinstance(call, Infer)
        and not call.entropy
        and call.schedules.get("temperature") == train.schedules.get("temperature")
        and (call.role, call.rows, call.temperature) == (train.role, train.rows, train.temperature)
        and covers(call.guards, train.guards)
    )


def _hoist_rows(calls: list[Call], train: Train) -> None:
    """Makes the rows before the role's first update, unless a call in between changes what they would be."""
    first = updates_of(calls, train.role)[0]
    needed = ancestry({call.id: call for call in calls}, [train.rows])
    late = [call for call in needed if calls.index(call) > first]
    for call in late:
        passed = calls[first : calls.index(call)]
        roles = set(map(role_of, needed if isinstance(call, Filter) and call.refill else [call]))
        if any(isinstance(other, Train | Sync | Adopt) and other.role in roles for other in passed):
            return
    calls[first:] = late + [call for call in calls[first:] if call not in late]
