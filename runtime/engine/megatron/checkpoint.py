"""Saves and loads a trained role: what it trains, in fp32, with its optimizer."""

from pathlib import Path

from distrl.compiler.families.names import SCALAR_HEAD, Names
from distrl.runtime.engine.megatron.holding import Holder, held_shards, views_of
from distrl.runtime.engine.megatron.moments import OptimizerState
from distrl.runtime.errors import InputError
from distrl.runtime.weights import storage
from distrl.runtime.weights.checkpoint import checked_facts, joined_facts, require_savable, save_views
from distrl.runtime.weights.shards import Shard
from distrl.runtime.weights.table import changing


def save_checkpoint(engine: Holder, folder: Path, seed: int) -> None:
    # A tied head is a copy of the embedding, which the distributed optimizer cuts in other places.
    shards = [shard for shard in changing(engine.role, held_shards(engine)) if not _is_tied_copy(shard)]
    with engine.active():
        state = OptimizerState(engine)
        counters = next(each for each in storage.on_every_rank(state.counters) if each)
        require_savable(folder, views_of(engine, shards))  # a finite master can overflow fp16
        save_views(folder, state.views(shards), engine.model.shape, seed, optimizer=counters)


def load_checkpoint(engine: Holder, *folders: Path) -> None:
    """Several folders are the parts of a role that was split."""
    facts = joined_facts(folders, [checked_facts(folder, engine.model.shape) for folder in folders])
    if "optimizer" not in facts:
        raise InputError(f"the checkpoint {folders[0]} is not of this role: it has no optimizer")
    with engine.active():
        shards, state = changing(engine.role, held_shards(engine)), OptimizerState(engine)
        views = views_of(engine, shards) + state.views(shards)
        storage.on_every_rank(lambda: storage.Reader(*folders).read_into(views))
        state.set_counters(facts["optimizer"])


def _is_tied_copy(shard: Shard) -> bool:
    return shard.parameter == "output_layer.weight" and shard.slice.name not in (Names.head, SCALAR_HEAD)
