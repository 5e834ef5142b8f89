"""Episodes in real child processes: their order, their crashes, and weights that come in their middle."""

import time
from contextlib import closing

import psutil
import pytest

from distrl.runtime.errors import InputError
from tests.runtime.episodes.scripted import rollouts_of, work_of
from tests.runtime.episodes.support import END, role_in
from tests.support.commands import survivors

pytestmark = pytest.mark.slow
CODE = """
import asyncio, ctypes, os, re, subprocess, time
opened = 0

class Game:
    def __init__(self, folder):
        self.folder = folder
    async def reset(self, name="", act="pass", pause=0.0):
        global opened
        opened += 1
        self.name, self.act, self.pause, self.beside, self.began = name, act, pause, opened, time.time()
    async def step(self, reply):
        await asyncio.sleep(self.pause)
        exec(self.act)
        return "On.", 1, False
    async def close(self):
        global opened
        opened -= 1
        open(f"{self.folder}/closed {self.name}", "w").close()
"""


@pytest.fixture
def start(stage, tmp_path):
    def start(code=CODE, **settings):
        role = role_in(tmp_path, code, cls="Game", **{"max_turns": 2, "args": {"folder": str(tmp_path)}} | settings)
        return closing(rollouts_of(role, stage.model, stage.spelt("Yes." + END)))

    return start


def played(rollouts, records):
    rollouts.start("batch", lambda: work_of(records))
    return rollouts.collect("batch")


@pytest.mark.long
def test_batches_run_across_weights_oldest_first_and_close_at_the_end(start, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    with start(concurrency=3) as rollouts:
        rollouts.start("slow", lambda: work_of([{"pause": 2}], priority=1))
        rollouts.start("quick", lambda: work_of([{}] * 4, priority=3))
        rollouts.start("urgent", lambda: work_of([{}], priority=2))
        rollouts.expect_weights(lambda: rollouts.generator.asked >= 11, lambda: rollouts.weights_changed(1))
        endless = {"name": "endless", "act": "subprocess.Popen(['sleep', '99'])", "pause": 0.1}
        rollouts.start("later", lambda: work_of([endless, {"name": "open", "pause": 50}], priority=4))
        (slow,), quick, (urgent,) = map(rollouts.collect, ["slow", "quick", "urgent"])
        assert (slow.versions[0], slow.versions[-1], {version for it in quick for version in it.versions}) == (
            0,
            1,
            {0},
        )
        attributes = [it.account["attributes"] for it in (urgent, *quick)]
        assert attributes[0]["began"] < attributes[3]["began"]
        assert max(it["beside"] for it in attributes) <= 3
        family = set(psutil.Process().children(recursive=True)) - before
        assert "sleep" in {it.name() for it in family}
        assert not (tmp_path / "closed open").exists()
    assert (tmp_path / "closed open").exists()
    assert survivors([it for it in family if it.is_running()]) == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("act", "what"),
    [
        ("ctypes.string_at(0)", "crashed its process (signal 11"),
        ("os._exit(3)", "ended its process (exit code 3)"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "held up its whole process"),
    ],
)
def test_a_crash_costs_only_its_own_episode_a_try(start, act, what):
    with start(fallback=-1.0, timeout=1) as rollouts:
        episodes = played(rollouts, [{"pause": 0.3}, {"act": act, "pause": 0.1}])
    assert [(it.account["fell_back"], it.account["retries"], sum(it.rewards)) for it in episodes] == [
        (False, 0, 2),
        (True, 0, 0),
    ]
    (fault,) = episodes[1].account["faults"]
    assert what in fault["what"]
    assert ("in step" in fault["detail"]) == ("exit" not in act)


@pytest.mark.long
def test_a_process_that_is_killed_from_outside_changes_nothing(start):
    with start() as rollouts:
        records, before = [{"pause": 0.4}] * 5, set(psutil.Process().children())
        whole = played(rollouts, records)
        rollouts.start("again", lambda: work_of(records))
        time.sleep(0.2)
        (child,) = (it for it in before if "episodes.child" in " ".join(it.cmdline()))
        child.kill()
        again = rollouts.collect("again")
    assert [(it.tokens, it.rewards, it.account["retries"]) for it in again] == [
        (it.tokens, it.rewards, 0) for it in whole
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import no_such_module", "failed while it was imported"),
        ("import os; os._exit(4)", r"imported, it ended its process"),
    ],
)
def test_a_file_that_cannot_be_imported_is_named_before_any_episode(start, code, message):
    with start(code) as rollouts, pytest.raises(InputError, match=f"environment `game`: .*{message}"):
        rollouts.wait_until_loaded()
