"""`distrl inspect`."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distrl.cli.inspect_view import InspectView
from distrl.cli.running import Runnable, require_run_extra
from distrl.cli.specs import SetOption
from distrl.compiler.plan.calls import Score
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import is_url
from distrl.compiler.plan.runs import with_base_models
from distrl.runtime import redaction
from distrl.runtime.data.compat import hide_torch
from distrl.runtime.data.listing import is_absent
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.inspection.gold import PLACE, Gold

if TYPE_CHECKING:
    from distrl.runtime.inspection.survey import Survey

_FIRST_ROWS = 2


@dataclass(frozen=True, kw_only=True)
class _Request:
    rows: list[tuple[str, range]]
    ids: list[int]
    sample: int | None
    completions: list[str]
    gold: Gold | None
    rewards: list[str]

    @property
    def picks(self) -> bool:
        return bool(self.rows or self.ids)

    @property
    def scores(self) -> bool:
        return bool(self.completions or self.gold)


def command(
    spec: Annotated[Path, typer.Argument(help="A spec, or a plan.json.")] = Path("spec.dsl"),
    data: Annotated[str | None, typer.Option(metavar="NAME", help="Look at this `data` block alone.")] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="[FILE:]N[-M]", help="Show the file's row N, counted from 1. May be repeated."),
    ] = None,
    id: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=0, help="Show the row with this `id` in samples.jsonl. May be repeated."),
    ] = None,
    all_rows: Annotated[bool, typer.Option("--all", help="Encode every row, and not a sample.")] = False,
    sample: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The rows in the sample.", show_default="up to 1000")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="List each token with its id.")] = False,
    completion: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Score this reply to the first row, or those picked. May be repeated."),
    ] = None,
    gold: Annotated[bool, typer.Option("--gold", help="Score each row's gold answer as its completion.")] = False,
    gold_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the gold answer is.", show_default="what the reward reads")
    ] = None,
    gold_format: Annotated[
        str | None, typer.Option(metavar="TEXT", help=f"A completion around it, such as '#### {PLACE}'.")
    ] = None,
    full_reward: Annotated[float, typer.Option(metavar="X", help="What a gold answer should get.")] = 1.0,
    reward: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help="Score with this role alone. May be repeated.")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Show what the model is fed, and try the rewards, without Ray or weights."""
    if gold_format is not None and PLACE not in gold_format:
        raise typer.BadParameter(f"it needs {PLACE} where the answer goes", param_hint="--gold-format")
    if all_rows and sample:
        raise typer.BadParameter("give it or --all, not both", param_hint="--sample")
    golden = Gold(column=gold_column, format=gold_format or PLACE, full=full_reward)
    request = _Request(
        rows=[_numbers(text) for text in row or ()],
        ids=id or [],
        sample=sys.maxsize if all_rows else sample,
        completions=completion or [],
        gold=golden if gold or gold_column or gold_format else None,
        rewards=reward or [],
    )
    if request.rewards and not request.scores:
        raise typer.BadParameter("add --gold or --completion, for it to score", param_hint="--reward")
    if not all(map(find_spec, ("torch", "transformers", "pyarrow"))):
        require_run_extra("inspect")
    plan, view = with_base_models(Runnable(spec, overrides or [], launches=False).plan), InspectView(tokens)
    redaction.known()  # so that the environment's secrets are masked
    if not request.scores:
        hide_torch()
    data, _, source = data.partition(".") if data else (None, "", "")
    names = _chosen_data(plan, data, request)
    if source and source not in (sources := plan.data[names[0]].sources):
        raise typer.BadParameter(f"`{data}` has no source `{source}`, only {_listed(sources)}", param_hint="--data")
    if not names:
        view.note(f"{spec} has no `data` block, so there are no rows to show")
    for name in names:
        try:
            if _can_show(plan, name, view, named=data is not None, needed=request.picks or request.scores):
                parts = [source] if source else list(plan.data[name].parts)
                for part in parts[:1] if request.picks or request.completions else parts:
                    _inspect(plan, name, part, request, view)
        except RunError as error:
            view.error(str(error))
    raise typer.Exit(int(view.failed))


def _numbers(text: str) -> tuple[str, range]:
    found = re.fullmatch(r"(?:(.+):)?(\d{1,18})(?:-(\d{1,18}))?", text)
    if not found or not (numbers := range(int(found[2]), int(found[3] or found[2]) + 1)):
        raise typer.BadParameter(f"it takes 7, 7-9 or train.jsonl:7, not {text!r}", param_hint="--row")
    return found[1] or "", numbers


def _scoring_roles(plan: Plan, data: str) -> list[str]:
    calls = {call.id: call for call in plan.calls}
    return list(
        dict.fromkeys(it.role for it in plan.calls if isinstance(it, Score) and data_of(calls, it.samples) == data)
    )


