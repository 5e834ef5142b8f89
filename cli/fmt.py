"""`distrl fmt`: lays specs out in the standard way."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.diagnostics import print_diagnostics
from distrl.cli.specs import PathsArgument, spec_files, write_source
from distrl.compiler.masking import without_secrets, written_secrets
from distrl.dsl.formatter import formatted
from distrl.dsl.load import read_text, unreadable
from distrl.dsl.parser import parse
from distrl.dsl.source import Source, Span


def command(
    paths: PathsArgument = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing, and fail if a file would change.")] = False,
) -> None:
    """Format specs in place. Comments, meaning and your grouping of lines stay."""
    outcomes = [_format(file, check) for file in spec_files(paths)]
    if unchanged := outcomes.count("unchanged"):
        typer.echo(f"{unchanged} file{'s' * (unchanged != 1)} already formatted.")
    if "failed" in outcomes:
        raise typer.Exit(1)


def _format(path: Path, check: bool) -> str:
    try:
        source, _, problems = parse(str(path), read_text(path), path)
    except (OSError, ValueError) as error:
        problems = (unreadable(path, error, Span(Source(str(path), "", path), 0, 0)),)
    if problems:
        print_diagnostics(without_secrets(problems, written_secrets([problems[0].span.source])))
        return "failed"
    text = formatted(source)
    if text == source.text:
        return "unchanged"
    name = typer.format_filename(path)
    if check:
        typer.echo(f"Would format {name}")
        return "failed"
    try:
        write_source(source, text)
    except OSError as error:
        typer.echo(f"error: cannot write {name}, which is left as it was: {error.strerror}", err=True)
        return "failed"
    typer.echo(f"Formatted {name}")
    return "formatted"
