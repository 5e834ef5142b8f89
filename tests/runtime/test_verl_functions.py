import math

import pytest
import torch

from distrl.runtime import verl_functions as functions
from tests.runtime.algorithms import formulas

NEW, OLD = [-1.0, -2.0, -0.5, -3.0], [-1.1, -1.0, -1.5, -3.0]


@pytest.mark.parametrize(
    ("source", "completion", "truth", "score"),
    [
        ("openai/gsm8k", "#### 5 no, #### 1,200", "1200", 1),
        ("openai/gsm8k", "it is 1200", "1200", 0),
        ("lighteval/MATH", r"\boxed{3} or \boxed{\dfrac{1}{\sqrt2}}.", r"\frac{1}{\sqrt{2}}", 1),
        ("lighteval/MATH", r"\boxed{1/2}", r"\frac12", 1),
        ("lighteval/MATH", r"\boxed{1/2", r"\frac12", 0),
        ("math_dapo", "So.\n**Answer:** $\\boxed{x = 1,000}$", "1000", 1),
        ("aime24", "Answer: 33", "34", -1),
    ],
)
def test_the_default_score_grades_by_data_source(source, completion, truth, score):
    assert functions.default_score(source, completion, truth) == {"score": score, "acc": score == 1}


def test_an_unknown_data_source_is_not_graded():
    with pytest.raises(ValueError, match="no grader"):
        functions.default_score("taco", "", "")


def test_advantages():
    rewards, lengths = torch.tensor([[1.0, 0.0], [3.0, 1.0]]), torch.tensor([[1, 3], [2, 1]])
    assert functions.gpg_advantages(rewards).flatten().tolist() == pytest.approx([2 / 3, -2 / 3, 4 / 3, -4 / 3])
    expected = [row[0] for row in formulas.whitened([[0.5], [-0.5] * 3, [1.0] * 2, [-1.0]])]
    found = functions.reinforce_plus_plus_baseline_advantages(rewards, lengths)
    assert found.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("advantage", [2.0, -2.0])
def test_losses_have_their_papers_gradients(advantage):
    def gradient(function, *settings):
        new = torch.tensor(NEW, requires_grad=True)
        function(new, torch.tensor(OLD), torch.full((4,), advantage), *settings).sum().backward()
        return pytest.approx(new.grad.tolist(), rel=1e-4)

    shifts = [new - old for new, old in zip(NEW, OLD, strict=True)]
    ratios = [math.exp(shift) for shift in shifts]
    assert gradient(functions.cispo_loss, 0.2, 0.3) == [-advantage * formulas.clip(ratio, 0.8, 1.3) for ratio in ratios]
    gates = [1 / (1 + math.exp(-(1 if advantage > 0 else 1.5) * (ratio - 1))) for ratio in ratios]
    sapo = [-advantage * 4 * gate * (1 - gate) * ratio / 4 for gate, ratio in zip(gates, ratios, strict=True)]
    assert gradient(functions.sapo_loss, 1.0, 1.5) == sapo
    kept = [min(shift, 0.4) if advantage > 0 else max(shift, -0.3) for shift in shifts]
    gmpo = [-advantage * math.exp(sum(kept) / 4) / 4 * (one == shift) for one, shift in zip(kept, shifts, strict=True)]
    assert gradient(functions.geo_mean_loss, 0.3, 0.4) == gmpo


@pytest.mark.parametrize("advantage", [2.0, -2.0])
@pytest.mark.parametrize("reach", [0.01, 0.2])
def test_a_rows_mean_of_the_gspo_loss_is_the_papers(advantage, reach):
    new, old = torch.tensor(NEW, requires_grad=True), torch.tensor(OLD)
    found = functions.gspo_loss(new, old, torch.full((4,), advantage), reach, reach).mean()
    expected = formulas.gspo(new, old, advantage, reach, reach) + 0 * new.sum()  # a clipped one is a plain number
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, new)) for loss in (found, expected)])


