"""`distrl import verl`: turns a verl launch script into a spec."""

import os
import re
import shutil
import textwrap
from fnmatch import fnmatchcase
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from distrl.compiler.plan.secret_patterns import masked
from distrl.dsl.schema.blocks import DEVICES
from distrl.runtime.files import write_atomically

if TYPE_CHECKING:
    from distrl.compiler.importers.verl.importer import Imported

FUNCTIONS = Path(__file__).resolve().parent.with_name("runtime") / "verl_functions.py"

app = typer.Typer(help="Turn another framework's recipe into a spec.", no_args_is_help=True)


@app.command()
def verl(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A launch script. It is read, and never run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="Its arguments, and further overrides as KEY=VALUE.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="The kind of device.", show_default="the one that the script names, else h100"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The spec to write.", show_default="standard output")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Go on without an unsupported key. Repeatable; '*' is a wildcard."),
    ] = None,
) -> None:
    """Turn a verl launch script into a spec. The report says what became of each key."""
    from distrl.cli.compiling import fetch_configs
    from distrl.compiler.importers.verl.errors import RecipeError
    from distrl.compiler.importers.verl.importer import import_script

    if device not in (None, "auto", *DEVICES):
        raise typer.BadParameter(f"choose from auto, {', '.join(DEVICES)}", param_hint="--device")
    if out and os.path.lexists(out):
        _fail(f"{out} exists, and is left as it is")
    try:
        imported = import_script(script, arguments or [], os.environ, device, str(FUNCTIONS), fetch_configs, _rows_of)
    except RecipeError as error:
        _fail(masked(f"{script}: {error}"))
    _report(imported)
    refused = [
        _printable(f"{finding.key}{f'={finding.value}' * bool(finding.value)}: {finding.reason}")
        for finding in imported.findings
        if finding.changes_maths and not any(fnmatchcase(finding.key, pattern) for pattern in allow or [])
    ]
    if refused:
        _fail(
            "\n  ".join(["distrl cannot run this recipe as written. To go on without a key, add --allow KEY", *refused])
        )
    if out:
        _save(imported.text, out)
    else:
        typer.echo(imported.text, nl=False)
    if imported.errors:
        _fail("the spec does not compile yet, and `distrl lint` says more:\n  " + "\n  ".join(imported.errors))


def _rows_of(file: str) -> int | None:
    if find_spec("pyarrow") is None:  # only the `run` extra has it
        return None
    import pyarrow.parquet

    path = os.path.expanduser(file)
    try:
        return pyarrow.parquet.read_metadata(path).num_rows if os.path.isfile(path) else None
    except (OSError, pyarrow.ArrowException):
        return None


def _report(imported: "Imported") -> None:
    for title, lines in (("Warnings", imported.warnings), ("Notes", imported.notes)):
        if lines:
            _say(title, bold=True)
        for line in lines:
            _say(line, indent=2)
    for fate in ("unsupported", "translated", "without effect"):
        findings = [finding for finding in imported.findings if finding.fate == fate]
        if findings:
            _say(f"{fate.capitalize()} ({len(findings)})", bold=True)
        if fate == "translated":
            for finding in findings:
                _say(f"{finding.key}={finding.value} -> {finding.reason}", indent=2)
            continue
        for reason, alike in groupby(sorted(findings, key=lambda found: found.reason), lambda found: found.reason):
            _say(f"{reason}:", indent=2)
            for finding in alike:
                _say(f"{finding.key}={finding.value}".removesuffix("="), indent=4)


def _save(text: str, out: Path) -> None:
    copy = out.with_name(FUNCTIONS.name)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if used := re.findall(rf"{re.escape(str(FUNCTIONS))}:(\w+)", text):
            if os.path.lexists(copy):
                _check_copy(copy, used)
            else:
                _create(copy, FUNCTIONS.read_text(encoding="utf-8"))
        _create(out, text.replace(str(FUNCTIONS), copy.name))
    except OSError as error:
        _fail(f"{error.filename or out} cannot be written: {error.strerror}")


def _check_copy(copy: Path, used: list[str]) -> None:
    """Users edit this file, so one that is there stays, and serves the new spec too if it can."""
    content = copy.read_text(encoding="utf-8", errors="replace") if copy.is_file() else ""
    if lacking := [name for name in used if not re.search(rf"\b{name}\b", content)]:
        _fail(
            f"nothing was written: the spec needs `{lacking[0]}` from {copy}, and the file that is there lacks it. "
            "Move that file, or give `--out` another folder"
        )
    if content != FUNCTIONS.read_text(encoding="utf-8"):
        _say(f"Kept {copy}, which differs from distrl's own. The spec uses it as it is.")


def _create(path: Path, text: str) -> None:
    if os.path.lexists(path):
        _fail(f"{path} exists, and is left as it is")
    write_atomically(path, text)
    _say(f"Wrote {path}")


def _say(text: str, indent: int = 0, bold: bool = False) -> None:
    margin, width = " " * indent, shutil.get_terminal_size().columns
    lines = textwrap.wrap(
        _printable(text),
        width,
        initial_indent=margin,
        subsequent_indent=f"{margin}    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    typer.secho("\n".join(lines), err=True, bold=bold or None)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
