"""What checkpoints keep, and what a resume accepts, without any worker."""

import json
import os
import shutil
import signal
import sys
from datetime import datetime
from itertools import count
from types import SimpleNamespace

import pytest

from distrl.compiler.plan.changes import changes_between
from distrl.runtime.checkpoint import resume
from distrl.runtime.checkpoint.fingerprints import fingerprints
from distrl.runtime.checkpoint.manifest import Checkpoint, read_checkpoint
from distrl.runtime.checkpoint.resume import changes_since, check_data, find_resumable, places_after, with_clock
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.errors import InputError
from distrl.runtime.roles.reports import DataReport
from tests.runtime.data.models import CHATML, marked, model_with_tokenizer, user
from tests.support.runs import SPECS, plan_of

TINY_SFT = SPECS / "tiny_sft.dsl"


def save(store, plan, step, role=None, **fields):
    path = store.begin(step)
    if role:
        (path / role).mkdir()
    return store.publish(Checkpoint(path=path, plan=plan, step=step, fingerprints=fingerprints(plan), **fields))


def reports_of(plan):
    sets = {name: Dataset(name, it, plan.models[it.model], plan.experiment.seed) for name, it in plan.data.items()}
    return {name: DataReport(rows=len(it), digest=it.digest(), notes=[]) for name, it in sets.items()}


@pytest.fixture
def spec(task, tmp_path):
    return shutil.copytree(task.parent, tmp_path / "task") / task.name


def test_a_kill_at_any_moment_of_publishing_leaves_whole_checkpoints(tmp_path):
    def die_at_a_system_call(_, event, function):
        if event == "c_call" and function.__module__ in ("posix", "io", "_io") and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    plan, newest = plan_of(TINY_SFT, "tiny_sft.checkpoint.keep=1"), set()
    for moment in range(0, 1000, 3):
        store, calls = CheckpointStore(tmp_path / str(moment)), count()
        save(store, plan, 1)
        if not (child := os.fork()):
            try:
                sys.setprofile(die_at_a_system_call)
                save(store, plan, 2)
            finally:
                os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
        newest.add([read_checkpoint(path).step for path in store.published()][-1])
    assert newest == {1, 2}


def test_a_changed_number_or_a_missing_role_is_damage(tmp_path):
    store, plan = CheckpointStore(tmp_path), plan_of(TINY_SFT)
    state = save(store, plan, 1) / "state.json"
    state.write_text(state.read_text().replace('"step": 1', '"step": 9'))
    with pytest.raises(InputError, match="has changed since it was written"):
        find_resumable(store, plan)
    shutil.rmtree(save(store, plan, 2, "student") / "student")
    with pytest.raises(InputError, match="`student` is missing"):
        find_resumable(store, plan)


def test_a_later_releases_checkpoint_is_not_called_damaged(tmp_path):
    store, plan = CheckpointStore(tmp_path), plan_of(TINY_SFT)
    (save(store, plan, 1) / "state.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*upgrade distrl$"):
        find_resumable(store, plan)


def test_only_what_distrl_wrote_is_removed(tmp_path):
    store, plan = CheckpointStore(tmp_path / "run"), plan_of(TINY_SFT, "tiny_sft.checkpoint.keep=1")
    elsewhere = save(CheckpointStore(tmp_path / "other"), plan, 2)
    theirs = [store.folder / "step-1" / "model.pt", store.folder / ".partial-results" / "a", store.folder / "best.pt"]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    store.path_of(2).symlink_to(elsewhere)
    theirs.append(save(store, plan, 3, "student") / "student" / "notes.txt")
    theirs[-1].write_text("mine")
    for step in (4, 5):
        save(store, plan, step)
    store.clear_partial()
    assert [file.read_text() for file in theirs] == ["mine"] * 4
    assert [path.name for path in store.published()] == ["step-1", "step-000002", "step-000003", "step-000005"]


def test_adapters_on_random_weights_refuse_another_seed(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, plan_of(TINY_SFT, "student.lora.rank=2"), 1)
    with pytest.raises(InputError, match="random weights of seed 7"):
        find_resumable(store, plan_of(TINY_SFT, "student.lora.rank=2", "tiny_sft.seed=8"))


def test_files_that_changed_in_place_are_listed_or_refused(spec, tmp_path):
    plans = [plan_of(spec), plan_of(spec, "actor.lora.rank=2")]
    stores = [CheckpointStore(tmp_path / name) for name in ("full", "lora")]
    for store, plan in zip(stores, plans, strict=True):
        save(store, plan, 1)
    assert changes_since(find_resumable(stores[0], plans[0]), plans[0]) == []
    for name in ("rewards.py", "model/model.safetensors"):
        file = spec.parent / name
        file.write_bytes(file.read_bytes()[:-1] + b" ")
    assert changes_since(find_resumable(stores[0], plans[0]), plans[0]) == ["rewards.py", "the weights of `tiny`"]
    with pytest.raises(InputError, match="adapters of `actor` fit other weights"):
        find_resumable(stores[1], plans[1])


