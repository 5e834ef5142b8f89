"""What the engine does beside computing the right numbers: failures, clean-up and pass-through settings."""

import gc
import math
from dataclasses import replace

import psutil
import pytest
import torch

from distrl.compiler.plan.placement import Groups
from distrl.compiler.plan.roles import Optimizer, Training
from distrl.runtime.engine.megatron.engine import Engine
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.sequences import Row
from tests.runtime.engine import jobs
from tests.support import ranks
from tests.support.engines import make_role, tiny_model
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
MODEL, MIXTURE = tiny_model(), tiny_model("mixtral")
ROWS = jobs.make_rows()


def weights(engine):
    return torch.cat([each.detach().flatten() for _, module in engine.chunks for each in module.parameters()])


def refuse_nan(role):
    with jobs.start(role, MODEL) as engine:
        before = weights(engine)
        jobs.accumulate(engine, ROWS, scale=math.nan if engine.dp_rank else 1.0)
        with pytest.raises(RunError, match="the gradient norm is nan"):
            engine.apply(engine.gradient_norm(), 0.1)
        assert torch.equal(weights(engine), before)
        assert math.isfinite(jobs.step(engine, ROWS))


def test_one_replicas_nan_stops_every_rank_before_the_weights():
    run_ranks(4, refuse_nan, make_role(MODEL, dp=2, pp=2))


def overflow(role):
    with jobs.start(role, MIXTURE) as engine:
        before, first = weights(engine), engine.optimizer.get_loss_scale().item()
        for skipped in range(30):
            assert torch.equal(weights(engine), before)
            scales = {part.get_loss_scale().item() for part in engine.optimizer.chained_optimizers}
            assert scales == {first / 2**skipped}
            jobs.accumulate(engine, ROWS, scale=100)
            if engine.apply(engine.gradient_norm(), 0.1):
                break
        assert skipped > 0
        assert weights(engine).isfinite().all()
        assert not torch.equal(weights(engine), before)


def test_fp16_skips_updates_until_its_scale_is_low_enough():
    run_ranks(2, overflow, make_role(MIXTURE, dp=2, ep=2, dtype="fp16"))


def loss_calls(role, rows, keep_groups):
    calls = []

    def loss(outputs):
        calls.append(list(outputs.rows))
        return torch.tensor(0.0)

    with jobs.start(role, MODEL) as engine:
        engine.accumulate([] if engine.dp_rank else rows, loss, keep_groups=keep_groups)
        return calls, engine.gradient_norm()


def test_the_loss_sees_whole_groups_and_no_filler():
    results = run_ranks(2, loss_calls, make_role(MODEL, dp=2, micro_batch=1), ROWS, True)
    assert results == [([[0, 1, 2], [3], [4, 5, 6]], 0), ([], 0)]


def test_rows_without_targets():
    untargeted = [replace(row, targets=torch.zeros_like(row.targets)) for row in ROWS[:2]]
    role = make_role(MODEL, "reference", micro_batch=8)
    (mixed,), (alone,) = (run_ranks(1, jobs.infer, role, MODEL, rows) for rows in (untargeted + ROWS[2:], ROWS[2:]))
    torch.testing.assert_close(mixed, [torch.empty(0)] * 2 + alone)


def test_more_targets_than_one_slice_of_logits():
    rows = [replace(row, group=-1) for row in jobs.make_rows((30,) * 9)]
    roles = (make_role(MODEL, "reference", micro_batch=size) for size in (270, 30))
    assert sum(row.targets.sum() for row in rows) > 2400
    torch.testing.assert_close(*(run_ranks(1, jobs.infer, role, MODEL, rows) for role in roles))


def refuse_rows(role, model, tokens, message):
    with jobs.start(role, model) as engine, pytest.raises(InputError, match=message):
        engine.infer([Row(tokens, torch.arange(len(tokens)) > 0)])


def test_rows_that_the_model_cannot_read():
    run_ranks(2, refuse_rows, make_role(MODEL, tp=2), MODEL, torch.tensor([1, 101]), "token 101, but .* has 101")
    gpt2 = tiny_model("gpt2")
    run_ranks(1, refuse_rows, make_role(gpt2), gpt2, torch.arange(66), "needs 65 positions, but .* learned 64")


def refuse_groups(role):
    with pytest.raises(RunError, match=r"Megatron made the tp group \[0, 1\]"):
        Engine(role, MODEL, 0, ranks.device())


def test_groups_are_checked_against_the_plan():
    apart = ((0,), (1,))
    groups = Groups(tp=apart, pp=apart, dp=((0, 1),), cp=apart, ep=apart)
    role = make_role(MODEL, tp=2)
    run_ranks(2, refuse_groups, replace(role, parts=(replace(role.parts[0], groups=groups),)))


def leave_no_trace(role):
    from megatron.core import parallel_state

    threads = []
    for _ in range(3):
        with jobs.start(role, MODEL) as engine:
            jobs.step(engine, ROWS)
            assert not parallel_state.model_parallel_is_initialized()
        del engine
        gc.collect()
        threads.append(psutil.Process().num_threads())
    assert threads[2] <= threads[0]
    assert torch.ones(1).type() == "torch.FloatTensor"
    assert "cuda" not in vars(torch.Tensor)
    with torch.device("meta"):
        assert torch.zeros(1).is_meta


def test_closing_leaves_the_process_as_it_was():
    run_ranks(2, leave_no_trace, make_role(MODEL, tp=2))


def norms(settings, model=MODEL, recompute="none", **layout):
    training = Training(optimizer=Optimizer(lr=1e-3), recompute=recompute)
    role = make_role(model, megatron=settings, training=training, **layout)
    return run_ranks(role.parallel.world, jobs.train, role, model, ROWS)[0].norms


@pytest.mark.parametrize("model", [MIXTURE, tiny_model("gpt2")], ids=["mixtral", "gpt2"])
def test_settings_that_leave_the_result(model):
    settings = {"bias_activation_fusion": True, "bias_dropout_fusion": True, "deterministic_mode": True}
    settings |= {"deallocate_pipeline_outputs": True}
    settings |= {"clone_scatter_output_in_embedding": False, "batch_p2p_sync": False}
    assert norms(settings, model, "full", tp=2, pp=2) == pytest.approx(norms({}, model), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_dropout": 0.2},
        {"attention_dropout": 0.2},
        {"moe_aux_loss_coeff": 1.0},
        {"moe_z_loss_coeff": 1.0},
        {"moe_expert_capacity_factor": 0.3, "moe_token_drop_policy": "position", "moe_router_dtype": "fp64"},
    ],
    ids=str,
)
def test_settings_that_change_the_result(settings):
    changed, plain = norms(settings, MIXTURE)[0], norms({}, MIXTURE)[0]
    assert changed != pytest.approx(plain, rel=1e-5)
    assert changed == pytest.approx(plain, rel=0.5)
