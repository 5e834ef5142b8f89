"""Specs that the language allows, beside the nearest ones that it does not."""

import pytest

from tests.compiler.support import RL, codes, compiled, planned

pytestmark = pytest.mark.usefixtures("empty_hub")

SFT, EDGE = "tiny_sft.dsl", "edge_cloud.dsl"
POOL_NAMED_CLUSTER = ("pool main", "pool cluster"), ("pool = main", "pool = cluster"), "cluster.devices_per_node=2"
CASES = [
    ("", SFT, *POOL_NAMED_CLUSTER, "+cluster { devices_per_node = 2 }"),
    ("too-few-devices", SFT, *POOL_NAMED_CLUSTER, "+cluster { devices_per_node = 1 }"),
    ("", SFT, ("student", "health"), "+health { every = 2 }"),
    ("", SFT, ("noise", "rows"), ("cross_entropy()", "cross_entropy(), average = rows")),
    ("", SFT, "student.offload=none", "student.park=none"),
    ("", SFT, "+cluster { nodes = 2 }", "main.devices_per_node=4"),
    ("too-few-devices", SFT, "+cluster { nodes = 2 }", "main.nodes=3"),
    ("", SFT, "+cluster { cpus_per_node = 4 }", "main.nodes=2", "main.devices_per_node=4"),
    ("too-few-cpus", SFT, "+cluster { cpus_per_node = 2 }", "main.devices_per_node=4"),
    ("", EDGE, "+cluster { devices_per_node = [8, 1] }"),
    ("too-few-devices", EDGE, "+cluster { devices_per_node = 9 }"),
    ("", EDGE, "+cluster { devices_per_node = 9 }", "onsite.labels.site=cloud"),
    ("bad-dispatch", "workers.dsl", "source.method.make.dispatch=broadcast"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case[2:]))
def test_case(case):
    assert codes(*case[1:]) == case[0].split()


def test_a_library_s_unused_pool_takes_no_room(tmp_path):
    (tmp_path / "pools.dsl").write_text("pool large { devices_per_node = 8 }")
    assert codes(SFT, '+import "pools.dsl"', "+cluster { devices_per_node = 1 }", folder=tmp_path) == []


@pytest.mark.parametrize(
    ("expected", "python"),
    [
        ([], "def load():\n    global score\n    score = len\n"),
        ([], "score = None\ndef load():\n    global score\n    score = len\n"),
        (["missing-definition"], "def load():\n    score = len\n"),
        (["python-arguments"], "def score(completion, /): ...\n"),
    ],
)
def test_reward_functions(expected, python, tmp_path):
    (tmp_path / "rewards.py").write_text(python)
    assert codes(RL, ("first_number_matches", "score"), folder=tmp_path) == expected


def under(*headers):
    blocks = (f"{header} {{ student.train(noise, loss = cross_entropy()) }}" for header in headers)
    return "student.train(noise, loss = cross_entropy())", "\n".join(blocks)


def steps_that_draw(*changes):
    draw = planned(SFT, "tiny_sft.steps=12", *changes).calls[0]
    return [step for step in range(1, 13) if draw.runs_at(step)]


@pytest.mark.parametrize(
    "comparison",
    ["step - 1 > 2", "10 - step >= 2 * step", "step / 4 == 2", "-step < -7", "(step + 1) * 3 != 9", "2 > 1", "1 > 2"],
)
def test_when_compares_as_python_does(comparison):
    assert steps_that_draw(under(f"when {comparison}")) == [n for n in range(1, 13) if eval(comparison, {"step": n})]


def test_a_parameter_named_step_wins():
    assert steps_that_draw(under("when step > 10"), "+param step = 11") == list(range(1, 13))
    assert codes(SFT, under("when step > 10"), "+param step = 1") == ["never-runs"]


@pytest.mark.parametrize(
    "comparison", ["step * step > 4", "4 / step > 1", "step", "ramp(0, 1) > 0.5", "noise.length > 1"]
)
def test_when_refuses_what_is_no_line(comparison):
    assert codes(SFT, under(f"when {comparison}")) == ["bad-condition"]


def test_a_batch_is_drawn_only_in_steps_that_read_it():
    assert steps_that_draw(under("every 4", "every 5")) == [4, 5, 8, 10, 12]
    assert steps_that_draw(under("when step < 3", "when step > 11")) == [1, 2, 12]


def test_a_decimal_comma_in_a_list_is_named():
    (found,) = compiled(SFT, "student.optimizer.betas=[0,9, 0,95]", goal="lint").diagnostics
    assert "decimal comma" in found.notes[0]
