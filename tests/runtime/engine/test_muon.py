"""Under every layout, Muon gives the numbers of a plain loop over transformers' matrices."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch

from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine.megatron import muon_rounds
from tests.runtime.engine import jobs, reference
from tests.runtime.engine.test_gpu_path import TUNED, on_gpus, save_or_resume
from tests.runtime.engine.test_training import ROWS, name, trainer
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
SETTINGS = jobs.OPTIMIZER


def plain_update(direction):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(direction.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (0.2 * max(direction.shape) ** 0.5 * (left * values) @ right).float()


class PlainMuon:
    def __init__(self, named):
        self.named, self.momenta = named, {key: torch.zeros_like(each) for key, each in named.items()}

    @torch.no_grad()
    def step(self):
        for key, weight in self.named.items():
            self.momenta[key] = 0.95 * self.momenta[key] + weight.grad
            direction = weight.grad + 0.95 * self.momenta[key]
            weight *= 1 - SETTINGS.lr * SETTINGS.weight_decay
            for matrix, part in zip(self.matrices(key, weight), self.matrices(key, direction), strict=True):
                matrix -= SETTINGS.lr * plain_update(part)

    @staticmethod
    def matrices(key, tensor):
        """transformers stacks the experts that its files keep apart."""
        if tensor.dim() == 2:
            return [tensor]
        return [half for each in tensor for half in each.chunk(2 if key.endswith("gate_up_proj") else 1)]


@cache
def expected(model, critic=False):
    module = reference.load(model, critic)
    named = dict(module.named_parameters())
    inside = {key: it for key, it in named.items() if it.dim() > 1 and (".layers." in key or ".h." in key)}
    groups = [
        {"params": [it for key, it in named.items() if it.dim() > 1 and key not in inside]},
        {"params": [it for it in named.values() if it.dim() == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, SETTINGS.lr, SETTINGS.betas, SETTINGS.eps, SETTINGS.weight_decay)
    return reference.train_with(module, [adam, PlainMuon(inside)], ROWS)


def with_muon(model, kind="policy", **settings):
    role = trainer(model, kind, **settings)
    return replace(role, training=replace(role.training, optimizer=replace(SETTINGS, kind="muon")))


def in_many_rounds(role, model):
    with patch.object(muon_rounds, "MUON_ROUND", 4000):
        return jobs.train(role, model, ROWS)


def train(model, kind="policy", **settings):
    role = with_muon(model, kind, **settings)
    return run_ranks(role.parallel.world, in_many_rounds, role, model)[0]


def test_the_plain_loop_is_torchs_muon():
    """Which iterates in bf16."""
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.full((24, 40), 0.5)) for _ in range(2))
    settings = {"lr": SETTINGS.lr, "weight_decay": SETTINGS.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = PlainMuon({"weight": ours}), torch.optim.Muon([theirs], **settings)
    for _ in range(3):
        ours.grad = torch.randn(24, 40)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - 0.5).norm()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("qwen2", {"tp": 4}),
        ("llama", {"dp": 3, "distributed_optimizer": True}),
        ("qwen3", {"pp": 2, "vpp": 2, "cp": 2}),
        ("gpt2", {"dp": 2, "tp": 2, "distributed_optimizer": True}),
        ("mixtral", {"dp": 2, "tp": 2, "ep": 2}),
        ("qwen3_moe", {"dp": 4, "expert_tp": 2, "distributed_optimizer": True}),
    ],
    ids=name,
)
def test_layouts(saved, family, layout):
    reference.assert_same(train(saved(family), **layout), expected(saved(family)), 5e-4)


def test_a_critics_head_keeps_adam(saved):
    model = saved("llama", critic=True)
    reference.assert_same(train(model, "critic", pp=2, layers=(4, 0)), expected(model, critic=True), 5e-4)


def test_adapters(saved):
    model, lora = saved("llama"), Lora(rank=3, alpha=6)
    reference.assert_same(
        train(model, lora=lora, tp=2, dp=2, distributed_optimizer=True), train(model, lora=lora), 5e-4
    )


def test_on_gpus_with_parked_state(saved):
    model, settings = saved("mixtral"), {"dp": 2, "distributed_optimizer": True, "park": ("weights", "optimizer")}
    record = on_gpus(with_muon(model, kernels=TUNED, **settings), jobs.train, model, ROWS)[0]
    reference.assert_same(record, expected(model), 5e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_on_gpus(saved, dtype):
    model = saved("llama")
    record, exact = (
        on_gpus(with_muon(model, kernels=TUNED, tp=2, dtype=dtype), jobs.train, model, ROWS)[0],
        expected(model),
    )
    change, expected_change = record.after - record.before, exact.after - exact.before
    assert (change - expected_change).norm() < 0.1 * expected_change.norm()


def test_resuming_under_another_layout_equals_going_on(saved, tmp_path):
    model = saved("mixtral")
    run_ranks(2, save_or_resume, with_muon(model, tp=2), model, tmp_path / "actor", False)
    role = with_muon(model, dp=3, distributed_optimizer=True)
    resumed = run_ranks(3, save_or_resume, role, model, tmp_path / "actor", True)[0]
    torch.testing.assert_close(resumed, expected(model).after, atol=1e-3, rtol=0)
