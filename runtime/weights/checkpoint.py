"""Saves and loads a role's slices. They are stored under their canonical names, so any layout can load them."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from distrl.compiler.families.registry import names_of
from distrl.compiler.plan.architecture import TRANSFORMERS, Shape
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError, NonFiniteError
from distrl.runtime.weights import storage
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.unmerge import recover_adapters


def save_views(folder: Path, source: Views, shape: Shape, seed: int, **facts: Any) -> None:
    """Collective. From `seed`, an export draws the frozen weights of a LoRA role that has no source."""
    require_savable(folder, source)
    storage.write(folder, source, {"shape": asdict(shape), "seed": seed, **facts})


def load_views(folder: Path, sink: Views, model: Model, role: ModelRole) -> None:
    """Collective, for a role that is not trained."""
    seed = checked_facts(folder, model.shape)["seed"]

    def read() -> None:
        reader = storage.Reader(folder)
        if role.lora and not model.architecture.on_transformers and reader.has(names_of(model.architecture).embedding):
            recover_adapters(reader, model, role, seed, sink)
        else:
            reader.read_into(sink)

    storage.on_every_rank(read)


def require_savable(folder: Path, views: Views) -> None:
    storage.on_every_rank(lambda: require_finite(views, f"`{folder.name}` was not saved"))


def require_finite(views: Views, outcome: str) -> None:
    for slice_, tensor in views:
        # A NaN shows in both extremes, which take no memory to find.
        if not (tensor.amin().isfinite() & tensor.amax().isfinite()):
            raise NonFiniteError(f"`{slice_.name}` holds NaN or infinite values, so {outcome}")


def verify_checkpoint(folder: Path) -> None:
    storage.read_manifest(folder)


def require_shape(folder: Path, facts: dict[str, Any], shape: Shape) -> None:
    sizes = asdict(shape)
    # On transformers most sizes are guessed, and a later guess may differ. Reading checks each tensor's shape.
    for key in ("family", "vocab") if shape.family == TRANSFORMERS else sizes:
        ours = sizes[key]
        if key != "context" and facts["shape"][key] != ours:
            raise InputError(
                f"the checkpoint {folder} is of another model: `{key}` is {facts['shape'][key]} there and {ours} here"
            )


def joined_facts(folders: Sequence[Path], facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if any(each != facts[0] for each in facts):
        raise InputError(f"{' and '.join(map(str, folders))} are not parts of one checkpoint: their steps differ")
    return facts[0]


def checked_facts(folder: Path, shape: Shape) -> dict[str, Any]:
    """Collective: the ranks share the reading of checksums."""
    facts = storage.on_every_rank(lambda: storage.read_manifest(folder, dist.get_rank(), dist.get_world_size()))[0]
    require_shape(folder, facts, shape)
    return facts
