"""A run whose folder is at a URL. tests/cli/test_s3.py has a real server and a real kill."""

import shutil
from contextlib import suppress
from unittest.mock import patch

import pytest

from distrl.compiler.plan.runs import checkpoints_of
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor import lease
from distrl.runtime.executor.bucket import BucketFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from distrl.runtime.remote_runs import RemoteRun
from tests.support.runs import lines_of, plan_of, results


@pytest.fixture
def on(tmp_path, monkeypatch):
    """The folder, as a machine of that name opens it."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)

    def on(machine, warnings=None):
        monkeypatch.setenv("DISTRL_CACHE", str(tmp_path / machine))
        return BucketFolder(f"file://{tmp_path}/bucket", ([] if warnings is None else warnings).append)

    return on


@pytest.mark.slow
def test_it_resumes_on_any_machine_and_loses_nothing_to_a_store_that_is_down(session, run, task, on, tmp_path):
    def train(machine, steps):
        with on(machine) as folder:
            plan = plan_of(task, f"tiny_grpo.steps={steps}", "tiny_grpo.checkpoint.every=1")
            return len(session.run_in(plan, folder, Observer(), StopRequest(Observer())).step_seconds)

    def failing(self, names):
        names = list(names)
        put(self, [name for name in names if not name.endswith("state.json")])
        if any(name.endswith("state.json") for name in names):
            raise RunError("the store is down")

    bucket, put = tmp_path / "bucket", RemoteRun.put
    assert train("a", 2) == 2
    with patch.object(RemoteRun, "put", failing), pytest.raises(RunError, match="The run is whole in"):
        train("b", 3)
    assert not (bucket / "checkpoints/step-000003/state.json").exists()
    assert train("b", 4) == 1
    assert train("a", 5) == 1
    assert [step for step, path in checkpoints_of(bucket).items() if any(it.is_file() for it in path.rglob("*"))] == [
        4,
        5,
    ]
    assert results(lines_of(bucket)) == results(run(task, "tiny_grpo.steps=5"))
    assert not list((tmp_path / "a").rglob("*.distcp"))


def test_a_second_run_is_kept_out_until_the_first_gives_no_sign(on):
    warnings = []
    with on("a") as first:
        with pytest.raises(InputError, match="another run is writing into"), on("b"):
            pass
        first._lease.stop()
        with on("b", warnings), pytest.raises(InputError, match="another run has taken over"):
            first._send()
    assert "has not left" in warnings[0]


def test_files_that_are_not_a_runs_are_never_replaced(on, tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"did not write file://.*/metrics.jsonl"), on("a"):
        pass
    assert [(it.name, it.read_text()) for it in (tmp_path / "bucket").iterdir()] == [("metrics.jsonl", "mine")]


def test_a_run_that_was_deleted_there_does_not_come_back_from_the_local_folder(on, tmp_path):
    with suppress(KeyboardInterrupt), on("a") as folder:
        (folder.path / "run.json").write_text('{"format_version": 1}')
        folder.append("metrics.jsonl", [{"step": 1}])
        raise KeyboardInterrupt
    shutil.rmtree(tmp_path / "bucket")
    with on("a") as folder:
        assert not (folder.path / "metrics.jsonl").exists()
