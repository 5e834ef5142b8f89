"""What each start leaves behind."""

import pytest

from distrl.cli.running import Runnable
from distrl.runtime.errors import InputError
from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.masked_copies import masked_line, masked_source, python_secrets
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from tests.support.runs import lines_of, plan_of

SPEC = """
import "../common.dsl"
experiment told { steps = 1 }
role tally: worker { class = "code/tally.py:Tally", pool = main, args { password = "made-up-in-spec" }
  method count { dispatch = rank_zero, returns = metrics } }
pipeline { report(seen = tally.count()) }
"""
TALLY = """
import told_neighbour

API_KEY: str = "made-up-in-code"

class Tally:
    def __init__(self, **_): ...
    def count(self): return {"rows": told_neighbour.ROWS}
    def state_dict(self): return {}
    def load_state_dict(self, state): ...
"""
DYING = """
import os, pathlib

class Tally:
    def __init__(self, **_): ...
    def count(self):
        if not (mark := pathlib.Path(__file__).with_name("died")).exists():
            mark.touch()
            os._exit(1)
        print("alive again")
        return {"rows": 1}
"""


@pytest.mark.slow
def test_each_start_keeps_its_files_and_what_changed_without_secrets(session, tmp_path):
    def start(*settings):
        runnable = Runnable(tmp_path / "mine/spec.dsl", settings)
        with RunFolder(out) as folder:
            session.run_in(runnable.plan, folder, Observer(), StopRequest(Observer()), 300, spec=runnable.spec_files())

    out, neighbour = tmp_path / "run", "mine/code/told_neighbour.py"
    files = {"mine/spec.dsl": SPEC, "common.dsl": "pool main { device = cpu }", "mine/code/tally.py": TALLY}
    files |= {neighbour: "ROWS = 1", "mine/code/unused.py": "", "run/history/start-1/plan.json": "mine"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    start()
    (tmp_path / neighbour).write_text("ROWS = 2")
    start("told.steps=2", "tally.args.api_key=made-up-in-set")

    first, second = lines_of(out, "history.jsonl")
    assert [(it["start"], it["after_step"]) for it in (first, second)] == [(1, 0), (2, 1)]
    assert (first["changes"], second["set"]) == ([], ["told.steps=2", "tally.args.api_key=**************"])
    assert {"experiment.steps: 1 -> 2", "told_neighbour.py"} < set(second["changes"])
    copies = [out / it["folder"] / "files" for it in (first, second)]
    assert [(it / neighbour).read_text() for it in copies] == ["ROWS = 1", "ROWS = 2"]
    assert not list(out.rglob("unused.py"))
    assert plan_of(out / first["spec"]).roles["tally"].worker_class.file == str(copies[0] / "mine/code/tally.py")
    assert not [file for file in out.rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    assert (out / "history/start-1/plan.json").read_text() == "mine"


def test_someones_history_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    (tmp_path / "history.jsonl").write_text('{"start": 1}\n')
    with pytest.raises(InputError, match=r"history\.jsonl"), RunFolder(tmp_path):
        pass


@pytest.mark.parametrize(
    "line",
    [
        'client = Client(api_key="made-up")',
        'os.environ["HF_TOKEN"] = "made-up"',
        'key = os.getenv("OPENAI_API_KEY", "made-up")',
        'def ask(text, password: str = "made-up"): ...',
        "URL = 'https://me:made-up@judge'  # don't",
        "# password=made-up",
    ],
)
def test_a_secret_in_python_is_masked(line):
    assert masked_source(line, set(python_secrets(line))) == line.replace("made-up", "*******")


def test_what_only_looks_like_a_secret_stays():
    code = 'api_key = os.environ["KEY"]\ntoken = vocabulary.first\nmicro_tokens = 131072\n'
    assert masked_source(code, {"131072", *python_secrets(code)}) == code
    assert masked_line("actor.micro_tokens: 131072 -> 262144", ()) == "actor.micro_tokens: 131072 -> 262144"


@pytest.mark.slow
@pytest.mark.long
def test_a_restart_gets_a_line_and_shares_its_starts_files(run, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    text = SPEC.replace('import "../common.dsl"', "pool main { device = cpu }").replace("code/tally.py", "dying.py")
    run(tmp_path / "spec.dsl", "told.restarts=1", text=text, out=tmp_path / "run")
    lines = lines_of(tmp_path / "run", "history.jsonl")
    assert [(it["folder"], it.get("restart")) for it in lines] == [("history/start-1", None), ("history/start-1", True)]
    assert (tmp_path / "run/logs/prints.log").read_text().endswith("[tally rank 0] alive again\n")
