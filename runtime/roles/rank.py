"""What every rank of a role with a model has, whichever engine holds that model."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError
from distrl.runtime.health.timings import ComputeTiming
from distrl.runtime.kernels import support
from distrl.runtime.progress import PEER_TIMEOUT
from distrl.runtime.weights.layouts import Selection, layout_of, sync_dtype
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.storage import on_every_rank
from distrl.runtime.weights.table import changing
from distrl.runtime.weights.transport import Channel, Link, Offer
from distrl.runtime.workers.rendezvous import reach_store
from distrl.runtime.workers.worker import Worker


class RankWorker(Worker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__()
        self.plan, self.name = plan, name
        self.model = plan.model_of(name)
        self.links: dict[str, Link] = {}  # by the role at the other end
        self.offers: dict[str, Offer] = {}  # likewise
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=PEER_TIMEOUT)
        # Kernels differ in their collectives, so what one node lacks, all go without.
        by_rank = on_every_rank(lambda: support.lacking(self.device)) if self.device.type == "cuda" else []
        self._lacking = {kernel: need for each in by_rank for kernel, need in each.items()}
        self.role = _without(plan.model_roles[name], self._lacking)
        _reset_peak_memory(self.device)

    def open_link(self, policy: str, generator: str, address: tuple[str, int], key: str) -> None:
        sending = self.name == policy
        senders, receivers = (self.plan.model_roles[name].parallel.world for name in (policy, generator))
        store = reach_store(*address)
        channel = Channel.between_worlds(store, key, sending, senders, receivers, self.device, PEER_TIMEOUT)
        self.links[generator if sending else policy] = self._link(channel, policy, generator)
        self.offers[generator if sending else policy] = Offer(store, key)

    def sees(self, file: Path) -> str | None:
        """Gives this rank's host if the file is not on its disk."""
        return None if file.exists() else self.host

    def missing_kernels(self) -> list[str]:
        """What the role's nodes lack for the kernels that the plan chose."""
        planned = {name for part in self.plan.model_roles[self.name].parts for name in part.kernels.names}
        return [f"`{name}` needs {need}" for name, need in self._lacking.items() if name in planned]

    def timings(self) -> list[ComputeTiming]:
        return []

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else 0

    def close(self) -> None:
        self.links.clear()
        self.offers.clear()

    def _take_from(self, policy: str, sink: Views) -> None:
        """Collective. A policy in other processes sends at the same point."""
        is_here = self.plan.model_roles[policy].processes == self.role.processes
        if is_here and policy not in self.links:
            self.links[policy] = self._link(Channel.within_world(self.device), policy, self.name)
        source = self.colocated(policy).engine.changing_weights(to_write=False) if is_here else []
        self.links[policy].transfer(source, sink)

    def _link(self, channel: Channel, policy: str, generator: str, select: Selection = changing) -> Link:
        roles = self.plan.model_roles[policy], self.plan.model_roles[generator]
        if roles[0].lora != roles[1].lora:
            raise InputError("the plan's generator and policy differ in their `lora`; compile the spec again")
        source, sink = (layout_of(self.plan.models[role.model], role, select) for role in roles)
        return Link(channel, source, sink, sync_dtype(self.plan.model_of(generator), roles[1]))


def _without(role: ModelRole, kernels: Iterable[str]) -> ModelRole:
    off = dict.fromkeys(kernels, False)
    return replace(role, parts=tuple(replace(part, kernels=replace(part.kernels, **off)) for part in role.parts))


def _reset_peak_memory(device: torch.device) -> None:
    """A process may have served an earlier run."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):  # some sandboxes refuse it, and the peak is then the process's
            Path("/proc/self/clear_refs").write_text("5")
