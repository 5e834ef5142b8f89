"""Stopping and resuming."""

import json
import re
import shutil
from collections import defaultdict

import pytest

from distrl.runtime.checkpoint.manifest import read_checkpoint
from distrl.runtime.checkpoint.resume import find_resumable
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.executor import saving
from distrl.runtime.executor.observer import Observer
from tests.runtime.executor.supervised import TINY_SFT
from tests.support.runs import assert_same_results, lines_of, plan_of
from tests.support.tiny_task import GRPO, ROLES, judged_by

pytestmark = pytest.mark.slow

SCHEDULED = ("tiny_sft.steps=4", "student.optimizer.schedule=cosine", "student.optimizer.warmup=1")
SAVED = (*SCHEDULED, "tiny_sft.checkpoint.every=1", "tiny_sft.checkpoint.keep=3")
REFILLING = """
pipeline {
  samples = rollout.generate(questions, n = 3)
  reward = judge.score(samples)
  kept = informative(samples, reward, refill = 2)
  actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept))))
  rollout.sync(actor)
}
"""


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@pytest.fixture(scope="package")
def whole(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run(TINY_SFT, *SAVED, out=folder)
    return folder


@pytest.fixture
def stopped(whole, tmp_path):
    """As a kill leaves it while step 3 is being saved."""
    folder = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "step-000004")
    (folder / "checkpoints" / "step-000003").rename(folder / "checkpoints" / ".partial-3")
    metrics = folder / "metrics.jsonl"
    metrics.write_text(metrics.read_text()[:-40])
    return folder


def test_only_the_newest_checkpoints_are_kept(whole):
    assert sorted(it.name for it in (whole / "checkpoints").iterdir()) == ["step-000002", "step-000003", "step-000004"]


def test_the_learning_rate_follows_its_schedule(whole):
    assert [line["student/lr"] for line in lines_of(whole)] == pytest.approx([1e-3, 1e-3, 7.5e-4, 2.5e-4])


@pytest.mark.devices(4)
@pytest.mark.parametrize(
    "layout", [("parallel.tp=2", "parallel.pp=2"), ("parallel.cp=2", "distributed_optimizer=true")]
)
def test_a_run_resumes_under_another_layout(run, whole, stopped, layout):
    observer = Notes()
    overrides = ["main.devices_per_node=4", *(f"student.{key}" for key in layout)]
    assert_same_results(run(TINY_SFT, *SAVED, *overrides, out=stopped, observer=observer), lines_of(whole))
    assert "resuming after step 2" in observer.notes[0]
    assert f"student.{layout[0].replace('=', ': 1 -> ')}" in observer.notes[0]
    assert json.loads((stopped / "logs" / "replaced-1-metrics.jsonl").read_text().splitlines()[0])["step"] == 3


def test_a_finished_run_is_left_alone(run, whole):
    before = lines_of(whole)
    assert run(TINY_SFT, *SAVED, out=whole) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("tiny.layers=2", "had layers = 4, and now has 2"),
        ("student.lora.rank=2", "had no LoRA"),
        ("student.optimizer.kind=muon", "has the moments of adamw"),
    ],
)
def test_a_change_that_makes_the_checkpoint_meaningless_is_refused(stopped, change, named):
    with pytest.raises(InputError, match=named):
        find_resumable(CheckpointStore(stopped), plan_of(TINY_SFT, *SAVED, change))


@pytest.mark.parametrize("damaged", ["state.json", "plan.json", "student/*.distcp"])
def test_a_damaged_checkpoint_is_named_with_the_one_before_it(whole, tmp_path, damaged):
    folder = shutil.copytree(whole, tmp_path / "run")
    file = next((folder / "checkpoints" / "step-000004").glob(damaged))
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match=r"(?s)damaged.*step-000004 away to resume from step-000003"):
        find_resumable(CheckpointStore(folder), plan_of(TINY_SFT, *SAVED))


def origins(folder):
    """The data's row numbers in each step."""
    steps = defaultdict(dict)
    for line in lines_of(folder, "samples.jsonl"):
        steps[line["step"]][int(line["origin"].rpartition(" ")[2])] = None
    return [list(rows) for rows in steps.values()]


def test_passes_take_every_row_as_often_across_a_resume(run, task, tmp_path):
    run(task, "tiny_grpo.passes=1", "questions.shuffle=false", out=tmp_path)
    run(task, "tiny_grpo.passes=2.5", "questions.shuffle=false", "questions.batch=5", out=tmp_path)
    assert origins(tmp_path) == [[1, 2, 3], [4, 5, 6], [7, 8], [1, 2, 3, 4, 5], [6, 7, 8, 1, 2], [3, 4]]


