"""The language server in a real Neovim, set up as the manual says."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.manual.pages import DOCS, blocks_of
from tests.support.commands import BIN

pytestmark = pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim 0.11 or later")
SPEC = """\
experiment sums { steps = 20 }
model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }
pool   local {devices_per_node=1}
data questions: prompts { path = "sums.jsonl", batch = 4, max_tokens = 32 }
role actor: policy { model = smol, pool = local, optimizer { lr = 2e-5, warmpu = 2 } }
role rollout: generator { model = smol, pool = local, max_new_tokens = 8 }
role desk: environment { tools = ["mine.py:add"], max_turns = 2, max_tokens = 256 }
role judge: reward { function = "mine.py:correct" }
pipeline {
  samples = rollout.generate(questions, n = 8, environment = desk)
  actor.train(samples, loss = cispo(grpo(judge.score(samples)), where = not samples.truncated))
  rollout.sync(actor, lag = 2, stream = true)
}
"""
PYTHON = '''\
def add(a: int, b: int) -> int:
    """Adds."""


def correct(completion, answer): ...
'''
# At each `|`: a word of the hover, and one of the completions.
PLACES = {
    "|max_turns": ("sampled turns", "concurrency"),
    "|cispo": ("log-prob", "ramp"),
    "|stream =": ("lag", "stream"),
    "environment = |desk": ("environment", "desk"),
}


def test_neovim_gets_diagnostics_fixes_formatting_hovers_completions_and_definitions(tmp_path):
    [settings] = (block.text for block in blocks_of(DOCS / "editors.md") if block.language == "lua")
    for name, text in {"init.lua": settings, "spec.dsl": SPEC, "mine.py": PYTHON}.items():
        (tmp_path / name).write_text(text)
    asked = {"mistake": "|warmpu", "places": list(PLACES), "reference": "mine.py:|correct"}
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "ASKED": json.dumps(asked)}
    environment |= {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "STATE", "CACHE")}
    command = ["nvim", "--headless", "-u", "init.lua", "-l", Path(__file__).with_name("neovim.lua")]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["codes"] == ["unknown-key"]
    mended = SPEC.replace("warmpu", "warmup").replace("  local {devices_per_node=1}", "local { devices_per_node = 1 }")
    assert seen["text"] + "\n" == mended
    for place, (described, offered) in PLACES.items():
        assert described in seen["hovers"][place], place
        assert offered in seen["completions"][place], place
    assert seen["definition"].startswith("def correct(")
