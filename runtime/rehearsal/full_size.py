"""Runs the fullest devices of a plan on the simulated GPU, in processes of their own, and adds up what shares one."""

import multiprocessing
import os
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from distrl.compiler.plan.devices import DEVICES
from distrl.compiler.plan.estimates import DeviceMemory
from distrl.compiler.plan.plan import Plan
from distrl.runtime.errors import RunError
from distrl.runtime.rehearsal.results import START, RankResult, RoleResult

if TYPE_CHECKING:
    from distrl.runtime.rehearsal.device.dispatch import SimulatedGpu

# CUDA's context takes at least this much of a device, which no tensor can have.
_CONTEXT_BYTES = 2**29
_MOST_PROCESSES = 4


class _Rank(NamedTuple):
    processes: str
    number: int
    device: str


class Simulator:
    """Its processes take seconds to start, so they serve any number of plans."""

    def __init__(self, processes: int | None = None) -> None:
        count = processes or min(os.cpu_count() or 1, _MOST_PROCESSES)
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def run(self, plan: Plan) -> dict[str, RoleResult]:
        """For each model role that is on GPUs."""
        assert plan.estimate is not None
        places = [
            (usage, number, list(_ranks_on(plan, usage.pool, number)))
            for usage in plan.estimate.devices
            if plan.pools[usage.pool].device != "cpu"
            for number in sorted({usage.start, usage.device, usage.stop - 1})
        ]
        wanted = dict.fromkeys(rank for *_, ranks in places for rank in ranks)
        pending = {rank: self._pool.submit(_simulate, plan, rank) for rank in wanted}
        results = {rank: future.result() for rank, future in pending.items()}
        everywhere = RankResult()
        for each in results.values():
            for name, passes in each.passes.items():
                for kind, cost in passes.items():
                    everywhere.add_pass(name, kind, cost)
        found: dict[str, RoleResult] = {}
        for usage, number, ranks in places:
            call, peak = _fullest_call(plan, usage, [results[rank] for rank in ranks])
            is_guess = any(plan.model_of(name).architecture.on_transformers for name in usage.roles)
            for name in usage.roles:
                role, limit = plan.model_roles[name], usage.limit_bytes
                assert role.memory is not None
                result = RoleResult(
                    peak_bytes=peak,
                    estimate_bytes=role.memory.peak_bytes,
                    capacity_bytes=limit,
                    device=f"{usage.pool}[{number}]",
                    call=call,
                    fits=not limit or is_guess or peak + _CONTEXT_BYTES <= limit,
                    simulated=is_simulated(plan, name),
                    passes=everywhere.passes.get(name, {}),
                )
                found[name] = max(found.get(name, result), result, key=lambda it: (not it.fits, it.peak_bytes))
        return {name: found[name] for name in plan.model_roles if name in found}


def is_simulated(plan: Plan, role: str) -> bool:
    """The code of vLLM and of transformers' models reads values, which the simulated GPU does not have."""
    return not (plan.model_roles[role].on_vllm or plan.model_of(role).architecture.on_transformers)


def _ranks_on(plan: Plan, pool: str, number: int) -> Iterator[_Rank]:
    """The processes on a device. Each stands as the first rank that has the same pipeline stages."""
    for name, processes in plan.process_sets.items():
        parts = [it for it in plan.parts.values() if it.processes == name and is_simulated(plan, it.role)]
        first = 0
        for span in processes.devices:
            if parts and span.pool == pool and span.start <= number < span.stop:
                rank, widths = first + number - span.start, [processes.size // it.parallel.pp for it in parts]
                yield _Rank(name, max(rank // width * width for width in widths), plan.pools[pool].device)
            first += span.stop - span.start


def _fullest_call(plan: Plan, usage: DeviceMemory, processes: list[RankResult]) -> tuple[str, int]:
    estimated = [name for name in usage.roles if not is_simulated(plan, name)]
    others = {phase.call: sum(phase.held[name].total for name in estimated) for phase in usage.phases}
    totals = {call: held + sum(it.peaks.get(call, it.resting) for it in processes) for call, held in others.items()}
    # Processes on one device start one after another.
    starting = max((it.peaks[START] - it.resting for it in processes), default=0)
    totals[START] = min(others.values()) + sum(it.resting for it in processes) + starting
    return max(totals.items(), key=lambda item: item[1])


@cache
def _gpu() -> "SimulatedGpu":
    warnings.simplefilter("ignore")  # Megatron's, of the packages that it does without
    import torch

    import distrl.runtime.engine.megatron.engine  # noqa: F401
    from distrl.runtime.rehearsal.device.compat import simulate

    torch.set_num_threads(1)
    return simulate(DEVICES["h100"])


def _simulate(plan: Plan, rank: _Rank) -> RankResult:
    gpu = _gpu()
    from distrl.runtime.rehearsal.rank import simulate_rank

    gpu.ledger.device = DEVICES[rank.device]
    try:
        return simulate_rank(plan, rank.processes, rank.number, gpu)
    except RunError:
        raise
    except Exception:
        where = f"rank {rank.number} of `{rank.processes}`"
        raise RunError(f"{where} failed on the simulated GPU:\n{traceback.format_exc().rstrip()}") from None
