"""What the commands that read specs share."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from distrl.compiler.plan.secret_patterns import masked
from distrl.dsl.source import Source
from distrl.runtime.files import write_atomically


def _well_formed(settings: list[str] | None) -> list[str] | None:
    for setting in settings or ():
        key, equals, _ = setting.partition("=")
        if not equals or not key.strip():
            raise typer.BadParameter(f"it takes KEY=VALUE, such as actor.parallel.tp=4, not {masked(setting)[:80]!r}")
    return settings


def local_only(path: Path | None) -> Path | None:
    """As a path, s3://bucket would be a folder called `s3:`."""
    if path and re.fullmatch(r"[A-Za-z][\w+.-]+:", "".join(path.parts[:1])):
        raise typer.BadParameter("it takes a path on this machine. Only `distrl run` writes to a URL")
    return path


AddressOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster, or `auto`.", show_default="an embedded Ray")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        callback=_well_formed,
        help="Override a parameter (nodes=4) or any key (actor.parallel.tp=4). May be repeated.",
        show_default=False,
    ),
]
PathsArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Spec files, or folders to search for them. By default, the current folder.", show_default=False
    ),
]


def spec_files(paths: list[Path] | None) -> list[Path]:
    """Each file once, in a stable order. Hidden folders and virtual environments are not searched."""
    files: list[Path] = []
    for path in paths or [Path()]:
        if not os.path.exists(path):
            raise typer.BadParameter(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
        for folder, folders, names in os.walk(path):
            folders[:] = [] if "pyvenv.cfg" in names else sorted(name for name in folders if name[0] != ".")
            files += [Path(folder, name) for name in sorted(names) if name.endswith(".dsl") and name[0] != "."]
    if not files:
        raise typer.BadParameter(
            f"there is no .dsl file in {', '.join(map(str, paths)) if paths else 'the current folder'}"
        )
    return list({os.path.abspath(file): file for file in files}.values())


def write_source(source: Source, text: str) -> None:
    """Replaces the file in one step, so that a full disk cannot leave half a spec. Raises `OSError`."""
    if source.path is None:
        raise ValueError(f"{source.name} is not a file")
    target = source.path.resolve()
    target.open("a").close()  # replacing would get past a read-only file's permissions
    write_atomically(target, text)
