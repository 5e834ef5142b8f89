"""Gives calls their final ids. An id keys sampling and names a timing, so a validation must not shift one."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, count

from distrl.compiler.graph.values import Graph
from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Argument, Call, LossTerm
from distrl.compiler.plan.formulas import Input
from distrl.compiler.plan.graph import trained_on
from distrl.compiler.plan.metric_names import by_precedence, reported_as

# The fields of any call that hold the id of another.
_REFERENCES = ("prompts", "samples", "rows", "rewards", "values", "returned", "verdicts", "scores")


def settle_ids(graph: Graph) -> None:
    """Training's calls are `rollout.generate`, `rollout.generate#2`; one behind a report is `rollout.generate#NAME`."""
    training, reported = trained_on(graph.calls), reported_as(list(graph.calls.values()))
    ids: dict[str, str] = {}
    for old in (call.id for call in by_precedence(list(graph.calls.values()))):
        plain = stem = graph.stems[old]
        if old in reported and old not in training:
            stem = f"{plain}#{reported[old][0]}"
        candidates = chain([plain, stem], (f"{stem}#{number}" for number in count(2)))
        taken = set(ids.values())
        ids[old] = next(id for id in candidates if id not in taken)
    graph.calls = {ids[old]: _renamed(call, ids) for old, call in graph.calls.items()}
    graph.places = {ids[old]: place for old, place in graph.places.items()}
    graph.stems = {ids[old]: stem for old, stem in graph.stems.items()}
    graph.lags = {ids[old]: lag for old, lag in graph.lags.items()}


def _renamed(call: Call, ids: Mapping[str, str]) -> Call:
    def argument(given: Argument) -> Argument:
        return replace(given, call=given.call and ids[given.call])

    def term(given: LossTerm) -> LossTerm:
        inputs = {name: ids[old] for name, old in given.inputs.items()}
        return replace(given, inputs=inputs, where=given.where and ids[given.where])

    result = call.result and replace(call.result, lineage=call.result.lineage and ids[call.result.lineage])
    references = {name: ids[old] for name in _REFERENCES if (old := getattr(call, name, None))}
    call = replace(call, id=ids[call.id], result=result, **references)  # type: ignore[arg-type]
    match call:
        case calls.Combine():
            formula = (replace(it, call=ids[it.call]) if isinstance(it, Input) else it for it in call.formula)
            return replace(call, formula=tuple(formula))
        case calls.Filter():
            return replace(call, redo=tuple(ids[old] for old in call.redo))
        case calls.Train() | calls.MeasureLoss():
            return replace(call, loss=tuple(map(term, call.loss)))
        case calls.Function():
            return replace(call, kwargs={name: argument(given) for name, given in call.kwargs.items()})
        case calls.Invoke():
            kwargs = {name: argument(given) for name, given in call.kwargs.items()}
            return replace(call, args=tuple(map(argument, call.args)), kwargs=kwargs)
        case calls.Report():
            return replace(call, value=argument(call.value))
    return call
