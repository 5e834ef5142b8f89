"""The engine's CUDA branches on the simulated GPU, with all values, against transformers."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine import log_probs, offload
from distrl.runtime.engine.megatron import host_adam
from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.engine.megatron.holding import changing_weights
from distrl.runtime.kernels import varlen_attention
from tests.runtime.engine import jobs, reference
from tests.runtime.engine.test_training import ROWS, expected, name, trainer
from tests.support import ranks
from tests.support.engines import FAMILIES, make_role, tiny_model

pytestmark = pytest.mark.slow
TUNED = Kernels(varlen_attention=True, fused=True, sliced_logits=True)
PLAIN = Kernels(sliced_logits=True)  # as on a V100
EVERYTHING = {"offload": ("activations", "optimizer"), "park": ("weights", "optimizer")}


def in_small_pieces(function, *args):
    """So that a tiny model has several slices of logits, calls of attention, and pieces on their way."""
    with (
        patch.object(log_probs, "LOGIT_ROWS", 16),
        patch.object(varlen_attention, "SEQUENCE_PADDING", 8),
        patch.object(offload, "ACTIVATION_WINDOW_BYTES", 8192),
        patch.object(host_adam, "ADAM_PIECE", 1024),
        patch.object(host_adam, "_SMALLEST_PIECE", 512),
    ):
        return function(*args)


def on_gpus(role, function, *args):
    return ranks.run_ranks(role.parallel.world, in_small_pieces, function, role, *args, simulated=True)


def train(model, kind="policy", entropy=False, rows=ROWS, kernels=TUNED, **settings):
    return on_gpus(trainer(model, kind, kernels=kernels, **settings), jobs.train, model, rows, entropy)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_families(saved, family):
    reference.assert_same(train(saved(family), micro_batch=7), expected(saved(family)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"tp": 4, "recompute": "selective"}),
        ("qwen2", {"tp": 2, "cp": 2, "recompute": "full", "micro_tokens": 1000}),
        ("llama", {"pp": 2, "vpp": 2, "dp": 2, "distributed_optimizer": True, **EVERYTHING}),
        ("gpt2", {"dp": 2, "distributed_optimizer": True, "overlap_grad_reduce": False, "offload": ("optimizer",)}),
        ("llama", {"recompute": "full", "park": ("weights", "optimizer")}),
        ("qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "expert_tp": 2, "recompute": "full", **EVERYTHING}),
        ("qwen3", {"kernels": PLAIN, "cp": 2, "micro_batch": 7, **EVERYTHING}),
        ("mixtral", {"kernels": PLAIN, "dp": 2, "ep": 2}),
    ],
    ids=name,
)
def test_layouts(saved, family, settings):
    reference.assert_same(train(saved(family), **settings), expected(saved(family)))


@pytest.mark.parametrize("kernels", [TUNED, PLAIN], ids=["tuned", "plain"])
def test_entropy_with_equal_samples(saved, kernels):
    model, rows = saved("llama"), ROWS + ROWS[:2]
    record = train(model, entropy=True, rows=rows, kernels=kernels, tp=2, micro_batch=9)
    reference.assert_same(record, reference.train(model, rows, entropy=True))


def test_a_critic_and_a_replica_without_rows(saved):
    model, rows = saved("llama", critic=True), ROWS[1:2]
    reference.assert_same(train(model, "critic", rows=rows, dp=2), reference.train(model, rows, scalar_head=True))


def test_adapters_as_on_a_cpu(saved):
    role = trainer(saved("qwen3"), tp=2, lora=Lora(rank=2, alpha=8), recompute="full")
    on_cpu = ranks.run_ranks(2, jobs.train, role, saved("qwen3"), ROWS)[0]
    reference.assert_same(train(saved("qwen3"), tp=2, lora=role.lora, recompute="full", **EVERYTHING), on_cpu)


@pytest.mark.parametrize("layout", [{}, {"dp": 2, "ep": 2}], ids=name)
@pytest.mark.long
def test_grouped_experts_in_bf16_equal_one_product_for_each(saved, layout):
    grouped, each = (
        train(saved("mixtral"), dtype="bf16", kernels=replace(TUNED, grouped_experts=it), **layout)
        for it in (True, False)
    )
    reference.assert_same(grouped, each, 2e-2)
    assert grouped.norms[0] == pytest.approx(expected(saved("mixtral")).norms[0], rel=0.1)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_where_the_optimizer_lives_changes_nothing_in_16_bits(saved, dtype):
    plain, parked, offloaded = (
        train(saved("qwen2"), dtype=dtype, dp=2, distributed_optimizer=True, **it)
        for it in ({}, {"park": ("weights", "optimizer")}, EVERYTHING)
    )
    reference.assert_same(parked, plain, 1e-6)
    reference.assert_same(offloaded, plain, 1e-6)
    assert plain.norms[0] == pytest.approx(expected(saved("qwen2")).norms[0], rel=0.05)


def save_or_resume(role, model, folder, resume):
    with jobs.start(role, model) as engine:
        if resume:
            engine.park()
            load_checkpoint(engine, folder)
        else:
            jobs.step(engine, ROWS)
            save_checkpoint(engine, folder, 0)
        engine.park()
        jobs.step(engine, ROWS)
        return jobs.infer_all(engine, ROWS)


@pytest.mark.parametrize("order", [1, -1], ids=["from the host", "to the host"])
@pytest.mark.long
def test_checkpoints_pass_between_an_offloaded_and_a_parked_optimizer(saved, tmp_path, order):
    model, folder = saved("mixtral"), tmp_path / "actor"
    settings = EVERYTHING | {"distributed_optimizer": True}, {"park": ("weights", "optimizer")}
    first, second = (trainer(model, dtype="bf16", kernels=TUNED, dp=2, **it) for it in settings[::order])
    went_on = on_gpus(first, save_or_resume, model, folder, False)[0]
    torch.testing.assert_close(on_gpus(second, save_or_resume, model, folder, True)[0], went_on, atol=1e-6, rtol=0)


def residence(role, model):
    """The device's bytes for each parameter at each stage, and those that cross to or from the host in each."""
    import gc

    gc.collect()
    gpu, found = ranks.gpu, {}
    before = gpu.memory.used
    with jobs.start(role, model) as engine:
        count = sum(each.numel() for each in engine.parameters())

        def note(stage):
            found[stage] = round((gpu.memory.used - before) / count), round(gpu.ledger.host_bytes / count)
            gpu.new_ledger()

        for _ in range(2):
            gpu.new_ledger()
            jobs.accumulate(engine, ROWS)
            engine.apply(engine.gradient_norm(), 0.1)
            note("trained")
            engine.park()
            note("parked")
        changing_weights(engine, to_write=False)
        note("sending")
        engine.park()
        note("parked again")
    return found


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({"park": ("weights", "optimizer")}, [(18, 14), (0, 14), (2, 2), (0, 0)]),
        ({"park": ("optimizer",)}, [(18, 12), (2, 12), (2, 0), (2, 0)]),
        ({"offload": ("optimizer",)}, [(6, 24), (6, 0), (6, 0), (6, 0)]),
    ],
    ids=["all parked", "optimizer parked", "optimizer offloaded"],
)
def test_what_lies_on_the_device_and_what_travels(settings, stages):
    model = tiny_model(hidden=128, head_size=32, ffn=512)
    role = trainer(model, dtype="bf16", kernels=TUNED, **settings)
    assert list(ranks.run_ranks(1, residence, role, model, simulated=True)[0].values()) == stages


