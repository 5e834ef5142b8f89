import json
import os
import shutil

import pytest

from tests.runtime.executor.test_episodes import GRPO
from tests.support.chat_task import ROLES as CHAT_ROLES
from tests.support.commands import distrl, set_flags
from tests.support.runs import SPECS
from tests.support.tiny_task import ROLES

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """import torch
print("loading")

def of_one_row(completion, answer):
    return 1 / (int(answer) - 173)


def late(log_probs):
    return -log_probs * torch.ones(len(log_probs) + 1)


def decayed(log_probs):
    return -log_probs * 0.99 ** torch.arange(len(log_probs))
"""
PIPELINE = """
pipeline {
  samples = rollout.generate(questions, n = 2)
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  LATER
  rollout.sync(actor)
}
"""


@pytest.fixture
def folder(task, tmp_path):
    """A cluster spec, beside its data and code. Its model has no weights to read."""
    shutil.copytree(task.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model/model.safetensors").unlink()
    (tmp_path / "code.py").write_text(CODE)
    rows = ({"prompt": f"{number}:", "answer": str(number)} for number in range(300))
    (tmp_path / "questions.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    write_spec(tmp_path)
    return tmp_path


def write_spec(folder, later=""):
    roles = ROLES.replace("steps = 3", "steps = 100").replace("device = cpu", "device = h100")
    (folder / "spec.dsl").write_text(roles + PIPELINE.replace("LATER", later))


def test_both_halves_pass_and_leave_nothing(folder):
    def files():
        return {it for it in folder.rglob("*") if "__pycache__" not in it.parts}

    before = files()
    done = distrl("rehearse", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    rewards = [{"reward": "judge", "data": "questions", "scored": 300, "rows": 300}]
    assert report["pipeline"] == {"ok": True, "resumed": True, "rewards": rewards}
    assert 0 < report["roles"]["actor"]["peak_bytes"] <= report["roles"]["actor"]["estimate_bytes"]
    for role, kind in [("actor", "train"), ("rollout", "decode")]:
        cost = report["roles"][role]["passes"][kind]
        assert cost.pop("syncs") == 0
        assert cost.keys() == {"flops", "bytes_moved", "launches", "roofline_seconds"}
        assert min(cost.values()) > 0
    assert files() == before


def test_a_reward_that_fails_on_one_row(folder):
    done = distrl("rehearse", "--only", "pipeline", "--set", "judge.function=code.py:of_one_row", cwd=folder)
    assert done.returncode == 1
    for part in ("questions.jsonl", "174", 'code.py", line 5', "ZeroDivisionError"):
        assert part in done.stderr


@pytest.mark.long
def test_a_bug_in_a_block_that_first_runs_at_step_50(folder):
    write_spec(folder, 'when step >= 50 { actor.train(samples, loss = custom_loss("code.py:late")) }')
    done = distrl("rehearse", "--only", "pipeline", cwd=folder)
    assert done.returncode == 1
    assert 'code.py", line 9' in done.stderr


@pytest.mark.long
def test_a_loss_that_mixes_devices_and_prints(folder):
    write_spec(folder, 'actor.train(samples, loss = custom_loss("code.py:decayed"))')
    done = distrl("rehearse", "--only", "devices", "--json", cwd=folder)
    error = json.loads(done.stdout)["devices"]["error"]
    assert (done.returncode, "cuda:0 and cpu" in error, 'code.py", line 13' in error) == (1, True, True)


@pytest.mark.long
def test_a_batch_that_does_not_fit(tmp_path):
    """It compiles, since its tensors alone would fit, but CUDA needs room too."""
    overrides = set_flags("student.model=qwen7b", "student.parallel.ep=1", "student.micro_batch=4", "main.nodes=1")
    arguments = "rehearse", SPECS / "moe_30b.dsl", "--only", "devices", "--json", *overrides
    estimate = json.loads(distrl(*arguments).stdout)["roles"]["student"]["estimate_bytes"]
    done = distrl(*arguments, "--set", f"main.memory={-(-estimate // 2**20)}MiB")
    assert done.returncode == 1
    assert "during `student.train`, and CUDA needs room too" in json.loads(done.stdout)["devices"]["error"]


def test_what_is_not_on_this_machine_is_named_with_the_way_on(monkeypatch):
    monkeypatch.setitem(os.environ, "HF_HUB_OFFLINE", "1")
    done = distrl("rehearse", SPECS / "ppo_async.dsl", "--only", "pipeline")
    assert done.returncode == 1
    assert "`--set train.path=FILE`" in done.stderr
    assert "`--set llama8b.tokenizer=FOLDER`" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "model", "data"),
    [
        ("grpo_7b", "qwen7b", {"train": "sums_train", "holdout": "sums_holdout"}),
        ("ppo_async", "llama8b", {"train": "sums_train"}),
        ("moe_30b", "qwen30b", {"chats": "sums_worked"}),
        ("edge_cloud", "qwen7b", {"records": "sums_worked"}),
    ],
)
def test_the_cluster_examples(spec, model, data):
    paths = (f"{name}.path={SPECS}/data/{file}.jsonl" for name, file in data.items())
    done = distrl("rehearse", SPECS / f"{spec}.dsl", *set_flags(f"{model}.tokenizer={SMOL}", *paths))
    assert done.returncode == 0, done.stderr
    assert "with a checkpoint and a resume" in done.stdout
    assert "roofline" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize("spec", ["workers", "gpt_scaling", "algorithms/dapo", "algorithms/dpo", "algorithms/custom"])
def test_other_kinds_of_pipeline(spec):
    done = distrl("rehearse", SPECS / f"{spec}.dsl")
    assert done.returncode == 0, done.stderr
    assert "every block ran twice" in done.stdout


@pytest.mark.long
def test_real_episodes_are_played_with_a_call_of_each_tool(chat_task, tmp_path):
    shutil.copytree(chat_task.parent, tmp_path, dirs_exist_ok=True)
    text = (CHAT_ROLES + GRPO).replace("device = cpu", "device = h100").replace(":chatty", ":as_in_trl")
    text = text.replace('class = "games.py:Game"', 'tools = ["games.py:rooms"], class = "games.py:Game"')
    # The tools' descriptions take a token for each byte.
    text = text.replace("max_tokens = 400", "max_tokens = 1500").replace('"thinking" }', '"thinking", context = 2048 }')
    (tmp_path / "spec.dsl").write_text(text.replace("sync(actor)", "sync(actor, lag = 2, stream = true)"))
    done = distrl("rehearse", "spec.dsl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "`rooms` raised KeyError" in done.stderr
    (tmp_path / "spec.dsl").write_text(text.replace(":Game", ":Down"))
    done = distrl("rehearse", "spec.dsl", cwd=tmp_path)
    assert (done.returncode, "`reset` raised ConnectionError" in done.stderr) == (1, True)
