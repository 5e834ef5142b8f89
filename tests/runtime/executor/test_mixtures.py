"""Whole runs on a hybrid mixture in its vision wrapper."""

import shutil
from statistics import fmean

import pytest
from safetensors.torch import load_file, save_file

from distrl.runtime.errors import InputError
from tests.runtime.data.models import model_with_tokenizer
from tests.runtime.engine.reference import save_model
from tests.runtime.engine.variants import VARIANTS
from tests.support.commands import distrl
from tests.support.runs import assert_same_results
from tests.support.tiny_task import GRPO, ROLES, SIZES

pytestmark = pytest.mark.slow
REPLAY = "actor.replay_routing=true"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder, (family, config) = tmp_path_factory.mktemp("hybrid"), VARIANTS["qwen3_5_moe"]
    save_model(folder, family, config=config, **SIZES, experts=16)
    model_with_tokenizer(folder, None)
    return folder


@pytest.mark.devices(2)
def test_the_layout_changes_neither_a_replay_nor_the_balance(run, task, hybrid):
    plain = run(task, f"tiny.source={hybrid}", REPLAY, "main.devices_per_node=2")
    assert all(1 < line["actor/expert_imbalance"] <= 8 and 0 <= line["actor/idle_experts"] < 1 for line in plain)
    assert all(line["actor/mismatch"] < 1e-5 for line in plain)
    layout = "actor.parallel.tp=2", "actor.parallel.ep=2", "rollout.parallel.ep=2", "main.devices_per_node=2"
    assert_same_results(run(task, f"tiny.source={hybrid}", REPLAY, *layout), plain, 1e-3)


@pytest.mark.long
def test_replay_brings_the_trainer_nearer_to_a_bf16_sampler(run, task, hybrid):
    text = f'{ROLES}{GRPO}model narrow {{ source = "{hybrid}", dtype = bf16 }}'
    sizes = f"tiny.source={hybrid}", "rollout.model=narrow", "rollout.max_new_tokens=24", "tiny_grpo.steps=2"
    plain, replayed = (
        fmean(it["actor/mismatch"] for it in run(task, *sizes, *more, text=text)) for more in ([], [REPLAY])
    )
    assert replayed < 0.6 * plain


@pytest.mark.long
def test_a_source_that_was_changed_under_its_untrained_tensors_is_refused(run, task, hybrid, tmp_path):
    source, out = shutil.copytree(hybrid, tmp_path / "source"), tmp_path / "run"
    run(task, f"tiny.source={source}", "tiny_grpo.steps=1", out=out)
    file = source / "model.safetensors"
    save_file({name: tensor + ("visual" in name) for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match="takes its untrained tensors from"):
        run(task, f"tiny.source={source}", out=out)
    result = distrl("export", out, "--out", tmp_path / "model")
    assert "put those back" in result.stderr
    assert not (tmp_path / "model").exists()
