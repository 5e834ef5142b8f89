"""The worker that measures one device."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.nn.functional import scaled_dot_product_attention

from distrl.compiler.plan.devices import match_device
from distrl.runtime.health import sensors
from distrl.runtime.health.report import Rank
from distrl.runtime.kernels.matmul import linear
from distrl.runtime.workers.rendezvous import reach_store
from distrl.runtime.workers.worker import Worker


class _Sizes(NamedTuple):
    matrix: int
    heads: int
    length: int
    copied_bytes: int
    reduced_bytes: int
    seconds: float  # of one sample


_CPU = _Sizes(512, 2, 384, 2**26, 2**21, 0.025)
_GPU = _Sizes(8192, 32, 4096, 2**28, 2**26, 0.1)
_HEAD_SIZE = 128
_REPEATS = 8
_PAIR_TIMEOUT = timedelta(seconds=120)


class Probe(Worker):
    def __init__(self) -> None:
        self.on_gpu = self.device.type == "cuda"
        self.sizes, self.dtype = _GPU if self.on_gpu else _CPU, torch.float32
        if self.on_gpu:
            self.dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        self.random = torch.Generator(self.device).manual_seed(0)  # the run's own random state stays as it is

    def serve(self, method: str, orders: Mapping[int, tuple[Any, ...]]) -> Any:
        """A rank with no order stays idle."""
        return getattr(self, method)(*orders[self.rank]) if self.rank in orders else None

    def describe(self, pool: str, number: int, cores: int) -> Rank:
        self.cores, rated = cores, None
        if self.on_gpu:
            properties = torch.cuda.get_device_properties(self.device)
            model, known = properties.name, match_device(properties.name, properties.total_memory)
            rated = known.flops["fp16"] if known else None
        else:
            named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            model = named[1] if named else platform.machine()
        return Rank(
            pool=pool,
            rank=number,
            host=self.host,
            machine=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            pid=os.getpid(),
            device=str(self.device),
            model=model,
            cores=cores,
            rated_flops=rated,
        )

    def compute(self, sample: int) -> dict[str, float]:
        """Seconds for one floating-point operation."""
        side, heads, length = self.sizes.matrix, self.sizes.heads, self.sizes.length
        with self._on_cores(sample), torch.no_grad():
            # A GPU draws more power on random numbers than on constants, and so slows down as it does in training.
            left, right = self._noise(2, side, side)
            query, key, value = self._noise(3, 1, heads, length, _HEAD_SIZE)
            product = self._seconds_of(lambda: linear(left, right))
            attention = self._seconds_of(lambda: scaled_dot_product_attention(query, key, value, is_causal=True))
        return {"matmul": product / (2 * side**3), "attention": attention / (2 * heads * length**2 * _HEAD_SIZE)}

    def memory_bandwidth(self) -> float:
        with self._on_cores(0):
            source, target = torch.ones(2, self.sizes.copied_bytes // 4, device=self.device)
            return 2 * self.sizes.copied_bytes / self._seconds_of(lambda: target.copy_(source))

    def temperatures(self) -> tuple[float | None, float | None]:
        return sensors.cpu_celsius(), sensors.gpu_celsius(self.device)

    def all_reduce(self, store_address: tuple[str, int], key: str, side: int) -> tuple[float, list[float], int]:
        """With the rank that has the same key: the least seconds for one number, then for many, and their bytes."""
        store = PrefixStore(key, reach_store(*store_address))
        group: Any
        if self.on_gpu:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _PAIR_TIMEOUT
            group = dist.ProcessGroupNCCL(store, side, 2, options)
        else:
            group = dist.ProcessGroupGloo(store, side, 2, _PAIR_TIMEOUT)

        def repeated(numbers: int) -> list[float]:
            tensor, ends = torch.zeros(numbers, device=self.device), []
            for _ in range(_REPEATS + 1):  # the first makes the connection
                group.allreduce([tensor]).wait()
                ends.append(self._now())
            return [end - start for start, end in pairwise(ends)]

        # The two ends do not finish together, so one short time may be the echo of a long one.
        small = repeated(1)
        timings = min(map(sum, pairwise(small))) / 2, repeated(self.sizes.reduced_bytes // 4)
        group.shutdown()
        return *timings, self.sizes.reduced_bytes

    def _seconds_of(self, work: Callable[[], object]) -> float:
        work()
        start, count, spent = self._now(), 0, 0.0
        while spent < self.sizes.seconds:
            for _ in range(8 if self.on_gpu else 1):  # a GPU must not wait for the next launch
                work()
                count += 1
            spent = self._now() - start
        return spent / count

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.random, dtype=self.dtype, device=self.device) - 0.5

    @contextmanager
    def _on_cores(self, sample: int) -> Iterator[None]:
        """Ranks that may use the same cores use the same one for a sample, so a busy core slows them all alike."""
        threads, allowed = torch.get_num_threads(), sorted(os.sched_getaffinity(0))
        torch.set_num_threads(min(self.cores, len(allowed)))
        if self.cores == 1 and not self.on_gpu:
            os.sched_setaffinity(0, [allowed[sample % len(allowed)]])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)
            torch.set_num_threads(threads)
