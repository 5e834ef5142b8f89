"""Places lagged syncs, and works out when a generator's weights are its policy's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distrl.compiler.lower.guards import covers
from distrl.compiler.plan.calls import Adopt, Call, Filter, Generate, Guard, Sync, Train
from distrl.compiler.plan.graph import role_of, sampling_of


def with_lagged_syncs(written: Sequence[Call], lags: Mapping[str, int]) -> list[Call]:
    """`lags` gives the lag of each written sync, by its id."""
    calls = list(written)
    for sync in written:
        if isinstance(sync, Sync) and sync.stream:
            calls = _streamed(calls, sync, lags[sync.id])
            continue
        if not isinstance(sync, Sync) or not lags[sync.id] or not (updates := updates_of(calls, sync.source)):
            continue
        place, first_update = calls.index(sync), updates[0]
        sampled = training_generations(calls, sync.role)
        serves_next_step = place > (sampled[0] if sampled else first_update)
        behind = lags[sync.id] + (0 if serves_next_step else 1)
        if behind > 1 or any(first_update < index < place for index in generations_of(calls, sync.role)):
            calls[place] = Adopt(id=f"{sync.id}.adopt", guards=sync.guards, role=sync.role, behind=behind)
            calls.insert(first_update, replace(sync, guards=(), hold=True))
        elif place > first_update:
            calls.insert(first_update, calls.pop(place))
    return calls


def _streamed(written: Sequence[Call], sync: Sync, lag: int) -> list[Call]:
    """Wherever it is written, the sync sends the step's last weights, once the step has its samples."""
    calls = [call for call in written if call is not sync]
    sampled = training_generations(calls, sync.role)
    calls = [
        replace(it, ahead=lag) if isinstance(it, Generate) and at in sampled else it for at, it in enumerate(calls)
    ]
    ids = {calls[place].id for place in sampled}
    refills = [at for at, it in enumerate(calls) if isinstance(it, Filter) and it.refill and ids.intersection(it.redo)]
    earliest = max([*sampled, *refills, *updates_of(calls, sync.source)], default=-1) + 1
    calls.insert(max(earliest, written.index(sync)), sync)
    return calls


def policy_of(calls: Sequence[Call], generator: str) -> str | None:
    return next((call.source for call in calls if isinstance(call, Sync) and call.role == generator), None)


def updates_of(calls: Sequence[Call], role: str | None) -> list[int]:
    return [index for index, call in enumerate(calls) if isinstance(call, Train) and call.role == role]


def generations_of(calls: Sequence[Call], generator: str) -> list[int]:
    """The places at which it samples. A filter does so again when it refills."""
    ids = {call.id for call in calls if isinstance(call, Generate) and call.role == generator}
    return [
        index
        for index, call in enumerate(calls)
        if call.id in ids or (isinstance(call, Filter) and call.refill and ids.intersection(call.redo))
    ]


def training_generations(calls: Sequence[Call], generator: str) -> list[int]:
    """The places at which it samples rows that some role trains on."""
    by_id = {call.id: call for call in calls}
    sources = (sampling_of(by_id, call.rows) for call in calls if isinstance(call, Train))
    return sorted({calls.index(source) for source in sources if source and source.role == generator})


def is_current(calls: Sequence[Call], generator: str, place: int) -> bool:
    """Whether the generator is sure to hold its policy's latest weights at a place; the last is the step's end."""
    own = [(index, call) for index, call in enumerate(calls) if role_of(call) == generator]
    if any(isinstance(call, Adopt) or (isinstance(call, Sync) and call.stream) for _, call in own):
        return False
    guards: tuple[Guard, ...] = calls[place].guards if place < len(calls) else ()
    syncs = [(index, call.guards) for index, call in own if isinstance(call, Sync)]

    def delivered(update: int) -> bool:
        for index, when in syncs:
            follows_update, precedes_place = update < index, index < place
            if update < place and not (follows_update and precedes_place):
                continue
            if (follows_update and covers(when, calls[update].guards)) or (precedes_place and covers(when, guards)):
                return True
        return False

    return all(map(delivered, updates_of(calls, policy_of(calls, generator))))


def needs_checkpoint(calls: Sequence[Call], generator: str) -> bool:
    """Whether a step can begin with weights in the generator that its policy no longer has."""
    calls = [call for call in calls if not call.evaluates]
    if any(isinstance(call, Sync) and call.role == generator and call.stream for call in calls):
        return False  # what was under way is sampled again, with the policy's weights
    first = next((call for call in calls if role_of(call) == generator), None)
    replaced_at_once = isinstance(first, Sync) and not first.guards and not first.hold
    return not replaced_at_once and not is_current(calls, generator, len(calls))
