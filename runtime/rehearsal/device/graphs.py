"""CUDA graphs. A replay repeats the recorded launches at the recorded addresses, and runs no Python."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from distrl.runtime.rehearsal.device.collectives import Collective
from distrl.runtime.rehearsal.device.dispatch import SimulatedGpu
from distrl.runtime.rehearsal.device.launch import Launch
from distrl.runtime.rehearsal.device.memory import DeviceFault, GraphPool


class PoolHandle:
    def __init__(self, gpu: SimulatedGpu) -> None:
        self.pool = GraphPool()
        weakref.finalize(self, gpu.memory.release, self.pool)


class Graph:
    gpu: SimulatedGpu  # of the class, since torch's takes no arguments

    def __init__(self) -> None:
        self._launches: list[Launch | Collective] = []

    @contextmanager
    def capturing(self, pool: PoolHandle | None = None, **_: Any) -> Iterator[None]:
        self._handle = pool or PoolHandle(self.gpu)
        self.gpu.recording = self._launches
        self.gpu.memory.capture_into(self._handle.pool)
        try:
            yield
        finally:
            self.gpu.recording = None
            self.gpu.memory.capture_into(None)

    def replay(self) -> None:
        self.gpu.replay([self._as_now(each) if isinstance(each, Launch) else each for each in self._launches])

    def _as_now(self, launch: Launch) -> Launch:
        if launch.name == "paged_attention":  # it reads the cache's address from a tensor
            given, anchor = launch.arguments, launch.arguments["anchor"]
            with _disable_current_modes():
                address = anchor.address + int(given["shift"].values) * anchor.dtype.itemsize
            if cache := self.gpu.memory.blocks.get(address):
                moved = {name: given[name]._replace(block=cache, address=address) for name in ("keys", "values")}
                launch = replace(launch, arguments=given | moved)
        if any(each.address != each.block.address for each in (*launch.inputs, *launch.outputs)):
            raise DeviceFault(f"a CUDA graph's `{launch.name}` uses memory that has been freed since its capture")
        return launch
