"""Loss terms. Each divides by a count of the whole mini-batch, so the shares of any micro-batches add up to it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from distrl.compiler.plan.calls import LossTerm, Train
from distrl.compiler.plan.losses import TRAITS, cap_of, has_old_ratio, keep_of
from distrl.runtime.algorithms.custom_loss import custom_loss
from distrl.runtime.algorithms.micro_batch import Average, MicroBatch, MiniBatch, is_kept
from distrl.runtime.columns import ADVANTAGES, OLD_VALUES, RETURNS, SCORES
from distrl.runtime.sequences import Outputs
from distrl.runtime.user_code import parameters_of

# Beyond this, exp overflows on the way to a clipped loss, whose zero gradient then becomes NaN.
_LARGEST_LOG_RATIO = 20.0
# Where the reference is this many times likelier than the policy, k3 goes on as a straight line.
_LARGEST_K3_RATIO = 20.0


class Objective(MiniBatch):
    """The loss of one mini-batch on one dp rank."""

    def __call__(self, outputs: Outputs) -> Tensor:
        micro = MicroBatch(self, outputs)
        shares = [term.weight * _TERMS[term.kind](micro, term, micro.counted_by(term)) for term in self.call.loss]
        loss = torch.stack(shares).sum()
        micro.log("loss", loss)
        _log_drift(micro)
        return loss

    def measure(self, outputs: Outputs) -> None:
        """For rows that add nothing to the loss, and still count in what is logged."""
        _log_drift(MicroBatch(self, outputs))


def needs_entropy(call: Train) -> bool:
    return any(term.kind == "entropy" or "entropy" in parameters_of(term.function) for term in call.loss)


@torch.no_grad()
def _log_drift(micro: MicroBatch) -> None:
    """How far the trainer was from the sampler before the step's updates, and how far those have moved it."""
    over = micro.everything()
    weighted = [term for term in micro.call.loss if micro.is_weighted(term)]
    if micro.sampled:
        micro.log("mismatch", over.over_tokens(micro.mismatch.abs()))
    if micro.sampled and micro.call.stale_samples:
        gaps = micro.mismatch.clamp(max=_LARGEST_LOG_RATIO)
        micro.log("mismatch_kl", over.over_tokens(torch.expm1(gaps) - gaps))
    if weighted:
        by_row = micro.custom_row_mean or TRAITS[weighted[0].kind].row_mean
        _log_bounds(micro, weighted[0], over.by_token(over.row_means(micro.mismatch)) if by_row else micro.mismatch)
    elif cispo := next((term for term in micro.call.loss if term.kind == "cispo"), None):
        _log_bounds(micro, cispo, micro.scores - micro.sampled_log_probs)
    if weighted or has_old_ratio(micro.call.loss):
        moved = (micro.scores - micro.old).clamp(max=_LARGEST_LOG_RATIO)
        micro.log("approx_kl", over.over_tokens(torch.expm1(moved) - moved))


def _log_bounds(micro: MicroBatch, term: LossTerm, gaps: Tensor) -> None:
    over = micro.everything()
    if cap := cap_of(term, micro.call):
        micro.log("capped_fraction", over.over_tokens(gaps > math.log(cap)))
    if keep_of(term):
        micro.log("masked_fraction", over.over_tokens(torch.ones_like(gaps) - is_kept(gaps.exp(), term)))


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, term: LossTerm) -> tuple[Tensor, Tensor]:
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - term.settings["low"], 1 + term.settings["high"])
    is_clipped = clipped > plain
    return torch.where(is_clipped, clipped, plain), is_clipped.float()


def _ppo_clip(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    advantages = micro.tokens(term.inputs["advantages"], ADVANTAGES)
    losses, is_clipped = _clipped_surrogate(_ratio(micro.scores - micro.old), advantages, term)
    if dual := term.settings.get("dual"):
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * dual), losses)
    micro.log_term(term, "clip_fraction", over.over_tokens(is_clipped))
    return over.mean(micro.weights(term) * losses)


