import json
import os
import pickle
import resource

import pytest
import torch
import torch.distributed as dist

from distrl.compiler.plan.roles import Lora
from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.engine.megatron.holding import held_shards
from distrl.runtime.engine.megatron.moments import OptimizerState
from distrl.runtime.errors import InputError
from distrl.runtime.weights.checkpoint import verify_checkpoint
from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.storage import Reader
from tests.runtime.weights.support import (
    assert_close,
    assert_differ,
    build,
    load_snapshot,
    outcome,
    pretrained,
    reshaped,
    restore,
    run,
    save_weights,
    scores,
    snapshot,
    train,
    trainer_role,
)
from tests.support.engines import make_role, tiny_model

pytestmark = pytest.mark.slow

LORA = Lora(rank=2, alpha=4)


def save_and_go_on(role, model, folder, before=2, after=2):
    engine = build(role, model)
    train(engine, before)
    save_checkpoint(engine, folder, seed=0)
    saved = scores(engine)
    train(engine, after)
    return saved, scores(engine)


def resume(role, model, folder):
    engine = build(role, model)
    load_checkpoint(engine, folder)
    loaded = scores(engine)
    train(engine, 2)
    return loaded, scores(engine)


# Two steps follow the resume, so a step count that is lost, or shared between parameters, shows.
@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", {"dp": 2, "pp": 2, "distributed": True}, {"tp": 4}),
        ("qwen2", {"tp": 2}, {"dp": 3, "distributed": True}),
        ("gpt2", {"dp": 3, "distributed": True}, {"tp": 2, "dp": 2, "distributed": True}),
        ("qwen3_moe", {"dp": 4, "ep": 2, "distributed": True}, {"tp": 2, "expert_tp": 2, "offload": ("optimizer",)}),
        ("gpt2", {"tp": 2, "lora": LORA}, {"dp": 2, "pp": 2, "distributed": True, "lora": LORA}),
        ("qwen3", {"kind": "critic", "tp": 2, "dp": 2, "distributed": True}, {"kind": "critic", "pp": 2}),
    ],
)
def test_resuming_under_another_layout_equals_going_on(tmp_path, family, first, second):
    model = tiny_model(family, layers=2)
    saved, final = run(trainer_role(model, **first), save_and_go_on, model, tmp_path)[0]
    loaded, resumed = run(trainer_role(model, **second), resume, model, tmp_path)[0]
    assert_differ(saved, final)
    assert_close(loaded, saved)
    assert_close(resumed, final, 1e-4)


def exact_resume(role, model, folder, steps):
    engine, other = build(role, model), build(role, model, seed=5)
    if role.dtype == "fp16":
        scaler = engine.optimizer.chained_optimizers[0].grad_scaler
        with engine.active():
            scaler.load_state_dict(scaler.state_dict() | {"scale": torch.tensor([64.0])})
    train(engine, steps)
    save_checkpoint(engine, folder, seed=0)
    load_checkpoint(other, folder)
    for each in engine, other:
        train(each, 2)
    scalers = [each.optimizer.chained_optimizers[0].grad_scaler for each in (engine, other)]
    return scores(engine), scores(other), [scaler and scaler.state_dict() for scaler in scalers]


@pytest.mark.parametrize(("dtype", "distributed", "steps"), [("bf16", True, 2), ("fp16", False, 2), ("bf16", False, 0)])
def test_master_weights_and_the_loss_scale_survive_exactly(tmp_path, dtype, distributed, steps):
    model = tiny_model(layers=1)
    role = trainer_role(model, dp=2, dtype=dtype, distributed=distributed)
    went_on, resumed, scalers = run(role, exact_resume, model, tmp_path, steps)[0]
    assert torch.equal(went_on, resumed)
    assert scalers[0] == scalers[1]


def read_with_megatron(role, model, folder):
    from megatron.core import dist_checkpointing

    save_checkpoint(build(role, model), folder, seed=0)
    return dist_checkpointing.load_plain_tensors(str(folder))


def test_megatron_reads_the_format_and_finds_no_padding(tmp_path):
    model, theirs = pretrained(tmp_path / "source", "qwen2")
    stored = run(trainer_role(model, tp=4), read_with_megatron, model, tmp_path / "saved")[0]
    for name, expected in theirs.state_dict().items():
        assert torch.equal(stored.pop(name).cpu(), expected)
        for moment in ("exp_avg", "exp_avg_sq"):
            assert stored.pop(f"optimizer.{moment}.{name}").shape == expected.shape
    assert not stored


