"""Whether a checkpoint still means something to a plan, and what has changed since it was saved."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from fractions import Fraction
from pathlib import Path

from distrl.compiler.plan.calls import Infer
from distrl.compiler.plan.changes import changes_between
from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.plan import Plan
from distrl.runtime.checkpoint.fingerprints import fingerprints, python_files, sampled_digest, weights_of
from distrl.runtime.checkpoint.manifest import Checkpoint, DamagedError, read_checkpoint
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.data.order import Place
from distrl.runtime.errors import InputError
from distrl.runtime.roles.reports import DataReport
from distrl.runtime.workers.shipping import read_bundles

_READING_KEYS = (
    "kind",
    "columns",
    "max_tokens",
    "overlong",
    "chat_template",
    "chat_template_kwargs",
    "split",
    "subset",
)


def find_resumable(store: CheckpointStore, plan: Plan) -> Checkpoint | None:
    """The newest checkpoint. A damaged one is an error, since going back further discards work."""
    published = store.published()
    if not published:
        return None
    try:
        checkpoint = read_checkpoint(published[-1])
        checkpoint.verify()
    except DamagedError as error:
        fallback = f"resume from {published[-2].name}" if len(published) > 1 else "start again"
        raise InputError(f"{error}\nMove {published[-1]} away to {fallback}") from None
    require_fit(checkpoint, plan, "Undo the change to resume, or give `--out` another folder to start again")
    return checkpoint


def require_fit(checkpoint: Checkpoint, plan: Plan, remedy: str) -> None:
    if reasons := list(_conflicts(checkpoint.plan, plan, _changed_files(checkpoint, plan))):
        listed = "".join(f"\n  {reason}" for reason in reasons)
        raise InputError(f"the checkpoint {checkpoint.path} does not fit this spec:{listed}\n{remedy}")


def all_fingerprints(plan: Plan) -> dict[str, str]:
    """With those of the neighbours that the user's files import."""
    bundles = read_bundles(file for file in python_files(plan) if Path(file).is_file())
    files = {str(Path(it).relative_to(Path(file).parent)): Path(it) for file in bundles for it in bundles[file]}
    return {name: digest for name, path in files.items() if (digest := sampled_digest([path]))} | fingerprints(plan)


def with_clock(plan: Plan, checkpoint: Checkpoint | None) -> Plan:
    """Some chat templates write the date, so a run that resumed on the next day would otherwise have other rows."""
    models = [*(checkpoint.plan.models.values() if checkpoint else ()), *plan.models.values()]
    clock = next((model.clock for model in models if model.clock), datetime.now().isoformat(timespec="seconds"))
    return replace(plan, models={name: replace(model, clock=clock) for name, model in plan.models.items()})


def changes_since(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    return changes_between(checkpoint.plan, plan) + _changed_files(checkpoint, plan)


def places_after(checkpoint: Checkpoint | None, plan: Plan, reports: Mapping[str, DataReport]) -> dict[str, Place]:
    """Where each data source goes on."""
    saved = checkpoint.data if checkpoint else {}
    return {
        name: Place(position=saved[name].among(it.rows) if name in saved else 0, rows=it.rows, digest=it.digest)
        for name, it in reports.items()
    }


def check_data(checkpoint: Checkpoint, plan: Plan, reports: Mapping[str, DataReport]) -> list[str]:
    """What has changed in the data, if the spec allows that."""
    changes = list(_changed_data(checkpoint, plan, reports))
    if changes and not plan.experiment.checkpoint.allow_changed_data:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"the data has changed since {checkpoint.path} was saved, so rows could be skipped or repeated:{listed}"
            "\nUndo the change, give `--out` another folder to start again, or resume all the same with "
            "`--set experiment.checkpoint.allow_changed_data=true`"
        )
    return changes


