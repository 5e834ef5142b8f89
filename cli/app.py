"""The entry point. A command lives in the module of its name, as the function `command`."""

import sys
from importlib import import_module, metadata
from typing import Annotated

import typer

COMMANDS = (
    "init",
    "lint",
    "fmt",
    "explain",
    "compile",
    "inspect",
    "rehearse",
    "run",
    "eval",
    "export",
    "plot",
    "report",
    "tune",
    "sweep",
    "doctor",
    "import",
    "lsp",
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"distrl {metadata.version('distrl')}")
        raise typer.Exit


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    # Plain help, since rich's shows a flag as if it took a <bool>.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def distrl(
        _: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
        ] = False,
    ) -> None:
        """Check, compile and run distributed post-training of language models."""

    for name in names:
        if name == "import":  # it has a subcommand for each framework
            app.add_typer(import_module("distrl.cli.import_verl").app, name=name)
        else:
            command = import_module(f"distrl.cli.{name}").command
            app.command(name, short_help=command.__doc__)(command)  # else the list cuts it short
    return app


def main() -> None:
    # Importing only the command that was asked for keeps the linter's start-up short.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    build_app(asked or COMMANDS)()