def save_held(role, model, folder):
    held = snapshot(older := build(role, model, seed=1))
    save_weights(live := build(role, model, seed=2), folder / "held", held)
    save_weights(live, folder / "live")
    return scores(older), scores(live)


def load_held(role, model, folder):
    engine = build(role, model)
    restore(engine, load_snapshot(engine, folder / "live"))
    held = load_snapshot(engine, folder / "held")
    live = scores(engine)
    restore(engine, held)
    return scores(engine), live


def test_weights_alone_and_a_snapshot_are_saved_and_resharded(tmp_path):
    model = tiny_model(layers=1)
    saved = run(make_role(model, "reference", tp=2), save_held, model, tmp_path)[0]
    assert_differ(*saved)
    assert_close(run(make_role(model, "reference", dp=2), load_held, model, tmp_path)[0], saved)
    assert "it has no optimizer" in run(trainer_role(model), outcome, resume, model, tmp_path / "live")[0]


def test_damage_is_named_on_every_rank(tmp_path):
    model = tiny_model(layers=1)
    role = trainer_role(model, dp=2)
    run(role, save_and_go_on, model, tmp_path, 1, 0)
    verify_checkpoint(tmp_path)
    for path in sorted(tmp_path.iterdir()):
        whole = path.read_bytes()
        middle = len(whole) // 2
        for damaged in whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], None:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(InputError, match=f"is damaged or incomplete: {path.name}"):
                verify_checkpoint(tmp_path)
        if path.name == "__1_0.distcp":
            assert all(path.name in message for message in run(role, outcome, resume, model, tmp_path))
        path.write_bytes(whole)

    assert (
        "`layers` is 1 there and 2 here"
        in run(trainer_role(model, dp=2, layers=(2,)), outcome, resume, reshaped(model, layers=2), tmp_path)[1]
    )
    assert "it has no `model.layers.0" in run(trainer_role(model, lora=LORA), outcome, resume, model, tmp_path)[0]
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="has format version 99"):
        verify_checkpoint(tmp_path)


def save_with_little_room(role, model, folder):
    engine = build(role, model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        save_checkpoint(engine, folder, seed=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_write_stops_every_rank_and_leaves_no_valid_checkpoint(tmp_path):
    model = tiny_model(layers=1)
    for message in run(trainer_role(model, tp=2), outcome, save_with_little_room, model, tmp_path):
        assert message.startswith(f"RunError: cannot write the checkpoint {tmp_path}")
        assert "File too large" in message
    with pytest.raises(InputError, match="incomplete"):
        verify_checkpoint(tmp_path)


def spoil_and_save(role, model, folder, rank, kind, value=float("nan")):
    """`kind` is the start of a stored name, and the empty one is a master weight's."""
    engine = build(role, model)
    if dist.get_rank() == rank:
        shards = OptimizerState(engine).views(held_shards(engine))
        tensor = next(tensor for slice_, tensor in shards if slice_.name.startswith(f"{kind}model.layers"))
        tensor[(-1,) * tensor.dim()] = value
    save_checkpoint(engine, folder, seed=0)


@pytest.mark.parametrize(("kind", "value"), [("", "nan"), ("", "-inf"), ("optimizer.exp_avg_sq.", "inf")])
def test_one_ranks_non_finite_value_stops_every_rank_before_anything_is_written(tmp_path, kind, value):
    model = tiny_model(layers=1)
    role = trainer_role(model, tp=2, dtype="bf16")
    for message in run(role, outcome, spoil_and_save, model, tmp_path / "actor", 1, kind, float(value)):
        assert message.startswith(f"NonFiniteError: `{kind}model.layers.0.")
        assert message.endswith("so `actor` was not saved")
    assert not list(tmp_path.iterdir())


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_opening_a_checkpoint_calls_nothing_that_its_pickles_name(tmp_path):
    model, saved, mark = tiny_model(layers=1), tmp_path / "saved", tmp_path / "mark"
    run(trainer_role(model), save_and_go_on, model, saved, 0, 0)
    wanted = [(TensorSlice.whole("model.norm.weight", (32,)), torch.empty(32))]
    Reader(saved).read_into(wanted)
    assert wanted[0][1].tolist() == [1] * 32

    torch.save(MakesFolder(mark), saved / "other.distcp")
    metadata = pickle.loads((saved / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path, place.offset, place.length = "other.distcp", 0, (saved / "other.distcp").stat().st_size
    (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match="holds more than tensors"):
        Reader(saved).read_into(wanted)

    metadata.planner_data = MakesFolder(mark)
    (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=r"it asks for `posix\.mkdir`"):
        Reader(saved)
    assert not mark.exists()
