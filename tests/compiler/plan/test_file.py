import json
from dataclasses import asdict, replace

import pytest

from distrl.compiler.layout.parts import with_parts
from distrl.compiler.plan.file import PlanFileError, plan_from_json, plan_to_json, read_plan
from distrl.compiler.plan.kernels import Kernels
from tests.compiler.support import SPECS, planned, source
from tests.stored import unpack

RUNNABLE = [path.name for path in sorted(SPECS.glob("*.dsl")) if "pipeline {" in source(path.name)]


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_plan_is_read_back_unchanged(name):
    plan = planned(name)
    assert plan_from_json(plan_to_json(plan)) == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan.update(format_version=99), "format version 99.*upgrade distrl"),
        (lambda plan: plan.pop("format_version"), "not a distrl plan"),
        (lambda plan: plan.pop("pools"), "`pools` is missing"),
        (lambda plan: plan["calls"][1].pop("rows"), "`calls.1.rows` is missing"),
        (lambda plan: plan["calls"][1].update(op="dance"), "`calls.1.op` has a wrong value"),
        (lambda plan: plan["roles"]["student"]["parallel"].update(tp="2"), "`roles.student.parallel.tp` has a wrong"),
        (lambda plan: plan["roles"]["student"]["parallel"].update(tp=2), "parts of role `student` do not match"),
        (lambda plan: plan["process_sets"]["student"]["devices"].clear(), "`student` does not fill its processes"),
        (lambda plan: plan["calls"].pop(0), "`student.train` needs the result"),
        (lambda plan: plan["models"].clear(), "unknown model `tiny`"),
    ],
)
def test_damage_is_named(damage, message):
    document = json.loads(plan_to_json(planned("tiny_sft.dsl")))
    damage(document)
    with pytest.raises(PlanFileError, match=message):
        plan_from_json(json.dumps(document))


def test_the_plans_of_the_first_release_get_the_parts_that_they_would_now(tmp_path):
    plans = [read_plan(file) for file in unpack(tmp_path).rglob("plan.json")]
    roles = [pair for plan in plans for pair in plan.model_roles.items()]
    assert any(role.edge for _, role in roles)
    assert [role for _, role in roles] == [with_parts(name, role) for name, role in roles]


@pytest.mark.parametrize("name", ["moe_30b.dsl", "edge_cloud.dsl"])
def test_so_do_those_with_pipeline_stages(name):
    plan = planned(name)
    assert any(role.parallel.pp > 1 for role in plan.model_roles.values())
    document = json.loads(plan_to_json(plan))
    for role in map(document["roles"].get, plan.model_roles):
        for part in role.pop("parts")[1:]:
            role["edge"]["groups"] = part["groups"]
    for name, model in plan.models.items():
        document["models"][name] = {"shape": asdict(model.shape), "source": model.source, "tokenizer": model.tokenizer}
    migrated = plan_from_json(json.dumps(document | {"format_version": 1}))
    assert migrated.models == plan.models
    assert migrated.parts == {name: replace(part, kernels=Kernels()) for name, part in plan.parts.items()}


def test_a_cut_or_missing_file_is_named(tmp_path):
    path = tmp_path / "plan.json"
    with pytest.raises(PlanFileError, match=r"cannot read .*No such file"):
        read_plan(path)
    path.write_text(plan_to_json(planned("tiny_sft.dsl"))[:500])
    with pytest.raises(PlanFileError, match=r"plan\.json is damaged: it is not JSON"):
        read_plan(path)
