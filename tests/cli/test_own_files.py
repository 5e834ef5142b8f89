"""Commands replace what distrl wrote, and nothing else."""

import json
import stat
import tarfile

import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.runtime.files import write_atomically
from tests.support.runs import ROOT, SPECS

TINY, OTHER = SPECS / "tiny_sft.dsl", SPECS / "ppo_async.dsl"


def distrl(command, *arguments):
    return CliRunner().invoke(build_app((command,)), [command, *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("compiled_before", [False, True])
@pytest.mark.parametrize("name", ["plan.json", "slurm.sh", "megatron/student/config.json", ".distrl-files.json"])
def test_compile_writes_nothing_where_a_file_is_the_users(tmp_path, name, compiled_before):
    if compiled_before:
        assert distrl("compile", TINY, "--out", tmp_path).exit_code == 0
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    before = contents(tmp_path)
    result = distrl("compile", TINY, "--out", tmp_path, "--set", "experiment.steps=9")
    assert (result.exit_code, name in result.stderr, contents(tmp_path)) == (1, True, before)


def test_compile_keeps_an_edited_launch_and_what_a_link_points_to(tmp_path):
    assert distrl("compile", TINY, "--out", tmp_path).exit_code == 0
    with (tmp_path / "rayjob.yaml").open("a") as file:
        file.write("# my image\n")
    (tmp_path / "workers.mmd").rename(tmp_path / "kept.mmd")
    (tmp_path / "workers.mmd").symlink_to("kept.mmd")
    result = distrl("compile", TINY, "--out", tmp_path)
    assert (result.exit_code, "rayjob.yaml" in result.stderr, "workers.mmd" in result.stderr) == (1, True, True)


def test_compile_deletes_no_notes_that_are_named_like_a_launch(tmp_path):
    notes = [tmp_path / name for name in ("slurm.txt", "rayjob.txt", "torchrun.txt", ".slurm.sh.partial")]
    for note in notes:
        note.write_text("mine")
    for steps in (1, 2):
        assert distrl("compile", TINY, "--out", tmp_path, "--set", f"experiment.steps={steps}").exit_code == 0
    assert [note.read_text() for note in notes] == ["mine"] * 4


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg"])
def test_plot_replaces_its_own_picture_and_no_other(tmp_path, suffix):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 1, "kl": 2}) + "\n")
    ours, theirs = tmp_path / f"ours.{suffix}", tmp_path / f"theirs.{suffix}"
    assert distrl("plot", tmp_path, "--out", ours).exit_code == 0
    first = ours.read_bytes()
    assert distrl("plot", tmp_path, "--out", ours, "--metric", "kl").exit_code == 0
    assert ours.read_bytes() != first
    Figure().savefig(theirs)
    before = contents(tmp_path)
    result = distrl("plot", tmp_path, "--out", theirs)
    assert (result.exit_code, theirs.name in result.output, contents(tmp_path)) == (1, True, before)


@pytest.mark.parametrize("name", ["sweep.json", "sweep.png"])
def test_a_sweep_keeps_the_users_file(tmp_path, name):
    arguments = ("sweep", SPECS / "gpt_scaling.dsl", "--estimate", "--out", tmp_path)
    (tmp_path / "sweep.json").write_text('{"format_version": 1, "estimated": true}')
    (tmp_path / name).write_text('{"format_version": 1, "mine": true}')
    before = contents(tmp_path)
    result = distrl(*arguments)
    assert (result.exit_code, name in result.output, contents(tmp_path)) == (1, True, before)


def test_a_write_keeps_the_files_mode_and_a_failed_one_its_content(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (file := tmp_path / "private").touch(0o600)
    write_atomically(file, "first")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="private"):
        write_atomically(file, "second")
    assert (contents(tmp_path), stat.S_IMODE(file.stat().st_mode)) == ({file: b"first"}, 0o600)


def test_a_folder_that_an_earlier_release_compiled_into_is_compiled_into_again(tmp_path):
    """The archive is `distrl compile specs/tiny_sft.dsl --out`, from before such folders had a record."""
    with tarfile.open(ROOT / "tests/stored/launches-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    earlier = (tmp_path / "slurm.sh").read_text()
    (tmp_path / "slurm.sh").write_text("#!/usr/bin/env bash\n#SBATCH --nodes=1\n# Mine\n")
    assert distrl("compile", OTHER, "--out", tmp_path).exit_code == 1
    (tmp_path / "slurm.sh").write_text(earlier)
    assert distrl("compile", TINY, "--out", tmp_path, "--set", "student.optimizer.lr=0.5").exit_code == 0
    assert distrl("compile", OTHER, "--out", tmp_path).exit_code == 0
    assert not (tmp_path / "torchrun.sh").exists()