@pytest.mark.parametrize(
    ("tests", "limits", "kept"),
    [
        ("token_k1,seq_max_k2", "0.6_1.6,2.5", [1, 0, 0, 1]),
        ("seq_mean_k2", "0.3", [1] * 4),
        ("seq_sum_k3", "1", [0] * 4),
    ],
)
def test_rejected_tokens_add_no_loss(tests, limits, kept):
    new, old, advantages = torch.tensor(NEW), torch.tensor(OLD), torch.tensor([1.0, -1.0, -1.0, 1.0])
    plain = [float(formulas.ppo_clip(*token, 0.2, 0.2, 2)) for token in zip(new, old, advantages, strict=True)]
    found = functions.bypass_ppo_loss(new, old, advantages, 0.2, 0.2, 2, tests, limits)
    assert found.tolist() == pytest.approx([loss * keep for loss, keep in zip(plain, kept, strict=True)])


def test_the_bypass_loss_is_ppo_against_the_sampler():
    new, sampled, advantages = torch.tensor(NEW), torch.tensor(OLD), torch.tensor([1.0, -1.0, -1.0, 1.0])
    plain = [float(formulas.ppo_clip(*token, 0.2, 0.2, 2)) for token in zip(new, sampled, advantages, strict=True)]
    assert functions.bypass_ppo_loss(new, sampled, advantages, 0.2, 0.2, 2).tolist() == pytest.approx(plain)


@pytest.mark.parametrize(
    ("level", "bounds", "weights"),
    [
        ("token", "2", [math.exp(0.1), math.exp(-1), 2, 1]),
        ("token", "0.5_2", [math.exp(0.1), 0, 0, 1]),
        ("sequence", "2", [math.exp(0.1)] * 4),
    ],
)
def test_importance_weights_are_the_first_policys_over_the_samplers(level, bounds, weights):
    old, sampled, ones = torch.tensor(NEW), torch.tensor(OLD), torch.ones(4)
    found = functions.corrected_ppo_loss(old, old, sampled, -ones, 0.2, 0.2, 3, level, bounds)
    assert found.tolist() == pytest.approx(weights)
    new = old.clone().requires_grad_()
    functions.bypass_reinforce_loss(new, sampled, -ones, level, bounds).sum().backward()
    assert new.grad.tolist() == pytest.approx(weights)


@pytest.mark.parametrize(("name", "reach"), [("dppo_tv_loss", 0.1), ("dppo_kl_loss", 0.05)])
@pytest.mark.parametrize(("advantage", "kept"), [(1, [1, 1, 0, 1]), (-1, [1, 0, 1, 1])])
def test_dppo_stops_the_tokens_that_moved_far_the_favoured_way(name, reach, advantage, kept):
    new = torch.tensor(NEW, requires_grad=True)
    getattr(functions, name)(new, torch.tensor(OLD), torch.full((4,), advantage), reach, reach, 2).sum().backward()
    ratios = [math.exp(0.1), math.exp(-1), 2, 1]
    assert new.grad.tolist() == pytest.approx([-advantage * a * b for a, b in zip(ratios, kept, strict=True)])


def test_distillation_moves_each_token_towards_the_teacher_by_a_clamped_amount():
    new = torch.tensor(NEW, requires_grad=True)
    functions.distillation_ppo_loss(new, new.detach(), torch.tensor(OLD), "k1", 0.2, 0.2, most=0.5).sum().backward()
    assert new.grad.tolist() == pytest.approx([0.1, -0.5, 0.5, 0])


def test_the_advantages_of_opo_and_pass_at_k():
    rewards = torch.tensor([[1.0, 4.0, 0.0]])
    assert functions.opo_advantages(rewards, torch.tensor([[4, 1, 3]])).tolist() == [[0, 3, -1]]
    assert functions.grpo_passk_advantages(rewards, std=False).tolist() == [[0, 3, 0]]


def test_a_named_score_gets_the_experiments_name(tmp_path):
    (tmp_path / "mine.py").write_text("def score(extra_info, bonus, **row): return extra_info, bonus")
    found = functions.named_score("", "", "", {"index": 1}, f"{tmp_path}/mine.py:score", "qwen", bonus=2)
    assert found == ({"index": 1, "experiment_name": "qwen"}, 2)
