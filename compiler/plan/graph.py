"""Walks a plan's calls."""

from collections.abc import Collection, Iterable, Mapping

from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Call
from distrl.compiler.plan.formulas import inputs_in


def role_of(call: Call) -> str | None:
    return getattr(call, "role", None)


def inputs_of(call: Call) -> tuple[str, ...]:
    """The ids of the calls whose results this one reads."""
    named: list[str | None] = []
    match call:
        case calls.Generate():
            named = [call.prompts]
        case calls.Score():
            named = [call.samples, call.verdicts]
        case calls.Ask() | calls.Overlong():
            named = [call.samples]
        case calls.KeptRewards():
            named = [call.samples, call.rewards, call.rows]
        case calls.Infer() | calls.Field():
            named = [call.rows]
        case calls.Combine():
            named = [call.rows, *inputs_in(call.formula)]
        case calls.Filter() | calls.GroupScore():
            named = [call.samples, call.rewards]
        case calls.Advantage():
            named = [call.samples, call.rewards, call.values]
        case calls.Train() | calls.MeasureLoss():
            read = (each for term in call.loss for each in (*term.inputs.values(), term.where))
            named = [call.rows, call.old_log_probs if isinstance(call, calls.Train) else call.scores, *read]
        case calls.Invoke():
            named = [argument.call for argument in (*call.args, *call.kwargs.values())]
        case calls.Function():
            named = [call.rows, *(argument.call for argument in call.kwargs.values())]
        case calls.Conform():
            named = [call.rows, call.returned, call.rewards]
        case calls.Report():
            named = [call.value.call]
    return tuple(dict.fromkeys(each for each in named if each is not None))


def ancestry(by_id: Mapping[str, Call], ids: Iterable[str]) -> list[Call]:
    """These calls and all that they come from, in the order of `by_id`."""
    found, pending = set(), list(ids)
    while pending:
        if (id := pending.pop()) not in found:
            found.add(id)
            pending += inputs_of(by_id[id])
    return [call for id, call in by_id.items() if id in found]


def trained_on(by_id: Mapping[str, Call]) -> set[str]:
    """The ids of the updates, and of all that they come from."""
    return {call.id for call in ancestry(by_id, (id for id, call in by_id.items() if isinstance(call, calls.Train)))}


def on_own_samples(by_id: Mapping[str, Call], train: calls.Train | calls.Infer) -> bool:
    """Whether the rows were sampled by a generator that syncs from the role that trains on them."""
    sampling = sampling_of(by_id, train.rows)
    syncs = {(call.role, call.source) for call in by_id.values() if isinstance(call, calls.Sync)}
    return sampling is not None and (sampling.role, train.role) in syncs


def sampling_of(by_id: Mapping[str, Call], rows: str) -> calls.Generate | None:
    """The call that sampled these rows, through any filters and steps of the user's."""
    call = _maker(by_id, rows)
    return call if isinstance(call, calls.Generate) else None


def data_of(by_id: Mapping[str, Call], rows: str) -> str:
    """The data that these rows, or the prompts of these samples, were drawn from."""
    sampling = sampling_of(by_id, rows)
    draw = _maker(by_id, sampling.prompts if sampling else rows)
    if isinstance(draw, calls.Ask):
        return data_of(by_id, draw.samples)
    assert isinstance(draw, calls.Draw)
    return draw.data


def judges(by_id: Mapping[str, Call], call: Call) -> bool:
    """Whether it is the sampling of a reward's judge."""
    return isinstance(call, calls.Generate) and isinstance(by_id[call.prompts], calls.Ask)


def _maker(by_id: Mapping[str, Call], rows: str) -> Call:
    call = by_id[rows]
    while isinstance(call, calls.Filter | calls.Conform):
        call = by_id[call.samples if isinstance(call, calls.Filter) else call.rows]
    return call


def parked_after(call: Call, later: Iterable[Call], on_devices: Collection[str]) -> tuple[list[str], list[str]]:
    """The roles that give way, since the next to work is another, and a policy that keeps its weights to send them."""
    following = next((other for other in later if not _roles_in(other).isdisjoint(on_devices)), None)
    if following is None:
        return sorted(_roles_in(call)), []
    sends = isinstance(following, calls.Sync) and following.source == role_of(call)
    return sorted(_roles_in(call) - _roles_in(following)), sorted(_roles_in(call)) if sends else []


def _roles_in(call: Call) -> set[str]:
    if isinstance(call, calls.Sync):
        return {call.role, call.source}
    return {role} if (role := role_of(call)) else set()


def environment_of(by_id: Mapping[str, Call], rows: str) -> str | None:
    """That in which these rows were played."""
    sampling = sampling_of(by_id, rows)
    return sampling.environment if sampling else None


def generations(all_calls: Iterable[Call], role: str) -> list[calls.Generate]:
    return [call for call in all_calls if isinstance(call, calls.Generate) and call.role == role]
