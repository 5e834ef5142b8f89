"""`stream = true` on real processes: no token is too old, and each prompt is trained once."""

import random
import subprocess
import time

import psutil
import pytest

from tests.support.chat_task import ROLES
from tests.support.commands import DISTRL, distrl, set_flags, survivors, wait_until
from tests.support.runs import lines_of

pytestmark = pytest.mark.slow
STREAM = """
param lag = 3
data held: prompts { path = "levels.jsonl", batch = 2, max_tokens = 160 }
pipeline {
  samples = rollout.generate(levels, n = 2, environment = game)
  gains = grpo(game.score(samples))
  actor.train(samples, loss = cispo(gains) + custom_loss("games.py:aged", advantages = gains))
  rollout.sync(actor, lag = lag, stream = true)
  every 4 { report(score = game.score(rollout.generate(held, environment = game))) }
}
"""
REFILL = """
role judge: reward { function = "games.py:odd_levels" }
pipeline {
  samples = rollout.generate(levels, n = 2)
  kept = informative(samples, judge.score(samples), refill = 2)
  actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept))))
  rollout.sync(actor, lag = 2, stream = true)
}
"""
COMMON = ("levels.shuffle=false", "game.args.pause=0.03", "play.steps=10")


def apart(replicas=1):
    return f"main.devices_per_node={1 + replicas}", "actor.pool=main[0:1]", f"rollout.pool=main[1:{1 + replicas}]"


def trained(folder):
    return [(it["step"], it["id"]) for it in lines_of(folder, "samples.jsonl") if it["data"] == "levels"]


def each_once(steps):
    return [(row // 3 + 1, row) for row in range(3 * steps) for _ in range(2)]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(apart(), marks=pytest.mark.devices(2)),
        pytest.param((), marks=pytest.mark.long),
        pytest.param((*apart(2), "rollout.parallel.tp=2"), marks=[pytest.mark.devices(3), pytest.mark.long]),
        pytest.param(
            (*apart(2), "game.concurrency=5", "play.checkpoint.every=2"),
            marks=[pytest.mark.devices(3), pytest.mark.long],
        ),
    ],
    ids=["apart", "on the same device", "tp", "dp"],
)
def test_no_token_is_older_than_the_lag_and_nothing_is_dropped(run, chat_task, tmp_path, layout):
    lines = run(chat_task, *COMMON, *layout, text=ROLES + STREAM, out=tmp_path)
    assert trained(tmp_path) == each_once(10)
    assert all(0 <= it["rollout/age"] <= it["rollout/oldest"] <= min(3, it["step"] - 1) for it in lines)
    assert max(it["rollout/oldest"] for it in lines) >= 2
    assert [it["actor/age"] for it in lines] == pytest.approx([it["rollout/age"] for it in lines], abs=1e-5)
    assert lines[0]["actor/mismatch"] < 1e-5 < 1e-3 < lines[-1]["actor/mismatch"]
    assert all(0 <= it["seconds/waiting"] <= it["seconds"] for it in lines)
    assert [it["step"] for it in lines if "score/turns" in it and "score/age" not in it] == [4, 8]


@pytest.mark.long
@pytest.mark.devices(2)
def test_a_refill_takes_the_next_batch_under_way_up_to_the_datas_end(run, chat_task, tmp_path):
    text = ROLES.replace("steps = 3", "passes = 0.25").rpartition("role game")[0] + REFILL
    lines = run(chat_task, "levels.shuffle=false", *apart(), text=text, out=tmp_path)
    assert [row for _, row in trained(tmp_path)] == [row for row in range(50) for _ in range(2)]
    assert sum(it["kept/refills"] for it in lines) > 3
    assert max(it["rollout/oldest"] for it in lines) <= 2


@pytest.mark.long
def test_ten_kills_at_random_moments_still_train_each_prompt_once(chat_task, tmp_path):
    (spec := chat_task.with_name("killed.dsl")).write_text(ROLES + STREAM)
    settings = *COMMON, *apart(), "play.steps=60", "play.checkpoint.every=2", "play.restarts=9"
    command, metrics, chance = (
        ["run", spec, *set_flags(*settings), "--out", tmp_path],
        tmp_path / "metrics.jsonl",
        random.Random(0),
    )

    def progressed():
        """Steps that no checkpoint holds are taken out of the file when a run starts again."""

        def text():
            return metrics.read_text() if metrics.exists() else ""

        before = set(text().splitlines())
        wait_until(lambda: process.poll() is not None or len(set(text().splitlines()) - before) >= 3)
        time.sleep(chance.random() / 2)

    for _ in range(5):  # each time first a worker, which the run outlives, and then the driver
        with subprocess.Popen([DISTRL, *map(str, command)], stdout=subprocess.DEVNULL) as process:
            progressed()
            family = psutil.Process(process.pid).children(recursive=True)
            chance.choice([it for it in family if it.name().startswith("ray::Host")]).kill()
            time.sleep(3)
            progressed()
            assert process.poll() is None
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        assert survivors(family, 30) == []
    done = distrl(*command)
    assert "resuming after step" in done.stdout, done.stderr
    assert trained(tmp_path) == each_once(60)
    assert all(0 <= it["rollout/age"] <= it["rollout/oldest"] <= 3 for it in lines_of(tmp_path))


@pytest.mark.long
@pytest.mark.devices(2)
def test_prompts_that_wait_for_the_policy_after_its_sync_hold_up_no_stream(run, chat_task):
    later = """
    made = custom_step("games.py:same", returns = prompts, prompts = held, likelihood = actor.log_probs(samples))
    report(other = game.score(second.generate(made, environment = game)))
    }
    role second: generator { model = tiny, pool = main[0:1], max_new_tokens = 16 }"""
    lines = run(chat_task, *apart(), text=ROLES + STREAM.partition("every 4")[0] + later)
    assert ["other" in it for it in lines] == [True] * 3
