"""Whole runs on Ray, with Megatron training and real vLLM sampling."""

import json
import os
import signal
import subprocess
from statistics import fmean

import psutil
import pytest
import torch
import transformers

from tests.runtime.data.models import model_with_tokenizer
from tests.runtime.executor.test_streams import COMMON, STREAM, apart, each_once, trained
from tests.runtime.generation.vllm.support import assert_greedy, gap, small_model
from tests.support.chat_task import ROLES, save_chat_model, write_chat_task
from tests.support.commands import DISTRL, distrl, set_flags, survivors, wait_until
from tests.support.runs import SPECS, assert_same_results, lines_of

pytestmark = pytest.mark.vllm

SPEC = """
param lag = 0
experiment trial { steps = 3, checkpoint { every = 1, keep = all } }
model small { source = "model", dtype = fp32 }
pool main { device = cpu }
data questions: prompts { path = "questions.jsonl", batch = 3, max_tokens = 96, shuffle = false }
role actor: policy { model = small, pool = main, optimizer { lr = 1e-2 } }
role rollout: generator { model = small, pool = main, max_new_tokens = 6, temperature = 0, engine = vllm }
role witness: worker { class = "witness.py:Witness", pool = main[0:1], method keep { dispatch = rank_zero } }
pipeline {
  samples = rollout.generate(questions)
  witness.keep(samples)
  actor.train(samples, loss = cross_entropy())
  rollout.sync(actor, lag = lag)
}
"""
WITNESS = """
import json


class Witness:
    def keep(self, samples):
        rows = zip(samples["tokens"], samples["sampled_log_probs"])
        rows = [(row[: -len(own)].tolist(), row[-len(own) :].tolist(), own.tolist()) for row, own in rows]
        with open(PATH, "a") as file:
            print(json.dumps(rows), file=file)
        return samples
"""


def write_spec(folder, family, text=SPEC):
    small_model(folder / "model", family)
    model_with_tokenizer(folder / "model", None)
    # Every step has the same prompts, and the last fills two of vLLM's blocks, so a stale prefix would show.
    prompts = ["1:", "count to two:", "the quick brown fox jumps over the lazy dog, and the dog lets it go on and on:"]
    (folder / "questions.jsonl").write_text("".join(json.dumps({"prompt": it}) + "\n" for it in prompts))
    (folder / "witness.py").write_text(WITNESS.replace("PATH", repr(str(folder / "seen.jsonl"))))
    (folder / "spec.dsl").write_text(text)


def run(folder, *overrides):
    done = distrl("run", folder / "spec.dsl", "--out", folder / "run", *set_flags(*overrides), timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return lines_of(folder, "seen.jsonl")


def policy_after(folder, step):
    place = folder / "model"
    if step:
        (checkpoint,) = (folder / "run/checkpoints").glob(f"*0{step}")
        done = distrl("export", checkpoint, "--out", place := folder / f"export{step}")
        assert done.returncode == 0, done.stderr
    return transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32).eval()


def assert_sampled_by(folder, seen, steps):
    """`steps` has, for each step's samples, the step after which the policy had the weights that drew them."""
    policies = {step: policy_after(folder, step) for step in set(steps)}
    gaps = [assert_greedy(policies[step], *row) for step, rows in zip(steps, seen, strict=True) for row in rows]
    if steps[-1]:
        assert max(gap(policies[steps[-1] - 1], *row) for row in seen[-1]) > 0.01, "training should move the outputs"
    print(f"gap {max(gaps):.1e}")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", "main.devices_per_node=4 actor.parallel.tp=2 actor.parallel.pp=2 rollout.parallel.tp=2"),
        ("qwen3_moe", "main.devices_per_node=2 actor.parallel.ep=2 rollout.parallel.tp=2"),
        ("mixtral", "main.devices_per_node=2 actor.parallel.pp=2 rollout.parallel.tp=2 rollout.parallel.ep=2"),
    ],
    ids=["from tp and pp", "cut experts", "whole experts"],
)
def test_greedy_samples_equal_transformers_before_and_after_a_sync(tmp_path, family, overrides):
    write_spec(tmp_path, family)
    assert_sampled_by(tmp_path, run(tmp_path, "trial.steps=2", *overrides.split()), [0, 1])
    assert max(line["actor/mismatch"] for line in lines_of(tmp_path / "run")) < 1e-4


