"""What the first release stored opens, resumes and exports."""

import json

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.compiler.plan.changes import changes_between
from distrl.compiler.plan.file import plan_from_json, plan_to_json, read_plan
from distrl.compiler.plan.plan import FORMAT_VERSION
from distrl.runtime.checkpoint.store import CheckpointStore
from distrl.runtime.errors import InputError
from tests.runtime.executor.test_resume import Notes, origins
from tests.stored import unpack
from tests.support.runs import lines_of, plan_of


@pytest.fixture
def stored(tmp_path):
    return unpack(tmp_path)


def test_plans_of_every_kind_are_read(stored):
    files = list(stored.rglob("plan.json")) + list(stored.glob("plans/*.json"))
    assert len(files) > 20
    for file in files:
        plan, old = read_plan(file), json.loads(file.read_text())
        assert (old["format_version"], plan.format_version) == (1, FORMAT_VERSION)
        assert [call.id for call in plan.calls] == [call["id"] for call in old["calls"]]
        assert plan_from_json(plan_to_json(plan)) == plan


@pytest.mark.parametrize("name", ["full", "split", "lora", "ppo"])
def test_an_unchanged_spec_shows_no_change_and_a_removed_key_does(stored, name):
    old, spec = read_plan(stored / name / "plan.json"), stored / f"{name}.dsl"
    assert changes_between(old, plan_of(spec)) == []
    unseeded = plan_of(spec, text=spec.read_text().replace(f"seed = {old.experiment.seed},", ""))
    assert changes_between(old, unseeded) == [f"experiment.seed: {old.experiment.seed} -> 0"]


def sweep(stored, *options):
    command = ["sweep", str(stored / "swept.dsl"), "--out", str(stored / "swept"), *options]
    return CliRunner().invoke(build_app(("sweep",)), command)


def test_a_sweep_keeps_its_measurements(stored):
    def measurements():
        return [line | {"digest": None} for line in lines_of(stored / "swept", "results.jsonl")]

    before = measurements()
    for _ in range(2):
        done = sweep(stored)
        assert (done.exit_code, "holds 2 results" in done.output) == (0, True), done.output
        assert measurements() == before


@pytest.mark.parametrize(
    ("old", "new"), [("layers = 3", "layers = 2"), ("seed = 7, ", ""), ("entropy())", "entropy(), epochs = 2)")]
)
def test_a_sweep_whose_spec_has_changed_is_refused(stored, old, new):
    spec = stored / "swept.dsl"
    spec.write_text(spec.read_text().replace(old, new))
    done = sweep(stored)
    assert (done.exit_code, "the spec has changed" in " ".join(done.output.split())) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", pytest.param("split", marks=pytest.mark.devices(2))])
def test_training_goes_on_to_the_numbers_of_that_release(run, stored, name):
    expected, notes = lines_of(stored / name), Notes()
    lines = run(stored / f"{name}.dsl", out=stored / name, observer=notes)
    assert notes.notes[0] == "resuming after step 2"
    for key in ("student/loss", "student/grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in expected], rel=1e-4)
    run(stored / f"{name}.dsl", "experiment.steps=5", out=stored / name)
    assert [path.name for path in CheckpointStore(stored / name).published()] == ["step-000004", "step-000005"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "spec"), [("lora", "lora.dsl"), ("ppo", "ppo.dsl"), ("ppo", "ppo/plan.json")])
def test_sampling_goes_on_at_the_same_rows(session, run, stored, name, spec):
    expected, notes = origins(stored / name), Notes()
    if spec.endswith(".dsl"):
        run(stored / spec, out=stored / name, observer=notes)
    else:
        session.run(read_plan(stored / spec), stored / name, notes)
    assert notes.notes[0] == "resuming after step 3"
    assert origins(stored / name) == expected


@pytest.mark.slow
def test_changed_data_is_refused(run, stored):
    data = stored / "questions.jsonl"
    data.write_text(data.read_text().replace("count 7", "count 9"))
    with pytest.raises(InputError, match="the rows of `questions` are not the same"):
        run(stored / "ppo.dsl", out=stored / "ppo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "role"), [("full", "student"), ("split", "student"), ("lora", "actor"), ("ppo", "critic")]
)
def test_a_checkpoint_exports(stored, name, role):
    done = CliRunner().invoke(
        build_app(("export",)), ["export", str(stored / name), "--role", role, "--out", str(stored / "out")]
    )
    assert done.exit_code == 0, done.output
    tensors = [it for file in (stored / "out").rglob("*.safetensors") for it in load_file(file).values()]
    assert tensors
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors)
