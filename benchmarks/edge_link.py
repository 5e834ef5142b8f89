"""A split role over a delayed link: what the latency costs, and what the schedule gains over one micro-batch at a time.

The edge and the cloud are one process each, with one thread. A relay between them holds every byte back by the
time of the edge's forward pass over a micro-batch. The variants take turns, and each figure is a median.
Run it from the repository's root: python -m benchmarks.edge_link
"""

import argparse
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

import torch

from distrl.compiler.driver import compile_spec
from distrl.compiler.estimate.edge_time import costs_of
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.plan.edge_schedule import EDGE, Lags
from distrl.compiler.plan.plan import Plan
from distrl.runtime.sequences import Row
from tests.support.sides import run_sides

TOKENS, VOCAB = 256, 512
SPEC = f"""
experiment link {{ steps = 1 }}
model small {{ family = llama, layers = 6, hidden = 256, ffn = 768, heads = 4, vocab = {VOCAB}, context = {TOKENS} }}
pool site {{ device = cpu }}
pool rented {{ device = cpu }}
data rows: random {{ batch = 32, max_tokens = {TOKENS} }}
role student: policy {{
  model = small, pool = rented, micro_batch = 1, optimizer {{ lr = 1e-5 }}
  edge {{ pool = site, first_layers = 1, last_layers = 1, bandwidth = 1GBps }}
}}
pipeline {{ student.train(rows, loss = cross_entropy()) }}
"""


class Relay:
    """Passes TCP connections on, `delay` seconds late in both directions."""

    delay = 0.0

    def to(self, address: tuple[str, int]) -> tuple[str, int]:
        listener = socket.create_server(("127.0.0.1", 0))

        def join() -> None:
            with listener:
                ends = listener.accept()[0], socket.create_connection(address)
            for source, target in (ends, ends[::-1]):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                held: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                threading.Thread(target=self._take, args=(source, held), daemon=True).start()
                threading.Thread(target=self._give, args=(held, target), daemon=True).start()

        threading.Thread(target=join, daemon=True).start()
        return "127.0.0.1", listener.getsockname()[1]

    def _take(self, source: socket.socket, held: SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while content := source.recv(2**20):
                held.put((time.perf_counter() + self.delay, content))

    def _give(self, held: SimpleQueue[tuple[float, bytes]], target: socket.socket) -> None:
        with suppress(OSError):
            while True:
                due, content = held.get()
                time.sleep(max(0.0, due - time.perf_counter()))
                target.sendall(content)


def compiled(*overrides: str) -> Plan:
    plan = compile_spec(Path("link.dsl"), overrides, text=SPEC).plan
    assert plan
    return plan


def random_rows(count: int) -> list[Row]:
    return [Row(tokens, torch.arange(TOKENS) > 0) for tokens in torch.randint(VOCAB, (count, TOKENS))]


def edge_forward_seconds(side: Any, plan: Plan) -> float | None:
    """From the embedding to the log-probs, without the cloud's layers."""
    with side.engine(plan.roles["student"], plan.models["small"]) as engine:
        if not side.is_edge:
            return None
        first, last = (module for _, module in engine.chunks)
        packed, seconds = engine._packer.pack(random_rows(1)), []
        with engine.active():
            for _ in range(30):
                start = time.perf_counter()
                last.set_input_tensor(first(packed.inputs))
                engine._head().score(last(packed.inputs), packed, 1.0, entropy=False)
                seconds.append(time.perf_counter() - start)
        return median(seconds)


def step_seconds(side: Any, plan: Plan, variants: dict[str, tuple[float, Lags]], repeats: int) -> dict[str, Any]:
    relay, rows = Relay(), random_rows(plan.data["rows"].batch or 0)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    with side.engine(plan.roles["student"], plan.models["small"], relay.to) as engine:
        for name in [*variants] * (repeats + 1):
            relay.delay, engine.lags = variants[name]
            if not side.is_edge:
                engine.serve()
                continue
            start = time.perf_counter()
            engine.accumulate(rows, lambda outputs: -outputs.scores.mean() / len(rows))
            engine.apply(engine.gradient_norm(), 1e-5)
            # The cloud answers this only after its own update, which is part of the step. It adds a crossing.
            engine.infer([])
            seconds[name].append(time.perf_counter() - start)
            engine.release()
    return {name: each[1:] for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    near = compiled()
    (latency,) = run_sides(near.roles["student"], edge_forward_seconds, near)
    # The cost model does not know this machine, so it is told the latency as one of its own forward passes.
    far = compiled(f"student.edge.latency={modelled_forward_seconds(near) * 1e3:.4f}ms")
    lags = lags_in(far)
    alone = replace(lags, training=(0,) * len(lags.training))
    variants = {"no delay": (0.0, lags_in(near)), "delayed": (latency, lags), "one at a time": (latency, alone)}
    (seconds,) = run_sides(far.roles["student"], step_seconds, far, variants, repeats, timeout=600)
    print(f"latency, one way: {latency * 1e3:.1f} ms; lags {list(lags.training)}")
    for name, each in seconds.items():
        print(f"{name:>14}: {median(each):.3f} s a step ({min(each):.3f} to {max(each):.3f})")
    plain, delayed, serial = map(median, seconds.values())
    assert far.estimate
    predicted = far.estimate.links["student"].speed_up
    print(f"the latency costs {1 - plain / delayed:.1%} of the step (target: under 10%)")
    print(
        f"the schedule is {serial / delayed:.2f} times as fast, and the compiler predicts {predicted:.2f}: "
        f"{serial / delayed / predicted - 1:+.1%} (target: within 20%)"
    )


def lags_in(plan: Plan) -> Lags:
    edge = plan.model_roles["student"].edge
    assert edge
    assert edge.lags
    return replace(edge.lags, inference=(0, 0, 0))  # for the empty pass that ends a step


def modelled_forward_seconds(plan: Plan) -> float:
    job, role = jobs_of(plan)["student"], plan.model_roles["student"]
    assert role.edge
    return costs_of(job, role, role.edge, job.works[0]._replace(op="infer")).loads[EDGE]


if __name__ == "__main__":
    main()