def test_only_what_the_spec_sets_is_listed_as_changed():
    before = plan_of(TINY_SFT)
    after = plan_of(TINY_SFT, "main.devices_per_node=4", "student.parallel.pp=2", "tiny.context=32", "tiny_sft.seed=7")
    assert sorted(changes_between(before, after)) == [
        "main.devices_per_node: 1 -> 4",
        "student.parallel.pp: 1 -> 2",
        "tiny.context: 64 -> 32",
    ]


def test_a_setting_replaces_the_key_that_it_excludes(task):
    experiment = plan_of(task, "experiment.passes=2").experiment
    assert (experiment.steps, experiment.passes) == (None, 2)
    assert plan_of(TINY_SFT, "student.micro_tokens=64").roles["student"].micro_batch is None


def saved_with_data(spec, *settings):
    plan = plan_of(spec, *settings)
    return Checkpoint(path=spec.parent, plan=plan, step=1, data=places_after(None, plan, reports_of(plan)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["questions.shuffle=false"], "another order"),
        (["tiny_grpo.seed=4"], "another order"),
        (["questions.max_tokens=10", "questions.overlong=drop"], "had 8 rows, and now has 6"),
        (["questions.max_tokens=10", "questions.overlong=truncate_left"], "not the same .`max_tokens`"),
        (["questions.columns.prompt=answer"], "not the same .`columns`"),
    ],
)
def test_a_setting_that_changes_the_rows_is_refused(spec, settings, named):
    checkpoint, plan = saved_with_data(spec), plan_of(spec, *settings)
    with pytest.raises(InputError, match=named):
        check_data(checkpoint, plan, reports_of(plan))
    allowed = plan_of(spec, *settings, "tiny_grpo.checkpoint.allow_changed_data=true")
    assert len(check_data(checkpoint, allowed, reports_of(allowed))) == 1


def test_one_changed_letter_in_a_large_file_is_refused(spec):
    rows = [{"prompt": "1:", "answer": "1", "notes": "a" * 200_000} for _ in range(100)]
    data = spec.with_name("questions.jsonl")
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    checkpoint = saved_with_data(spec)
    with data.open("r+b") as file:
        file.seek(data.stat().st_size // 256 * 129 - 1000)
        file.write(b"b")
    with pytest.raises(InputError, match="not the same"):
        check_data(checkpoint, checkpoint.plan, reports_of(checkpoint.plan))


def test_a_template_that_writes_the_date_resumes_on_a_later_day(spec, tmp_path, monkeypatch):
    def started_on(day, checkpoint):
        monkeypatch.setattr(resume, "datetime", SimpleNamespace(now=lambda: datetime(2024, 5, day)))
        return with_clock(plan_of(spec), checkpoint)

    model_with_tokenizer(spec.with_name("model"), "{{ strftime_now('%d %b') }}" + CHATML)
    spec.with_name("questions.jsonl").write_text(f"{json.dumps({'prompt': [user('a')], 'answer': '1'})}\n" * 3)
    first, store = started_on(1, None), CheckpointStore(tmp_path / "run")
    checkpoint = read_checkpoint(save(store, first, 1, data=places_after(None, first, reports_of(first))))
    later = started_on(2, checkpoint)
    assert check_data(checkpoint, later, reports_of(later)) == []
    for plan, date in [(later, "01 May"), (started_on(2, None), "02 May")]:
        model = plan.models["tiny"]
        assert date in marked(Dataset("questions", plan.data["questions"], model, 0).batch(range(1)), model)[0]


def test_renamed_data_is_refused(spec):
    plan = plan_of(spec, text=spec.read_text().replace("questions:", "asked:").replace("(questions", "(asked"))
    with pytest.raises(InputError, match="trained on `questions`, and now on `asked`"):
        check_data(saved_with_data(spec), plan, reports_of(plan))


def test_the_same_rows_in_another_file_are_no_change(spec):
    checkpoint, data = saved_with_data(spec), spec.with_name("questions.jsonl")
    rows = [dict(reversed(json.loads(line).items())) for line in data.read_text().splitlines()]
    data.rename(spec.with_name("moved.jsonl")).write_text("".join(f"{json.dumps(row)}\r\n" for row in rows))
    settings = [f"questions.path={spec.with_name('moved.jsonl')}", "questions.batch=4", "questions.max_tokens=40"]
    plan = plan_of(spec, *settings, "tiny_grpo.steps=9")
    assert check_data(checkpoint, plan, reports_of(plan)) == []
    assert not any("path" in change for change in changes_since(checkpoint, plan))
