"""Expressions, from their text to their numbers, beside plain Python."""

import math
from statistics import fmean, quantiles

import pytest
import torch

from distrl.compiler.plan.calls import Filter
from distrl.runtime.algorithms.choosing import kept_rows
from distrl.runtime.batch import Batch
from distrl.runtime.errors import NonFiniteError
from tests.runtime.algorithms.rows import LENGTHS, SAMPLES, computed, drawn, flat, ragged
from tests.runtime.algorithms.test_bad_rewards import rewards_of

A, B = [row[0] for row in drawn(1)], [float(row % 3 == 0) for row in range(12)]
P, Q, ADV = drawn(2, -2), drawn(3, -2), drawn(4)
VALUES = {name: Batch({"reward": torch.tensor(it).float()}) for name, it in {"a": A, "b": B, "n": LENGTHS}.items()}
VALUES |= {"p": Batch({"scores": ragged(P)}), "q": Batch({"scores": ragged(Q)})}
VALUES["adv"] = Batch({"advantages": ragged(ADV)})
CUT = quantiles(flat(P), n=4, method="inclusive")[2]


def by_row(function):
    return [float(function(*row)) for row in zip(A, B, LENGTHS, P, Q, strict=True)]


def by_token(function):
    rows = zip(A, B, LENGTHS, P, Q, ADV, strict=True)
    return [float(function(a, b, n, *token)) for a, b, n, *tokens in rows for token in zip(*tokens, strict=True)]


@pytest.mark.parametrize(
    ("expression", "type", "expected"),
    [
        ("a * b - n / 4", "rewards", lambda a, b, n, p, q: a * b - n / 4),
        ("-max(a, 0) * ramp(1, 3)", "rewards", lambda a, b, n, p, q: -max(a, 0) * 2),
        ("n * step / steps", "row_values", lambda a, b, n, p, q: n * 3 / 5),
        ("a > 0 and not b or n == 7", "row_values", lambda a, b, n, p, q: (a > 0 and not b) or n == 7),
        ("abs(a) * pow(0.5, step) + log(n) * cos(0)", "rewards", lambda a, b, n, p, q: abs(a) / 8 + math.log(n)),
        ("n * ramp(0, 1, start = 100)", "row_values", lambda a, b, n, p, q: 0),
        ("mean(p)", "row_values", lambda a, b, n, p, q: fmean(p)),
        ("sum(a - 2 * (p - q)) * b", "rewards", lambda a, b, n, p, q: (a - 2 * (sum(p) - sum(q))) * b),
        ("n > quantile(n, 50%)", "row_values", lambda a, b, n, p, q: n > 3),
    ],
)
def test_values_of_rows(expression, type, expected):
    batch, value = computed(expression, **VALUES)
    assert (value.type, "token_rewards" in batch) == (type, False)
    assert batch["reward"].tolist() == pytest.approx(by_row(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("expression", "type", "expected"),
    [
        ("adv * b + 1", "advantages", lambda a, b, n, p, q, adv: adv * b + 1),
        ("adv + a - (p - q) / n", "advantages", lambda a, b, n, p, q, adv: adv + a - (p - q) / n),
        ("adv * (a - (p - q))", "advantages", lambda a, b, n, p, q, adv: adv * (a - (p - q))),
        ("0.5 * p + 0.5 * q", "log_probs", lambda a, b, n, p, q, adv: (p + q) / 2),
        ("p - q > 0.5", "token_values", lambda a, b, n, p, q, adv: p - q > 0.5),
        ("a * (p > q)", "token_values", lambda a, b, n, p, q, adv: a * (p > q)),
        ("exp(p - q)", "token_values", lambda a, b, n, p, q, adv: math.exp(p - q)),
        ("p / q", "token_values", lambda a, b, n, p, q, adv: p / q),
        ("p > quantile(p, 0.75) + 1e-6", "token_values", lambda a, b, n, p, q, adv: p > CUT + 1e-6),
    ],
)
def test_values_of_tokens_have_a_rows_number_at_every_token(expression, type, expected):
    batch, value = computed(expression, **VALUES)
    assert value.type == type
    found = batch["advantages" if type == "advantages" else "scores"].values
    assert found.tolist() == pytest.approx(by_token(expected), abs=1e-5)


def test_a_rows_reward_stays_apart_from_those_of_its_tokens():
    batch, value = computed("b * (a + 1 - (p - q) * (p > q)) / 2", **VALUES)
    assert (value.type, value.grain) == ("rewards", "both")
    assert batch["reward"].tolist() == pytest.approx(by_row(lambda a, b, *_: b * (a + 1) / 2))
    expected = by_token(lambda a, b, n, p, q, adv: -b * max(p - q, 0) / 2)
    assert batch["token_rewards"].values.tolist() == pytest.approx(expected, abs=1e-6)


def test_a_decimal_equals_itself():
    rewards = rewards_of([0.1, 0.3, 0.7, 0.9] * 3)
    assert computed("a >= 0.7", a=rewards)[0]["reward"].tolist() == [0, 0, 1, 1] * 3
    assert computed("a <= 0.3 and 10 * a != 1", a=rewards)[0]["reward"].tolist() == [0, 1, 0, 0] * 3


def test_an_unscored_row_passes_no_comparison_and_stays_unscored_under_a_name():
    rewards, unscored = rewards_of([None, 2.0, 0.25] * 4), [True, False, False] * 4
    low = computed("a < 0.5", a=rewards)[0]
    assert low["reward"].tolist() == [0, 0, 1] * 4
    for batch in (low, computed("n - 1", n=low)[0], computed("n / a", a=rewards, n=VALUES["n"])[0]):
        assert batch["unscored"].tolist() == unscored
    assert computed("adv + a", a=rewards, adv=VALUES["adv"])[0]["signal"].tolist() == [not it for it in unscored]


def test_a_division_by_zero_names_its_expression():
    with pytest.raises(NonFiniteError, match=r"the values of `a / b` are not finite: 8 of 12"):
        computed("a / b", **VALUES)


@pytest.mark.parametrize(
    ("keep", "k", "expected"), [("best", 1, [1, 4, 10]), ("best", 2, [1, 3, 4, 5, 10]), ("pairs", 1, [1, 0])]
)
def test_ties_go_to_the_first_row_and_unscored_rows_are_never_chosen(keep, k, expected):
    rewards = rewards_of([-1.0, 2.0, -1.0, 2.0, 5.0, 5.0, 5.0, 5.0, None, None, -3.0, None])
    assert kept_rows(Filter(id="f", samples="s", rewards="r", keep=keep, k=k), SAMPLES, rewards).tolist() == expected
