"""`distrl export`."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.running import fail, local_run, require_run_extra
from distrl.cli.specs import local_only
from distrl.compiler.plan.model import Dtype
from distrl.compiler.plan.runs import checkpoints_of, chosen_checkpoint, is_remote


def command(
    place: Annotated[str, typer.Argument(help="A run's folder or URL, or one of its checkpoints.", metavar="DIR")],
    out: Annotated[Path, typer.Option(callback=local_only, help="The model folder to write.", metavar="FOLDER")],
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="A trained role.", show_default="the only policy")
    ] = None,
    parts: Annotated[
        list[Path] | None,
        typer.Option(help="For a role with an edge: another side's copy of the run's folder.", metavar="DIR"),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA role's peft adapter, in place of the merged model.")
    ] = False,
    dtype: Annotated[
        Dtype | None, typer.Option(help="Of the weights.", show_default="the role's own, or fp32 with LoRA")
    ] = None,
) -> None:
    """Write a trained role as a Hugging Face model folder."""
    if adapter and dtype:
        raise typer.BadParameter("an adapter is always in fp32; `--dtype` is for a whole model")
    require_run_extra("export")
    from distrl.runtime.checkpoint.manifest import read_checkpoint
    from distrl.runtime.errors import RunError
    from distrl.runtime.executor.earlier_runs import export_role
    from distrl.runtime.remote_runs import fetch_weights

    # Of a split role's run folders, only the driver's says what a checkpoint holds.
    run_folders = [folder := local_run(place, records=False), *(parts or [])]
    found = next(filter(None, map(chosen_checkpoint, run_folders)), None)
    found = found or (
        folder if (folder / "state.json").exists() else next(reversed(checkpoints_of(folder).values()), None)
    )
    if found is None:
        fail(f"{place} holds no checkpoint")
    try:
        if is_remote(place):
            fetch_weights(place, found)
        checkpoint = read_checkpoint(found)
        trained = {name: it for name, it in checkpoint.plan.model_roles.items() if it.training}
        policies = [name for name, it in trained.items() if it.kind == "policy"]
        name = role or (policies[0] if len(policies) == 1 else None)
        if name not in trained:
            problem = f"it holds no trained role `{role}`" if role else "`--role` must say which role to export"
            fail(f"{found}: {problem}; it holds {', '.join(trained)}")
        export_role(checkpoint, name, out, dtype, adapter, run_folders)
    except RunError as error:
        fail(str(error))
    _, score, untrained = checkpoint.merit
    best = checkpoint.plan.experiment.checkpoint.best if found != folder and score is not None else None
    if best and score is not None and untrained is not None and score <= untrained:
        typer.echo(f"warning: no step has a better `{best}` than the model had before training", err=True)
    typer.echo(f"wrote `{name}` as of step {checkpoint.step}{f', the best by `{best}`,' if best else ''} to {out}")
