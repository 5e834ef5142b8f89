"""The memory estimate against the tensors of real Megatron ranks."""

from collections import Counter
from statistics import mean

import pytest
import torch

from distrl.compiler.estimate.annotate import estimate_of
from distrl.compiler.plan.calls import Draw, Train, Value
from distrl.compiler.plan.experiment import Experiment
from distrl.compiler.plan.placement import Pool, ProcessSet, Slice
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Lora, Optimizer, Training
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.sequences import Row
from tests.support import ranks
from tests.support.engines import make_role, tiny_model

pytestmark = pytest.mark.slow

LENGTH = 64
ROWS = 8  # on each dp rank
VOCAB = 1001


def training(**settings):
    return {"training": Training(optimizer=Optimizer(lr=1e-3), **settings)}


CASES = {
    "plain": ("llama", {}),
    "bf16": ("qwen2", {"dtype": "bf16"}),
    "qk norms": ("qwen3", {}),
    "gpt2 with tp": ("gpt2", {"tp": 2}),
    "tp above the kv heads": ("llama", {"tp": 4}),
    "tied pipeline": ("llama", {"pp": 4}),
    "uneven pipeline": ("qwen2", {"pp": 2, "layers": (1, 3), "tp": 2}),
    "interleaved": ("qwen2", {"pp": 2, "vpp": 2}),
    "cp": ("llama", {"cp": 2}),
    "cp of 4": ("qwen2", {"cp": 4}),
    "distributed optimizer": ("llama", {"dp": 2, "cp": 2, "dtype": "bf16", **training(distributed_optimizer=True)}),
    "selective": ("llama", {"tp": 2, **training(recompute="selective")}),
    "full": ("llama", {"pp": 2, **training(recompute="full")}),
    "token budget": ("llama", {"micro_tokens": 4 * LENGTH}),
    "lora": ("llama", {"tp": 2, **training(lora=Lora(rank=4, alpha=8))}),
    "critic": ("qwen2", {"kind": "critic", "tp": 2}),
    "experts": ("mixtral", {"dp": 4, "ep": 2, **training(distributed_optimizer=True)}),
    "one rank's experts": ("mixtral", {}),
    "experts with tp": ("qwen3_moe", {"tp": 2, "ep": 2}),
    "sharded experts": ("qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "expert_tp": 2}),
}


def storages(tensors):
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


class SavedBytes:
    """Follows the memory under the tensors that autograd holds, but for the parameters and the logits."""

    def __init__(self, parameters, logit_width):
        self.parameters, self.logit_width = parameters, logit_width
        self.users = Counter()
        self.now = self.peak = 0

    def pack(self, tensor):
        [(address, size)] = storages([tensor]).items()
        counted = address not in self.parameters and tensor.shape[-1:] != (self.logit_width,)
        return Saved(self, tensor.detach(), address, size if counted else 0)


class Saved:
    def __init__(self, meter, tensor, address, size):
        self.meter, self.tensor, self.address, self.size = meter, tensor, address, size
        meter.users[address] += 1
        if meter.users[address] == 1:
            meter.now += size
            meter.peak = max(meter.peak, meter.now)

    def __del__(self):
        self.meter.users[self.address] -= 1
        if not self.meter.users[self.address]:
            self.meter.now -= self.size


def measure(role, model):
    engine = Engine(role, model, 0, ranks.device())
    parameters = [parameter for _, module in engine.chunks for parameter in module.parameters()]
    weights = storages(parameters)
    tokens = torch.randint(VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(engine.dp_rank))
    rows = [Row(each, torch.arange(LENGTH) > 0) for each in tokens]
    meter = SavedBytes(weights, -(-VOCAB // role.parallel.tp))
    with torch.autograd.graph.saved_tensors_hooks(meter.pack, lambda saved: saved.tensor):
        engine.accumulate(rows, lambda outputs: -outputs.scores.sum() / LENGTH)
    engine.apply(engine.gradient_norm(), 1e-3)
    adams = [part.optimizer for part in engine.optimizer.chained_optimizers]
    state = [master for adam in adams for group in adam.param_groups for master in group["params"]]
    state += [value for adam in adams for each in adam.state.values() for value in each.values() if value.dim()]
    held = {
        "weights": sum(weights.values()),
        "gradients": sum(storages(each.main_grad for each in parameters if each.requires_grad).values()),
        "optimizer": sum(size for address, size in storages(state).items() if address not in weights),
        "activations": meter.peak,
    }
    engine.close()
    return held


def estimate_by_rank(role, model):
    """Each rank has a pool to itself, so that the estimate names every device."""
    names = [f"rank{rank}" for rank in range(role.parallel.world)]
    plan = Plan(
        experiment=Experiment(name="memory", steps=1),
        models={"tiny": model},
        pools=dict.fromkeys(
            names, Pool(nodes=(1,), device="h100" if torch.cuda.device_count() >= len(names) else "cpu")
        ),
        process_sets={"main": ProcessSet(devices=tuple(Slice(name, 0, 1) for name in names))},
        data={},
        roles={"student": role},
        calls=(
            Draw(
                id="rows",
                data="rows",
                result=Value(type="examples", rows=ROWS * role.parallel.dp, prompt_tokens=LENGTH),
            ),
            Train(id="student.train", role="student", rows="rows", loss=()),
        ),
    )
    return [usage.peak.held["student"] for usage in estimate_of(plan).devices]


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_what_each_rank_holds(case):
    family, settings = CASES[case]
    model = tiny_model(family, hidden=128, head_size=32, ffn=384, vocab=VOCAB)
    role = make_role(model, **settings)
    real = ranks.run_ranks(role.parallel.world, measure, role, model)
    width = role.parallel.world // role.parallel.pp
    for rank, estimate in enumerate(estimate_by_rank(role, model)):
        for kind in ("weights", "gradients", "optimizer"):
            assert getattr(estimate, kind) == pytest.approx(real[rank][kind], rel=0.02), kind
        # Routing loads some experts more than others, and the estimate is for an even load.
        first = rank - rank % width
        peers = real[first : first + width] if role.parallel.ep > 1 else [real[rank]]
        saved = mean(each["activations"] for each in peers)
        assert estimate.activations == pytest.approx(saved, rel=0.15)