def _changed_data(checkpoint: Checkpoint, plan: Plan, reports: Mapping[str, DataReport]) -> Iterator[str]:
    old = checkpoint.plan
    if old.experiment.training_data != plan.experiment.training_data:
        yield f"the run trained on `{old.experiment.training_data}`, and now on `{plan.experiment.training_data}`"
    elif (gone := old.data.keys() - plan.data.keys()) and (new := plan.data.keys() - old.data.keys()):
        yield f"`{min(gone)}` is gone, and `{min(new)}` would start at its first row"
    for name, place in checkpoint.data.items():
        was, now = old.data[name], plan.data.get(name)
        if now is None or was.kind == now.kind == "random":
            continue
        keys = [key for key in _READING_KEYS if getattr(was, key) != getattr(now, key)]
        because = f" (`{'`, `'.join(keys)}` changed)" if keys else ""
        if place.rows != reports[name].rows:
            yield f"`{name}` had {place.rows:,} rows, and now has {reports[name].rows:,}{because}"
        elif place.digest != reports[name].digest if place.digest else keys or _files_differ(checkpoint, plan, name):
            yield f"the rows of `{name}` are not the same{because}"
        if _shares(was) != _shares(now):
            yield f"`{name}` has another order (its sources or their weights changed)"
        reseeded = now.shuffle and old.experiment.seed != plan.experiment.seed
        if now.batch and (was.shuffle != now.shuffle or reseeded):
            yield f"`{name}` has another order (`{'seed' if was.shuffle == now.shuffle else 'shuffle'}` changed)"


def _shares(data: Data) -> list[tuple[str, Fraction]]:
    weights = {name: Fraction(str(it.weight)) for name, it in data.sources.items() if it.weight}
    return [(name, weight / sum(weights.values())) for name, weight in weights.items()]


def _files_differ(checkpoint: Checkpoint, plan: Plan, data: str) -> bool:
    """Format 1 knows the files' digest in place of the rows', unless they stay on a pool."""
    saved = checkpoint.fingerprints.get(f"the rows of `{data}`")
    return saved is not None and saved != sampled_digest(map(Path, plan.data[data].paths))


def _changed_files(checkpoint: Checkpoint, plan: Plan) -> list[str]:
    now = all_fingerprints(plan)
    return [name for name, digest in now.items() if checkpoint.fingerprints.get(name, digest) != digest]


def _conflicts(old: Plan, new: Plan, changed_files: list[str]) -> Iterator[str]:
    if old.experiment.name != new.experiment.name:
        yield f"it is of the experiment `{old.experiment.name}`, not `{new.experiment.name}`"
        return
    saved, trained = ({name: it for name, it in plan.model_roles.items() if it.training} for plan in (old, new))
    for name in sorted(saved.keys() - trained.keys()):
        yield f"it holds `{name}`, which the spec no longer trains"
    from_policy = any(isinstance(call, Infer) and not call.adapters for call in new.calls)
    for name in (name for name, role in old.model_roles.items() if role.following):
        if not later.following if (later := new.model_roles.get(name)) else from_policy:
            yield f"`{name}` has synced, and would go back to its source. To stop its syncs, put them under `when`"
    for name, role in trained.items():
        if (before := saved.get(name)) is None or before.kind != role.kind:
            yield f"it holds no {role.kind} called `{name}`"
            continue
        was, now = old.models[before.model], new.models[role.model]
        for key, size in asdict(now.shape).items():
            if size != getattr(was.shape, key) and (key != "context" or now.architecture.rope is None):
                yield f"the model of `{name}` had {key} = {getattr(was.shape, key)}, and now has {size}"
        if _differs(was.source, now.source):
            yield f"`{name}` was trained from {was.source or 'random weights'}, not {now.source or 'random weights'}"
        elif was.tokenizer and now.tokenizer and _differs(was.tokenizer, now.tokenizer):
            yield f"`{name}` was trained with the tokenizer of {was.tokenizer}, not {now.tokenizer}"
        # A checkpoint holds only the adapters, and the seed gives the random weights beneath them.
        if role.training and role.training.lora and not now.source and old.experiment.seed != new.experiment.seed:
            yield f"the adapters of `{name}` fit the random weights of seed {old.experiment.seed}"
        if role.training and role.training.lora and weights_of(role.model) in changed_files:
            yield f"the adapters of `{name}` fit other weights than {now.source} holds now"
        elif now.architecture.has_untrained_tensors and weights_of(role.model) in changed_files:
            yield f"`{name}` takes its untrained tensors from {now.source}, which holds other weights now"
        if before.training and role.training:
            if (kind := before.training.optimizer.kind) != role.training.optimizer.kind:
                yield f"`{name}` has the moments of {kind}, and now trains with {role.training.optimizer.kind}"
            if before.training.lora != role.training.lora:
                yield f"`{name}` had {before.training.lora or 'no LoRA'}, and now has {role.training.lora or 'none'}"


def _differs(old: str | None, new: str | None) -> bool:
    """A folder that is gone is taken to have moved to the new place."""
    moved = old is not None and new is not None and Path(old).is_absolute() and not Path(old).exists()
    return old != new and not moved
