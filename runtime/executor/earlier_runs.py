"""Weights from a checkpoint: for an export, and for a run whose model's `source` is an earlier run.

Such a run keeps a copy of its own, so the earlier one may go on, prune its checkpoints or be deleted.
"""

import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from distrl.compiler.plan.model import Dtype, Model
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.runs import COPIES, NoWeights, folder_of, is_remote, trained_in
from distrl.runtime.checkpoint.copying import link_or_copy
from distrl.runtime.checkpoint.fingerprints import fingerprints, weights_of
from distrl.runtime.checkpoint.manifest import Checkpoint, read_checkpoint
from distrl.runtime.errors import InputError
from distrl.runtime.executor.edges import folders_of
from distrl.runtime.executor.observer import Observer
from distrl.runtime.files import shown, writing
from distrl.runtime.remote_runs import fetch_run, fetch_weights

_DRAFTS = ".distrl-*"


def with_copies(plan: Plan, resumed: Checkpoint | None, folder: Path, observer: Observer) -> Plan:
    models = dict(plan.models)
    for draft in (folder / COPIES).glob(_DRAFTS):  # of a start that was killed
        shutil.rmtree(draft, ignore_errors=True)
    for name, model in plan.models.items():
        if not model.from_run:
            continue
        before = resumed.plan.models.get(name) if resumed else None
        has_moved = before and before.source and not folder_of(before.source).exists()
        if before and before.copy and (before.source == model.source or has_moved):
            copy = _adopted(Path(before.copy), folder)
        else:
            copy = _copied(name, model, plan, folder, observer)
        models[name] = replace(model, copy=str(copy))
    return replace(plan, models=models)


def export_role(
    checkpoint: Checkpoint,
    name: str,
    out: Path,
    dtype: Dtype | None = None,
    adapter: bool = False,
    run_folders: Sequence[Path] = (),
) -> None:
    """`run_folders` may hold the parts that the other side of an edge saved."""
    from distrl.runtime.weights.export import export, export_adapter

    first, *others = (_found(part, checkpoint.step, run_folders) for part in folders_of(checkpoint.path, name))
    role, model = checkpoint.plan.model_roles[name], checkpoint.plan.as_trained(name)
    if role.lora or model.architecture.has_untrained_tensors:
        # A checkpoint holds only what is trained, and a folder's weights can have been replaced since.
        then, now = (it.get(weights_of(role.model)) for it in (checkpoint.fingerprints, fingerprints(checkpoint.plan)))
        if then and now and then != now:
            raise InputError(f"the role was trained on other weights than {model.source} holds now; put those back")
    if adapter:
        export_adapter(first, role, model, out, others=others)
    else:
        export(first, role, model, out, others=others, dtype=dtype)


def _copied(name: str, model: Model, plan: Plan, folder: Path, observer: Observer) -> Path:
    source = str(model.source)
    try:
        path, role, earlier = trained_in(fetch_run(source) if is_remote(source) else Path(source))
    except NoWeights as error:
        raise InputError(f"model `{name}`: {error}") from None
    # A run that was done again has other weights at the same step, and its manifests have their checksums.
    manifests = b"".join(it.read_bytes() for it in (path / "state.json", *path.glob(f"{role}/manifest.json")))
    copy = folder / COPIES / f"{role}-{path.name}-{zlib.crc32(source.encode() + manifests):08x}"
    observer.note(f"`{name}` is `{role}` of {source if is_remote(source) else shown(Path(source))}, as of {path.name}")
    if not copy.exists():
        observer.status(f"copying the weights of `{name}`")
        if is_remote(source):
            fetch_weights(source, path)
        # Merged adapters are rounded here, where it is checked that this keeps what they have learnt.
        narrow = [it.dtype for it in plan.model_roles.values() if it.model == name and it.dtype != "fp32"]
        try:
            export_role(
                read_checkpoint(path), role, copy, narrow[0] if narrow and earlier.model_roles[role].lora else "fp32"
            )
        except InputError as error:
            cause = str(error).replace("Leave out `--dtype`, or use `--adapter`", "Give the model `dtype = fp32`")
            raise InputError(f"model `{name}`: {cause}") from None
    return copy


def _adopted(copy: Path, folder: Path) -> Path:
    """A branch takes over that of the run which it came from."""
    own = folder / COPIES / copy.name
    if not own.exists():
        if not copy.exists():
            raise InputError(f"{own} is gone, and held the weights that this run started from. Put it back")
        with writing(own):
            draft = shutil.copytree(copy, own.with_name(f".distrl-{copy.name}"), copy_function=link_or_copy)
            os.rename(draft, own)
    return own


def _found(part: Path, step: int, run_folders: Sequence[Path]) -> Path:
    inside = Path("checkpoints", f"step-{step:06d}", part.name)
    found = [place for place in (part, *(folder / inside for folder in run_folders)) if place.is_dir()]
    if not found:
        raise InputError(
            f"{inside} is not here, since that side saved it on its own disk. "
            f"Copy it to {part}, or give `distrl export --parts` a copy of that side's run folder"
        )
    return found[0]
