"""Draws sweep.png."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from distrl.cli.pictures import check_replaceable, save
from distrl.cli.sweeping.points import Point, Result, short_names
from distrl.dsl.spec import Axis
from distrl.dsl.values import written

# What the vertical axis can show beside a metric, with its label and its unit.
FIGURES = {
    "step_seconds": ("seconds per step", 1),
    "tokens_per_second": ("tokens per second", 1),
    "peak_memory_bytes": ("peak memory (GiB)", 2**30),
}
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
_MOST_IN_LEGEND = 24
_SIZE = (9, 5)

Done = Sequence[tuple[Point, Result]]
Lines = dict[tuple[int, ...], list[tuple[object, float]]]


def figure_of(result: Result, y: str) -> float | None:
    value = getattr(result, y) if y in FIGURES else result.metrics.get(y)
    return value / FIGURES.get(y, (y, 1))[1] if isinstance(value, int | float) else None


def lines_of(axes: Sequence[Axis], done: Done, x: str | None, y: str) -> tuple[str, list[int], Lines]:
    """The horizontal axis's name, the sweep's axes that tell lines apart, and the lines by their place on those."""
    along = _size_axes(axes, done) if x is None else [index for index, axis in enumerate(axes) if x in axis.keys]
    by_size = x is None and bool(along)
    along = along or [len(axes) - 1]
    keys = [x] if x else axes[along[0]].keys
    others = [index for index in range(len(axes)) if index not in along]
    lines: Lines = {}
    for point, result in done:
        if (figure := figure_of(result, y)) is not None:
            value = result.parameters if by_size else point.settings[keys[0]]
            if not by_size and (len(keys) > 1 or not all(_is_number(each.settings[keys[0]]) for each, _ in done)):
                value = ", ".join(written(point.settings[key]) for key in keys)
            lines.setdefault(tuple(point.place[index] for index in others), []).append((value, figure))
    return "parameters" if by_size else ", ".join(keys), others, lines


def check_picture(path: Path) -> None:
    check_replaceable(path, lambda *size: size == _SIZE, "Move it away")


def draw(path: Path, title: str, axes: Sequence[Axis], done: Done, x: str | None, y: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter

    label, others, lines = lines_of(axes, done, x, y)
    names = short_names([key for axis in axes for key in axis.keys])
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=_SIZE, layout="constrained")
        plot = figure.subplots()
        for place, points in lines.items():
            colour, *style = place or (0,)
            kind = _flat(style, [len(axes[index].points) for index in others[1:]])
            ordered = sorted(points) if _is_number(points[0][0]) else points
            plot.plot(
                *zip(*ordered, strict=True),
                color=f"C{colour % 10}",
                linestyle=_DASHES[kind % len(_DASHES)],
                marker=_MARKERS[kind % len(_MARKERS)],
                label=_label([axes[index] for index in others], place, names),
            )
        places = sorted({value for points in lines.values() for value, _ in points if isinstance(value, int | float)})
        if places and places[0] > 0 and places[-1] >= 20 * places[0]:
            plot.set_xscale("log")
            plot.xaxis.set_major_formatter("{x:g}")
            plot.xaxis.set_minor_formatter(NullFormatter())
        if label == "parameters":
            plot.xaxis.set_major_formatter(EngFormatter(sep=""))
        if y in FIGURES:
            plot.set_ylim(0, 1.05 * plot.get_ylim()[1])
        plot.set(title=title, xlabel=label, ylabel=FIGURES.get(y, (y, 1))[0])
        plot.grid(alpha=0.3)
        if others and 0 < len(lines) <= _MOST_IN_LEGEND:
            figure.legend(loc="outside right upper", fontsize="small", handlelength=3.5)
        check_picture(path)
        save(figure, path)


def _size_axes(axes: Sequence[Axis], done: Done) -> list[int]:
    """Those along which the model's size changes."""
    found = []
    for index in range(len(axes)):
        sizes: dict[tuple[int, ...], set[int]] = {}
        for point, result in done:
            if result.parameters:
                sizes.setdefault(point.place[:index] + point.place[index + 1 :], set()).add(result.parameters)
        if any(len(each) > 1 for each in sizes.values()):
            found.append(index)
    return found


def _label(axes: Sequence[Axis], place: Sequence[int], names: Mapping[str, str]) -> str:
    pairs = (
        pair for axis, at in zip(axes, place, strict=True) for pair in zip(axis.keys, axis.values[at], strict=True)
    )
    return " ".join(f"{names[key]}={written(value)}" for key, value in pairs)


def _flat(place: Sequence[int], sizes: Sequence[int]) -> int:
    index = 0
    for at, size in zip(place, sizes, strict=True):
        index = index * size + at
    return index


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