def _chosen_data(plan: Plan, name: str | None, request: _Request) -> list[str]:
    if name is not None and name not in plan.data:
        raise typer.BadParameter(f"the spec has no data `{name}`, only {_listed(plan.data)}", param_hint="--data")
    names = [name] if name else sorted(plan.data, key=lambda each: each != plan.experiment.training_data)
    if request.scores:
        roles = {each: _scoring_roles(plan, each) for each in names}
        scoring = dict.fromkeys(role for each in roles.values() for role in each)
        if not scoring:
            raise typer.BadParameter(f"no reward scores {_listed(names)}", param_hint="--gold or --completion")
        if unknown := [role for role in request.rewards if role not in scoring]:
            message = f"`{unknown[0]}` does not score {_listed(names)}. Choose from {_listed(scoring)}"
            raise typer.BadParameter(message, param_hint="--reward")
        names = [each for each in names if set(roles[each]) & set(request.rewards or scoring)]
    return names[:1] if request.picks or request.completions else names


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "any data"


def _can_show(plan: Plan, name: str, view: InspectView, named: bool, needed: bool) -> bool:
    data = plan.data[name]
    if data.kind == "random":
        why = f"is random: each row is {data.max_tokens} seeded tokens, all trained but the first, and has no text"
    elif data.stays_on and any(map(is_absent, data.paths)):
        why = f"stays on `{data.stays_on}`, and its files are not here. Inspect it on a node of that pool"
    elif data.stays_on and not named and not sys.stdout.isatty():  # such as a CI job's log
        why = f"stays on `{data.stays_on}`, and this output is not a terminal. To show it anyway, add `--data {name}`"
    else:
        return True
    if needed or (named and data.stays_on):
        raise InputError(f"data `{name}` {why}")
    view.note(f"data `{name}` {why}")
    return False


def _inspect(plan: Plan, name: str, source: str, request: _Request, view: InspectView) -> None:
    from distrl.runtime.inspection.survey import Survey

    survey = Survey(plan, name, view.progress, source)
    view.heading(survey)
    # Rows that were asked for need no statistics around them.
    surveys = request.sample is not None or not (request.picks or (request.completions and not request.gold))
    sample = survey.sample(request.sample) if surveys and request.picks else []  # first, since it may tell their ids
    shown = [index for file, numbers in request.rows for index in survey.numbered(file, numbers)]
    shown += [survey.with_id(id) for id in request.ids]
    shown = list(dict.fromkeys(shown)) or survey.first_kept(1 if request.scores else _FIRST_ROWS)
    for index in shown:
        view.row(survey, survey.seen(index), whole=request.picks)
    if surveys:
        sample = sample or survey.sample(request.sample)
        survey.examine_longest()
        view.statistics(survey, sample)
    problems = survey.problems()
    for problem in problems:
        view.error(problem, stops_run=True)
    roles = [role for role in _scoring_roles(plan, name) if role in request.rewards or not request.rewards]
    roles = [role for role in roles if source in plan.data[name].scored_by(role)]
    if not request.scores:
        view.try_rewards([role for role in roles if role in survey.rewards])
        return
    for role in roles:
        if role not in survey.rewards or (survey.rewards[role].judge and not is_url(str(survey.rewards[role].judge))):
            view.needs_weights(role, alone=survey.rewards.keys().isdisjoint(roles))
        elif not any(problem.startswith(f"reward `{role}`") for problem in problems):
            try:
                _score(plan, role, survey, shown, None if request.picks else sample, request, view)
            except RunError as error:
                view.error(str(error))


def _score(
    plan: Plan,
    role: str,
    survey: "Survey",
    shown: list[int],
    sample: list[int] | None,
    request: _Request,
    view: InspectView,
) -> None:
    """The gold answers are those of the sample, if there is one."""
    from distrl.runtime.inspection.scoring import Judge

    shown = list(survey.fates(shown))
    golden = shown if sample is None else [index for index in sample if survey.is_usable(index)]
    if not (golden if request.gold else shown):
        raise InputError(f"reward `{role}` has no row to score, since none of these can be used")
    view.reward(role)
    judge = Judge(plan, role, survey)
    judge.prepare(golden if request.gold else shown)
    for scored in judge.score(shown, lambda _: request.completions):
        view.scored(survey, scored)
    if gold := request.gold:
        column = judge.gold_column(gold)
        scores = list(judge.score(golden, lambda row: [it for it in [gold.completion(row, column)] if it is not None]))
        view.gold(survey, role, gold, column, scores, len(golden), sample)
    for warning in judge.warnings():
        view.warn(warning)
