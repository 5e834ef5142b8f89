"""A secret reaches the user's code, and nothing that a command prints or writes."""

import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from tests.support.commands import DISTRL, set_flags
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, lines_of

SPEC = """
experiment leaks { steps = 2, checkpoint { every = 1 } }
model tiny { family = llama, layers = 1, hidden = 32, ffn = 64, heads = 2, vocab = 257, context = 64 }
pool main { device = cpu }
data noise: random { batch = 2, max_tokens = 16 }
role student: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
role spy: worker {
  class = "spy.py:Spy", pool = main, method look { dispatch = rank_zero, returns = metrics }
  env { SERVICE_TOKEN = "made-up-in-env", NAMED = "${env:OUTSIDE}" }
  args { url = "https://me:made-up-in-url@judge" }
}
pipeline {
  student.train(noise, loss = cross_entropy())
  report(seen = spy.look())
}
"""
SPY = """
import os, psutil

class Spy:
    def __init__(self, url, api_key):
        self.values, self.calls = [url, api_key, os.environ["SERVICE_TOKEN"], os.environ["NAMED"]], 0

    def look(self):
        self.calls += 1
        print("values:", *self.values)
        if self.calls == 2:
            raise ValueError(f"refused {self.values}")
        commands = [" ".join(it.cmdline()) for it in psutil.Process().parents()]
        leaks = sum("made" + "-up" in it for it in commands)
        return {"values": sum("made" + "-up" in it for it in self.values), "commands": leaks}
"""
HUB_SPEC = """
experiment hub { steps = 1 }
pool main { nodes = 2, device = cpu }
role spy: worker {
  class = "spy.py:Spy", pool = main, method look { dispatch = broadcast }, env { API_KEY = "made-up" }
}
pipeline { spy.look() }
"""
HUB_SPY = """
import json, ray
from pathlib import Path
from distrl.runtime import Worker

class Spy(Worker):
    def look(self):
        from huggingface_hub import constants, get_token
        seen = [get_token(), constants.HF_HOME, constants.HF_HUB_OFFLINE, constants.ENDPOINT]
        shown = str(ray.get_runtime_context().runtime_env)
        Path({folder!r}, self.host + ".json").write_text(json.dumps([*seen, "made-up" in shown]))
"""


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_run_prints_and_stores_no_secret(tmp_path):
    (tmp_path / "spec.dsl").write_text(SPEC)
    (tmp_path / "spy.py").write_text(SPY)
    command = [DISTRL, "run", "--out", "out", "--trace", *set_flags("spy.args.api_key=made-up-in-set")]
    unset = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (unset.returncode, "OUTSIDE" in unset.stderr, (tmp_path / "out").exists()) == (1, True, False)
    environment = os.environ | {"OUTSIDE": "made-up-outside"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert "ValueError: refused ['https://me:***@judge', '***', '***', '***']" in ended.stderr, ended.stderr
    (line,) = lines_of(tmp_path / "out")
    assert (line["seen/values"], line["seen/commands"]) == (4, 0)
    assert files_with("values: https://me:***@judge", tmp_path / "out")
    assert files_with("${env:SERVICE_TOKEN}", tmp_path / "out" / "checkpoints")
    assert ("made-up" in ended.stdout + ended.stderr, files_with("made-up", tmp_path / "out")) == (False, [])


def test_a_sweep_over_keys_tells_them_apart_without_showing_them(tmp_path):
    sweep = 'sweep { vary student.env.API_KEY in ["made-up-one", "made-up-two"] }'
    (tmp_path / "spec.dsl").write_text(f"{(SPECS / 'tiny_sft.dsl').read_text()}\n{sweep}")
    arguments = ["sweep", str(tmp_path / "spec.dsl"), "--estimate", "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(build_app(("sweep",)), arguments)
    assert result.exit_code == 0, result.output
    assert len({line["settings"]["student.env.API_KEY"] for line in lines_of(tmp_path / "out", "results.jsonl")}) == 2
    assert ("made-up" in result.output, files_with("made-up", tmp_path / "out")) == (False, [])


@pytest.mark.long
def test_workers_of_a_running_cluster_get_the_drivers_login_and_hub_settings(tmp_path, monkeypatch):
    (tmp_path / "spec.dsl").write_text(HUB_SPEC)
    (tmp_path / "spy.py").write_text(HUB_SPY.format(folder=str(tmp_path)))
    (home := tmp_path / "hub").mkdir()
    (home / "token").write_text("made-up-login\n")
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with ray_cluster(RayNode("10.0.0.1"), RayNode("10.0.0.2", hidden=(str(home),))) as cluster:
        settings = [f"HF_HOME={home}", "HF_HUB_OFFLINE=1", "HF_ENDPOINT=http://127.0.0.1:9"]
        ended = cluster.run(["env", *settings, DISTRL, "run", "--address", cluster.address], cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    seen = json.loads((tmp_path / "10.0.0.2.json").read_text())
    assert seen == ["made-up-login", str(home), True, "http://127.0.0.1:9", False]
