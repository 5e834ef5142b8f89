"""Sends weights from a source to a sink, between any two layouts, one bounded bucket at a time."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from distrl.compiler.plan.paging import SYNC_BUCKET_BYTES
from distrl.runtime import progress
from distrl.runtime.weights.layouts import Layout
from distrl.runtime.weights.routes import Transfer, route
from distrl.runtime.weights.slices import Views


@dataclass(frozen=True)
class Channel:
    """The process group that joins senders and receivers, and this process's place in it."""

    group: Any
    device: torch.device  # of its messages
    sender: int | None
    receiver: int | None
    first_receiver: int = 0  # the group's rank of the sink's rank 0

    @staticmethod
    def within_world(device: torch.device) -> "Channel":
        """For a source and a sink in the same processes."""
        return Channel(dist.group.WORLD, device, dist.get_rank(), dist.get_rank())

    @staticmethod
    def between_worlds(
        store: Store, key: str, sending: bool, senders: int, receivers: int, device: torch.device, timeout: timedelta
    ) -> "Channel":
        """Joins two sets of processes, each a torch world of its own. Every rank of both opens it at the same point."""
        own = dist.get_rank()
        rank, size = own + (0 if sending else senders), senders + receivers
        store = PrefixStore(key, store)
        store.set_timeout(timeout)
        group: Any
        if _on_distinct_gpus(store, rank, size, device):
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            group, device = dist.ProcessGroupGloo(store, rank, size, timeout), torch.device("cpu")
        return Channel(group, device, own if sending else None, None if sending else own, senders)


class Offer:
    """Tells a sink that is busy when its source is about to send."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, f"{key}/offered"

    def make(self, step: int) -> None:
        self._store.set(self._key, str(step))

    def stands(self, step: int) -> bool:
        return self._store.check([self._key]) and int(self._store.get(self._key)) >= step


class Link:
    """Its routes take seconds to work out for a large mixture, so it is kept from one transfer to the next."""

    def __init__(
        self, channel: Channel, source: Layout, sink: Layout, dtype: torch.dtype, bucket_bytes: int = SYNC_BUCKET_BYTES
    ) -> None:
        self.channel, self._dtype = channel, dtype
        limit = bucket_bytes // dtype.itemsize
        self._buckets = route(source, sink, sender=channel.sender, receiver=channel.receiver, limit=limit)

    def transfer(self, source: Views, sink: Views) -> None:
        """Takes this rank's slices of each layout; of a side that it is not on, it has none."""
        channel, sources, targets = self.channel, dict(source), dict(sink)

        def read(transfer: Transfer) -> torch.Tensor:
            return sources[transfer.source][transfer.slice.within(transfer.source)]

        def write(transfer: Transfer, values: torch.Tensor) -> None:
            targets[transfer.target][transfer.slice.within(transfer.target)].copy_(values)

        largest = max((bucket.count for bucket in self._buckets), default=0)
        buffer = torch.empty(largest, dtype=self._dtype, device=channel.device)
        for bucket in self._buckets:
            progress.advance()
            sends, receives = bucket.sender == channel.sender, bucket.receiver == channel.receiver
            flat = buffer[: bucket.count]
            slots = zip(bucket.transfers, flat.split([each.slice.count for each in bucket.transfers]), strict=True)
            if sends and receives:
                for transfer in bucket.transfers:
                    write(transfer, read(transfer))
            elif sends:
                for transfer, slot in slots:
                    slot.view(transfer.slice.size).copy_(read(transfer))
                channel.group.send([flat], channel.first_receiver + bucket.receiver, 0).wait()
            else:
                channel.group.recv([flat], bucket.sender, 0).wait()
                for transfer, slot in slots:
                    write(transfer, slot.view(transfer.slice.size))


def _on_distinct_gpus(store: Store, rank: int, size: int, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU, so such sets, and any with a CPU, go through the host."""
    store.set(f"device/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu")
    devices = store.multi_get([f"device/{each}" for each in range(size)])
    return b"cpu" not in devices and len(set(devices)) == size
