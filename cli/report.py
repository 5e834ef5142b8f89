"""`distrl report`: writes one HTML page of the curves, settings and samples of runs."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.reporting.page import is_report, render
from distrl.cli.reporting.runs import open_runs
from distrl.cli.reporting.samples import Samples
from distrl.cli.running import local_run
from distrl.cli.specs import local_only
from distrl.runtime.errors import RunError
from distrl.runtime.files import refuse_foreign, write_atomically, writing


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Run folders or URLs, finished or not.")],
    out: Annotated[Path, typer.Option(callback=local_only, metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    max_text: Annotated[
        int,
        typer.Option(
            min=0, metavar="MB", help="Of larger samples.jsonl files, keep all rewards but only some completions."
        ),
    ] = 300,
) -> None:
    """Write a page of the curves, settings and samples of runs."""
    try:
        _write(list(map(local_run, runs)), _file(out), max_text * 10**6)
    except (RunError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _file(out: Path) -> Path:
    if out.is_dir():
        return out / "report.html"
    return out if out.suffix else out.with_suffix(".html")


def _write(folders: list[Path], out: Path, most_bytes: int) -> None:
    runs = open_runs(folders)
    refuse_foreign([out], is_report, "Move it away, or name another file with `--out`")
    size = sum(run.sample_bytes for run in runs)
    samples = Samples(share=most_bytes / size if size > most_bytes else 1)
    page = render(runs, samples)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page)
    for warning in (it for run in runs for it in run.warnings):
        typer.echo(f"warning: {warning}", err=True)
    if samples.share < 1:
        typer.echo(
            f"The samples take {size / 10**6:,.0f} MB, so the page has all rewards but the completions of "
            f"{samples.share:.0%} of the groups. `--max-text` raises the limit."
        )
    typer.echo(f"Wrote {out} ({len(page) / 10**6:.1f} MB)")
