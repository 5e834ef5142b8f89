"""Rows that no reward function scored, and numbers that are not finite."""

from statistics import mean

import pytest
import torch

from distrl.runtime.batch import Batch
from distrl.runtime.errors import NonFiniteError
from tests.runtime.algorithms import formulas
from tests.runtime.algorithms.rows import (
    LENGTHS,
    SAMPLES,
    computed,
    drawn,
    flat,
    informative_rows,
    ragged,
    repeated,
    users,
)
from tests.runtime.algorithms.test_advantages import advantages, assert_rows

GIVEN = [None, 2.0, 5.0, 3.0, None, None, 4.0, None, None, None, None, None]
SCORED = [row for row, score in enumerate(GIVEN) if score is not None]
VALUES = Batch({"scores": ragged(drawn(1))})


def rewards_of(given):
    unscored = torch.tensor([score is None for score in given])
    return Batch({"reward": torch.tensor([score or 0.0 for score in given]), "unscored": unscored})


@pytest.mark.parametrize(("kind", "formula"), [("grpo", formulas.grpo), ("rloo", formulas.rloo)])
def test_a_group_baseline_is_of_the_scored_rows(kind, formula):
    assert_rows(advantages(kind, rewards_of(GIVEN))["advantages"], repeated([0, *formula(GIVEN[1:4]), *[0] * 8]))


def test_a_users_function_sees_the_groups_mean_in_place_of_an_unscored_row():
    result = advantages("custom", rewards_of(GIVEN), function=users("above_mean"))
    assert_rows(result["advantages"], repeated([0, *(it - mean(GIVEN[1:4]) for it in GIVEN[1:4]), *[0] * 8]))


def test_whitening_leaves_unscored_rows_out():
    whitened = iter(formulas.whitened([[GIVEN[row]] * LENGTHS[row] for row in SCORED]))
    expected = [next(whitened) if row in SCORED else [0] * length for row, length in enumerate(LENGTHS)]
    assert_rows(advantages("reinforce", rewards_of(GIVEN))["advantages"], expected)


def test_a_critic_learns_nothing_from_an_unscored_row():
    result = advantages("gae", rewards_of(GIVEN), VALUES)
    assert result["signal"].nonzero().flatten().tolist() == SCORED
    assert_rows(result["returns"], [[GIVEN[row]] * len(it) if row in SCORED else it for row, it in enumerate(drawn(1))])


def test_remax_needs_its_baseline_scored_too():
    result = advantages("remax", rewards_of(GIVEN), rewards_of([1.0, None, 1.0]))
    assert_rows(result["advantages"], repeated([0, 1, 4, 2, *[0] * 8]))


def test_a_sum_is_unscored_where_every_reward_in_it_is():
    other = rewards_of([1.0, *[None] * 11])
    total = computed("a + 2 * b + 0.1 * (p - q) + 1", a=rewards_of(GIVEN), b=other, p=VALUES, q=VALUES)[0]
    assert (~total["unscored"]).nonzero().flatten().tolist() == [0, *SCORED]
    assert "unscored" not in computed("a + b", a=other, b=Batch({"reward": torch.ones(12)}))[0]
    assert computed("a * b", a=rewards_of(GIVEN), b=other)[0]["unscored"].all()


def test_an_unscored_row_makes_no_group_informative():
    assert informative_rows(SAMPLES, rewards_of(GIVEN)).tolist() == [True] * 4 + [False] * 8


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("kind", ["grpo", "rloo", "reinforce", "remax", "gae", "informative"])
def test_a_reward_that_is_not_finite_is_an_error(kind, bad):
    rewards = Batch({"reward": torch.tensor([bad, *[1.0] * 11])})
    values = {"gae": VALUES, "remax": Batch({"reward": torch.ones(3)})}.get(kind)
    with pytest.raises(NonFiniteError, match=f"the rewards .* 1 of 12, such as {bad}"):
        informative_rows(SAMPLES, rewards) if kind == "informative" else advantages(kind, rewards, values)


def test_a_critics_values_and_the_advantages_must_be_finite():
    with pytest.raises(NonFiniteError, match="critic"):
        advantages("gae", rewards_of(GIVEN), Batch({"scores": ragged(repeated([float("nan")] * 12))}))
    with pytest.raises(NonFiniteError, match="the advantages"):
        advantages("rloo", Batch({"reward": torch.tensor(flat([[3e38, -3e38, -3e38, -3e38]] * 3))}))
