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
from distrl.dsl.load import load
from distrl.dsl.spec import Spec


def checked_compile(
    path: Path, overrides: Iterable[str] | None = None, *, found: Mapping[str, FoundDevice] | None = None
) -> Compiled:
    """Prints the diagnostics, and exits if there is no plan."""
    if not path.is_file():
        raise typer.BadParameter(f"{path} {'is a folder, not a spec' if path.is_dir() else 'does not exist'}")
    spec = load(path, overrides or ())
    fetch_configs(spec)
    compiled = compile_loaded(spec, found=found)
    print_diagnostics(compiled.diagnostics)
    if compiled.plan is None:
        raise typer.Exit(1)
    return compiled


def fetch_configs(spec: Spec) -> None:
    """Downloads the config.json of each model whose shape cannot be known without it."""
    for source in sources_without_shape(spec):
        if not os.path.isabs(source) and find_spec("huggingface_hub"):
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
