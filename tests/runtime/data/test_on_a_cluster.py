import json
import shutil

import pytest

from distrl.compiler.driver import compile_spec
from distrl.runtime.data.dataset import Dataset
from tests.support.commands import DISTRL, set_flags
from tests.support.ray_cluster import RayNode, ray_cluster

pytestmark = pytest.mark.long

SPEC = """
experiment wide { steps = 1 }
model tiny { source = "model" }
pool main { device = cpu }
data texts: examples { path = "rows", batch = 2, max_tokens = 64, overlong = truncate_right }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-3 } }
pipeline { actor.train(texts, loss = cross_entropy()) }
"""


def test_ray_data_tokenizes_on_a_node_that_sees_neither_the_files_nor_the_cache(task, tmp_path, monkeypatch):
    shutil.copytree(task.parent / "model", tmp_path / "model")
    (tmp_path / "rows").mkdir()
    for file in "ab":
        lines = (json.dumps({"text": f"{file}{row} " + "word " * 2000}) + "\n" for row in range(900))
        (tmp_path / f"rows/{file}.jsonl").write_text("".join(lines))
    (tmp_path / "spec.dsl").write_text(SPEC.replace("device = cpu", 'device = cpu, labels { at = "head" }'))
    # The pool takes the head's one core, so only the other node has any to tokenize with.
    nodes = RayNode("10.0.0.1", cpus=1, labels={"at": "head"}), RayNode("10.0.0.2", cpus=2, hidden=(tmp_path,))
    with ray_cluster(*nodes) as cluster:
        command = ["env", f"DISTRL_CACHE={tmp_path}/cache", DISTRL, "run", "--address", cluster.address]
        done = cluster.run(command, timeout=600, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "on the cluster's nodes" in done.stdout
        with (tmp_path / "rows/b.jsonl").open("a") as file:
            file.write(('{"text": "' + "word " * 2000 + '"}\n') * 900 + "{oops}\n")
        failed = cluster.run([*command, "--out", "other", *set_flags("texts.path=rows/b*")], timeout=600, cwd=tmp_path)
        assert (failed.returncode, "b.jsonl, line 1801, column 2: invalid JSON" in failed.stderr) == (1, True)
    (tmp_path / "rows/b.jsonl").write_text("".join((tmp_path / "rows/b.jsonl").read_text().splitlines(True)[:900]))
    plan = compile_spec(tmp_path / "spec.dsl").plan
    saved = json.loads((tmp_path / "runs/wide/checkpoints/step-000001/state.json").read_text())["data"]["texts"]
    assert saved["digest"] == Dataset("texts", plan.data["texts"], plan.models["tiny"], 0).digest()
