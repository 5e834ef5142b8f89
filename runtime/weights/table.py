"""The one table from canonical tensors, named and shaped as on the Hugging Face hub, to each rank's parameters."""

from collections.abc import Iterator
from itertools import groupby

from distrl.compiler.families.names import SCALAR_HEAD
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.megatron_config import padded_vocab
from distrl.compiler.plan.placement import Chunk, Parallel, Part
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.weights.layer_tables import layer_shards
from distrl.runtime.weights.shards import MeshCoordinate, Run, Shard, ShardMaker, share


def coordinate_of(parallel: Parallel, rank: int) -> MeshCoordinate:
    pp, in_stage = divmod(rank, parallel.world // parallel.pp)
    ep, expert_tp = divmod(in_stage % (parallel.ep * parallel.expert_tp), parallel.expert_tp)
    return MeshCoordinate(tp=in_stage % parallel.tp, pp=pp, ep=ep, expert_tp=expert_tp)


def shards_of(architecture: Architecture, role: ModelRole, part: Part, coordinate: MeshCoordinate) -> list[Shard]:
    """All that a rank holds. Rows that pad the vocabulary are in no shard."""
    shards: list[Shard] = []
    for index, chunk in enumerate(chunk for chunk in part.chunks if chunk.pp_rank == coordinate.pp):
        maker = ShardMaker(architecture, role.lora.rank if role.lora else 0, part.parallel, coordinate, index)
        shards += _chunk_shards(maker, architecture, chunk, has_scalar_head(role))
    return shards


def whole_shards(architecture: Architecture, role: ModelRole | None) -> list[Shard]:
    """The shards of a rank that holds the whole model."""
    chunk = Chunk(pp_rank=0, first_layer=0, layers=len(architecture.layers), embedding=True, head=True)
    maker = ShardMaker(architecture, role.lora.rank if role and role.lora else 0, Parallel(), MeshCoordinate(), 0)
    return list(_chunk_shards(maker, architecture, chunk, role is not None and has_scalar_head(role)))


def tensor_shapes(architecture: Architecture) -> set[tuple[str, tuple[int, ...]]]:
    return {(shard.slice.name, shard.slice.shape) for shard in whole_shards(architecture, None)}


def whole_modules(architecture: Architecture, role: ModelRole) -> Iterator[list[Shard]]:
    """The same shards, for one of Megatron's modules or one expert at a time."""
    for _, shards in groupby(
        whole_shards(architecture, role), key=lambda it: (it.parameter.rpartition(".")[0], it.expert)
    ):
        yield list(shards)


def lora_pairs(architecture: Architecture, role: ModelRole) -> Iterator[tuple[str, str, str]]:
    """Each adapted projection, and the names of its A and its B. Projections that Megatron fuses have the same A."""
    for shards in whole_modules(architecture, role):
        firsts, seconds = (
            dict.fromkeys(it.slice.name for it in shards if it.parameter.endswith(end))
            for end in (".lora_a", ".lora_b")
        )
        yield from ((second.removesuffix(".lora_B.weight"), first, second) for first in firsts for second in seconds)


def changing(role: ModelRole, shards: list[Shard]) -> list[Shard]:
    """Those that training changes, and so those that are sent and stored. Megatron reads the rest from the source."""
    return [shard for shard in shards if shard.is_adapter or not (role.lora or shard.is_fixed)]


def frozen(role: ModelRole, shards: list[Shard]) -> list[Shard]:
    """Those beneath LoRA's adapters."""
    return [shard for shard in shards if role.lora and not (shard.is_adapter or shard.is_fixed)]


def has_scalar_head(role: ModelRole) -> bool:
    return role.kind in ("critic", "reward_model")


def _chunk_shards(maker: ShardMaker, architecture: Architecture, chunk: Chunk, scalar_head: bool) -> Iterator[Shard]:
    names, hidden, vocab, tp = maker.names, architecture.hidden, architecture.vocab, maker.parallel.tp
    own = share(padded_vocab(vocab, tp), maker.coordinate.tp, tp)

    def vocabulary(ours: str, theirs: str) -> Iterator[Shard]:
        runs = [Run(theirs, vocab, own.start, min(own.stop, vocab) - own.start)] if own.start < vocab else []
        return maker.rows(ours, runs, (hidden,), "normal")

    if chunk.embedding:
        yield from vocabulary("embedding.word_embeddings.weight", names.embedding)
        if names.positions:
            yield maker.whole("embedding.position_embeddings.weight", names.positions, architecture.context, hidden)
    for local, index in enumerate(range(chunk.first_layer, chunk.first_layer + chunk.layers)):
        yield from layer_shards(maker, architecture.layers[index], f"decoder.layers.{local}", f"{names.layers}.{index}")
    if not chunk.head:
        return
    yield from maker.norm("decoder.final_layernorm", names.final_norm, hidden)
    if scalar_head:
        yield maker.whole("output_layer.weight", SCALAR_HEAD, 1, hidden)
    elif not (architecture.tied and chunk.embedding):
        yield from vocabulary("output_layer.weight", names.embedding if architecture.tied else names.head)
