"""`distrl eval`."""

import json
import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distrl.cli.compiling import compile_counted, fetch_configs, loaded
from distrl.cli.diagnostics import print_diagnostics
from distrl.cli.running import fail, found_devices, require_needs, require_run_extra
from distrl.cli.specs import AddressOption, SetOption, local_only
from distrl.compiler.driver import FoundDevice
from distrl.compiler.evaluated import evaluations_of, for_evaluation
from distrl.compiler.masking import secrets_of
from distrl.compiler.plan.calls import Report
from distrl.compiler.plan.experiment import Checkpoints
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import cache_folder
from distrl.dsl.spec import Spec
from distrl.dsl.values import quoted
from distrl.runtime.errors import RunError
from distrl.runtime.executor.observer import Observer
from distrl.runtime.workers.command_line import mask_command_line


def command(
    spec: Annotated[Path, typer.Argument(help="A spec with an `evaluate` block.")],
    model: Annotated[
        str | None,
        typer.Argument(help="A run, a checkpoint, a model's folder or a hub id.", show_default="the spec's source"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            callback=local_only, help="Keep metrics.jsonl and every sample in this new folder.", metavar="DIR"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    address: AddressOption = None,
    overrides: SetOption = None,
) -> None:
    """Run a spec's evaluations on a checkpoint or a model."""
    require_run_extra("eval")
    written = loaded(spec, overrides or ())
    if not written.ok:
        print_diagnostics(written.diagnostics)
        raise typer.Exit(1)
    if not written.experiment or not evaluations_of(written):
        fail(f"{spec} has no `evaluate` block. Add one to its pipeline: evaluate {{ report(NAME = ..) }}")
    if out and out.exists() and (not out.is_dir() or os.listdir(out)):
        fail(f"{out} exists and is not an empty folder")
    mask_command_line(secrets_of(written))
    evaluated = for_evaluation(written, quoted(model, Path()) if model else None, samples=out is not None)
    fetch_configs(evaluated)
    plan = _plan(evaluated, {})
    require_needs(plan)
    reported = {call.name for call in plan.calls if isinstance(call, Report)}
    metrics = _evaluate(evaluated, plan, out, address)
    figures = {name: value for name, value in metrics.items() if name.partition("/")[0] in reported}
    if as_json:
        typer.echo(json.dumps(figures, indent=2))
        return
    table = Table(box=None, show_header=False, pad_edge=False)
    for name, value in sorted(figures.items()):
        table.add_row(Text(name, "dim" if "/" in name else "bold"), "-" if value is None else f"{value:.4g}")
    Console().print(table)


def _plan(spec: Spec, found: dict[str, FoundDevice]) -> Plan:
    compiled = compile_counted(spec, found)
    if compiled.plan is None:  # its warnings are of a pipeline that the user never wrote
        print_diagnostics([each._replace(fix=None) for each in compiled.diagnostics if each.severity == "error"])
        raise typer.Exit(1)
    return replace(
        compiled.plan, experiment=replace(compiled.plan.experiment, steps=0, checkpoint=Checkpoints(final=False))
    )


def _evaluate(spec: Spec, plan: Plan, out: Path | None, address: str | None) -> dict[str, Any]:
    from distrl.runtime.executor.session import Session
    from distrl.runtime.files import new_ray_logs, writing

    try:
        with ExitStack() as stack:
            if out is None:  # in the cache, which a cluster's nodes are likelier to share than /tmp
                with writing(cache_folder()):
                    cache_folder().mkdir(parents=True, exist_ok=True)
                    out = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eval-", dir=cache_folder())))
            session = stack.enter_context(Session(new_ray_logs(out / "logs"), address))
            found = found_devices(plan, session)
            return session.run(_plan(spec, found) if found else plan, out, _Progress()).metrics
    except RunError as error:
        fail(str(error))
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


class _Progress(Observer):
    """On standard error, which leaves the output to the figures."""

    def note(self, text: str) -> None:
        if text:
            typer.echo(text, err=True)

    status = note

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")

    def started(self, first_step: int, last_step: int) -> None:
        self.note("evaluating")
