"""`distrl export`."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.running import fail, require_run_extra
from distrl.compiler.plan.model import Dtype
from distrl.compiler.plan.plan import Plan


def command(
    folder: Annotated[Path, typer.Argument(help="A run's folder, or one of its checkpoints.", metavar="DIR")],
    out: Annotated[Path, typer.Option(help="The model folder to write.", metavar="FOLDER")],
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
    from distrl.runtime.checkpoint.store import CheckpointStore
    from distrl.runtime.errors import RunError
    from distrl.runtime.executor.edges import folders_of
    from distrl.runtime.weights.export import export, export_adapter

    # Of a split role's run folders, only the driver's says what a checkpoint holds.
    run_folders = [folder, *(parts or [])]
    saved = (CheckpointStore(each).published() for each in run_folders)
    whole = next((steps for steps in saved if any((step / "state.json").exists() for step in steps)), None)
    found = [folder] if (folder / "state.json").exists() else whole or CheckpointStore(folder).published()
    if not found:
        fail(f"{folder} holds no checkpoint")
    try:
        checkpoint = read_checkpoint(found[-1])
        trained = {name: it for name, it in checkpoint.plan.model_roles.items() if it.training}
        policies = [name for name, it in trained.items() if it.kind == "policy"]
        name = role or (policies[0] if len(policies) == 1 else None)
        if name not in trained:
            problem = f"it holds no trained role `{role}`" if role else "`--role` must say which role to export"
            fail(f"{found[-1]}: {problem}; it holds {', '.join(trained)}")
        first, *others = (_found(part, checkpoint.step, run_folders) for part in folders_of(checkpoint.path, name))
        chosen, model = trained[name], checkpoint.plan.models[trained[name].model]
        if chosen.lora or checkpoint.plan.models[chosen.model].architecture.has_untrained_tensors:
            _require_same_base(checkpoint.plan, chosen.model, checkpoint.fingerprints)
        if adapter:
            export_adapter(first, chosen, model, out, others=others)
        else:
            export(first, chosen, model, out, others=others, dtype=dtype)
    except RunError as error:
        fail(str(error))
    typer.echo(f"wrote `{name}` as of step {checkpoint.step} to {out}")


def _require_same_base(plan: Plan, model: str, saved: dict[str, str]) -> None:
    """A checkpoint holds only what is trained, and a folder's weights can have been replaced since."""
    from distrl.runtime.checkpoint.fingerprints import fingerprints, weights_of

    then, now = (each.get(weights_of(model)) for each in (saved, fingerprints(plan)))
    if then and now and then != now:
        fail(f"the role was trained on other weights than {plan.models[model].source} holds now; put those back")


def _found(part: Path, step: int, run_folders: list[Path]) -> Path:
    inside = Path("checkpoints", f"step-{step:06d}", part.name)
    found = [place for place in (part, *(folder / inside for folder in run_folders)) if place.is_dir()]
    if not found:
        fail(
            f"{inside} is not here, since that side saved it on its own disk. "
            f"Copy it to {part}, or give `--parts` a copy of that side's run folder"
        )
    return found[0]
