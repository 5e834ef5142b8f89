"""Sends a trainer's weights or adapters to a generator, between any two layouts, one bounded bucket at a time."""

from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from distrl.compiler.plan.model import Shape
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.weights.holding import DTYPES, held_shards, parameters_of, view
from distrl.runtime.weights.routes import Bucket, Transfer, route
from distrl.runtime.weights.snapshot import Snapshot, blank_snapshot
from distrl.runtime.workers.rendezvous import reach_store

if TYPE_CHECKING:
    from distrl.runtime.engine.engine import Engine

BUCKET_BYTES = 64 * 2**20

# Routes take seconds to work out for a large mixture, so they last as long as their generator.
_routes: "WeakKeyDictionary[Engine, dict[str, list[Bucket]]]" = WeakKeyDictionary()


def sync_colocated(
    trainer: "Engine", generator: "Engine", hold: bool = False, bucket_bytes: int = BUCKET_BYTES
) -> Snapshot | None:
    """For two engines in the same processes. With `hold`, the weights go into a new snapshot and not the model."""
    rank, known = generator.rank, _routes.setdefault(generator, {})
    key = f"{trainer.role.parallel} {trainer.role.layers} {bucket_bytes}"
    if key not in known:
        known[key] = _route(trainer.model.shape, trainer.role, generator.role, rank, rank, bucket_bytes)
    wire = _Wire(dist.group.WORLD, 0, generator.device, DTYPES[generator.role.dtype])
    return _transfer(known[key], wire, trainer, generator, hold)


class Link:
    """Joins two sets of processes, each a torch world of its own. Every rank of both opens it at the same point."""

    def __init__(
        self,
        host: str,
        port: int,
        key: str,
        sending: bool,
        trainer: ModelRole,
        generator: ModelRole,
        engine: "Engine",
        timeout: float,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self._trainer = engine if sending else None
        self._generator = None if sending else engine
        senders, patience = trainer.parallel.world, timedelta(seconds=timeout)
        rank, size = engine.rank + (0 if sending else senders), senders + generator.parallel.world
        store = PrefixStore(key, reach_store(host, port))
        store.set_timeout(patience)
        group: Any
        if _on_distinct_gpus(store, rank, size, engine.device):
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = patience
            group, device = dist.ProcessGroupNCCL(store, rank, size, options), engine.device
        else:
            group, device = dist.ProcessGroupGloo(store, rank, size, patience), torch.device("cpu")
        self._wire = _Wire(group, senders, device, DTYPES[generator.dtype])
        sender, receiver = (engine.rank, None) if sending else (None, engine.rank)
        self._buckets = _route(engine.model.shape, trainer, generator, sender, receiver, bucket_bytes)

    def transfer(self, hold: bool = False) -> Snapshot | None:
        """With `hold`, a generator's rank gets the weights as a new snapshot, and its model stays as it is."""
        return _transfer(self._buckets, self._wire, self._trainer, self._generator, hold)


@dataclass(frozen=True)
class _Wire:
    group: Any
    first_receiver: int  # the group's rank of the generator's rank 0
    device: torch.device
    dtype: torch.dtype


class _Sender:
    def __init__(self, trainer: "Engine") -> None:
        self.rank = trainer.rank
        self._parameters = parameters_of(trainer)
        self._shards = {shard.slice: shard for shard in held_shards(trainer)}

    def read(self, move: Transfer) -> torch.Tensor:
        return view(self._parameters, self._shards[move.source], move.slice)


class _Receiver:
    def __init__(self, generator: "Engine", hold: bool) -> None:
        self.rank = generator.rank
        self.tensors = blank_snapshot(generator) if hold else parameters_of(generator)

    def write(self, move: Transfer, values: torch.Tensor) -> None:
        view(self.tensors, move.target, move.slice).copy_(values)


def _transfer(
    buckets: list[Bucket], wire: _Wire, trainer: "Engine | None", generator: "Engine | None", hold: bool
) -> Snapshot | None:
    with (
        trainer.active() if trainer else nullcontext(),
        generator.active() if generator and not hold else nullcontext(),
    ):
        sender = _Sender(trainer) if trainer else None
        receiver = _Receiver(generator, hold) if generator else None
        buffer = torch.empty(max((each.count for each in buckets), default=0), dtype=wire.dtype, device=wire.device)
        for bucket in buckets:
            progress.advance()
            source = sender if sender and sender.rank == bucket.sender else None
            target = receiver if receiver and receiver.rank == bucket.receiver else None
            flat = buffer[: bucket.count]
            slots = zip(bucket.moves, flat.split([move.slice.count for move in bucket.moves]), strict=True)
            if source and target:
                for move in bucket.moves:
                    target.write(move, source.read(move))
            elif source:
                for move, slot in slots:
                    slot.view(move.slice.size).copy_(source.read(move))
                wire.group.send([flat], wire.first_receiver + bucket.receiver, 0).wait()
            elif target:
                wire.group.recv([flat], bucket.sender, 0).wait()
                for move, slot in slots:
                    target.write(move, slot.view(move.slice.size))
        return receiver.tensors if receiver and hold else None


def _route(
    shape: Shape, trainer: ModelRole, generator: ModelRole, sender: int | None, receiver: int | None, bucket_bytes: int
) -> list[Bucket]:
    limit = bucket_bytes // DTYPES[generator.dtype].itemsize
    return route(shape, trainer, generator, sender=sender, receiver=receiver, limit=limit)


def _on_distinct_gpus(store: Store, rank: int, size: int, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU, so such sets, and any with a CPU, go through the host."""
    store.set(f"device/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu")
    devices = store.multi_get([f"device/{each}" for each in range(size)])
    return b"cpu" not in devices and len(set(devices)) == size
