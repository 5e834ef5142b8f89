import math
from functools import partial

import pytest
import torch

from distrl.compiler.plan.calls import LossTerm, Train
from distrl.compiler.plan.losses import OnSamples
from distrl.runtime.algorithms.arithmetic import as_batch
from distrl.runtime.algorithms.counting import counted_tokens, totals_of
from distrl.runtime.algorithms.losses import Objective
from distrl.runtime.algorithms.micro_batch import Counted, Totals
from distrl.runtime.batch import Batch, LocalRows
from distrl.runtime.sequences import Outputs
from tests.runtime.algorithms import formulas
from tests.runtime.algorithms.rows import LENGTHS, SAMPLES, drawn, each_token, flat, ragged, repeated, users

LIMIT = 9
# Far enough apart that every branch of every clip is taken.
NEW, OLD, BASE, SAMPLER = drawn(1, -3, 0.6), drawn(2, -3, 0.6), drawn(3, -3, 0.6), drawn(4, -3, 0.3)
ENTROPY, ADVANTAGES, RETURNS = drawn(5, 2, 0.3), drawn(6), drawn(7, -3)
ROW_ADVANTAGES = [row[0] for row in ADVANTAGES]
# Row 3 has no token left, and with it goes its pair.
MASK = [[float(row != 3 and (row + place) % 3 != 2) for place in range(length)] for row, length in enumerate(LENGTHS)]
INPUTS = {
    "mask": as_batch("token_values", torch.tensor(LENGTHS), None, ragged(MASK).values),
    "partly": Batch({"reward": torch.tensor(ROW_ADVANTAGES), "unscored": torch.arange(12) % 4 == 0}),
    "reward": Batch({"reward": torch.tensor(ROW_ADVANTAGES)}),
    "old": Batch({"scores": ragged(OLD)}),
    "base": Batch({"scores": ragged(BASE)}),
    "by token": Batch({"advantages": ragged(ADVANTAGES), "returns": ragged(RETURNS), "old_values": ragged(OLD)}),
    "by row": Batch({"advantages": ragged(repeated(ROW_ADVANTAGES))}),
}
# For each dp rank, its micro-batches. Rows 2k and 2k + 1 are a pair.
CUTS = {
    "whole": [[list(range(12))]],
    "pairs on three ranks": [[[11, 10, 0, 1], [6, 7]], [[3, 8, 2, 9]], [[4, 5]]],
    "single rows": [[[row] for row in (7, 0, 3, 11, 4)], [[row] for row in (1, 2, 5, 6, 8, 9, 10)]],
}


