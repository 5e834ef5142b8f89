"""Whole runs on the transformers engine, beside the Megatron engine's."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.runtime.data.models import model_with_tokenizer
from tests.runtime.engine.transformers import models
from tests.support.commands import distrl, set_flags
from tests.support.runs import assert_same_results, lines_of
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow

PPO = """
model classifier { source = "classifier" }
role critic: critic { model = classifier, pool = main, optimizer { lr = 1e-3, eps = 1e-4, weight_decay = 0.1 } }
role anchor: reference { model = tiny, pool = main }
role taste: reward { model = classifier, pool = main }
pipeline {
  samples = rollout.generate(questions, n = 2)
  base = anchor.log_probs(samples)
  shaped = judge.score(samples) + taste.score(samples) - 0.05 * (actor.log_probs(samples) - base)
  advantages = gae(shaped, critic.values(samples), gamma = 0.99, lam = 0.9)
  critic.train(samples, loss = value_loss(advantages, clip = 0.1), updates = 2)
  actor.train(samples, loss = ppo_clip(advantages) + 0.1 * kl(base) - 0.01 * entropy(), updates = 2)
  rollout.sync(actor, lag = lag)
}
"""
TEXT = "param lag = 0\n" + ROLES + PPO
SMOOTH = ("actor.optimizer.eps=1e-4", "actor.optimizer.weight_decay=0.1")
FORCED = (*SMOOTH, "tiny.family=transformers", "classifier.family=transformers")
SHARDED = ("actor.distributed_optimizer=true", "critic.distributed_optimizer=true")


def test_ppo_gives_the_megatron_engines_metrics(run, task):
    assert_same_results(run(task, *FORCED, text=TEXT), run(task, *SMOOTH, text=TEXT), tolerance=1e-3)


@pytest.mark.devices(2)
@pytest.mark.long
def test_a_lagging_generator_apart_and_a_resume_under_another_dp(run, task, tmp_path):
    expected = run(task, *SMOOTH, "lag=1", "main.devices_per_node=2", text=TEXT)
    common = (*FORCED, *SHARDED, "lag=1", "main.devices_per_node=2")
    run(task, *common, "tiny_grpo.steps=2", text=TEXT, out=tmp_path)
    apart = [f"{role}.pool=main[0:1]" for role in ("actor", "critic", "anchor", "taste")] + ["rollout.pool=main[1:2]"]
    assert_same_results(run(task, *common, *apart, text=TEXT, out=tmp_path), expected, tolerance=1e-3)


def test_its_workers_do_without_megatron():
    modules = ", ".join(
        f"distrl.runtime.roles.{name}" for name in ("trainer", "reward_model", "transformers_generator")
    )
    code = f"import sys, {modules}; print([name for name in sys.modules if name.split('.')[0] == 'megatron'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.long
def test_the_commands_on_a_hybrid_with_lora_and_a_sharded_policy_apart(task, tmp_path):
    models.save_model(tmp_path / "model", "lfm2", vocab_size=261, max_position_embeddings=128)
    model_with_tokenizer(tmp_path / "model", None)
    places = ["main.devices_per_node=3", "actor.pool=main[0:2]", "anchor.pool=main[0:2]", "rollout.pool=main[2:3]"]
    flags = set_flags(f"tiny.source={tmp_path / 'model'}", "actor.lora.rank=2", SHARDED[0], *places)
    done = distrl("run", task, "--out", tmp_path / "run", *flags)
    assert done.returncode == 0, done.stderr
    assert "its rows are padded" in " ".join((done.stdout + done.stderr).split())
    assert max(line["actor/mismatch"] for line in lines_of(tmp_path / "run")) < 1e-4
    for name, options in {"merged": [], "adapter": ["--adapter"]}.items():
        assert distrl("export", tmp_path / "run", "--out", tmp_path / name, *options).returncode == 0
    tokens = torch.arange(20)[None]
    base, merged, adapted = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(tokens).logits
        for name in ("model", "merged", "adapter")
    )
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert (merged - base).abs().max() > 1e-3
    done = distrl("rehearse", task, *flags, *set_flags("main.device=h100"))
    assert done.returncode == 0, done.stderr
    assert "a Llama stood in" in done.stdout
    assert "actor runs on transformers, which is not simulated" in done.stdout
