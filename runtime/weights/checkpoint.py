"""Saves and loads one role. Tensors are stored under their canonical names, so any layout can load them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from distrl.compiler.plan.model import Shape
from distrl.runtime.engine.moments import OptimizerState
from distrl.runtime.errors import InputError, NonFiniteError
from distrl.runtime.weights import storage
from distrl.runtime.weights.holding import Tensors, held_shards, parameters_of, view
from distrl.runtime.weights.names import SCALAR_HEAD, Names, names_of
from distrl.runtime.weights.snapshot import Snapshot, blank_snapshot
from distrl.runtime.weights.table import Shard, changing
from distrl.runtime.weights.unmerge import recover_adapters

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine


def save_checkpoint(engine: "Engine", folder: Path, seed: int, held: Snapshot | None = None) -> None:
    """A trainer stores what it trains, in fp32, with the optimizer. A generator stores what it was sent, or `held`.

    From `seed`, an export draws the frozen weights of a LoRA role that has no source.
    """
    facts: dict[str, Any] = {"shape": asdict(engine.model.shape), "seed": seed}
    # A tied head is a copy of the embedding, which the distributed optimizer cuts in other places.
    shards = [shard for shard in _stored_shards(engine) if not _is_tied_copy(shard)]
    with engine.active() if held is None else nullcontext():
        weights = _views(parameters_of(engine) if held is None else held, shards)
        stored, checked = weights, weights
        if held is None and engine.role.training:
            state = OptimizerState(engine)
            facts["optimizer"] = next(each for each in storage.on_every_rank(state.counters) if each)
            stored = state.views(shards)
            checked = stored + weights  # a finite master can overflow fp16
        storage.on_every_rank(lambda: require_finite(checked, f"`{folder.name}` was not saved"))
        storage.write(folder, stored, facts)


def load_checkpoint(engine: "Engine", *folders: Path) -> None:
    """Several folders are the parts of a role that was split."""
    facts = joined_facts(folders, [_checked_facts(engine, folder) for folder in folders])
    with engine.active():
        if engine.role.training is None:
            _read_weights(engine, folders, parameters_of(engine), facts["seed"])
            return
        if "optimizer" not in facts:
            raise InputError(f"the checkpoint {folders[0]} is not of this role: it has no optimizer")
        shards, state = _stored_shards(engine), OptimizerState(engine)
        views = _views(parameters_of(engine), shards) + state.views(shards)
        storage.on_every_rank(lambda: storage.Reader(*folders).read_into(views))
        state.set_counters(facts["optimizer"])


def load_snapshot(engine: "Engine", folder: Path) -> Snapshot:
    held = blank_snapshot(engine)
    _read_weights(engine, [folder], held, _checked_facts(engine, folder)["seed"])
    return held


def require_finite(views: storage.Views, outcome: str) -> None:
    for slice_, tensor in views:
        # A NaN shows in both extremes, which take no memory to find.
        if not (tensor.amin().isfinite() & tensor.amax().isfinite()):
            raise NonFiniteError(f"`{slice_.name}` holds NaN or infinite values, so {outcome}")


def verify_checkpoint(folder: Path) -> None:
    storage.read_manifest(folder)


def require_shape(folder: Path, facts: dict[str, Any], shape: Shape) -> None:
    for key, ours in asdict(shape).items():
        if key != "context" and facts["shape"][key] != ours:
            raise InputError(
                f"the checkpoint {folder} is of another model: `{key}` is {facts['shape'][key]} there and {ours} here"
            )


def joined_facts(folders: Sequence[Path], facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if any(each != facts[0] for each in facts):
        raise InputError(f"{' and '.join(map(str, folders))} are not parts of one checkpoint: their steps differ")
    return facts[0]


def _checked_facts(engine: "Engine", folder: Path) -> dict[str, Any]:
    facts = storage.on_every_rank(lambda: storage.read_manifest(folder, dist.get_rank(), dist.get_world_size()))[0]
    require_shape(folder, facts, engine.model.shape)
    return facts


def _stored_shards(engine: "Engine") -> list[Shard]:
    return changing(engine.role, held_shards(engine))


def _read_weights(engine: "Engine", folders: Sequence[Path], tensors: Tensors, seed: int) -> None:
    def read() -> None:
        reader, shards = storage.Reader(*folders), _stored_shards(engine)
        if engine.role.lora and reader.has(names_of(engine.model.shape.family).embedding):
            recover_adapters(reader, engine.model, engine.role, seed, _views(tensors, shards))
        else:
            reader.read_into(_views(tensors, shards))

    storage.on_every_rank(read)


def _views(tensors: Tensors, shards: list[Shard]) -> storage.Views:
    return [(shard.slice, view(tensors, shard)) for shard in shards]


def _is_tied_copy(shard: Shard) -> bool:
    return shard.parameter == "output_layer.weight" and shard.slice.name not in (Names.head, SCALAR_HEAD)
