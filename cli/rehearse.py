"""`distrl rehearse`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from distrl.cli.rehearsal_view import RehearsalView
from distrl.cli.running import Runnable, require_run_extra
from distrl.cli.specs import SetOption
from distrl.compiler.lower.shrink import shrunk
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import with_base_models
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.variables import revealed
from distrl.runtime.redaction import redacted
from distrl.runtime.rehearsal.full_size import Simulator
from distrl.runtime.rehearsal.results import RoleResult


class Half(StrEnum):
    PIPELINE = "pipeline"
    DEVICES = "devices"


def command(
    spec: Annotated[Path, typer.Argument(help="A spec, or a plan.json from `distrl compile --out`.")] = Path(
        "spec.dsl"
    ),
    only: Annotated[Half | None, typer.Option(help="Run one half.", show_default="both")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    overrides: SetOption = None,
) -> None:
    """Try a spec without a GPU: its pipeline small, and its roles at full size on a simulated one."""
    require_run_extra("rehearse")
    plan = with_base_models(Runnable(spec, overrides or [], launches=False).plan)
    view, report = RehearsalView(quiet=as_json), dict[str, Any]()
    with _prints_aside() if as_json else nullcontext():
        if only != Half.DEVICES:
            report["pipeline"] = _pipeline(plan, view)
        if only != Half.PIPELINE:
            report["devices"], roles = _devices(plan, view, required=only == Half.DEVICES)
            report["roles"] = {name: asdict(result) for name, result in roles.items()}
    ok = all(report[half]["ok"] for half in Half if half in report)
    if as_json:
        typer.echo(json.dumps({"ok": ok} | report, indent=2))
    raise typer.Exit(0 if ok else 1)


@contextmanager
def _prints_aside() -> Iterator[None]:
    """What the user's code prints goes to standard error, in child processes too."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)


def _pipeline(plan: Plan, view: RehearsalView) -> dict[str, Any]:
    from distrl.runtime.rehearsal.pipeline import rehearse_pipeline

    small = shrunk(plan)
    try:
        revealed(small)
        found = rehearse_pipeline(plan, small, view)
    except RunError as error:
        view.resized_workers(plan, small)
        return _failure(error, view)
    view.pipeline(plan, small, found)
    return {"ok": True} | asdict(found)


def _devices(plan: Plan, view: RehearsalView, required: bool) -> tuple[dict[str, Any], dict[str, RoleResult]]:
    view.status("simulating the devices")
    try:
        with closing(Simulator()) as simulator:
            roles = simulator.run(plan)
        if not roles:
            pool = next(iter(plan.pools), "POOL")
            absence = f"no model is on a pool that names a GPU. To simulate one, add `--set {pool}.device=h100`"
            if required:
                raise InputError(absence)
            view.say(f"Devices: {absence}")
    except RunError as error:
        return _failure(error, view), {}
    view.devices(plan, roles)
    problems = view.too_large(roles)
    return _failure(InputError("\n".join(problems)), view) if problems else {"ok": True}, roles


def _failure(error: RunError, view: RehearsalView) -> dict[str, Any]:
    view.error(message := redacted(str(error)))
    return {"ok": False, "error": message}
