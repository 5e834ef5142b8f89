"""What `distrl rehearse` shows. Results go to standard output, and all else to standard error."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.text import Text

from distrl.cli.estimate_view import duration, plain_table
from distrl.compiler.estimate.describe import gib
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless, WorkerRole
from distrl.compiler.plan.wording import counted
from distrl.runtime.executor.observer import Observer
from distrl.runtime.rehearsal.results import RoleResult

if TYPE_CHECKING:
    from distrl.runtime.rehearsal.pipeline import Rehearsed


class RehearsalView(Observer):
    def __init__(self, quiet: bool) -> None:
        options: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
        self._results, self._aside = Console(quiet=quiet, **options), Console(stderr=True, soft_wrap=True, **options)
        self._said: set[str] = set()

    def status(self, text: str) -> None:
        if text:
            self._once(Text(text, "dim"))

    def note(self, text: str) -> None:
        self._once(Text(text))

    def warn(self, text: str) -> None:
        self._once(Text.assemble(("warning: ", "bold yellow"), text))

    def error(self, text: str) -> None:
        self._once(Text.assemble(("error: ", "bold red"), text))

    def say(self, *lines: RenderableType) -> None:
        for line in ("", *lines):
            self._results.print(line, soft_wrap=isinstance(line, str | Text))

    def pipeline(self, plan: Plan, small: Plan, found: "Rehearsed") -> None:
        table = plain_table("role", "rehearsed as", "left out")
        for name, role in plan.roles.items():
            if not isinstance(role, Deviceless) and not isinstance(tiny := small.roles[name], Deviceless):
                kept = _axes(tiny.parallel)
                lost = [axis for axis in _axes(role.parallel) if axis not in kept]
                lost += ["vLLM"] * (name in plan.model_roles and plan.model_roles[name].on_vllm)
                lost += ["transformers (a Llama stood in)"] * _on_transformers(plan, name)
                layout = " ".join(f"{axis}={size}" for axis, size in kept.items()) or "one process"
                table.add_row(Text(name), layout, ", ".join(lost))
        scored = [
            f"{it.reward} scored {'all' if it.scored == it.rows else f'{it.scored:,} of'} "
            f"{counted(it.rows, 'row')} of {it.data}."
            for it in found.rewards
        ]
        between = ", with a checkpoint and a resume between" if found.resumed else ""
        self.say(Text(f"Pipeline: every block ran twice{between}", "bold"), table, *scored)

    def resized_workers(self, plan: Plan, small: Plan) -> None:
        for name, role in plan.roles.items():
            if (
                isinstance(role, WorkerRole)
                and (size := small.process_sets[role.processes].size) != role.parallel.world
            ):
                self.warn(f"`{name}` ran on {size} of its {role.parallel.world} ranks, which its code may not allow")

    def devices(self, plan: Plan, roles: dict[str, RoleResult]) -> None:
        if not roles:
            return
        memory = plain_table("role", "peak", "estimate", "capacity", "on", "during", right=(1, 2, 3))
        passes = plain_table(
            "role", "pass", "TFLOP", "GB moved", "launches", "syncs", "roofline", right=(2, 3, 4, 5, 6)
        )
        for name, it in roles.items():
            peak = Text(gib(it.peak_bytes), "" if it.fits else "red")
            capacity = gib(it.capacity_bytes) if it.capacity_bytes else ""
            memory.add_row(Text(name), peak, gib(it.estimate_bytes), capacity, Text(it.device), Text(it.call))
            for kind, cost in it.passes.items():
                figures = f"{cost.flops / 1e12:,.1f}", f"{cost.bytes_moved / 1e9:,.1f}", f"{cost.launches:,.0f}"
                passes.add_row(Text(name), kind, *figures, f"{cost.syncs:.0f}", duration(cost.roofline_seconds))
        unknown = [
            f"{name} runs vLLM, which counts at its estimate."
            if plan.model_roles[name].on_vllm
            else f"{name} runs on transformers, which is not simulated, and counts at the compiler's guess."
            for name, it in roles.items()
            if not it.simulated
        ]
        self.say(Text("Devices: each role's fullest, at the worst batch (simulated)", "bold"), memory, *unknown)
        self.say(Text("One micro-batch or decoding step, on the slowest rank (simulated)", "bold"), passes)

    @staticmethod
    def too_large(roles: dict[str, RoleResult]) -> list[str]:
        return list(
            dict.fromkeys(
                f"{it.device} needs {gib(it.peak_bytes)} during `{it.call}`, and CUDA needs room too, but it has "
                f"{gib(it.capacity_bytes or 0)}. `distrl tune` lists the choices that fit"
                for it in roles.values()
                if not it.fits
            )
        )

    def _once(self, line: Text) -> None:
        """The resumed run repeats what the first said."""
        if line.plain not in self._said:
            self._said.add(line.plain)
            self._aside.print(line)


def _on_transformers(plan: Plan, role: str) -> bool:
    return role in plan.model_roles and plan.model_of(role).architecture.on_transformers


def _axes(parallel: Parallel) -> dict[str, int]:
    return {axis: size for axis, size in asdict(parallel).items() if size > 1}
