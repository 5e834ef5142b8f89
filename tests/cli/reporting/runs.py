"""Small run folders, and the command."""

import base64
import json
import re
import zlib

from typer.testing import CliRunner

from distrl.cli.app import build_app
from distrl.compiler.driver import compile_spec
from distrl.compiler.plan.file import plan_to_json
from tests.support.runs import SPECS


def report(*arguments):
    return CliRunner().invoke(build_app(("report",)), ["report", *map(str, arguments)])


def plan_text(*overrides, change=("", "")):
    text = (SPECS / "sums.dsl").read_text().replace(*change)
    return plan_to_json(compile_spec(SPECS / "sums.dsl", overrides, text=text).plan)


def write_run(folder, metrics=({"step": 1, "loss": 1},), samples=(), plan=None):
    folder.mkdir(parents=True)
    for name, lines in (("metrics.jsonl", metrics), ("samples.jsonl", samples)):
        if lines:
            (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    if plan:
        (folder / "plan.json").write_text(plan)
    return folder


def score(step=1, row=0, sample=0, reward=0.0, **fields):
    place = {"step": step, "role": "judge", "data": "questions", "id": row, "origin": f"q.jsonl, row {row + 1}"}
    place |= {"sampler": "rollout.generate", "group": row, "sample": sample}
    text = {"prompt": f"question {row}", "completion": f"answer {step}.{sample}"}
    return place | text | {"reward": reward, "length": 5, "truncated": False, "advantage": None} | fields


def contents(page):
    """Each block of a report by its id, unpacked."""
    blocks = re.findall(r'<data id="([\w-]+)"><!--(.*?)-->', page.read_text())
    return {name: json.loads(zlib.decompress(base64.b64decode(text))) for name, text in blocks}
