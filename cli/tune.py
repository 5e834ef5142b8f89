"""`distrl tune`."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from distrl.cli.compiling import compile_counted
from distrl.cli.diagnostics import print_diagnostics
from distrl.cli.running import fail, require_run_extra
from distrl.cli.specs import AddressOption, SetOption, write_source
from distrl.cli.sweeping.launcher import Launcher
from distrl.cli.sweeping.loading import load_or_exit
from distrl.cli.sweeping.points import Result
from distrl.cli.tune_view import show_measured, show_nodes, show_placements, show_ranking
from distrl.compiler.checks.memory import OUT_OF_MEMORY
from distrl.compiler.driver import Compiled, compile_loaded
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.plan.plan import Plan
from distrl.compiler.search.auto import NoLegalLayout, OpenKeys
from distrl.compiler.search.options import tunable_keys
from distrl.compiler.search.placements import fewest_nodes, placements, resizable_pools
from distrl.compiler.search.ranking import Choice, choice_of, rank
from distrl.compiler.search.settings import DEFAULTS
from distrl.dsl.edit import apply_edits, set_keys
from distrl.dsl.load import load, overridden, reload
from distrl.dsl.spec import Spec

MEASURED_STEPS = 4


def command(
    spec: Annotated[Path, typer.Argument(help="A spec.")] = Path("spec.dsl"),
    top: Annotated[int, typer.Option(min=1, max=50, metavar="N", help="How many choices to list.")] = 5,
    every_key: Annotated[
        bool, typer.Option("--all", help="Search every key that can be `auto`, as for a spec in which none is.")
    ] = False,
    write: Annotated[bool, typer.Option("--write", help="Put the best choice into the spec.")] = False,
    measure: Annotated[
        int, typer.Option(min=0, max=50, metavar="K", help="Time a few steps of the top K.", show_default=False)
    ] = 0,
    address: AddressOption = None,
    overrides: SetOption = None,
) -> None:
    """Find the fastest layouts that fit, the fewest nodes, and whether to colocate the roles."""
    from distrl.runtime.errors import RunError

    console, compiled = Console(), compile_counted(load_or_exit(spec, overrides or []), advise=False)
    _searchable(compiled)
    try:
        with ExitStack() as stack:
            if measure:
                require_run_extra("tune --measure")
                folder = Path(tempfile.mkdtemp(prefix="distrl-tune-"))
                launcher = stack.enter_context(Launcher(folder / "logs", address, time_limit=None))
                compiled = launcher.bound(compiled)
            choices = _report(console, compiled, max(top, measure), every_key)
            if measure:
                choices = _by_measurement(console, compiled.spec, choices[:measure], launcher, folder)
        if choices[0].fullest.fraction > 1:
            fail(f"no choice fits on these devices{f', so {spec} is unchanged' if write else ''}")
        if write:
            _write(console, spec, choices[0])
    except RunError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.strerror or error}: {error.filename or spec}")


def _searchable(compiled: Compiled) -> Plan:
    """A layout that does not fit is what tuning mends. Any other error is the user's to mend first."""
    errors = [each for each in compiled.diagnostics if each.severity == "error" and each.code != OUT_OF_MEMORY.code]
    if errors or compiled.draft is None:
        print_diagnostics(compile_loaded(compiled.spec).diagnostics)
        raise typer.Exit(1)
    if not compiled.draft.model_roles:
        fail("there is nothing to tune: the spec has no role with a model")
    return compiled.draft


def _report(console: Console, compiled: Compiled, count: int, every_key: bool) -> list[Choice]:
    draft, legal = _searchable(compiled), compiled.legal
    keys: OpenKeys = compiled.open_keys
    has_auto = any(keys.values())
    if every_key or not has_auto:
        jobs = jobs_of(draft)
        keys = {
            name: {*keys.get(name, ()), *tunable_keys(jobs[name], role)} for name, role in draft.model_roles.items()
        }
    try:
        ranking = rank(draft, keys, legal, count)
    except NoLegalLayout as error:
        fail(str(error))
    show_ranking(console, ranking, None if has_auto else choice_of(draft, keys))
    show_nodes(console, {pool: fewest_nodes(draft, keys, legal, pool) for pool in resizable_pools(draft)})
    show_placements(console, placements(draft, keys, legal))
    if any(pool.assumed for pool in draft.pools.values()):
        console.print("\ndevice = auto is taken as a CPU here. Name a GPU with --set POOL.device=h100.", style="dim")
    return ranking.choices


def _by_measurement(
    console: Console, spec: Spec, choices: Sequence[Choice], launcher: Launcher, folder: Path
) -> list[Choice]:
    """Those that ran, the fastest first."""
    results: list[Result] = []
    for number, choice in enumerate(choices, 1):
        with Console(stderr=True).status(f"measuring choice {number} of {len(choices)}"):
            compiled = compile_counted(overridden(spec, (f"{key}={value}" for key, value in choice.settings.items())))
            results.append(launcher.measure({}, compiled, folder / str(number), MEASURED_STEPS))
    show_measured(console, results)
    console.print(Text(f"  The runs and their logs are in {folder}", "dim"))
    ran = [(result.step_seconds, index) for index, result in enumerate(results) if result.step_seconds]
    if not ran:
        fail("no choice ran")
    return [choices[index] for _, index in sorted(ran)]


def _write(console: Console, path: Path, choice: Choice) -> None:
    """Keys that the file leaves out stay out where their default, or the leftover dp, says the same."""
    spec = load(path)
    settings = {
        key: value
        for key, value in choice.settings.items()
        if spec.written(key) or (not key.endswith(".dp") and value != DEFAULTS.get(key.rpartition(".")[2]))
    }
    texts = {
        source: text for source, text in apply_edits(set_keys(spec, settings).edits).items() if text != source.text
    }
    edited = compile_loaded(reload(spec, (), texts), goal="lint", advise=False)
    if errors := [each for each in edited.diagnostics if each.severity == "error"]:
        fail(f"{path} is unchanged, because it would not compile with this choice and no --set: {errors[0].message}")
    for source, text in texts.items():
        write_source(source, text)
        console.print(Text(f"\nWrote the choice into {source.name}."))
    if not texts:
        console.print(Text(f"\n{path} already says this."))
