"""The real SmolLM2-135M-Instruct learns."""

from statistics import fmean

import pytest

from tests.support.commands import distrl, set_flags
from tests.support.runs import SPECS, lines_of


def assert_learned_sums(folder):
    rewards = [line["reward/mean"] for line in lines_of(folder)]
    assert len(rewards) == 20
    assert rewards[0] < 0.5
    assert fmean(rewards[-5:]) >= 0.8


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    done = distrl("run", SPECS / "sums.dsl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_learned_sums(tmp_path / "runs/sums")


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        ["local.devices_per_node=2", "actor.parallel.dp=2"],
        ["local.devices_per_node=2", "actor.parallel.pp=2"],
        ["rollout.pool=apart"],
    ],
    ids=["dp", "pp", "apart"],
)
def test_the_demo_learns_under_other_layouts(tmp_path, overrides):
    spec = tmp_path / "spec.dsl"
    spec.write_text(f'import "{SPECS / "sums.dsl"}"\npool apart {{}}\n')
    done = distrl("run", spec, "--out", tmp_path / "run", *set_flags(*overrides, "sums.checkpoint.final=false"))
    assert done.returncode == 0, done.stderr
    assert_learned_sums(tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("example", ["ppo", "grpo_lag", "grpo_lora", "sft", "dpo"])
def test_an_example_improves_on_rows_that_it_did_not_train_on(tmp_path, example):
    spec = SPECS / "algorithms" / f"{example}.dsl"
    done = distrl("run", spec, "--out", tmp_path, *set_flags(f"{example}.checkpoint.final=false"))
    assert done.returncode == 0, done.stderr
    lines = lines_of(tmp_path)
    print(f"{example}: {lines[0]['before']:.2f} -> {lines[-1]['after']:.2f}")
    # The holdout has 80 samples, so a mean's standard error is at most 0.06.
    assert lines[-1]["after"] > lines[0]["before"] + 0.15


@pytest.mark.long
def test_a_model_outside_our_families_learns_on_the_transformers_engine(tmp_path):
    """The demo's rate is too high for it, and it starts out mostly right."""
    flags = set_flags("smol.source=ibm-granite/granite-4.0-350m", "lr=1e-6", "sums.checkpoint.final=false")
    done = distrl("run", SPECS / "sums.dsl", "--out", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    rewards = [line["reward/mean"] for line in lines_of(tmp_path)]
    assert rewards[0] < 0.9
    assert fmean(rewards[-10:]) > 0.98


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_the_agent_demo_learns_to_call_its_tool_for_unseen_names(tmp_path, seed):
    flags = set_flags(f"rooms.seed={seed}", "rooms.checkpoint.final=false")
    done = distrl("run", SPECS / "agents/rooms.dsl", "--out", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    first, second, *_, last = lines_of(tmp_path)
    print(f"seed {seed}: {first['before']:.2f} -> {second['warmed']:.2f} -> {last['after']:.2f}")
    assert (first["before"] < 0.2, last["after"] > 0.8) == (True, True)
