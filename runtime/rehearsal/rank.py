"""One process of a plan at full size on the simulated GPU: it starts its roles, resumes them and takes every call."""

import gc
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distrl.compiler.plan import calls
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.graph import parked_after
from distrl.compiler.plan.losses import as_passed, may_need_entropy, temperatures_of
from distrl.compiler.plan.paging import SYNC_BUCKET_BYTES, in_flight, pool_tokens, state_slots
from distrl.compiler.plan.placement import Part
from distrl.compiler.plan.plan import Plan
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.generation.native.generator import NativeGenerator
from distrl.runtime.generation.protocol import Sampling
from distrl.runtime.rehearsal.batches import Demand
from distrl.runtime.rehearsal.decoding import generate_at_most
from distrl.runtime.rehearsal.device.compat import CUDA, join_absent_peers
from distrl.runtime.rehearsal.device.dispatch import SimulatedGpu
from distrl.runtime.rehearsal.engines import Unloaded, UnloadedCloud, UnloadedEdge
from distrl.runtime.rehearsal.losses import check_devices
from distrl.runtime.rehearsal.results import START, RankResult
from distrl.runtime.sequences import Outputs, Row


def simulate_rank(plan: Plan, processes: str, rank: int, gpu: SimulatedGpu) -> RankResult:
    join_absent_peers(rank, plan.process_sets[processes].size)
    gc.collect()
    process = _Process(plan, gpu)
    parts = [part for part in plan.parts.values() if part.processes == processes]
    for part in sorted(parts, key=lambda part: plan.model_roles[part.role].kind == "generator"):
        process.start(part)
    return process.run()


class _Process:
    def __init__(self, plan: Plan, gpu: SimulatedGpu) -> None:
        self._plan, self._gpu, self._before = plan, gpu, gpu.memory.used
        self._by_id = {call.id: call for call in plan.calls}
        self._engines: dict[str, list[Unloaded]] = {}  # by role, which is here twice if its edge is too
        self._generators: dict[str, NativeGenerator] = {}
        self._result = RankResult()
        gpu.memory.peak = gpu.memory.used

    def start(self, part: Part) -> None:
        role = self._plan.model_roles[part.role]
        # Sizes decide memory and time, so nothing of the source is read.
        settings = role, replace(self._plan.models[role.model], source=None), 0, CUDA
        engine: Unloaded
        if role.edge:
            engine = side = (UnloadedEdge if part.on_edge else UnloadedCloud)(*settings)
            side.meet_nobody()
        else:
            owner = role.generation and role.generation.shares_weights_with
            engine = Unloaded(*settings, self._engines[owner][0] if owner else None)
        self._engines.setdefault(part.role, []).append(engine)
        if generation := role.generation:
            sizes = generation.cache_tokens, role.parallel.dp, in_flight(self._plan.calls, part.role)
            self._generators[part.role] = NativeGenerator(
                engine, Sampling(), lambda _: "", pool_tokens(*sizes), state_slots(*sizes)
            )
        engine.park()

    def run(self) -> RankResult:
        for engine in (each for engines in self._engines.values() for each in engines if each.role.training):
            with engine.active():
                engine.masters()  # a resume gives the optimizer its moments at once
            engine.park()
        self._note_peak(START)
        order = list(self._plan.calls)
        # Graphs outlast their call, so they are there from the second step on.
        for sampling in [it for it in order if isinstance(it, calls.Generate) and it.role in self._generators]:
            self._generate(sampling)
            self._note_peak(sampling.id)
            self._park(sampling.role)
        for place, call in enumerate(order):
            if self._take(call):
                self._note_peak(call.id)
            leaving, sending = parked_after(call, order[place + 1 :], self._plan.model_roles)
            for name in (*leaving, *sending):
                self._park(name, weights=name in leaving)
        self._result.resting = self._gpu.memory.used - self._before
        for engines in self._engines.values():
            for engine in engines:
                engine.close()
        return self._result

    def _take(self, call: calls.Call) -> bool:
        if isinstance(call, calls.Sync):
            engines = [each for name in (call.source, call.role) for each in self._engines.get(name, ())]
            for engine in engines:
                engine.wake()
            generation = self._plan.model_roles[call.role].generation
            if engines and not (generation and generation.shares_weights_with):
                self._gpu.memory.borrow(SYNC_BUCKET_BYTES)
            return bool(engines)
        if isinstance(call, calls.Train | calls.Infer | calls.Score) and call.role in self._engines:
            for engine in self._engines[call.role]:
                self._passes(engine, call)
            return True
        return False

    def _generate(self, call: calls.Generate) -> None:
        generator = self._generators[call.role]
        if ledger := generate_at_most(generator, call, self._gpu):
            self._result.add_pass(call.role, "decode", ledger.cost())
        if shares_devices(self._plan, call.role):
            generator.sleep()

    def _passes(self, engine: Unloaded, call: calls.Train | calls.Infer | calls.Score) -> None:
        value, sides = as_passed(self._by_id, call.samples if isinstance(call, calls.Score) else call.rows, call)
        updates = call.updates if isinstance(call, calls.Train) else 1
        replicas = len(engine.served) if isinstance(engine, UnloadedEdge) else 1
        demand = Demand(self._plan.model_roles[call.role], value, sides, updates, engine.model.shape.vocab, replicas)
        started: list[Any] = []

        def planned(batches: list[list[int]]) -> list[list[int]]:
            started[:] = self._gpu.new_ledger(), len(batches)
            return batches

        vars(engine)["planned"] = planned
        self._pass(engine, call, demand.usual(), demand.keep_groups)
        ledger, count = started
        self._result.add_pass(call.role, "train" if isinstance(call, calls.Train) else "score", ledger.cost(count))
        for rows in demand.unusual():
            self._pass(engine, call, rows, demand.keep_groups)
        if isinstance(call, calls.Train):
            engine.apply(engine.gradient_norm(), 0.0)
            for term in (term for term in call.loss if term.function):
                values = ((id, self._by_id[id].result) for id in term.inputs.values())
                by_row = [id for id, it in values if it and it.type in ("rewards", "row_values") and it.grain == "row"]
                check_devices(term, by_row, sides)

    def _pass(self, engine: Engine, call: calls.Call, rows: list[Row], keep_groups: bool) -> None:
        if not isinstance(call, calls.Train):
            engine.infer(rows, entropy=isinstance(call, calls.Infer) and call.entropy)
            return

        def loss(outputs: Outputs) -> Tensor:
            others = [outputs.scores_at(2.0)] if outputs.scores_at and temperatures_of(self._by_id, call) > 1 else []
            return torch.cat([outputs.scores, *others, *([] if outputs.entropy is None else [outputs.entropy])]).sum()

        engine.accumulate(rows, loss, call.temperature, may_need_entropy(call), keep_groups)

    def _park(self, name: str, weights: bool = True) -> None:
        if name in self._generators and self._plan.model_roles[name].park:
            self._generators[name].sleep()
        for engine in self._engines.get(name, ()):
            engine.park(weights)
        self._gpu.memory.peak = self._gpu.memory.used

    def _note_peak(self, call: str) -> None:
        memory = self._gpu.memory
        self._result.peaks[call], memory.peak = memory.peak - self._before, memory.used
