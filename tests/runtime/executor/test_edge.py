"""Whole runs of roles with an edge, and of data that stays on a pool, on one machine."""

import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.runtime.errors import RunError
from tests.runtime.executor.supervised import TINY_SFT
from tests.support.runs import assert_same_results
from tests.support.tiny_task import GRPO, ROLES

pytestmark = pytest.mark.slow

WITH_SITE = TINY_SFT.read_text() + "pool site { device = cpu }\n"
SPLIT = ("student.edge.pool=site", "noise.stays_on=site")
GOSSIP = """
import asyncio

class Gossip:
    def count(self, rows):
        return {"rows": len(rows)}

    async def fail(self, rows):
        raise KeyError(f"first tokens {rows['tokens'].values[:4]}")

    def cancel(self, rows):
        raise asyncio.CancelledError(f"first tokens {rows['tokens'].values[:4]}")

    def tell(self, rows):
        return rows["tokens"].values.tolist()

    def show(self, rows):
        return rows
"""
CLINIC = """
experiment clinic { steps = 1, checkpoint { every = 1, keep = 1 } }
model tiny { source = "model" }
pool main { device = cpu }
pool site { device = cpu }
data records: examples { path = "records/all.jsonl", batch = 2, max_tokens = 16, stays_on = site }
role student: policy { model = tiny, pool = main, edge { pool = site }, optimizer { lr = 1e-3 } }
pipeline { student.train(records, loss = cross_entropy()) }
"""
WITH_GOSSIP = """
experiment rumours { steps = 1 }
pool site { device = cpu }
data noise: random { batch = 4, max_tokens = 8, stays_on = site }
role gossip: worker { class = "gossip.py:Gossip", pool = site, method NAME { dispatch = rank_zero, returns = metrics } }
pipeline { report(heard = gossip.NAME(noise)) }
"""


@pytest.mark.devices(2)
@pytest.mark.long
def test_a_run_may_gain_and_lose_its_edge_at_a_resume(run, tmp_path):
    expected, out = run(TINY_SFT, "tiny_sft.steps=4"), tmp_path / "run"
    for steps, settings in enumerate([(), SPLIT, SPLIT, ()], 1):
        lines = run(tmp_path / "spec.dsl", f"tiny_sft.steps={steps}", *settings, text=WITH_SITE, out=out)
    assert_same_results(lines, expected)


@pytest.mark.devices(2)
def test_the_edges_part_stays_beside_the_data_when_the_cloud_sees_the_runs_folder(run, task, tmp_path):
    def parts(folder):
        return sorted(f"{it.parent.name}/{it.name[:-9]}" for it in folder.glob("checkpoints/*/student.*-*"))

    def train(steps, out):
        return run(
            tmp_path / "spec.dsl", f"tiny.source={task.parent / 'model'}", f"clinic.steps={steps}", text=CLINIC, out=out
        )

    out, site = tmp_path / "run", tmp_path / "records" / "distrl-site"
    site.parent.mkdir()
    (site.parent / "all.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 2)
    train(3, out)
    assert parts(out) == ["step-000003/student.cloud"]
    assert parts(site) == ["step-000002/student.edge", "step-000003/student.edge"]
    # A copy that goes on by itself takes nothing from its original.
    copy = train(5, shutil.copytree(out, tmp_path / "copy"))
    assert_same_results(train(4, out), copy[:4])
    assert (
        CliRunner().invoke(build_app(("export",)), ["export", str(out), "--out", str(tmp_path / "model")]).exit_code
        == 0
    )


@pytest.mark.long
def test_uneven_replicas_and_several_updates_change_nothing(run, tmp_path):
    text = WITH_SITE.replace("cross_entropy()", "cross_entropy(), updates = 2, epochs = 2")
    text = text.replace("pipeline {", "pipeline {\n  report(before = student.log_probs(noise))")
    sizes = ("main.devices_per_node=3", "site.devices_per_node=2", "student.distributed_optimizer=true")
    assert_same_results(run(tmp_path / "spec.dsl", *SPLIT, *sizes, text=text), run(TINY_SFT, text=text))


@pytest.mark.long
def test_sampling_and_rewards_work_where_the_data_stays(run, task, tmp_path):
    lines = run(task, "questions.stays_on=main", text=ROLES + GRPO, out=tmp_path)
    elsewhere = run(task, text=ROLES + GRPO)
    withheld = {f"reward/{it}" for it in ("std", "min", "max")}
    assert_same_results(lines, [{key: it for key, it in line.items() if key not in withheld} for line in elsewhere])
    assert not any(file.read_text() for file in tmp_path.glob("samples.jsonl"))


def test_a_failed_reward_names_its_row_and_leaves_the_rest_on_site(run, task, tmp_path):
    (tmp_path / "loud.py").write_text("def score(prompt):\n    raise ValueError('confid' + 'ential')\n")
    with pytest.raises(RunError, match=r"row \d+") as raised:
        run(task, "questions.stays_on=main", f'judge.function="{tmp_path}/loud.py:score"', text=ROLES + GRPO)
    assert "confidential" not in str(raised.value)
    assert "confidential" in Path(re.search(r"it is in (\S+)", str(raised.value))[1]).read_text()


@pytest.mark.long
def test_a_worker_tells_the_driver_numbers_alone(run, tmp_path):
    def heard(method):
        return run(tmp_path / "gossip.dsl", text=WITH_GOSSIP.replace("NAME", method))

    (tmp_path / "gossip.py").write_text(GOSSIP)
    assert heard("count")[0]["heard/rows"] == 4
    failures = {"fail": "KeyError", "cancel": "CancelledError", "tell": "returned a list", "show": "returned a Batch"}
    for method, message in failures.items():
        with pytest.raises(RunError, match=message) as raised:
            heard(method)
        assert "first tokens" not in str(raised.value)