def _gspo(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    # The row's ratio in value and the token's in gradient: the paper's GSPO-token, which is GSPO itself when a
    # row's advantages are all equal.
    row_shift = over.by_token(over.row_means(micro.scores - micro.old).detach())
    ratio = _ratio(row_shift + (micro.scores - micro.scores.detach()))
    losses, is_clipped = _clipped_surrogate(ratio, micro.tokens(term.inputs["advantages"], ADVANTAGES), term)
    micro.log_term(term, "clip_fraction", over.over_tokens(is_clipped))
    return over.over_rows(over.as_parts(micro.weights(term, over.row_means) * over.row_means(losses)))


def _cispo(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    ratio, cap = _ratio(micro.scores.detach() - micro.sampled_log_probs), term.settings["cap"]
    micro.log_term(term, "clip_fraction", over.over_tokens((ratio > cap).float()))
    weights = ratio.clamp(max=cap) * is_kept(ratio, term)
    return over.mean(-weights * micro.tokens(term.inputs["advantages"], ADVANTAGES) * micro.scores)


def _k1(gap: Tensor) -> Tensor:
    """The gap's own gradient ignores the reference. That of the KL comes through the sampling, and equals k2's."""
    fixed = gap.detach()
    return fixed + fixed * (gap - fixed)


def _k2(gap: Tensor) -> Tensor:
    return gap.square() / 2


def _k3(gap: Tensor) -> Tensor:
    """Past the bound it follows its tangent, so a token that has drifted far is still pulled back."""
    near = gap.clamp(min=-math.log(_LARGEST_K3_RATIO))
    return torch.expm1(-near) + near + (_LARGEST_K3_RATIO - 1) * (near - gap)


_KL_ESTIMATORS = {"k1": _k1, "k2": _k2, "k3": _k3}


def _kl(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    gap = micro.scores - micro.tokens(term.inputs["log_probs"], SCORES)
    estimates = _KL_ESTIMATORS[term.settings["estimator"]](gap)
    micro.log_term(term, "kl", over.over_tokens(estimates))
    return over.mean(estimates)


def _entropy(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    micro.log_term(term, "entropy", over.over_tokens(micro.entropy))
    return over.mean(micro.entropy)


def _cross_entropy(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    return over.mean(-micro.scores_for(term))


def _value_loss(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    returns, old = (micro.tokens(term.inputs["advantages"], column) for column in (RETURNS, OLD_VALUES))
    reach = term.settings["clip"] or math.inf
    plain = (micro.scores - returns).square()
    clipped = (micro.scores.clamp(old - reach, old + reach) - returns).square()
    micro.log_term(term, "clip_fraction", over.over_tokens((clipped > plain).float()))
    return over.mean(torch.where(clipped > plain, clipped, plain) / 2)


def _dpo(micro: MicroBatch, term: LossTerm, over: Average) -> Tensor:
    gains = over.row_sums(micro.scores - micro.tokens(term.inputs["log_probs"], SCORES))
    pairs = [pair for pair in micro.groups() if over.tokens_by_row[pair[0]]]
    chosen, rejected = gains[micro.upload(torch.tensor(pairs, dtype=torch.int64).view(-1, 2))].unbind(1)
    margins = term.settings["beta"] * (chosen - rejected)
    micro.log_term(term, "margin", over.over_groups(margins))
    # Before the first update every margin is 0, and rounding, which differs by layout, would give it a sign.
    micro.log_term(term, "accuracy", over.over_groups((margins > 1e-5).float()))
    return over.over_groups(-torch.nn.functional.logsigmoid(margins))


_TERMS: dict[str, Callable[[MicroBatch, LossTerm, Average], Tensor]] = {
    "ppo_clip": _ppo_clip,
    "gspo": _gspo,
    "cispo": _cispo,
    "kl": _kl,
    "entropy": _entropy,
    "cross_entropy": _cross_entropy,
    "value_loss": _value_loss,
    "dpo": _dpo,
    "custom": custom_loss,
}
