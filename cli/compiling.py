"""Compiles a spec for the commands that need its plan."""

import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from distrl.cli.diagnostics import print_diagnostics
from distrl.compiler.driver import Compiled, FoundDevice, compile_loaded
from distrl.compiler.models.shapes import sources_without_shape
from distrl.compiler.plan.calls import Draw
from distrl.compiler.plan.runs import is_remote
from distrl.dsl.load import load
from distrl.dsl.spec import Spec
from distrl.runtime.errors import RunError


def checked_compile(
    path: Path, overrides: Iterable[str] | None = None, *, found: Mapping[str, FoundDevice] | None = None
) -> Compiled:
    """Prints the diagnostics, and exits if there is no plan."""
    spec = loaded(path, overrides or ())
    fetch_configs(spec)
    compiled = compile_counted(spec, found)
    print_diagnostics(compiled.diagnostics)
    if compiled.plan is None:
        raise typer.Exit(1)
    return compiled


def loaded(path: Path, overrides: Iterable[str]) -> Spec:
    if not path.is_file():
        raise typer.BadParameter(f"{path} {'is a folder, not a spec' if path.is_dir() else 'does not exist'}")
    return load(path, overrides)


def compile_counted(spec: Spec, found: Mapping[str, FoundDevice] | None = None, advise: bool = True) -> Compiled:
    """With the real number of rows of the data that is drawn whole, where its files are at hand."""
    compiled = compile_loaded(spec, found=found, advise=advise)
    draws = (call for call in compiled.sound.calls if isinstance(call, Draw) and call.result and not call.result.rows)
    if not (whole := {call.data: compiled.sound.data[call.data] for call in draws}):
        return compiled
    from distrl.runtime.data.check import row_count

    counts = {name: count for name, data in whole.items() if (count := row_count(data))}
    return compile_loaded(spec, found=found, advise=advise, row_counts=counts) if counts else compiled


def fetch_configs(spec: Spec) -> None:
    """Downloads the config.json of each model whose shape cannot be known without it, and the plans of remote runs."""
    for model in spec.models.values():
        if model.source and model.source.is_url and find_spec("fsspec"):
            from distrl.runtime.remote_runs import fetch_run

            try:
                fetch_run(model.source)
            except RunError as error:
                note(str(error))
    for source in sources_without_shape(spec):
        if not os.path.isabs(source) and not is_remote(source) and find_spec("huggingface_hub"):
            _download_config(source)


def note(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("note: ", "bold"), message))


def _download_config(source: str) -> None:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(source, "config.json")
    except Exception as error:  # each of the hub's transports has errors of its own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        note(f"cannot download the config.json of {source}: {cause}")
