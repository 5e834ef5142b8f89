"""Compiles the example specs, and runs emitted scripts against stand-ins that record their arguments."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from distrl.compiler.driver import compile_spec
from distrl.compiler.families.registry import config_for, read_config
from tests.support.commands import distrl, set_flags

SPECS = Path(__file__).parents[3] / "specs"
EXAMPLES = [path.stem for path in sorted(SPECS.glob("*.dsl")) if "pipeline {" in path.read_text()]
KEY = "sk-7fQ2mVx9LpR4tZb8NcW1yHd6"
KEYED = f'student.env.JUDGE_API_KEY="{KEY}"'
_RECORDER = """\
#!{python} -S
import json, os, sys
with open({log!r}, "a") as log:
    log.write(json.dumps({{"argv": [os.path.basename(sys.argv[0]), *sys.argv[1:]], "env": dict(os.environ)}}) + "\\n")
"""


def plan_of(spec, *overrides):
    compiled = compile_spec(SPECS / f"{spec}.dsl", overrides)
    assert compiled.plan, compiled.diagnostics
    return compiled.plan


def run_script(text, folder, *arguments, recorded=(), env=None):
    """The calls that the script makes to the `recorded` commands."""
    commands, log = folder / "bin", folder / "calls.jsonl"
    commands.mkdir(parents=True)
    scripts = {name: _RECORDER.format(python=sys.executable, log=str(log)) for name in recorded}
    for name, body in scripts.items():
        (commands / name).write_text(body)
        (commands / name).chmod(0o755)
    (folder / "script.sh").write_text(text)
    environment = os.environ | {"PATH": f"{commands}:{os.environ['PATH']}"} | (env or {})
    subprocess.run(["bash", folder / "script.sh", *arguments], cwd=folder, env=environment, check=True, timeout=60)
    return [json.loads(line) for line in log.read_text().splitlines()]


def compile_into(folder, spec, *overrides):
    done = distrl("compile", SPECS / f"{spec}.dsl", "--out", folder, *set_flags(*overrides))
    assert done.returncode == 0, done.stderr


def steps_done(run):
    return len((run / "metrics.jsonl").read_text().splitlines()) if (run / "metrics.jsonl").exists() else 0


def saved_step(run):
    return max((int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*")), default=0)


def assert_nowhere(secrets, processes, *folders):
    """Not on a command line, and in no file."""
    lines = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            lines.append(" ".join(process.cmdline()))
    assert [line for line in lines if any(secret in line for secret in secrets)] == []
    patterns = "\n".join(secrets)
    search = ["grep", "--recursive", "--devices=skip", "--files-with-matches", "--fixed-strings", "--file=-", *folders]
    assert subprocess.run(search, input=patterns, text=True, capture_output=True).stdout == ""


def configured(plan, name, **settings):
    """The plan as it would be, had the model's config.json been at hand with these settings."""
    model = plan.models[name]
    model = replace(model, architecture=read_config(config_for(model.shape) | settings), provisional=False)
    return replace(plan, models=plan.models | {name: model})
