from itertools import combinations
from math import comb
from statistics import fmean

import pytest
import torch

from distrl.compiler.plan.calls import GroupScore
from distrl.compiler.plan.roles import Optimizer
from distrl.runtime.algorithms.measures import expected_best, group_scores, majority
from distrl.runtime.algorithms.schedule import learning_rate
from distrl.runtime.batch import Batch


@pytest.mark.parametrize(("n", "k"), [(1, 1), (8, 1), (8, 3), (8, 8), (2000, 500)])
def test_pass_at_k_is_the_unbiased_estimator(n, k):
    for right in {0, 1, n // 2, n}:
        assert expected_best([1.0] * right + [0.0] * (n - right), k) == pytest.approx(
            1 - comb(n - right, k) / comb(n, k)
        )


def test_for_other_rewards_it_is_the_mean_best_of_all_sets():
    rewards = [0.3, -1.0, 2.0, 0.3, 0.9]
    assert expected_best(rewards, 3) == pytest.approx(fmean(map(max, combinations(rewards, 3))))


def test_the_most_frequent_answer_wins_ties_share_and_silence_has_no_vote():
    assert majority([1, 0, 0, 0, 1], ["7", "8", "9", "6", "7"], 5) == 1
    assert majority([1, 0, 0, 1], ["7", "8", "8", "7"], 4) == 0.5
    assert majority([1, 0, 0], ["7", None, None], 3) == 1
    assert majority([1, 1, 0, 0, 1], ["7", "7", None, None, "7"], 2) == 0.5


def test_a_prompt_with_too_few_scored_samples_is_unscored():
    rewards = Batch({"reward": torch.tensor([1.0, 0, 1, 0]), "unscored": torch.tensor([False, False, False, True])})
    call = GroupScore(id="p", kind="pass_at", samples="s", rewards="r", k=2)
    scores = group_scores(call, torch.tensor([0, 0, 1, 1]), rewards)
    assert (scores["reward"].tolist(), scores["unscored"].tolist()) == ([1, 1, 0, 0], [False, False, True, True])


def test_the_floor_is_that_of_torchs_cosine_schedule():
    adam = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 10, eta_min=2e-4)
    for step in range(1, 11):
        ours = learning_rate(Optimizer(lr=1e-3, min_lr=2e-4, schedule="cosine"), step, 10)
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        adam.step()
        theirs.step()