def test_lagging_adapters_cross_layouts_and_a_resume(tmp_path):
    write_spec(tmp_path, "qwen2")
    common = ["lag=1", "actor.lora.rank=2", "main.devices_per_node=2"]
    run(tmp_path, *common, "trial.steps=2", "actor.parallel.pp=2", "rollout.parallel.tp=2")
    assert_sampled_by(tmp_path, run(tmp_path, *common, "trial.steps=4", "actor.parallel.tp=2"), [0, 0, 1, 2])


def test_a_teacher_without_a_policy_reads_its_source(tmp_path):
    write_spec(tmp_path, "qwen3", SPEC.replace("rollout.sync(actor, lag = lag)", ""))
    assert_sampled_by(tmp_path, run(tmp_path, "trial.steps=2"), [0, 0])


def vllm_processes(driver):
    def has_vllm(process):
        return any("/vllm/_C" in each.path for each in process.memory_maps())

    return [process for process in psutil.Process(driver.pid).children(recursive=True) if has_vllm(process)]


def test_the_demo_learns_through_a_dead_engine_and_a_killed_run(tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    flags = set_flags("rollout.engine=vllm", "sums.checkpoint.every=4", "sums.restarts=1")
    command = [DISTRL, "run", SPECS / "sums.dsl", "--out", out, *flags]

    def until(step):
        def reached():
            assert driver.poll() is None, log.read_text()
            return (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= step

        wait_until(reached, 1800)

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as driver:
        try:
            until(5)
            (engine,) = vllm_processes(driver)
            os.kill(engine.pid, signal.SIGKILL)
            until(10)
            first = lines_of(out)
        finally:
            children = psutil.Process(driver.pid).children(recursive=True) if driver.poll() is None else []
            driver.kill()
    assert not survivors(children, 60)
    report = " ".join(log.read_text().split())
    assert "`rollout` rank 0" in report
    assert f"pid {engine.pid}" in report

    done = distrl(*command[1:], timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "resuming after step 8" in done.stdout + done.stderr
    lines = lines_of(out)
    assert_same_results(lines[:10], first[:10])
    rewards = [line["reward/mean"] for line in lines]
    print(report[-1500:], rewards, max(line["actor/mismatch"] for line in lines), sep="\n")
    assert len(rewards) == 20
    assert rewards[0] < 0.5
    assert fmean(rewards[-5:]) >= 0.8
    assert max(line["actor/mismatch"] for line in lines) < 1e-3


@pytest.mark.parametrize("tp", [1, 2])
def test_episodes_stream_across_weights(tmp_path, tp):
    spec = write_chat_task(tmp_path)
    save_chat_model(tmp_path / "wide", "qwen2_5", hidden=128, heads=4, kv_heads=2, head_size=32)
    spec.write_text(ROLES + STREAM)
    settings = [*COMMON, *apart(tp), f"tiny.source={tmp_path / 'wide'}", "tiny.dtype=fp32"]
    done = distrl(
        "run",
        spec,
        "--out",
        tmp_path / "run",
        *set_flags(*settings, "rollout.engine=vllm", f"rollout.parallel.tp={tp}"),
    )
    assert done.returncode == 0, done.stderr
    lines = lines_of(tmp_path / "run")
    assert trained(tmp_path / "run") == each_once(10)
    assert all(it["rollout/oldest"] <= 3 for it in lines)
    assert lines[0]["game/turns"] > 1
    assert lines[0]["actor/mismatch"] < 1e-4 < 1e-3 < lines[-1]["actor/mismatch"]
