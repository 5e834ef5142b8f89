from statistics import median_low

import pytest
import torch

from distrl.compiler.plan.calls import Advantage
from distrl.runtime.algorithms.advantages import compute_advantages
from distrl.runtime.algorithms.rewards import overlong
from distrl.runtime.batch import Batch
from distrl.runtime.errors import InputError
from tests.runtime.algorithms import formulas
from tests.runtime.algorithms.rows import (
    LENGTHS,
    SAMPLES,
    computed,
    drawn,
    each_token,
    flat,
    informative_rows,
    ragged,
    repeated,
    users,
)

SCORES = [1.0, 0.0, 0.25, -2.0, 0.1, 0.1, 0.1, 0.1, 0.0, 0.0, 0.0, 1.0]
REWARDS = Batch({"reward": torch.tensor(SCORES)})
POLICY, BASE = drawn(1), drawn(2)


def advantages(kind, rewards, values=None, function=None, **settings):
    call = Advantage(id="a", kind=kind, samples="s", rewards="r", settings=settings, function=function)
    return compute_advantages(call, SAMPLES, rewards, values)


def assert_rows(column, expected):
    assert column.lengths.tolist() == LENGTHS
    assert column.values.tolist() == pytest.approx(flat(expected), rel=1e-5, abs=1e-5)


@pytest.fixture(params=["by row", "with kl"])
def rewards(request):
    """A rewards value, and each token's reward: `reward`, or `2 * reward - 0.1 * (policy - base) + 1`."""
    if request.param == "by row":
        return REWARDS, [[0.0] * (length - 1) + [score] for score, length in zip(SCORES, LENGTHS, strict=True)]
    expected = each_token(lambda policy, base: -0.1 * (policy - base), POLICY, BASE)
    for row, score in zip(expected, SCORES, strict=True):
        row[-1] += 2 * score + 1
    p, q = (Batch({"scores": ragged(each)}) for each in (POLICY, BASE))
    return computed("2 * a - 0.1 * (p - q) + 1", a=REWARDS, p=p, q=q)[0], expected


@pytest.mark.parametrize(
    ("kind", "settings", "formula"),
    [
        ("grpo", {"std": True}, formulas.grpo),
        ("grpo", {"std": False}, formulas.grpo),
        ("rloo", {}, formulas.rloo),
        ("custom", {"scale": 3}, lambda group, scale: [scale * (reward - median_low(group)) for reward in group]),
    ],
)
def test_group_baselines(rewards, kind, settings, formula):
    batch, by_token = rewards
    totals = [sum(row) for row in by_token]
    expected = flat(formula(totals[start : start + 4], **settings) for start in (0, 4, 8))
    result = advantages(kind, batch, function=users("above_median") if kind == "custom" else None, **settings)
    assert_rows(result["advantages"], repeated(expected))


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("gamma", [1.0, 0.9, 0.0])
def test_reinforce(rewards, gamma, whiten):
    batch, by_token = rewards
    returns = [formulas.discounted(row, gamma) for row in by_token]
    result = advantages("reinforce", batch, gamma=gamma, whiten=whiten)
    assert_rows(result["advantages"], formulas.whitened(returns) if whiten else returns)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.9, 0.7), (0.9, 0.0)])
def test_gae(rewards, gamma, lam, whiten):
    batch, by_token = rewards
    values = drawn(3)
    expected = [formulas.gae(*rows, gamma, lam) for rows in zip(by_token, values, strict=True)]
    result = advantages("gae", batch, Batch({"scores": ragged(values)}), gamma=gamma, lam=lam, whiten=whiten)
    assert_rows(result["advantages"], formulas.whitened(expected) if whiten else expected)
    assert_rows(result["returns"], each_token(lambda advantage, value: advantage + value, expected, values))
    assert_rows(result["old_values"], values)


def test_remax(rewards):
    batch, by_token = rewards
    greedy = [1.0, 0.1, -0.5]
    expected = [[sum(row[at:]) - greedy[number // 4] for at in range(len(row))] for number, row in enumerate(by_token)]
    assert_rows(advantages("remax", batch, Batch({"reward": torch.tensor(greedy)}))["advantages"], expected)


def test_a_sample_that_only_equals_its_greedy_baseline_has_no_signal():
    signal = advantages("remax", REWARDS, Batch({"reward": torch.tensor([1.0, 0.1, 0.0])}))["signal"]
    assert signal.tolist() == [False, True, True, True, *[False] * 7, True]


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_group_of_equal_rewards_has_no_signal_at_all(kind):
    informative = [True] * 4 + [False] * 4 + [True] * 4
    assert advantages(kind, REWARDS)["signal"].tolist() == informative
    assert informative_rows(SAMPLES, REWARDS).tolist() == informative


def test_overlong_is_dapos_soft_penalty():
    expected = [0 if length <= 7 - 4 else (7 - 4 - length) / 4 for length in LENGTHS]
    assert overlong(SAMPLES["trained"], limit=7, buffer=4)["reward"].tolist() == expected


def test_a_users_advantages_must_keep_the_shape_of_the_rewards():
    with pytest.raises(InputError, match=r"`flattened`.*\[3, 4\].*\[12\]"):
        advantages("custom", REWARDS, function=users("flattened"))
