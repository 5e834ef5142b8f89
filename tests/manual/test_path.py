"""The manual's path, followed word for word outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.constants import HF_HOME

from tests.manual.pages import DOCS, ROOT, blocks_of
from tests.manual.reader import Reader, shell
from tests.support.commands import BIN
from tests.support.machines import machines
from tests.support.runs import assert_same_results, lines_of
from tests.support.slurm import slurm_cluster
from tests.test_learning import assert_learned_sums

pytestmark = pytest.mark.long
WAYS = ["From a git URL", "From a clone", "From a wheel"]
FIRST_PROJECT = [block for block in blocks_of(DOCS / "tutorial.md") if block.heading == "Make a project"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Add"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return f"file://localhost{folder}"  # older pips insist on a host


@pytest.fixture(scope="module")
def cached_model():
    """For machines that cannot reach the hub."""
    snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return {"HF_HOME": HF_HOME, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def install(reader, way):
    reader.follow(
        block for block in blocks_of(DOCS / "install.md") if block.heading == way or block.heading not in WAYS
    )
    _, place = reader.type("python -c 'import distrl.cli; print(distrl.cli.__file__)'\n")
    assert Path(place.strip()).is_relative_to(reader.folder / "distrl-env")


def newcomer(folder, repository):
    """A shell that has this Python, and nothing of the checkout."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    others = [it for it in environment["PATH"].split(os.pathsep) if not Path(it, "distrl").exists()]
    path = os.pathsep.join([str(Path(sys.base_prefix, "bin")), *others])
    return Reader(folder, shell(environment | {"PATH": path, "REPO": repository}))


def on(machine, folder, variables):
    return Reader(folder, lambda command, **pipes: machine.start(*command, variables=variables, **pipes))


def assert_two_replicas_trained(run):
    assert [line["step"] for line in lines_of(run)] == [1, 2, 3]
    assert '"dp": 2' in (run / "plan.json").read_text()
    assert (run / "checkpoints/step-000003").is_dir()


@pytest.mark.parametrize("way", ["From a git URL", "From a wheel"], ids=["git", "wheel"])
def test_from_an_install_to_the_gpu_page(repository, tmp_path, way):
    with newcomer(tmp_path, repository) as reader:
        install(reader, way)
        for page in ("tutorial.md", "own-data.md", "one-gpu.md"):
            reader.follow(blocks_of(DOCS / page))
    shutil.rmtree(tmp_path / "distrl-env")
    runs = tmp_path / "first/runs"
    assert_learned_sums(runs / "starter")
    whole, split = (
        [{key: line[key] for key in ("step", "reward/mean", "actor/loss")} for line in lines_of(runs / name)]
        for name in ("starter", "split")
    )
    assert_same_results(split, whole[:3], tolerance=1e-3)
    capitals = lines_of(runs / "capitals")
    assert [line["step"] for line in capitals if "held_out" in line] == [0, 3, 6]
    assert fmean(line["reward/mean"] for line in capitals[-2:]) > capitals[1]["reward/mean"] + 0.2
    assert "judge/correct" in capitals[1]


def test_an_install_from_a_clone(repository, tmp_path):
    with newcomer(tmp_path, repository) as reader:
        install(reader, "From a clone")
        reader.follow(FIRST_PROJECT)
        assert reader.type("distrl inspect --gold\n")[0] == 0
    shutil.rmtree(tmp_path / "distrl-env")


def test_the_cluster_page_on_slurm(cached_model, tmp_path):
    with slurm_cluster() as slurm, on(slurm.nodes[0], tmp_path, cached_model) as reader:
        reader.follow([*FIRST_PROJECT, *blocks_of(DOCS / "cluster.md")])
    assert_two_replicas_trained(tmp_path / "first/launch/run")


def test_a_ray_cluster_started_by_hand(cached_model, tmp_path):
    start, join, run = (block for block in blocks_of(DOCS / "ray.md") if block.language == "sh")
    (tmp_path / "home").mkdir()
    with machines(tmp_path, "head", "other") as (head, other):
        variables = cached_model | {"HOME": tmp_path / "home", "HEAD": head.address}
        with on(head, tmp_path, variables) as first, on(other, tmp_path, variables) as second:
            first.follow([*FIRST_PROJECT, start])
            second.follow([join])
            first.follow([run])
    assert_two_replicas_trained(tmp_path / "first/runs/two-nodes")


def test_the_agent_page(tmp_path):
    with Reader(tmp_path, shell(os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})) as reader:
        reader.follow(blocks_of(DOCS / "first-agent.md"))
    last = lines_of(tmp_path / "runs/rooms")[-1]
    assert last["held_out"] > 0.5
    assert {"desk/tool_errors", "desk/truncated"} <= set(last)


def test_each_stage_improves_its_held_out_figure(tmp_path):
    shutil.copytree(ROOT / "specs/stages", tmp_path / "specs/stages", ignore=shutil.ignore_patterns("runs"))
    [commands] = (block for block in blocks_of(DOCS / "stages.md") if block.language == "sh")
    with Reader(tmp_path, shell(os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})) as reader:
        code, output = reader.type(commands.text)
    assert code == 0, output
    runs = (lines_of(tmp_path / "specs/stages/runs" / stage) for stage in ("sft", "dpo", "grpo"))
    sft, dpo, grpo = ([line for line in lines if "accuracy" in line] for lines in runs)
    assert all(stage[-1]["accuracy"] > stage[0]["accuracy"] for stage in (sft, dpo, grpo))
    assert all(stage[-1]["held_out"] < stage[0]["held_out"] for stage in (sft, dpo))
    assert (dpo[0]["accuracy"], grpo[0]["accuracy"]) == (sft[-1]["accuracy"], dpo[-1]["accuracy"])
    printed = float(re.search(r"^accuracy +([\d.]+)", output, re.M)[1])
    assert printed == pytest.approx(max(line["accuracy"] for line in grpo), abs=1e-3)
