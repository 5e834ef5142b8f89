"""What the commands that run things share."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from distrl.cli.compiling import checked_compile, compile_counted
from distrl.cli.diagnostics import print_diagnostics
from distrl.compiler.driver import FoundDevice
from distrl.compiler.masking import secrets_of
from distrl.compiler.plan.devices import match_device
from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import is_remote
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor.variables import revealed
from distrl.runtime.generation.vllm.installed import require_vllm
from distrl.runtime.redaction import redacted
from distrl.runtime.workers.command_line import mask_command_line

if TYPE_CHECKING:
    from distrl.runtime.executor.history import SpecFiles
    from distrl.runtime.executor.session import Session

_RUN_EXTRA = ("torch", "ray", "megatron", "transformers", "safetensors", "pyarrow", "psutil")


def fail(message: str, logs: Path | None = None) -> NoReturn:
    console = Console(stderr=True, soft_wrap=True)
    console.print(Text.assemble(("error: ", "bold red"), redacted(message)))
    if logs and logs.is_dir():
        console.print(Text(f"logs are in {logs}", "dim"))
    raise typer.Exit(1)


def require_run_extra(command: str) -> None:
    if missing := [name for name in _RUN_EXTRA if find_spec(name) is None]:
        fail(
            f"`distrl {command}` needs the `run` extra, but this install lacks {', '.join(missing)}.\n"
            'In a clone of distrl, install it with: pip install ".[run]"\n'
            'From a git URL: pip install "distrl[run] @ git+URL"'
        )


def require_needs(plan: Plan) -> None:
    """What the plan takes from the environment and the install."""
    try:
        require_vllm(plan)
        revealed(plan)
    except InputError as error:
        fail(str(error))


def local_run(place: str, records: bool = True) -> Path:
    """A run's folder, or for one at a URL a copy that lacks its weights."""
    if not is_remote(place):
        return Path(place)
    from distrl.runtime.remote_runs import fetch_run

    try:
        return fetch_run(place, records)
    except RunError as error:
        fail(str(error))


def found_devices(plan: Plan, session: "Session") -> dict[str, FoundDevice]:
    """What the cluster has for each pool whose `device` is `auto`."""
    found = {}
    nodes = session.cluster.nodes()
    for name, pool in plan.pools.items():
        if not pool.assumed:
            continue
        if gpu := session.cluster.gpu(pool.labels):
            known = match_device(gpu.name, gpu.memory_bytes)
            found[name] = FoundDevice(known.name if known else "gpu", gpu.memory_bytes)
        else:
            found[name] = FoundDevice("cpu", max(node.memory_bytes for node in nodes) // max(pool.nodes))
    return found


class Runnable:
    """A spec or a saved plan. A spec is compiled before Ray starts, and again for the devices that it finds."""

    def __init__(self, path: Path, overrides: Sequence[str], launches: bool = True) -> None:
        self.path, self.overrides = path, overrides
        if path.suffix != ".json":
            self.compiled = checked_compile(path, overrides)
            assert self.compiled.plan is not None
            self.plan = self.compiled.plan
            mask_command_line(secrets_of(self.compiled.spec))
        elif overrides:
            raise typer.BadParameter("a plan runs exactly as it was compiled", param_hint="--set")
        else:
            try:
                self.plan = read_plan(path)
            except PlanFileError as error:
                fail(str(error))
        if launches:
            require_needs(self.plan)

    def bound(self, session: "Session") -> Plan:
        found = found_devices(self.plan, session) if self.path.suffix != ".json" else None
        if not found:
            return self.plan
        compiled = compile_counted(self.compiled.spec, found)
        shown = {(it.code, it.message) for it in self.compiled.diagnostics}
        print_diagnostics([it for it in compiled.diagnostics if (it.code, it.message) not in shown])
        if compiled.plan is None:
            raise typer.Exit(1)
        self.compiled = compiled
        return compiled.plan

    def spec_files(self) -> "SpecFiles | None":
        """As they were last compiled. A saved plan has none."""
        from distrl.runtime.executor.history import SpecFiles

        if self.path.suffix == ".json":
            return None
        spec = self.compiled.spec
        texts = {source.path: source.text for source in spec.files if source.path}
        return SpecFiles(texts, self.overrides, secrets_of(spec))
