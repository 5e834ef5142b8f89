"""Kills at seeded moments. The whole series: pytest -m long tests/runtime/health/test_kills.py -s"""

import random

import pytest

from tests.support.runs import lines_of, results
from tests.support.sabotage import Sabotaged, fault

pytestmark = pytest.mark.slow

PHASES = ("generate", "train", "receive", "save")
KILLS_IN_A_RUN = 5
SETTINGS = (f"tiny_grpo.steps={2 * KILLS_IN_A_RUN + 2}", f"tiny_grpo.restarts={KILLS_IN_A_RUN}")


@pytest.fixture(scope="module")
def undisturbed(task, tmp_path_factory):
    run = Sabotaged(task, tmp_path_factory.mktemp("undisturbed"))
    outcome = run.run(*SETTINGS)
    assert outcome.code == 0, outcome.text
    return run


def draw_kills(undisturbed, seed, targets):
    """Each comes after the checkpoint that follows the last, in a step with a save or in the one after it."""
    source, counted = random.Random(seed), lines_of(undisturbed.folder, "calls.jsonl")
    kills = []
    for number, (victim, phase) in enumerate(targets, 1):
        rank, step = source.randrange(2), 2 * number + (phase != "save" and source.randrange(2))
        calls = min(it["calls"] for it in counted if (it["phase"], it["rank"]) == (phase, rank))
        kills.append(fault(victim, phase, step, rank, source.randrange(calls)))
    return kills


def samples_of(run):
    """Each run reads its own copy of the data."""
    return [it | {"origin": it["origin"].removeprefix(str(run.folder))} for it in lines_of(run.out, "samples.jsonl")]


def survive(task, folder, undisturbed, kills):
    run, outcomes = Sabotaged(task, folder, kills), []
    for _ in range(1 + sum(kill["kind"] == "driver" for kill in kills)):
        outcomes.append(run.run(*SETTINGS))
    said = [entry for outcome in outcomes for entry in outcome.lines]
    assert [outcome.code for outcome in outcomes] == [-9] * (len(outcomes) - 1) + [0], [it.text for it in outcomes]
    assert [process for outcome in outcomes for process in outcome.left] == []
    assert len(run.struck) == len(kills)
    for kill in run.struck:
        delay = ""
        if kill["kind"] == "worker":
            role = "actor" if kill["phase"] in ("train", "save") else "rollout"
            report = f"warning: `{role}` rank {kill['rank']} on 127.0.0.1 (pid {kill['pid']}) died in `{kill['phase']}`"
            moments = [moment for moment, line in said if line.startswith(report)]
            assert len(moments) == 1, (report, "".join(line for _, line in said))
            moment = moments[0]
            assert moment - kill["time"] < 10
            delay = f", reported after {moment - kill['time']:.2f} s"
        print(f"killed the {kill['kind']} at call {kill['call']} of {kill['phase']} in step {kill['step']}{delay}")
    assert results(lines_of(run.out)) == results(lines_of(undisturbed.out))
    assert samples_of(run) == samples_of(undisturbed)
    assert run.checkpoints == undisturbed.checkpoints
    return "".join(line for _, line in said)


def test_a_run_outlives_its_driver_and_a_worker_that_dies_while_saving(task, tmp_path, undisturbed):
    kills = draw_kills(undisturbed, 0, [("driver", "receive"), ("worker", "save")])
    assert survive(task, tmp_path, undisturbed, kills).rpartition("restart 1 of")[2].count("after step 2") == 1


@pytest.mark.long
@pytest.mark.parametrize("part", range(4))
def test_twenty_kills(task, tmp_path, undisturbed, part):
    targets = [(victim, phase) for victim in ("worker", "worker", "worker", "driver", "driver") for phase in PHASES]
    random.Random(7).shuffle(targets)
    survive(task, tmp_path, undisturbed, draw_kills(undisturbed, 1 + part, targets[part::4]))
