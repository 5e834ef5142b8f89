import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

from tests.support.commands import BIN, DISTRL, distrl, set_flags, survivors, wait_until
from tests.support.namespace import loopback_only
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.runs import SPECS, assert_same_results, lines_of

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_workers_example_reports_its_mean_and_a_timeline(tmp_path):
    done = distrl("run", SPECS / "workers.dsl", "--trace", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "shifted/mean 5.500" in done.stdout
    assert [line["shifted/mean"] for line in lines_of(tmp_path / "runs/workers")] == [5.5, 5.5]
    events = json.loads((tmp_path / "runs/workers/trace.json").read_text())
    assert sum(event["name"] == "shift.add_one" for event in events) == 4 * 2


@pytest.fixture(scope="module")
def interrupted(task, tmp_path_factory):
    """Ctrl-C as a terminal sends it: to the whole process group."""
    out = tmp_path_factory.mktemp("interrupted")
    command = [DISTRL, "run", task, "--out", out, *set_flags("tiny_grpo.steps=100000")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            metrics = out / "metrics.jsonl"
            wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 2))
            second = distrl("run", task, "--out", out)
            started = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    return out, subprocess.CompletedProcess(command, process.returncode, stdout, stderr), started, second


def test_ctrl_c_saves_and_leaves_no_process(interrupted):
    out, done, started, _ = interrupted
    last = lines_of(out)[-1]["step"]
    assert (done.returncode, done.stderr) == (130, "")
    assert f"stopped after step {last}" in done.stdout
    assert (out / "checkpoints" / f"step-{last:06d}" / "actor").is_dir()
    assert len(started) > 3
    assert survivors(started) == []


@contextmanager
def under_way(out, *settings):
    command = [DISTRL, "run", SPECS / "tiny_sft.dsl", "--out", out, *set_flags("tiny_sft.steps=100000", *settings)]
    # Under nohup the run would inherit an ignored SIGHUP, and rightly go on.
    hears = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=hears
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or (out / "metrics.jsonl").exists())
            yield process
        finally:
            process.kill()


@pytest.mark.long
def test_a_hang_up_saves_though_nothing_reads_the_output(tmp_path):
    with under_way(tmp_path) as process:
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 129
    assert (tmp_path / "checkpoints" / f"step-{lines_of(tmp_path)[-1]['step']:06d}").is_dir()


@pytest.mark.long
@pytest.mark.parametrize("victim", ["raylet", "gcs_server", "all"])
def test_the_end_of_the_embedded_ray_is_named(tmp_path, victim):
    with under_way(tmp_path, "tiny_sft.restarts=2") as process:
        driver = psutil.Process(process.pid)
        started = driver.children(recursive=True)
        for each in [driver, *started]:
            with suppress(psutil.NoSuchProcess):
                if victim in ("all", each.name()):
                    each.send_signal(signal.SIGTERM if victim == "all" else signal.SIGKILL)
        _, stderr = process.communicate(timeout=50)  # Ray itself gives up after 60 s
    code = 143 if victim == "all" else 1
    assert (process.returncode, stderr.count("Ray's own processes were ended")) == (code, 1), stderr
    assert survivors(started) == []


def test_a_second_run_cannot_write_into_the_same_folder(interrupted):
    second = interrupted[3]
    assert second.returncode == 1
    assert "another run is writing into" in second.stderr


def test_export_writes_a_model_with_its_tokenizer(interrupted, tmp_path):
    import transformers

    done = distrl("export", interrupted[0], "--role", "actor", "--out", tmp_path / "model")
    assert done.returncode == 0, done.stderr
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("7:", return_tensors="pt")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")(**tokens).logits.isfinite().all()


@pytest.mark.long
def test_the_torchrun_script_gives_the_numbers_of_ray(interrupted, task, tmp_path):
    layout = set_flags("main.devices_per_node=2", "actor.parallel.pp=2", "rollout.parallel.tp=2")
    assert distrl("compile", task, *layout, "--out", tmp_path / "it's here").returncode == 0
    (tmp_path / "ray.py").write_text("raise ImportError('this run must do without Ray')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    script = loopback_only([tmp_path / "it's here" / "torchrun.sh"])
    done = subprocess.run(script, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    (metrics,) = tmp_path.rglob("metrics.jsonl")
    assert_same_results(lines_of(metrics.parent), lines_of(interrupted[0])[:3])


@pytest.mark.long
def test_a_run_on_an_existing_cluster_ships_the_spec_s_python(tmp_path):
    hidden = tmp_path / "spec"
    hidden.mkdir()
    for name in ("workers.dsl", "workers.py"):
        (hidden / name).write_text((SPECS / name).read_text())
    with ray_cluster(RayNode("10.0.0.1", cpus=2), RayNode("10.0.0.2", cpus=2, hidden=(str(hidden),))) as cluster:
        nodes = set_flags("main.nodes=2", "main.devices_per_node=2")
        done = cluster.run([DISTRL, "run", hidden / "workers.dsl", *nodes, "--address", cluster.address], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert lines_of(tmp_path / "runs/workers")[-1]["shifted/mean"] == 5.5


@pytest.mark.long
def test_a_curriculum_resumes_after_a_kill_with_the_same_draws(task, tmp_path):
    settings = [f"smol.source={task.parent / 'model'}", "local.device=cpu", "recipe.steps=60", "recipe.log.samples=all"]
    settings += [f"judge.function={task.parent / 'rewards.py'}:letters", "recipe.checkpoint.every=7"]
    command = ["run", SPECS / "recipes/curriculum.dsl", *set_flags(*settings, "questions.max_tokens=48"), "--out"]
    assert distrl(*command, tmp_path / "whole").returncode == 0
    metrics = tmp_path / "killed/metrics.jsonl"
    with subprocess.Popen([DISTRL, *command, metrics.parent], stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 24))
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert survivors(started) == []
    assert len(lines_of(metrics.parent)) < 60
    assert "resuming after step" in distrl(*command, metrics.parent).stdout
    whole, killed = (
        [(it["id"], it["completion"]) for it in lines_of(tmp_path / run, "samples.jsonl")]
        for run in ("whole", "killed")
    )
    assert killed == whole
    assert_same_results(lines_of(metrics.parent), lines_of(tmp_path / "whole"))