def test_refills_count_towards_passes(run, task, tmp_path):
    text = ROLES + REFILLING
    lines = run(
        task, "tiny_grpo.passes=2", "questions.batch=2", judged_by(task, "varies_for_odd"), text=text, out=tmp_path
    )
    assert sum(1 + line["kept/refills"] for line in lines) == 8 > len(lines)
    assert read_checkpoint(CheckpointStore(tmp_path).published()[-1]).data["questions"].position == 16


@pytest.mark.long
def test_changed_rows_on_a_pool_are_refused_until_allowed(run, task, tmp_path):
    spec, out = shutil.copytree(task.parent, tmp_path / "task") / task.name, tmp_path / "run"
    run(spec, "tiny_grpo.steps=1", "questions.stays_on=main", out=out)
    data = spec.with_name("questions.jsonl")
    data.write_text(data.read_text().replace('"answer": "4"', '"answer": "5"'))
    with pytest.raises(InputError, match="the rows of `questions` are not the same"):
        run(spec, "tiny_grpo.steps=2", "questions.stays_on=main", out=out)
    allowed = "experiment.checkpoint.allow_changed_data=true"
    assert len(run(spec, "tiny_grpo.steps=2", "questions.stays_on=main", allowed, out=out)) == 2


@pytest.mark.parametrize(
    ("settings", "saved", "kept"),
    [
        ((), [2, 4, 6, 7], [6, 7]),
        (("every=20min", "keep=all"), [3, 6, 7], [3, 6, 7]),
        (("every=5", "keep=all"), [2, 4, 5, 7], [5, 7]),
        (("every=3", "final=false", "keep=1"), [2, 3, 5, 6], [6]),
        (("final=false",), [], []),
    ],
)
def test_a_run_is_saved_by_the_clock(run, tmp_path, monkeypatch, settings, saved, kept):
    class Slow(Observer):
        """A step takes 7 minutes."""

        now, saved = 0, ()

        def stepped(self, metrics):
            self.now += 420

        def status(self, text):
            self.saved += tuple(map(int, re.findall(r"saving step (\d+)", text)))

    slow = Slow()
    monkeypatch.setattr(saving, "monotonic", lambda: slow.now)
    checkpoint = (f"experiment.checkpoint.{setting}" for setting in settings)
    run(TINY_SFT, "experiment.steps=7", "tiny.layers=1", "noise.batch=1", *checkpoint, out=tmp_path, observer=slow)
    assert list(slow.saved) == saved
    assert [read_checkpoint(path).step for path in CheckpointStore(tmp_path).published()] == kept


def test_a_lagged_run_resumes_exactly_from_a_save_by_the_clock(run, task, tmp_path):
    settings = ("tiny_grpo.steps=5", "tiny_grpo.checkpoint.every=1ms", "tiny_grpo.checkpoint.keep=all")
    text = ROLES + GRPO.replace("sync(actor)", "sync(actor, lag = 1)")
    whole = run(task, *settings, text=text, out=tmp_path)
    first, *later = CheckpointStore(tmp_path).published()
    assert read_checkpoint(first).step < 4
    for path in later:
        shutil.rmtree(path)
    assert_same_results(run(task, *settings, text=text, out=tmp_path), whole)


@pytest.mark.devices(1.5)  # a failure ends the warm processes
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp32", marks=pytest.mark.long)])
def test_an_update_that_overflows_leaves_the_good_checkpoint(run, tmp_path, dtype):
    settings = (f"tiny.dtype={dtype}", "tiny.layers=1", "tiny_sft.checkpoint.every=1", "tiny_sft.checkpoint.keep=1")
    run(TINY_SFT, *settings, "tiny_sft.steps=1", out=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.glob("checkpoints/**/*") if file.is_file()}
    overflowing = ("student.optimizer.lr=1e30", "student.optimizer.weight_decay=1e30")
    with pytest.raises(RunError, match=r"not finite|NaN or infinite"):
        run(TINY_SFT, *settings, "tiny_sft.steps=2", *overflowing, out=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.glob("checkpoints/**/*") if file.is_file()} == before
    assert find_resumable(CheckpointStore(tmp_path), plan_of(TINY_SFT, *settings)).step == 1
