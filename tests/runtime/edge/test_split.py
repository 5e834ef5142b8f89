"""A split model gives the log-probs, norms and weights of transformers with torch's AdamW."""

from dataclasses import fields
from functools import cache

import pytest
import torch

from distrl.compiler.estimate.edge_simulation import Costs, derive_lags
from distrl.compiler.plan.edge_schedule import Lags, route
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import Edge, Lora, Training
from distrl.runtime.errors import InputError
from distrl.runtime.weights.export import export
from tests.runtime.edge import jobs
from tests.runtime.engine import jobs as whole
from tests.runtime.engine import reference
from tests.support.engines import make_role
from tests.support.ranks import run_ranks
from tests.support.sides import run_sides

pytestmark = pytest.mark.slow
ROWS = whole.make_rows()
# Megatron overlaps the reduction from the second step on.
STEPS = 2


@cache
def expected(model):
    module, settings = reference.load(model), whole.OPTIMIZER
    matrices, vectors = ([each for each in module.parameters() if (each.dim() > 1) == flag] for flag in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, settings.weight_decay)
    before, norms = torch.cat([reference.score(module, row)[0].detach() for row in ROWS]), []
    for _ in range(STEPS):
        adam.zero_grad()
        sum(whole.row_loss(reference.score(module, row)[0], None) for row in ROWS).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), settings.clip).item())
        adam.step()
    assert min(norms) > settings.clip
    return before, norms, module.state_dict()


def split(model, edge_dp=1, edge_tp=1, ends=(1, 1), pp=1, **settings):
    def lags(training):
        hops = tuple(route(pp, training))
        return derive_lags(Costs(hops, (1.0,) * len(hops)))

    edge = Edge(
        processes="site",
        parallel=Parallel(dp=edge_dp, tp=edge_tp),
        first_layers=ends[0],
        last_layers=ends[1],
        lags=Lags(training=lags(True), inference=lags(False)),
    )
    training = {each.name: settings.pop(each.name) for each in fields(Training) if each.name in settings}
    settings = {"layers": ((model.shape.layers - sum(ends)) // pp,) * pp, "micro_batch": 1} | settings
    return make_role(model, training=Training(optimizer=whole.OPTIMIZER, **training), edge=edge, pp=pp, **settings)


def train(role, model, steps, folder, resume_from=()):
    return run_sides(role, jobs.train, role, model, ROWS, steps, folder, resume_from)[0]


def exported(role, model, folder):
    export(folder / "cloud", role, model, folder / "model", others=[folder / "edge"])
    return type(reference.load(model)).from_pretrained(folder / "model").state_dict()


def name(value):
    return ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("llama", {"tp": 2, "edge_tp": 2, "micro_batch": 3, "recompute": "full", "offload": ("activations",)}),
        ("llama", {"edge_tp": 4, "tp": 2, "ends": (2, 0)}),
        ("llama", {"dp": 2, "edge_dp": 2, "distributed_optimizer": True}),
        ("llama", {"dp": 3, "edge_dp": 2, "overlap_grad_reduce": False}),
        ("gpt2", {"pp": 3, "layers": (3, 0, 1), "ends": (0, 0)}),
        ("mixtral", {"dp": 2, "ep": 2, "pp": 2, "edge_tp": 2, "distributed_optimizer": True}),
        ("qwen3_next", {"tp": 2, "ep": 2, "ends": (1, 1)}),
        ("deepseek_v3", {"edge_tp": 2}),
        ("mixtral", {"dp": 2, "tp": 2, "ep": 2, "overlap_grad_reduce": False}),
    ],
    ids=name,
)
def test_a_split_changes_nothing(saved, tmp_path, family, layout):
    model = saved(family)
    role, (before, norms, weights) = split(model, **layout), expected(model)
    ours = train(role, model, STEPS, tmp_path)
    torch.testing.assert_close(ours[0], before, atol=1e-4, rtol=0)
    assert ours[1] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(exported(role, model, tmp_path), weights, atol=1e-4, rtol=0)


def test_a_resume_may_move_layers_between_the_sides(saved, tmp_path):
    model, first, second = saved("llama"), tmp_path / "first", tmp_path / "second"
    _, norms = train(split(model, dp=2, distributed_optimizer=True), model, 1, first)
    role = split(model, edge_tp=2, ends=(0, 2), pp=2)
    norms += train(role, model, 1, second, [first / "cloud", first / "edge"])[1]
    assert norms == pytest.approx(expected(model)[1], rel=1e-4)
    torch.testing.assert_close(exported(role, model, second), expected(model)[2], atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="not parts of one checkpoint"):
        export(first / "cloud", role, model, tmp_path / "mixed", others=[second / "edge"])


def test_adapters_train_as_without_a_split(saved, tmp_path):
    model, lora = saved("llama"), Lora(rank=4, alpha=8)
    unsplit = make_role(model, training=Training(optimizer=whole.OPTIMIZER, lora=lora))
    (record,) = run_ranks(1, whole.train, unsplit, model, ROWS)
    role = split(model, lora=lora, tp=2, ends=(0, 1))
    assert train(role, model, STEPS, tmp_path)[1] == pytest.approx(record.norms, rel=1e-4)
    module = reference.load(model)
    module.load_state_dict(exported(role, model, tmp_path))
    after = torch.cat([reference.score(module, row)[0] for row in ROWS])
    torch.testing.assert_close(after, record.after, atol=1e-4, rtol=0)


def test_a_critic_in_bf16_stays_close(tmp_path):
    model = reference.save_model(tmp_path / "source", "llama", scalar_head=True)
    before, norms = train(split(model, kind="critic", dtype="bf16"), model, STEPS, tmp_path)
    record = reference.train(model, ROWS, scalar_head=True)
    torch.testing.assert_close(before, record.before, atol=0.1, rtol=0)
    assert norms == pytest.approx(record.norms, rel=0.1)
