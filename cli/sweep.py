"""`distrl sweep`."""

from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from distrl.cli.compiling import compile_counted
from distrl.cli.estimate_view import duration, plain_table
from distrl.cli.running import fail, require_run_extra
from distrl.cli.specs import AddressOption, SetOption, local_only
from distrl.cli.sweeping.folder import SweepError, SweepFolder, open_folder
from distrl.cli.sweeping.launcher import Launcher
from distrl.cli.sweeping.loading import load_or_exit
from distrl.cli.sweeping.picture import FIGURES, check_picture, draw, figure_of
from distrl.cli.sweeping.points import Point, Result, describe, points_of, short_names, shown_axes
from distrl.cli.sweeping.series import check_unchanged, prepare, results_of
from distrl.compiler.estimate.describe import gib
from distrl.compiler.masking import secrets_of
from distrl.dsl.load import overridden
from distrl.dsl.spec import Spec
from distrl.dsl.values import written

Done = list[tuple[Point, Result]]


def command(
    spec: Annotated[Path, typer.Argument(help="A spec with a `sweep` block.")] = Path("spec.dsl"),
    out: Annotated[
        Path | None,
        typer.Option(
            callback=local_only, help="The sweep's folder.", metavar="DIR", show_default="runs/EXPERIMENT-sweep"
        ),
    ] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Use the cost model, and launch nothing.")] = False,
    time_limit: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="For each point.")] = 1800,
    x: Annotated[
        str | None, typer.Option(metavar="KEY", help="The swept key to plot along.", show_default="parameters")
    ] = None,
    y: Annotated[
        str, typer.Option(metavar="NAME", help=f"What to plot: {', '.join(FIGURES)} or a metric.")
    ] = "step_seconds",
    address: AddressOption = None,
    overrides: SetOption = None,
) -> None:
    """Run every point of a spec's `sweep` block, or go on from where the sweep stopped."""
    loaded = load_or_exit(spec, overrides or [])
    secrets = secrets_of(loaded)
    loaded.sweep = shown_axes(loaded.sweep, secrets)
    keys = [key for axis in loaded.sweep for key in axis.keys]
    if not keys:
        fail(f"{spec} has nothing to sweep. Add a block such as: sweep {{ vary actor.parallel.tp in [1, 2, 4] }}")
    if x not in (None, "parameters", *keys):
        raise typer.BadParameter(f"it is `parameters` or a swept key: {', '.join(keys)}", param_hint="--x")
    if estimate and y not in FIGURES:
        raise typer.BadParameter(f"the cost model gives only {', '.join(FIGURES)}", param_hint="--y")
    if not estimate:
        require_run_extra("sweep")
    path = out or Path("runs") / f"{loaded.name}-{'estimate' if estimate else 'sweep'}"

    from distrl.runtime.errors import RunError

    try:
        with open_folder(path, estimate, secrets) as folder, Launcher(path / "logs", address, time_limit) as launcher:
            done = _sweep(loaded, folder, None if estimate else launcher, None if x == "parameters" else x, y)
    except (SweepError, RunError) as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.strerror or error}: {error.filename or path}")
    except KeyboardInterrupt:
        Console(stderr=True).print("Stopped. The same command goes on from here.")
        raise typer.Exit(130) from None
    _summarise(done, keys, path, y, estimate)
    if not any(result.status == "ok" for _, result in done):
        fail("no point ran")


def _sweep(spec: Spec, folder: SweepFolder, launcher: Launcher | None, x: str | None, y: str) -> Done:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    points, done = list(points_of(spec.sweep)), Done()

    def save() -> None:
        folder.write(result for _, result in done)
        if find_spec("matplotlib"):
            title = f"{spec.name}{'' if launcher else ' (estimate)'}"
            draw(folder.path / "sweep.png", title, spec.sweep, done, x, y)

    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("compiling", total=len(points))
        prepared = []
        for point in points:
            prepared.append(prepare(point, compile_counted(overridden(spec, point.overrides), advise=False)))
            check_unchanged(prepared[-1], folder)
            progress.advance(task)
        if find_spec("matplotlib"):
            check_picture(folder.path / "sweep.png")
        folder.begin()
        progress.reset(task, description="")
        known = len(folder.launched)
        if known:
            console.print(Text(f"Resuming: {folder.path} holds {known} results."))
        for point, result in results_of(
            prepared, folder, launcher, lambda point: progress.update(task, description=describe(point.settings))
        ):
            done.append((point, result))
            progress.advance(task)
            if len(folder.launched) > known:
                known += 1
                folder.write(result for _, result in done)
                outcome = duration(result.step_seconds) if result.step_seconds else result.status
                console.print(Text(f"{len(done)}/{len(points)}  {describe(point.settings)}: {outcome}"))
                save()
    save()
    return done


def _summarise(done: Done, keys: Sequence[str], path: Path, y: str, estimate: bool) -> None:
    console, names = Console(), short_names(keys)
    figures = ["params", "step", "tokens/s", "memory", *([] if y in FIGURES else [y])]
    table = plain_table(*names.values(), *figures, right=tuple(range(len(keys), len(keys) + len(figures))))
    for _, result in done:
        cells = [written(result.settings[key]) for key in keys]
        cells += [
            _millions(result.parameters) if result.parameters else "",
            duration(result.step_seconds) if result.step_seconds else result.status,
            f"{result.tokens_per_second:,.0f}" if result.tokens_per_second else "",
            gib(result.peak_memory_bytes) if result.peak_memory_bytes else "",
        ]
        if y not in FIGURES:
            cells.append("" if (value := figure_of(result, y)) is None else f"{value:.4g}")
        table.add_row(*map(Text, cells), style="" if result.status == "ok" else "dim")
    console.print(table)
    console.print()
    reasons = {each.reason: each for _, each in reversed(done) if each.reason and each.status != "skipped"}
    for reason, result in list(reasons.items())[::-1][:5]:
        lines = reason.strip().splitlines()
        console.print(Text(f"{describe(result.settings)}: {' ... '.join(dict.fromkeys([lines[0], lines[-1]]))}"))
    ran = [result for _, result in done if result.status == "ok"]
    if ran and y not in FIGURES and all(figure_of(result, y) is None for result in ran):
        console.print(Text(f"No point logged {y}. The metrics are: {', '.join(ran[0].metrics)}"))
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for _, each in done).items())
    picture = "sweep.png" if find_spec("matplotlib") else "no picture, which needs matplotlib"
    console.print(Text(f"{counts}{', by estimate' if estimate else ''}. {path} has results.jsonl and {picture}."))


def _millions(count: int) -> str:
    return f"{count / 1e9:,.2f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
