"""What watching costs a step: `python benchmarks/health.py`. Runs with and without `health` take turns.

The model is small, so the share is larger than with any real one. The check before training is not counted.
Whole runs differ by more than 1% on most machines, so the two costs are also timed by themselves.
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from distrl.compiler.driver import compile_spec
from distrl.compiler.plan.placement import Parallel
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.executor.monitor import HealthMonitor
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.session import Session
from distrl.runtime.health.stopwatch import Stopwatch

SPEC = Path(__file__).parents[1] / "specs" / "tiny_sft.dsl"
SETTINGS = ("main.devices_per_node=2", "tiny_sft.steps=51", "tiny_sft.checkpoint.final=false")
EVERY = 10
ROUNDS = 6
READING = ("request_timings", "find_stragglers")


class Clock(Observer):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.warnings: list[str] = []

    def stepped(self, metrics: dict[str, Any]) -> None:
        self.ends.append(time.perf_counter())

    def warn(self, text: str) -> None:
        self.warnings.append(text)


def step_seconds(session: Session, watched: bool) -> float:
    """The median over stretches of steps that each hold one verdict."""
    plan, clock = compile_spec(SPEC, (*SETTINGS, *[f"health.every={EVERY}"] * watched)).plan, Clock()
    assert plan is not None
    with tempfile.TemporaryDirectory() as folder:
        session.run(plan, Path(folder), clock)
    for warning in clock.warnings:
        print(f"warning: {warning}")
    return (
        median(end - start for start, end in zip(clock.ends[::EVERY], clock.ends[EVERY::EVERY], strict=False)) / EVERY
    )


def clocked(method: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(monitor: HealthMonitor, step: int) -> Any:
        start = time.perf_counter()
        result = method(monitor, step)
        if monitor._health:
            seconds.append(time.perf_counter() - start)
        return result

    return timed


def stopwatch_seconds() -> float:
    """Of one pass through as many layers as are ever timed, which do nothing."""
    layers = [SimpleNamespace(forward=lambda: None) for _ in range(8)]
    chunk = SimpleNamespace(decoder=SimpleNamespace(layers=layers), training=True)
    chunk.forward = lambda _: [layer.forward() for layer in layers]
    role, part = SimpleNamespace(training=True, generation=None, layers=(8,)), SimpleNamespace(parallel=Parallel())
    Stopwatch(SimpleNamespace(device=torch.device("cpu"), role=role, part=part, chunks=[(0, chunk)]))
    return (
        timeit.timeit(partial(chunk.forward, PackedBatch(torch.arange(256), torch.arange(256), None)), number=1000)
        / 1000
    )


def main() -> None:
    reading: list[float] = []
    plain = []
    with (
        tempfile.TemporaryDirectory() as logs,
        Session(Path(logs)) as session,
        patch.multiple(HealthMonitor, **{name: clocked(getattr(HealthMonitor, name), reading) for name in READING}),
    ):
        step_seconds(session, False)
        overheads = []
        for number in range(ROUNDS):
            seconds = {watched: step_seconds(session, watched) for watched in (number % 2 == 0, number % 2 == 1)}
            plain.append(seconds[False])
            overheads.append(seconds[True] / seconds[False] - 1)
            print(f"plain {seconds[False] * 1e3:.2f} ms, watched {seconds[True] * 1e3:.2f} ms", flush=True)
    print(f"overhead {fmean(overheads):+.2%} ± {stdev(overheads) / ROUNDS**0.5:.2%} (standard error)")
    for name, cost in (("reading and judging, a step", 2 * fmean(reading)), ("timing, a pass", stopwatch_seconds())):
        print(f"{name}: {cost * 1e3:.3f} ms, {cost / median(plain):.2%} of a step")


if __name__ == "__main__":
    main()
