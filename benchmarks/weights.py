"""Times moving a model's weights, each way beside its floor in the same run.

python -m benchmarks.weights [HUB_ID_OR_FOLDER]
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from distrl.compiler.families.registry import read_config
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.engine.megatron.holding import changing_weights, parameters_of
from distrl.runtime.hub import Repository
from distrl.runtime.weights.layouts import layout_of
from distrl.runtime.weights.transport import Channel, Link
from tests.support import ranks
from tests.support.engines import make_role


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best time in which all ranks finish."""
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        work()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(model: Model, policy: ModelRole, rollout: ModelRole, folder: Path) -> dict[str, tuple[float, float]]:
    trainer, generator = (Engine(role, model, 0, ranks.device()) for role in (policy, rollout))
    layouts = layout_of(model, policy), layout_of(model, rollout)
    link = Link(Channel.within_world(ranks.device()), *layouts, torch.float32)
    held = sum(parameter.numel() for parameter in parameters_of(generator).values())
    values, copy = torch.ones(held), torch.ones(held)
    half, peer = held // 2, 1 - dist.get_rank()
    plain = folder / f"plain{dist.get_rank()}"

    def exchange() -> None:
        sent = dist.isend(values[:half], peer)
        dist.recv(copy[:half], peer)
        copy[half:].copy_(values[half:])
        sent.wait()

    def write() -> None:
        with open(plain, "wb") as file:
            for _ in range(3):  # this rank's half of the weights, and of two moments
                file.write(values[:half].numpy().data)
            os.fsync(file.fileno())

    def read() -> None:
        with open(plain, "rb") as file:
            for _ in range(3):
                file.readinto(copy[:half].numpy().data)

    return {
        "sync from pp 2 to dp 2, against one exchange and one copy": (
            seconds(lambda: link.transfer(changing_weights(trainer), changing_weights(generator))),
            seconds(exchange),
        ),
        "save, against a plain write": (
            seconds(lambda: save_checkpoint(trainer, folder / "role", 0), 2),
            seconds(write, 2),
        ),
        "verify and load, against a plain read": (
            seconds(lambda: load_checkpoint(trainer, folder / "role"), 2),
            seconds(read, 2),
        ),
    }


def main() -> None:
    source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = Model(architecture=read_config(Repository(source).read_json("config.json")), source=source)
    roles = make_role(model, pp=2), make_role(model, "generator", dp=2)
    with tempfile.TemporaryDirectory() as folder:
        results = ranks.run_ranks(2, measure, model, *roles, Path(folder), timeout=600)[0]
    for name, (ours, floor) in results.items():
        print(f"{name}: {ours:.2f} s / {floor:.2f} s = {ours / floor:.1f}")


if __name__ == "__main__":
    main()
