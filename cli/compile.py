"""`distrl compile`: shows a spec's plan, prints it as JSON, or writes it with its launches."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from distrl.cli.compiling import checked_compile, note
from distrl.cli.diagnostics import print_diagnostics
from distrl.cli.launch_folder import write_launch_folder
from distrl.cli.specs import SetOption, local_only
from distrl.compiler.checks.data import unusable_data
from distrl.compiler.driver import Compiled
from distrl.compiler.plan.file import plan_to_json
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secrets import variables_of
from distrl.compiler.words import listed
from distrl.dsl.diagnostic import Diagnostic
from distrl.dsl.spec import Spec
from distrl.runtime.errors import InputError


def command(
    spec: Annotated[Path, typer.Argument(help="The spec.")] = Path("spec.dsl"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON, and not as tables.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            callback=local_only, help="Write plan.json and the launch files here.", metavar="DIR", show_default=False
        ),
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Show where each role runs, what a step calls, and what it will cost."""
    compiled = checked_compile(spec, overrides)
    plan = compiled.plan
    assert plan is not None
    problems, notes = check_files(compiled.spec, plan)
    if problems:
        print_diagnostics(problems)
        raise typer.Exit(1)
    if as_json:
        sys.stdout.buffer.write(plan_to_json(plan).encode())
    else:
        from distrl.cli.plan_view import show_plan

        show_plan(Console(), plan)
    if assumed := [f"`{name}`" for name, pool in plan.pools.items() if pool.assumed]:
        notes.append(f"`device = auto` is taken as a CPU in {listed(assumed)}; `run` compiles for what it finds")
    if variables := variables_of(plan):
        notes.append(f"a plan holds no secret: set {listed(variables, most=20)} where plan.json is run")
    if out:
        notes.append(f"wrote {listed(_write(compiled, plan, out), most=20)} in {out}")
    if notes and not as_json:
        print(flush=True)
    for message in notes:
        note(message)


def check_files(spec: Spec, plan: Plan) -> tuple[list[Diagnostic], list[str]]:
    """The data that cannot be used, and notes on that which could not be looked at."""
    files = {name: data for name, data in plan.data.items() if data.paths}
    if not files:
        return [], []
    from distrl.runtime.data.check import DataCheck, check_data
    from distrl.runtime.rewards.data_check import quick_problem

    checks = {name: check_data(data) for name, data in files.items()}
    for name, check in checks.items():
        if not check.problem and not check.skipped:
            checks[name] = DataCheck(problem=quick_problem(plan, name))
    return (
        [unusable_data(spec, name, check.problem) for name, check in checks.items() if check.problem],
        [f"data `{name}` was not checked: {check.skipped}" for name, check in checks.items() if check.skipped],
    )


def _write(compiled: Compiled, plan: Plan, folder: Path) -> list[str]:
    from distrl.compiler.emit.launches import launch_files

    files = {"plan.json": plan_to_json(plan), **launch_files(plan)}
    try:
        write_launch_folder(folder, files)
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"cannot write into {folder}: {error.strerror}")
    return list(files)


def _fail(message: str) -> NoReturn:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), message))
    raise typer.Exit(1)
