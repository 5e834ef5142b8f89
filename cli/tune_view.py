"""What `distrl tune` prints."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from distrl.cli.estimate_view import duration, plain_table
from distrl.cli.sweeping.points import Result
from distrl.compiler.estimate.describe import gib
from distrl.compiler.plan.estimates import COMFORTABLE
from distrl.compiler.plan.wording import counted
from distrl.compiler.search.placements import Placement
from distrl.compiler.search.ranking import Choice, Ranking
from distrl.compiler.search.settings import DEFAULTS


def show_ranking(console: Console, ranking: Ranking, written: Choice | None) -> None:
    winner = ranking.choices[0]
    table = plain_table("", "step", "memory", "choice", "loses on", right=(1, 2))
    for number, choice in enumerate(ranking.choices, 1):
        cause, extra = choice.loses_on(winner)
        # Other causes can make up for some of it, and a role that overlaps a slower one costs the step nothing.
        extra = min(extra, choice.estimate.step_seconds - winner.estimate.step_seconds)
        loss = f"{cause} +{duration(extra)}" if extra > 1e-6 else "" if choice is winner else "a tie"
        shown = _roles(choice, None if choice is winner else winner)
        table.add_row(str(number), *_figures(choice), Text(shown), loss, style="bold" if choice is winner else "")
    if written:
        table.add_row("now", *_figures(written), "as written", "", style="dim")
    console.print(Text("Fastest choices (estimates; after the first, only the roles that differ)", "bold"))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))
    if winner.fullest.fraction > COMFORTABLE:
        console.print("Nothing stays under 80% of memory, or only at less than half the speed.")
    lines = []
    for field in ranking.fields:
        slower = max(0, field.legal - field.too_large - 1)
        lines.append(
            f"{field.role}: {counted(field.legal, 'legal layout')}; {field.too_large:,} too large, {slower:,} slower"
        )
        if field.faster:
            step, memory = _figures(field.faster)
            lines.append(f"  {_roles(field.faster, winner) or 'larger passes'} would take {step}, but needs {memory}")
    _section(console, "Why the others lost", lines)


def show_nodes(console: Console, found: Mapping[str, tuple[int, Choice] | None]) -> None:
    lines = []
    for pool, fewest in found.items():
        if fewest is None:
            lines.append(f"{pool}: no number of nodes fits with these keys open")
        else:
            lines.append(f"{pool}: {counted(fewest[0], 'node')}, {', '.join(_figures(fewest[1]))}")
            lines += [f"  {line}" for line in _roles(fewest[1]).splitlines()]
    _section(console, "Fewest nodes that fit", lines)


def show_placements(console: Console, placements: Sequence[Placement]) -> None:
    lines = []
    for placement in placements:
        lines.append(f"{'colocated' if placement.colocated else 'split'}: {', '.join(_figures(placement.choice))}")
        for name, slices in placement.devices.items():
            where = " + ".join(f"{part.pool}[{part.start}:{part.stop}]" for part in slices)
            lines.append(f"  {name} on {where}: {_keys(placement.choice, name)}")
    _section(console, "Colocated or split", lines)


def show_measured(console: Console, results: Sequence[Result]) -> None:
    lines = []
    for number, result in enumerate(results, 1):
        if result.step_seconds:
            lines.append(f"{number}: {duration(result.step_seconds)}, {gib(result.peak_memory_bytes or 0)}")
        else:
            lines.append(f"{number}: {result.status}: {result.reason}")
    _section(console, "Measured", lines)


def _section(console: Console, title: str, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        if index == 0:
            console.print(Text(f"\n{title}", "bold"))
        margin = " " * (2 + len(line) - len(line.lstrip()))
        wrapped = textwrap.fill(line.lstrip(), console.width, initial_indent=margin, subsequent_indent=f"{margin}  ")
        console.print(Text(wrapped))


def _figures(choice: Choice) -> tuple[str, str]:
    usage = choice.fullest
    share = f" ({usage.fraction:.0%})" if usage.limit_bytes else ""
    return duration(choice.estimate.step_seconds), f"{gib(usage.peak.total)}{share}"


def _roles(choice: Choice, other: Choice | None = None) -> str:
    names = dict.fromkeys(key.partition(".")[0] for key in choice.settings)
    differing = [name for name in names if other is None or _keys(choice, name) != _keys(other, name)]
    return "\n".join(f"{name}: {_keys(choice, name)}" for name in differing)


def _keys(choice: Choice, role: str) -> str:
    """Those that are not at their defaults."""
    own = {key.rpartition(".")[2]: value for key, value in choice.settings.items() if key.startswith(f"{role}.")}
    shown = [f"{key}={value.replace(' ', '')}" for key, value in own.items() if value != DEFAULTS.get(key)]
    return " ".join(shown) or "defaults"
