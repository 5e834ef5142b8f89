"""What verl has built in and the language does not: its default reward, and some advantages and losses.

`distrl import verl` copies this file beside the spec that it writes. It needs nothing of distrl, so edit it freely.
"""

import re
from itertools import cycle
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the reward's processes start faster without torch
    from torch import Tensor

_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_ENDING = 300  # the characters at a completion's end in which its answer is looked for
_DECORATION = re.compile(r"\\(?:left|right|!|,|%|\$)|\^\{?\\circ\}?|[\s$%]|\*\*|(?<=\d),(?=\d{3}\b)")


def default_score(data_source: str, solution_str: str, ground_truth: str) -> dict[str, float]:
    """Grades by the row's `data_source`. DAPO's data gives -1 for a wrong answer, and the others 0."""
    wrong = 0.0
    if data_source == "openai/gsm8k":
        truth = _text(ground_truth).replace(",", "")
        if not re.fullmatch(r"-?[\d.]+", truth):
            raise ValueError(f"the ground_truth of {data_source} must be a bare number, and is {ground_truth!r:.80}")
        correct = _last(r"#### (-?[\d.,]+)", solution_str[-_ENDING:]).replace(",", "") == truth
    elif data_source in _MATH:
        correct = _same(_last_boxed(solution_str), _text(ground_truth))
    elif data_source in _DAPO or data_source.startswith("aime"):
        answer = _last(r"(?i)answer\s*:\s*(.+)", solution_str[-_ENDING:])
        correct, wrong = _same(_last_boxed(answer) or answer, _text(ground_truth)), -1.0
    else:
        raise ValueError(f"there is no grader for the data_source {data_source!r}: give `judge` a function or a rule")
    return {"score": 1.0 if correct else wrong, "acc": correct}


# distrl then calls it on every row with an empty completion before the first step, and so finds what it cannot grade.
default_score.dry_run = True  # type: ignore[attr-defined]


def unchanged_advantages(rewards: "Tensor") -> "Tensor":
    return rewards


def gpg_advantages(rewards: "Tensor") -> "Tensor":
    """Centred on the group, and scaled up by the share of rows that earned nothing."""
    return (rewards - rewards.mean(dim=1, keepdim=True)) * (rewards.numel() / max(int(rewards.count_nonzero()), 1))


def reinforce_plus_plus_baseline_advantages(rewards: "Tensor", lengths: "Tensor") -> "Tensor":
    """Centred on the group, then whitened over the batch's tokens."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    tokens = centred.flatten().repeat_interleave(lengths.flatten().long())
    return (centred - tokens.mean()) / (tokens.var() + 1e-8).sqrt()


def gpg_loss(log_probs: "Tensor", advantages: "Tensor") -> "Tensor":
    return -advantages * log_probs


def cispo_loss(log_probs: "Tensor", old: "Tensor", advantages: "Tensor", low: float, high: float) -> "Tensor":
    """Clips each token's importance weight, and keeps its gradient."""
    return -(log_probs.detach() - old).exp().clamp(1 - low, 1 + high) * advantages * log_probs


def gspo_loss(log_probs: "Tensor", old: "Tensor", advantages: "Tensor", low: float, high: float) -> "Tensor":
    """GSPO for each token, so that it follows `average`: the row's ratio in value, and the token's in gradient."""
    fixed = log_probs.detach()
    ratio = ((fixed - old).mean() + (log_probs - fixed)).clamp(max=10).exp()
    return -(advantages * ratio).minimum(advantages * ratio.clamp(1 - low, 1 + high))


def sapo_loss(log_probs: "Tensor", old: "Tensor", advantages: "Tensor", tau_pos: float, tau_neg: float) -> "Tensor":
    """A sigmoid gate on the ratio in place of a clip, averaged over the row."""
    tau = tau_neg + (tau_pos - tau_neg) * (advantages > 0)
    gate = (tau * (log_probs - old).clamp(-20, 20).expm1()).sigmoid() * 4 / tau
    return -(gate * advantages).mean()


def geo_mean_loss(log_probs: "Tensor", old: "Tensor", advantages: "Tensor", low: float, high: float) -> "Tensor":
    """GMPO: the row's geometric mean of ratios, each clipped in log space on the side that the advantage favours."""
    shift = log_probs - old
    return -advantages.mean() * shift.clamp(max=high).where(advantages > 0, shift.clamp(min=-low)).mean().exp()


def rejecting_ppo_loss(
    log_probs: "Tensor",
    old: "Tensor",
    advantages: "Tensor",
    low: float,
    high: float,
    dual: float,
    tests: str,
    limits: str,
) -> "Tensor":
    """Dual-clip PPO on the tokens that pass `tests`, such as "token_k1,seq_max_k2" with the `limits` "0.6_1.6,2.5"."""
    shift = (log_probs - old).clamp(-20, 20)
    ratio = shift.exp()
    losses = (-advantages * ratio).maximum(-advantages * ratio.clamp(1 - low, 1 + high))
    losses = losses.where(advantages >= 0, losses.minimum(-advantages * dual))
    estimates = {"k1": -shift, "k2": shift.square() / 2, "k3": ratio - 1 - shift}
    for test, limit in zip(filter(None, tests.split(",")), cycle(limits.split(","))):
        *scope, estimator = test.strip().split("_")
        value = estimates[estimator] if scope == ["token"] else getattr(estimates[estimator], scope[1])()
        *lower, upper = map(float, limit.split("_"))
        if estimator == "k1":  # its limits are on the ratio itself
            value = value.exp()
            losses = losses * (value >= (lower[0] if lower else 1 / upper))
        losses = losses * (value <= upper)
    return losses


def bypass_ppo_loss(
    log_probs: "Tensor",
    sampled_log_probs: "Tensor",
    advantages: "Tensor",
    low: float,
    high: float,
    dual: float,
    tests: str = "",
    limits: str = "",
) -> "Tensor":
    """verl's bypass mode: the ratio is to the sampler's own log-probs, so it needs no importance weight."""
    return rejecting_ppo_loss(log_probs, sampled_log_probs, advantages, low, high, dual, tests, limits)


def _text(truth: object) -> str:
    if not isinstance(truth, str) or truth.strip() in ("", "nan"):
        raise ValueError(f"the ground_truth must be text or a number, and is {truth!r:.80}")
    return truth.strip()


def _last(pattern: str, text: str) -> str:
    return str(["", *re.findall(pattern, text)][-1])


def _last_boxed(text: str) -> str:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for position, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:position]
    return ""


def _same(answer: str, truth: str) -> bool:
    return bool(answer) and _plain(answer) == _plain(truth)


def _plain(answer: str) -> str:
    answer = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer)
    answer = re.sub(r"\\[dt]frac", r"\\frac", _DECORATION.sub("", answer))
    answer = re.sub(r"^[a-zA-Z]=", "", answer).removesuffix(".")
    answer = re.sub(r"^(\d+)/(\d+)$|\\frac(\d)(\d)", r"\\frac{\1\3}{\2\4}", answer)
    return re.sub(r"\\sqrt(\w)", r"\\sqrt{\1}", answer)
