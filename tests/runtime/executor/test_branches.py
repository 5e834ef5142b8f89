"""A new run that goes on from a step of an old one."""

import os
import shutil
from pathlib import Path

import pytest

from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError
from distrl.runtime.executor.branching import Branch
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from tests.runtime.executor.test_edge import CLINIC
from tests.runtime.executor.test_states import CODE, SPEC
from tests.stored import unpack
from tests.support.runs import assert_same_results, lines_of, plan_of
from tests.support.tiny_task import GRPO, ROLES

pytestmark = pytest.mark.slow

LAGGED = ROLES + GRPO.replace("sync(actor)", "sync(actor, lag = 1)")
SAVED = ("experiment.steps=4", "experiment.checkpoint.every=2")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def start(plan, out, old, step):
    with RunFolder(out) as folder:
        return Branch(old, step).start(folder, plan, Observer())


@pytest.fixture
def branch(session):
    def branch(plan, out, old, step):
        with RunFolder(out) as folder:
            origin = Branch(old, step).start(folder, plan, Observer())
            session.run_in(plan, folder, Observer(), StopRequest(Observer()), time_limit=300, origin=origin)
        return lines_of(out)

    return branch


@pytest.fixture(scope="module")
def kept(run, task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (folder / "rewards.py").write_text(CODE)
    settings = (*SAVED, f"judge.function={folder}/rewards.py:Curriculum")
    run(task, *settings, text=LAGGED, out=folder / "run")
    return folder / "run", plan_of(task, *settings, text=LAGGED.replace("tiny_grpo", "renamed"))


def test_a_lagged_run_with_state_gives_the_old_numbers_and_outlives_the_old_run(kept, branch, tmp_path):
    old, plan, out = shutil.copytree(kept[0], tmp_path / "old"), kept[1], tmp_path / "new"
    (old / "checkpoints/step-000002/notes.txt").write_text("mine")
    before = contents(old)
    start(plan, out, old, 2)
    assert contents(old) == before
    assert [line["step"] for line in lines_of(out)] == [1, 2]
    assert not list(out.rglob("notes.txt"))
    shutil.rmtree(old)
    lines = branch(plan, out, old, 2)
    assert_same_results(lines, lines_of(kept[0]), tolerance=1e-6)
    assert lines_of(out, "samples.jsonl") == lines_of(kept[0], "samples.jsonl")
    (line,) = lines_of(out, "history.jsonl")
    origin = line["branched_from"]
    assert (origin["run"], origin["experiment"], origin["step"]) == (str(old), "tiny_grpo", 2)
    (first,) = lines_of(out / origin["history"], "history.jsonl")
    assert (out / origin["history"] / first["folder"] / "files/rewards.py").read_text() == CODE


def test_what_cannot_be_branched_is_refused(kept, task, tmp_path):
    old, plan = kept
    with pytest.raises(InputError, match=r"no checkpoint of step 3\. The steps that have one: 2, 4"):
        start(plan, tmp_path, old, 3)
    with pytest.raises(InputError, match="now has Lora"):
        start(plan_of(task, "actor.lora.rank=2", text=LAGGED), tmp_path, old, 2)
    with pytest.raises(InputError, match="a folder outside it"):
        Branch(old).require_apart(old / "logs/..")
    with pytest.raises(InputError, match="already holds a run"):
        start(plan, shutil.copytree(old, tmp_path / "other"), old, 2)
    (tmp_path / "origin.json").write_text("{}")
    with pytest.raises(InputError, match=r"did not write what is in .*origin\.json"):
        start(plan, tmp_path, old, 2)
    start(plan, tmp_path / "newest", old, None)
    with pytest.raises(InputError, match="already holds a branch from step 4"):
        start(plan, tmp_path / "newest", old, 2)


def test_a_damaged_checkpoint_and_one_that_the_old_run_removes_are_named(kept, tmp_path, monkeypatch):
    old, plan = shutil.copytree(kept[0], tmp_path / "old"), kept[1]
    next(old.glob("checkpoints/step-000004/actor/*.distcp")).write_bytes(b"")
    with pytest.raises(InputError, match="old/checkpoints/step-000004"):
        start(plan, tmp_path / "new", old, 4)
    monkeypatch.setattr(os, "link", lambda *_: (old / "checkpoints/step-000002").rename(old / "checkpoints/.gone"))
    with pytest.raises(InputError, match=r"removed while it was read\. The steps that have one: 4"):
        start(plan, tmp_path / "new", old, 2)
    assert not CheckpointStore(tmp_path / "new").published()


def test_a_copy_that_was_cut_short_is_made_again_even_across_disks(kept, session, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("another disk")

    old, plan = kept
    monkeypatch.setattr(os, "link", refuse)
    start(plan, tmp_path, old, 2)
    (tmp_path / "checkpoints/step-000002").rename(tmp_path / "checkpoints/.partial-2")  # a kill before the last act
    with pytest.raises(InputError, match=f"Add `--from {old} --at 2`"):
        session.run(plan, tmp_path)
    start(plan, tmp_path, old, 2)
    assert [it.name for it in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    assert lines_of(tmp_path) == lines_of(old)[:2]


def assert_stands_alone(run, branch, folder, text, *settings):
    """The branch stops after a step, and goes back to the checkpoint that it saved before that one."""
    spec, old, new, kept = folder / "spec.dsl", folder / "old", folder / "new", "experiment.checkpoint.keep=all"
    expected = run(spec, *settings, kept, "experiment.steps=3", text=text, out=old)
    before = contents(old) | contents(next(folder.rglob("distrl-site")))
    branch(plan_of(spec, *settings, kept, "experiment.steps=2", text=text), new, old, 1)
    assert {file: file.read_bytes() for file in before} == before
    for file in before:
        Path(file).unlink()
    shutil.rmtree(new / "checkpoints/step-000002")
    lines = branch(plan_of(spec, *settings, kept, "experiment.steps=3", text=text), new, old, 1)
    assert_same_results(lines, expected)


@pytest.mark.devices(2)
def test_state_on_a_site_is_saved_again_for_the_branch(run, branch, tmp_path):
    (tmp_path / "keeping.py").write_text(CODE)
    assert_stands_alone(run, branch, tmp_path, SPEC, "noise.stays_on=main")


@pytest.mark.long
@pytest.mark.devices(2)
def test_an_edges_parts_are_saved_again_for_the_branch(run, branch, task, tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "records/all.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 2)
    assert_stands_alone(run, branch, tmp_path, CLINIC, f"tiny.source={task.parent / 'model'}")


@pytest.mark.long
@pytest.mark.parametrize("name", ["full", pytest.param("split", marks=pytest.mark.devices(2))])
def test_a_run_of_the_first_release_can_be_branched(branch, tmp_path, name):
    stored = unpack(tmp_path)
    lines = branch(plan_of(stored / f"{name}.dsl"), tmp_path / "new", stored / name, 2)
    expected = [line["student/loss"] for line in lines_of(stored / name)]
    assert [line["student/loss"] for line in lines] == pytest.approx(expected, rel=1e-4)
