"""What `distrl run` shows: a line for each step, and on a terminal a live bar beneath them."""

import io
import sys
from collections import deque
from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from distrl.compiler.plan.calls import Report
from distrl.compiler.plan.plan import Plan
from distrl.runtime.executor.no_gradient import NoGradient
from distrl.runtime.executor.observer import Observer

if TYPE_CHECKING:
    from distrl.runtime.executor.recorder import RunResult

# An on-policy loss is often zero on paper, and below this in fp32.
_ROUNDING_NOISE = 1e-7
# A validation logs these too, and they would bury its score.
_OF_SAMPLING = ("response_length", "longest", "entropy", "segments", "retries", "fallbacks")


class _Outlasting(io.FileIO):
    """Ctrl-C also ends `tee`, and a terminal may close, but the run must still save its checkpoint."""

    def write(self, content: Any, /) -> int:
        with suppress(OSError):
            return super().write(content)
        return len(content)


def _console(number: int, like: TextIO) -> Console:
    # Unbuffered, since a signal handler writes too, and a buffered write is not re-entrant.
    file = io.TextIOWrapper(_Outlasting(number, "w", closefd=False), like.encoding, like.errors, write_through=True)
    return Console(file=file, highlight=False, markup=False, emoji=False, soft_wrap=True)


class RunView(Observer):
    def __init__(self, plan: Plan) -> None:
        self.console = _console(1, sys.stdout)
        self.reported = {call.name for call in plan.calls if isinstance(call, Report)}
        self.name = plan.experiment.name
        self.no_gradient = NoGradient(plan)
        self.last_step = 0
        self.recent_seconds: deque[float] = deque(maxlen=10)
        self.progress = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self.task = self.progress.add_task("", total=None)

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.progress.stop()

    def status(self, text: str) -> None:
        self.progress.update(self.task, description=text or "training")
        if text and not self.console.is_terminal:
            self.console.file.write(f"{text}\n")

    def note(self, text: str) -> None:
        self.console.print(text)

    def warn(self, text: str) -> None:
        _console(2, sys.stderr).print(Text.assemble(("warning: ", "bold yellow"), text))

    def started(self, first_step: int, last_step: int) -> None:
        self.last_step = last_step
        self.progress.update(self.task, total=last_step, completed=first_step - 1, description="training")

    def stepped(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        self.recent_seconds += [metrics["seconds"]] * bool(step)
        fields = [Text.assemble((f"{label} ", "dim"), _number(it)) for label, it in self._headline(metrics).items()]
        fields += [Text(f"{role}: no gradient", "yellow") for role in self.no_gradient.roles(metrics)]
        if "tokens_per_second" in metrics:
            fields.append(Text(f"{metrics['tokens_per_second']:,.0f} tok/s", "dim"))
        if 0 < step < self.last_step:
            fields.append(Text(f"{_duration((self.last_step - step) * fmean(self.recent_seconds))} left", "dim"))
        self._print_fields(f"step {step:>{len(str(self.last_step))}}/{self.last_step}", fields)
        self.progress.update(self.task, completed=step)
        for warning in self.no_gradient.warnings(metrics):
            self.note(warning)

    def finished(self, result: "RunResult", place: str) -> None:
        saved = f", with a checkpoint of step {result.saved_step}" if result.saved_step else ""
        if result.step < result.last_step:
            self.console.print(f"stopped after step {result.step}{saved}; the same command resumes it")
        elif result.step_seconds:
            self.console.print(f"{self.name} is done: {place}/metrics.jsonl{saved}")
        else:
            self.console.print(
                f"{place} already holds step {result.step} of {self.name}. "
                "Raise `steps` to go on, or give `--out` another folder to start again."
            )

    def interrupted(self) -> None:
        self.console.print("stopped without saving; the same command resumes from any earlier checkpoint")

    def _print_fields(self, title: str, fields: list[Text]) -> None:
        """A terminal's lines break between fields, never inside a number. A log file keeps one line for a step."""
        lines = [Text.assemble((title, "bold"))]
        for field in fields:
            if self.console.is_terminal and lines[-1].cell_len + 2 + field.cell_len > self.console.width:
                lines.append(Text(" " * len(title)))
            lines[-1] += Text("  ") + field
        self.console.print(Text("\n").join(lines))

    def _headline(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Rewards, losses, rows that fell back, and whatever the spec reports."""
        losses = [key for key in metrics if key.endswith("/loss")]
        shown = {key.removesuffix("/mean"): value for key, value in metrics.items() if key.endswith("/mean")}
        shown = {key: value for key, value in shown.items() if key not in self.reported}
        shown |= {"loss" if len(losses) == 1 else key: metrics[key] for key in losses}
        shown |= {key: round(value) for key, value in metrics.items() if key.endswith("/fallbacks") and value}
        reported = {key: value for key, value in metrics.items() if key.partition("/")[0] in self.reported}
        sampled = {name for name in self.reported if f"{name}/response_length" in metrics}
        details = {f"{name}/{key}" for name in sampled for key in _OF_SAMPLING}
        return shown | {key: value for key, value in reported.items() if key not in details}


def _number(value: Any) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if abs(value) < _ROUNDING_NOISE:
        return "0.000"
    return f"{value:.3f}" if 0.001 <= abs(value) < 1000 else f"{value:.2e}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
