from contextlib import closing
from pathlib import Path

import pytest

from distrl.compiler.plan.roles import RewardRole, Symbol
from distrl.runtime.errors import RewardError
from distrl.runtime.rewards.scorer import Scorer
from distrl.runtime.user_state import from_bytes, to_bytes
from tests.runtime.rewards.test_scorer import samples

pytestmark = pytest.mark.slow  # a process with state imports torch

FILE = str(Path(__file__).with_name("stateful.py"))


def scorer(name, **settings):
    return closing(Scorer("judge", RewardRole(function=Symbol(FILE, name), **settings)))


def rewards(judge, *completions, **options):
    return judge.score(samples(list(map(str, completions))), **options)["reward"].tolist()


def test_a_new_process_goes_on_from_the_saved_state():
    with scorer("Novelty", args={"scale": 10}) as judge:
        assert rewards(judge, "a", "b", "a") == [0, 1, 12]
        saved = to_bytes(judge.state_dict(), "judge")
        assert rewards(judge, "a", "a", lasting=False) == [23, 34]
        assert rewards(judge, "b", "a") == [13, 24]
    with scorer("later") as judge:
        judge.load_state_dict(from_bytes(saved))
        assert rewards(judge, "a", "b") == [203, 104]


@pytest.mark.parametrize(
    ("name", "fault", "settings"),
    [
        ("instance", "kill", {}),
        pytest.param("instance", "hang", {"retries": 1, "timeout": 2}, marks=pytest.mark.long),
        ("batched", "fail", {"retries": 1}),
    ],
)
def test_a_passing_fault_leaves_the_undisturbed_rewards(tmp_path, name, fault, settings):
    with scorer(name, **settings) as judge:
        assert rewards(judge, "a") == [0]
        assert rewards(judge, "a", tmp_path / fault, "a") == [101, 2, 203]
        assert rewards(judge, tmp_path / fault) == [104]


def test_a_call_that_falls_back_is_undone():
    with scorer("batched", fallback=-1) as judge:
        assert rewards(judge, "a", "raise", "a") == [0, -1, 101]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Novelty", {"workers": 2}, "Set `workers = 1`"),
        ("Unsavable", {}, r"(?s)`state_dict` returned what a checkpoint cannot hold.*state\['itself'\] is a Unsavable"),
        ("SavesOnly", {}, "has `state_dict` and no `load_state_dict`"),
    ],
)
def test_state_that_could_not_be_resumed_is_refused_at_the_start(name, settings, message):
    with pytest.raises(RewardError, match=message):
        scorer(name, **settings)