def ours(terms, cut, old_log_probs="old", scores=NEW, sampled=None, sampler=SAMPLER, **options):
    """The loss, its gradients by score and by entropy, and the logged means, summed over ranks."""
    call = Train(id="t", role="r", rows="s", loss=tuple(terms), old_log_probs=old_log_probs, **options)
    leaves = [[torch.tensor(row, requires_grad=True) for row in table] for table in (scores, ENTROPY)]
    rows = SAMPLES.with_columns({"sampled_log_probs": ragged(sampler)})
    if any(term.kind == "dpo" or term.per != "row" for term in terms):
        rows = rows.with_columns({"group": torch.arange(12) // 2})
    sources = {name: LocalRows(batch) for name, batch in INPUTS.items()}
    counted = counted_tokens(call, rows, sources, are_pairs=rows["group"][0] != rows["group"][2])
    totals = partial(totals_of, sizes=rows, rows=range(12), token_limit=LIMIT)
    total, logged = 0.0, {}
    for micro_batches in CUTS[cut]:
        own = sorted(flat(micro_batches))
        inputs = {name: batch.index(own) for name, batch in INPUTS.items()}
        masks = {place: Counted(tokens[own], totals(tokens)) for place, tokens in counted.items()}
        objective = Objective(call, rows.index(own), inputs, totals(rows["trained"]), sampled, masks)
        for micro in micro_batches:
            outputs = (torch.cat([table[row] for row in micro]) for table in leaves)
            loss = objective(Outputs([own.index(row) for row in micro], *outputs))
            loss.backward()
            total += loss.item()
        logged = {name: logged.get(name, 0) + value.item() for name, value in objective.sums.items()}
    return total, gradients(flat(leaves)), logged


def on_samples(*weighted):
    return OnSamples(temperature=1.0, tempered=(True,) * len(weighted), weighted=weighted)


def gradients(leaves):
    return torch.cat([(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).flatten() for leaf in leaves])


def assert_matches(result, formula):
    def leaf(value):
        return torch.tensor(value, dtype=torch.float64, requires_grad=True)

    new, entropy = each_token(leaf, NEW), each_token(leaf, ENTROPY)
    expected = formula(new, entropy)
    expected.backward()
    loss, found, logged = result
    assert loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    assert logged["loss"] == pytest.approx(loss, abs=1e-5)
    assert found.any()
    torch.testing.assert_close(found.double(), gradients(flat(new + entropy)), rtol=1e-4, atol=1e-6)


def ppo_term(**settings):
    return LossTerm(kind="ppo_clip", inputs={"advantages": "by token"}, settings={"low": 0.2, "high": 0.28} | settings)


def ppo_losses(new, old=OLD, dual=None):
    return each_token(lambda *token: formulas.ppo_clip(*token, 0.2, 0.28, dual), new, old, ADVANTAGES)


def kl_case(estimator):
    term = LossTerm(kind="kl", inputs={"log_probs": "base"}, settings={"estimator": estimator})
    return term, lambda new, _: each_token(lambda *token: formulas.kl(*token, estimator), new, BASE)


PER_TOKEN = {
    "ppo_clip": (ppo_term(), lambda new, _: ppo_losses(new)),
    "dual clip": (ppo_term(dual=1.5), lambda new, _: ppo_losses(new, dual=1.5)),
    **{estimator: kl_case(estimator) for estimator in ("k2", "k3")},
    "entropy": (LossTerm(kind="entropy"), lambda _, entropy: entropy),
    "cross_entropy": (LossTerm(kind="cross_entropy"), lambda new, _: each_token(lambda score: -score, new)),
    "value_loss": (
        LossTerm(kind="value_loss", inputs={"advantages": "by token"}, settings={"clip": 0.5}),
        lambda new, _: each_token(lambda *token: formulas.value_loss(*token, 0.5), new, OLD, RETURNS),
    ),
    "value_loss without a clip": (
        LossTerm(kind="value_loss", inputs={"advantages": "by token"}, settings={"clip": 0}),
        lambda new, _: each_token(lambda value, target: (value - target) ** 2 / 2, new, RETURNS),
    ),
    "custom": (
        LossTerm(kind="custom", function=users("per_token"), inputs={"advantages": "by token"}, settings={"bonus": 2}),
        lambda new, entropy: each_token(lambda score, h, gain: -score * gain - 2 * h, new, entropy, ADVANTAGES),
    ),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("average", ["tokens", "rows", "limit"])
@pytest.mark.parametrize("name", PER_TOKEN)
def test_per_token_losses(name, average, cut):
    term, losses = PER_TOKEN[name]
    assert_matches(
        ours([term], cut, average=average), lambda *leaves: formulas.averaged(losses(*leaves), average, LIMIT)
    )


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("stale", [False, True])
def test_gspo(stale, cut):
    term = LossTerm(kind="gspo", inputs={"advantages": "by row"}, settings={"low": 0.1, "high": 0.2})
    weights = [
        min(math.exp((sum(old) - sum(sampler)) / len(old)), 1.2) if stale else 1
        for old, sampler in zip(OLD, SAMPLER, strict=True)
    ]

    def formula(new, _):
        rows = zip(weights, new, OLD, ROW_ADVANTAGES, strict=True)
        return sum(weight * formulas.gspo(*row, 0.1, 0.2) for weight, *row in rows) / len(new)

    result = ours([term], cut, sampled=on_samples(stale), cap=1.2)
    assert_matches(result, formula)
    assert 0 < result[2]["clip_fraction"] < 1


@pytest.mark.parametrize("cut", ["whole", "pairs on three ranks"])
def test_dpo(cut):
    def formula(new, _):
        return sum(formulas.dpo(*new[row : row + 2], *BASE[row : row + 2], 0.3) for row in range(0, 12, 2)) / 6

    result = ours([LossTerm(kind="dpo", inputs={"log_probs": "base"}, settings={"beta": 0.3})], cut)
    assert_matches(result, formula)
    gains = [sum(new) - sum(base) for new, base in zip(NEW, BASE, strict=True)]
    assert result[2]["accuracy"] == pytest.approx(sum(gains[row] > gains[row + 1] for row in range(0, 12, 2)) / 6)


def test_rounding_wins_no_pair():
    rounded = [[score + 1e-6 * (row % 2 == 0) for score in scores] for row, scores in enumerate(BASE)]
    term = LossTerm(kind="dpo", inputs={"log_probs": "base"}, settings={"beta": 0.1})
    logged = ours([term], "whole", scores=rounded)[2]
    assert logged["margin"] > 0 == logged["accuracy"]


@pytest.mark.parametrize("cut", CUTS)
def test_a_users_loss_for_each_row_is_averaged_over_rows(cut):
    term = LossTerm(kind="custom", function=users("per_row"), inputs={"base": "base"})
    assert_matches(
        ours([term], cut), lambda new, _: sum((sum(new[row]) - sum(BASE[row])) ** 2 for row in range(12)) / 12
    )


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("old", ["old", None])
def test_a_weighted_sum_on_stale_samples_corrects_the_policy_term_alone(old, cut):
    # With no pass for old log-probs, this is the step's only update, and they are the present ones.
    old_rows = OLD if old else NEW
    kl = LossTerm(kind="kl", weight=0.3, inputs={"log_probs": "base"}, settings={"estimator": "k3"})

    def token(policy, old, sampler, new, base, entropy):
        return min(math.exp(old - sampler), 2) * policy + 0.3 * formulas.kl(new, base, "k3") - 0.01 * entropy

    def formula(new, entropy):
        losses = each_token(token, ppo_losses(new, old_rows), old_rows, SAMPLER, new, BASE, entropy)
        return formulas.averaged(losses, "tokens", LIMIT)

    result = ours(
        [ppo_term(), kl, LossTerm(kind="entropy", weight=-0.01)], cut, old, sampled=on_samples(True, False, False)
    )
    assert_matches(result, formula)

    def is_clipped(new, old, advantage):
        return math.exp(new - old) > 1.28 if advantage > 0 else math.exp(new - old) < 0.8

    logged = result[2]
    assert logged["clip_fraction"] == pytest.approx(sum(flat(each_token(is_clipped, NEW, old_rows, ADVANTAGES))) / 41)
    assert logged["entropy"] == pytest.approx(sum(flat(ENTROPY)) / 41)
    gaps = flat(each_token(lambda old, sampler: old - sampler, old_rows, SAMPLER))
    moves = flat(each_token(lambda new, old: new - old, NEW, old_rows))
    assert logged["mismatch"] == pytest.approx(sum(map(abs, gaps)) / 41)
    assert 0 < logged["capped_fraction"] == pytest.approx(sum(math.exp(gap) > 2 for gap in gaps) / 41)
    assert logged["approx_kl"] == pytest.approx(sum(math.exp(move) - 1 - move for move in moves) / 41)


@pytest.mark.parametrize("cut", CUTS)
def test_a_users_loss_is_weighted_by_token_or_by_row(cut):
    term, losses = PER_TOKEN["custom"]

    def by_token(*leaves):
        weighted = each_token(lambda loss, old, it: min(math.exp(old - it), 2) * loss, losses(*leaves), OLD, SAMPLER)
        return formulas.averaged(weighted, "tokens", LIMIT)

    def by_row(new, _):
        weights = [min(math.exp((sum(old) - sum(it)) / len(old)), 1.2) for old, it in zip(OLD, SAMPLER, strict=True)]
        return sum(weights[row] * (sum(new[row]) - sum(BASE[row])) ** 2 for row in range(12)) / 12

    assert_matches(ours([term], cut, sampled=on_samples(True)), by_token)
    term = LossTerm(kind="custom", function=users("per_row"), inputs={"base": "base"})
    assert_matches(ours([term], cut, sampled=on_samples(True), cap=1.2), by_row)


def test_a_users_loss_that_takes_the_samplers_log_probs_is_not_weighted_again():
    term = LossTerm(kind="custom", function=users("own_ratio"), inputs={"advantages": "by token"})

    def formula(new, _):
        losses = each_token(lambda score, sampler, gain: -torch.exp(score - sampler) * gain, new, SAMPLER, ADVANTAGES)
        return formulas.averaged(losses, "tokens", LIMIT)

    result = ours([term], "single rows", sampled=on_samples(True))
    assert_matches(result, formula)
    assert result[2].keys() == {"loss", "mismatch"}


@pytest.mark.parametrize("gap", [10, 200])
def test_one_token_that_the_sampler_found_unlikely_does_not_take_the_gradient(gap):
    sampler = [[NEW[0][0] - gap, *NEW[0][1:]], *NEW[1:]]
    _, found, logged = ours([ppo_term()], "whole", None, sampled=on_samples(True), sampler=sampler)
    assert found[:2].tolist() == pytest.approx([-2 * ADVANTAGES[0][0] / 41, -ADVANTAGES[0][1] / 41])
    assert logged["capped_fraction"] == pytest.approx(1 / 41)


@pytest.mark.parametrize("gap", [14, 200])
def test_k3_pulls_a_far_token_back_with_a_bounded_force(gap):
    scores = [[BASE[0][0] - gap, *BASE[0][1:]], *BASE[1:]]
    _, found, _ = ours([kl_case("k3")[0]], "whole", scores=scores)
    assert found[0] == pytest.approx(-19 / 41)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_a_step_on_kl_lowers_the_kl(estimator):
    """The rows hold each of three tokens in the policy's own proportions, so their mean is the expectation."""
    logits = torch.tensor([0.6, 0.3, 0.1]).log().requires_grad_()
    base, tokens = torch.tensor([0.2, 0.3, 0.5]).log(), torch.tensor([0] * 6 + [1] * 3 + [2])

    def exact(logits):
        return (logits.softmax(0) * (logits.log_softmax(0) - base)).sum()

    call = Train(id="t", role="r", rows="s", loss=(kl_case(estimator)[0],))
    inputs = {"base": Batch({"scores": ragged([base[tokens].tolist()])})}
    objective = Objective(call, Batch({"trained": torch.tensor([10])}), inputs, Totals(1, 10, 10))
    (found,) = torch.autograd.grad(objective(Outputs([0], logits.log_softmax(0)[tokens])), logits)
    assert exact(logits - 0.5 * found) < 0.85 * exact(logits)
    if estimator == "k1":
        torch.testing.assert_close(found, torch.autograd.grad(exact(logits), logits)[0])
        torch.testing.assert_close(objective.sums["kl"], exact(logits))


def masked(table):
    return [[value for value, counts in zip(*rows, strict=True) if counts] for rows in zip(table, MASK, strict=True)]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("average", ["tokens", "rows", "limit"])
def test_where_takes_tokens_and_rows_out_of_one_terms_sum_and_divisor(cut, average):
    def mean(table):
        rows = list(filter(None, table))
        if average == "rows":
            return sum(sum(row) / len(row) for row in rows) / len(rows)
        return sum(flat(rows)) / (len(flat(rows)) if average == "tokens" else len(rows) * LIMIT)

    terms = [LossTerm(kind="cross_entropy", where="mask"), LossTerm(kind="entropy")]
    assert_matches(ours(terms, cut, average=average), lambda new, entropy: mean(entropy) - mean(masked(new)))


@pytest.mark.parametrize("cut", ["whole", "pairs on three ranks"])
def test_a_pair_counts_only_with_both_sides(cut):
    whole = [row for row in range(0, 12, 2) if any(MASK[row]) and any(MASK[row + 1])]
    assert 2 < len(whole) < 6

    def formula(new, _):
        pairs = (formulas.dpo(*masked(new)[row : row + 2], *masked(BASE)[row : row + 2], 0.3) for row in whole)
        return sum(pairs) / len(whole)

    term = LossTerm(kind="dpo", inputs={"log_probs": "base"}, settings={"beta": 0.3}, where="mask")
    assert_matches(ours([term], cut), formula)


@pytest.mark.parametrize("cut", ["whole", "pairs on three ranks"])
def test_a_groups_loss_has_one_importance_weight_and_its_metrics_are_means(cut):
    groups = [rows for first in range(0, 12, 2) if (rows := [it for it in (first, first + 1) if any(MASK[it])])]

    def formula(new, _):
        total = 0
        for rows in groups:
            gaps = [a - b for row in rows for a, b in zip(masked(OLD)[row], masked(SAMPLER)[row], strict=True)]
            own = sum(ROW_ADVANTAGES[row] * sum(masked(new)[row]) for row in rows)
            total += min(2, math.exp(sum(gaps) / len(gaps))) * own**2
        return total / len(groups)

    term = LossTerm(kind="custom", function=users("per_group"), inputs={"reward": "reward"}, per="group", where="mask")
    assert_matches(result := ours([term], cut, sampled=on_samples(True)), formula)
    assert result[2]["size"] == pytest.approx(len(flat(groups)) / len(groups))
    assert result[2]["surprise"] == pytest.approx(-sum(flat(masked(NEW))) / len(flat(masked(NEW))))


@pytest.mark.parametrize("cut", CUTS)
def test_a_rows_value_reaches_each_of_its_tokens(cut):
    term = LossTerm(kind="custom", function=users("scaled"), inputs={"reward": "reward"})
    expected = lambda new, _: sum(ROW_ADVANTAGES[row] * sum(new[row]) for row in range(12)) / sum(LENGTHS)  # noqa: E731
    assert_matches(ours([term], cut), expected)


@pytest.mark.parametrize("cut", CUTS)
def test_a_users_loss_sees_no_unscored_row_and_may_skip_others(cut):
    scored = [row for row in range(12) if row % 4]

    def formula(new, _):
        return sum(max(ROW_ADVANTAGES[row], 0) * sum(new[row]) for row in scored) / sum(LENGTHS[row] for row in scored)

    terms = [LossTerm(kind="custom", function=users("if_positive"), inputs={"reward": "partly"})]
    assert_matches(ours([*terms, LossTerm(kind="entropy", weight=0)], cut), formula)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("keep", [None, [0.6, 1.8]])
def test_cispo_and_a_terms_own_bounds_weigh_each_tokens_gradient(cut, keep):
    sampled = OnSamples(temperature=1.0, tempered=(True,), weighted=(True,))
    new, old, sampler, gains = (torch.tensor(flat(it)) for it in (NEW, OLD, SAMPLER, ADVANTAGES))
    clip = {"low": 1.0, "high": 1e9}
    for kind, settings, ratio, factor in [
        ("cispo", {}, (new - sampler).exp(), 1),
        ("ppo_clip", clip, (old - sampler).exp(), (new - old).exp()),
    ]:
        kept = (ratio >= keep[0]) & (ratio <= keep[1]) if keep else torch.ones_like(ratio).bool()
        assert (ratio[kept] > 1.3).any()
        term = LossTerm(kind=kind, inputs={"advantages": "by token"}, settings=settings | {"cap": 1.3, "keep": keep})
        gradient = ours([term], cut, sampled=sampled)[1][: len(new)]
        torch.testing.assert_close(gradient, -ratio.clamp(max=1.3) * kept * factor * gains / len(new))
