"""`--trace` and `--profile`."""

import gzip
import json
from collections import defaultdict

import pytest

from distrl.runtime.executor.folder import RunFolder
from distrl.runtime.executor.observer import Observer
from distrl.runtime.executor.stopping import StopRequest
from tests.support.runs import SPECS, assert_same_results, lines_of, plan_of

pytestmark = pytest.mark.slow


class Warnings(Observer):
    def __init__(self):
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


def traced(session, plan, out, **options):
    with RunFolder(out) as folder:
        session.run_in(plan, folder, observer := Warnings(), StopRequest(observer), 300, **options)
    return observer.warnings


def spans_by_call(out, step):
    """For each call, the names of the spans inside it on each rank."""
    events = [
        it for it in json.loads((out / "trace.json").read_text()) if it["ph"] == "X" and it["args"]["step"] == step
    ]
    found = defaultdict(list)
    for call in (it for it in events if "." in it["name"]):
        inside = [it for it in events if it["tid"] == call["tid"] and 0 <= it["ts"] - call["ts"] < call["dur"]]
        found[call["name"]].append([it["name"] for it in inside if "." not in it["name"] and it["dur"]])
    return found


@pytest.mark.parametrize("settings", [(), ("tiny.family=transformers",)], ids=["megatron", "transformers"])
def test_calls_show_their_parts_and_one_step_has_a_profile(session, task, tmp_path, settings):
    traced(session, plan_of(task, "tiny_grpo.steps=2", *settings), tmp_path, profiled_step=2)
    spans = spans_by_call(tmp_path, 1)
    assert spans["rollout.generate"] == [["prefill", "decode"]]
    assert spans["anchor.log_probs"] == [["forward"]]
    updates = [name for name in spans["actor.train"][0] if name != "reduce gradients"]
    assert updates[-8:] == ["forward", "backward", "gradient norm", "optimizer"] * 2
    (profile,) = tmp_path.glob("logs/profile-*/actor.train.rank0.*")
    assert {"backward", "aten::mm"} <= {
        it.get("name") for it in json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]
    }


@pytest.mark.long
@pytest.mark.devices(2)
def test_each_stage_of_a_pipeline_shows_its_own_order_and_the_numbers_stay(session, run, tmp_path):
    settings = ("main.devices_per_node=2", "student.parallel.pp=2", "noise.batch=2", "tiny_sft.steps=2")
    warnings = traced(session, plan_of(SPECS / "tiny_sft.dsl", *settings), tmp_path, profiled_step=3)
    first, last = ("".join(name[0] for name in names[:5]) for names in spans_by_call(tmp_path, 2)["student.train"])
    assert (first, last) == ("ffbbr", "fbfbr")
    assert warnings == ["step 3 is not profiled: this start runs steps 1 to 2"]
    assert_same_results(lines_of(tmp_path), run(SPECS / "tiny_sft.dsl", *settings), tolerance=0)
