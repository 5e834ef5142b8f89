"""`distrl plot`: draws and compares the curves of runs."""

import json
import math
import os
from difflib import get_close_matches
from fnmatch import fnmatchcase
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from distrl.cli.pictures import check_replaceable, save
from distrl.cli.running import local_run
from distrl.cli.specs import local_only
from distrl.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = dict[str, dict[int, float]]  # a metric's value at each step that has one

_DASHES: tuple[Literal["-", "--", ":"], ...] = ("-", "--", ":")  # for when the ten colours run out
_COLUMNS = 3
_MOST_PANELS = 60
_MOST_MARKED_POINTS = 30


def command(
    places: Annotated[list[str], typer.Argument(metavar="DIR", help="Run folders or URLs, each with a metrics.jsonl.")],
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A metric to draw, or a pattern such as 'actor/*'. Repeatable."),
    ] = None,
    smooth: Annotated[int, typer.Option(min=1, metavar="N", help="Average over this many points.")] = 1,
    out: Annotated[
        Path, typer.Option(callback=local_only, metavar="FILE", help="The picture to write: .png, .svg or .pdf.")
    ] = Path("curves.png"),
) -> None:
    """Draw the curves of one run, or compare several."""
    if find_spec("matplotlib") is None:
        _fail("`distrl plot` needs matplotlib: in a clone of distrl, pip install '.[run]'")
    runs = list(map(local_run, places))
    curves = {label: read_curves(run) for label, run in zip(_labels(runs), runs, strict=True)}
    figure = draw(curves, _choose(curves, metric or ["*"]), smooth)
    out = out if out.suffix else out.with_name(f"{out.name}.png")
    try:
        check_replaceable(out, _is_our_size, "Move it away, or name another file with `--out`")
        save(figure, out)
    except InputError as error:
        _fail(str(error))
    except (OSError, ValueError) as error:
        _fail(f"{out} cannot be written: {error}")
    typer.echo(f"Wrote {out}")


def read_curves(run: Path) -> Curves:
    path = run if run.is_file() else run / "metrics.jsonl"
    try:
        lines = path.read_bytes().split(b"\n")
    except OSError as error:
        _fail(f"{path} cannot be read: {error.strerror}")
    curves: Curves = {}
    for number, line in enumerate(lines, 1):
        try:
            metrics = json.loads(line) if line.strip() else {"step": 0}
            step = int(metrics.pop("step"))
        except (ValueError, KeyError, TypeError, AttributeError):
            if number == len(lines):  # the run is writing it just now
                break
            _fail(f"{path}, line {number}: it is not a JSON object with a `step`")
        for name, value in metrics.items():
            if isinstance(value, int | float):
                curves.setdefault(name, {})[step] = value
    if not curves:
        _fail(f"{path} has no steps yet")
    return curves


def draw(runs: dict[str, Curves], metrics: list[str], smooth: int) -> "Figure":
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    columns = min(len(metrics), _COLUMNS)
    rows = math.ceil(len(metrics) / columns)
    styles = {label: (f"C{index % 10}", _DASHES[index // 10 % 3]) for index, label in enumerate(runs)}
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=_size(columns, rows), layout="constrained")
        for position, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, columns, position, title=metric, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
            axes.grid(alpha=0.25)
            for label, (color, dashes) in styles.items():
                if metric not in runs[label]:
                    continue
                steps, values = zip(*sorted(runs[label][metric].items()), strict=True)
                if smooth > 1:
                    axes.plot(steps, values, color=color, alpha=0.2, linewidth=1)
                means = [fmean(values[max(0, end - smooth) : end]) for end in range(1, len(values) + 1)]
                marker = "." if len(steps) <= _MOST_MARKED_POINTS else ""
                axes.plot(steps, means, color=color, linestyle=dashes, marker=marker)
        keys = [Line2D([], [], color=color, linestyle=dashes) for color, dashes in styles.values()]
        figure.legend(keys, list(styles), loc="outside upper center", ncols=columns + 1, frameon=False)
    return figure


def _size(columns: int, rows: int) -> tuple[float, float]:
    return max(4.2 * columns, 6), 2.8 * rows + 0.6


def _is_our_size(width: float, height: float) -> bool:
    grids = product(range(1, _COLUMNS + 1), range(1, _MOST_PANELS // _COLUMNS + 1))
    return any(math.dist((width, height), _size(*grid)) < 0.02 for grid in grids)


def _choose(runs: dict[str, Curves], patterns: list[str]) -> list[str]:
    # Rewards come first and timings last.
    known = sorted(
        dict.fromkeys(name for curves in runs.values() for name in curves),
        key=lambda name: ("second" in name, not name.endswith("/mean")),
    )
    chosen: dict[str, None] = {}
    for pattern in patterns:
        matches = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            _fail(f"no run has a metric `{pattern}`. Try: {', '.join(get_close_matches(pattern, known) or known)}")
        chosen |= dict.fromkeys(matches)
    if len(chosen) > _MOST_PANELS:
        _fail(f"{len(chosen)} metrics do not fit in one picture: choose at most {_MOST_PANELS} with --metric")
    return list(chosen)


def _labels(runs: list[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    paths = [Path(os.path.abspath(run.parent if run.name == "metrics.jsonl" else run)) for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
