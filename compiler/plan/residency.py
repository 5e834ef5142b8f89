"""Which calls meet data that `stays_on` a pool. The checker and the run both follow this one account."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from distrl.compiler.plan.calls import Call, Draw, Function, Invoke
from distrl.compiler.plan.graph import inputs_of


def bound_data(calls: Collection[Call], homes: Mapping[str, str | None]) -> dict[str, dict[str, str]]:
    """For each call, the data that it meets and the pool that each stays on. Metrics carry no data."""
    passes_on = {call.id for call in calls if call.result and call.result.type != "metrics"}
    met: dict[str, dict[str, str]] = {call.id: {} for call in calls}
    # A worker may keep rows and return them from another method, in a later step too. So may the steps of one file.
    kept: dict[str, dict[str, str]] = defaultdict(dict)
    known = None
    while known != (known := sum(map(len, met.values()))):
        for call in calls:
            held = met[call.id]
            for id in inputs_of(call):
                held |= met[id] if id in passes_on else {}
            if isinstance(call, Draw) and (home := homes[call.data]):
                held[call.data] = home
            if isinstance(call, Invoke) or (isinstance(call, Function) and call.has_state):
                keeper = call.role if isinstance(call, Invoke) else call.function.file
                kept[keeper] |= held
                held |= kept[keeper]
    return met


def homes_of_calls(calls: Collection[Call], homes: Mapping[str, str | None]) -> dict[str, str | None]:
    return {id: next(iter(held.values()), None) for id, held in bound_data(calls, homes).items()}
