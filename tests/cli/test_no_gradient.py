import io

from rich.console import Console

from distrl.cli.run_view import RunView
from tests.support.runs import SPECS, plan_of


def shown(*steps):
    view = RunView(plan_of(SPECS / "tiny_sft.dsl"))
    view.console = Console(file=io.StringIO(), width=200)
    view.started(1, len(steps))
    for number, metrics in enumerate(steps, 1):
        view.stepped({"step": number, "seconds": 1.0} | metrics)
    return view.console.file.getvalue().splitlines()


def test_each_such_step_is_marked_and_few_get_a_line_of_their_own():
    flat = {"student/grad_norm": 0.0, "student/no_signal": 1.0, "reported/grad_norm": 0.0}
    lines = shown({"student/grad_norm": 1e-12}, {"student/grad_norm": None}, *[flat] * 30)
    assert ["student: no gradient" in line for line in lines if line.startswith("step")] == [False] * 2 + [True] * 30
    assert [line for line in lines if not line.startswith("step")] == [
        "`student` had no gradient in step 3: every group's rewards were equal",
        "`student` had no gradient in step 12: every group's rewards were equal (10 such steps since this start)",
    ]


def test_rewards_are_not_blamed_where_some_group_had_a_signal():
    assert shown({"student/grad_norm": 0.0, "student/no_signal": 0.5})[1] == "`student` had no gradient in step 1"