def gathers_left(role, model):
    """The groups of buckets that are still awaited as each layer starts, and after a sync has read the weights."""
    with jobs.start(role, model) as engine:
        (chunk,), left = engine._training.chunks, []
        jobs.accumulate(engine, ROWS)
        engine.apply(engine.gradient_norm(), 0.1)
        for layer in chunk.module.decoder.layers:
            layer.register_forward_pre_hook(lambda *_: left.append(len(chunk._gathering)))
        jobs.accumulate(engine, ROWS[:2])
        engine.apply(engine.gradient_norm(), 0.1)
        changing_weights(engine)
        return left, len(chunk._gathering)


def with_small_buckets(role, model):
    from distrl.runtime.engine.megatron import optimizer

    config = optimizer.DistributedDataParallelConfig
    with patch.object(optimizer, "DistributedDataParallelConfig", lambda **it: config(**it, bucket_size=4000)):
        return gathers_left(role, model), jobs.train(role, model, ROWS)


def test_a_layer_waits_for_its_own_weights_alone(saved):
    role = trainer(saved("qwen2"), dp=2, distributed_optimizer=True)
    (left, after_a_sync), record = ranks.run_ranks(2, with_small_buckets, role, saved("qwen2"))[0]
    assert left[0] > left[1] > left[2] > left[3]
    assert after_a_sync == 0
    reference.assert_same(record, expected(saved("qwen2")))


def test_a_likely_token_keeps_its_gradient_in_bf16():
    assert on_gpus(make_role(tiny_model()), likely_token)[0] == pytest.approx(1, rel=0.02)


def likely_token(_):
    """The gradient at a target whose probability is 0.999, over its exact value."""
    import numpy as np

    weight = torch.eye(8, dtype=torch.bfloat16, device=ranks.device())
    hidden = (9 * weight[:1]).requires_grad_()
    softmax = log_probs.Softmax(8, 1.0, False, torch.distributed.group.WORLD)
    log_probs.log_probs(hidden, weight, np.array([0]), np.array([0]), softmax, TUNED).sum().backward()
    return float(hidden.grad[0, 0]) / float(1 - hidden.detach().cpu().double().softmax(1)[0, 0])
