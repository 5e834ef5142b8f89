"""What verl has built in and the language does not: its default reward, and some advantages and losses.

`distrl import verl` copies this file beside the spec that it writes. It needs nothing of distrl, so edit it freely.
"""

import re
import runpy
from functools import cache
from itertools import cycle
from os.path import expanduser
from typing import TYPE_CHECKING, Any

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


def named_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    function: str,
    experiment_name: str,
    **arguments: Any,
) -> Any:
    """Calls `function`, a "file.py:name", with the experiment's name in `extra_info`, as verl does for GDPO."""
    file, _, name = function.rpartition(":")
    row = {"data_source": data_source, "solution_str": solution_str, "ground_truth": ground_truth}
    return _loaded(file)[name](**row, extra_info=extra_info | {"experiment_name": experiment_name}, **arguments)


def unchanged_advantages(rewards: "Tensor") -> "Tensor":
    return rewards


def gpg_advantages(rewards: "Tensor") -> "Tensor":
    """Centred on the group, and scaled up by the share of rows that earned nothing."""
    return (rewards - rewards.mean(dim=1, keepdim=True)) * (rewards.numel() / max(int(rewards.count_nonzero()), 1))


def reinforce_plus_plus_baseline_advantages(rewards: "Tensor", lengths: "Tensor") -> "Tensor":
    """Centred on the group, then whitened over the batch's tokens."""
    return whitened(rewards - rewards.mean(dim=1, keepdim=True), lengths)


def opo_advantages(rewards: "Tensor", lengths: "Tensor") -> "Tensor":
    """Centred on the group's mean over tokens."""
    baseline = (rewards * lengths).sum(dim=1, keepdim=True) / lengths.sum(dim=1, keepdim=True)
    return rewards - baseline * (rewards.shape[1] > 1)


def grpo_passk_advantages(rewards: "Tensor", std: bool) -> "Tensor":
    """A group's best row gets its lead over the second, and the others 0."""
    best, rows = rewards.topk(2, dim=1)
    lead = (best[:, :1] - best[:, 1:]) / (rewards.std(dim=1, keepdim=True) + 1e-6 if std else 1)
    return (rewards * 0).scatter(1, rows[:, :1], lead)


def whitened(values: "Tensor", lengths: "Tensor") -> "Tensor":
    """Over the batch's tokens, for one value of each row."""
    tokens = values.flatten().repeat_interleave(lengths.flatten().long())
    return (values - tokens.mean()) / (tokens.var() + 1e-8).sqrt()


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


def dppo_tv_loss(
    log_probs: "Tensor", old: "Tensor", advantages: "Tensor", low: float, high: float, most: float
) -> "Tensor":
    """DPPO: a token is left out once its probability has moved too far the way that its advantage favours."""
    moved = log_probs.exp() - old.exp()
    return _masked_gradient(log_probs, old, advantages, (moved <= high).where(advantages > 0, moved >= -low), most)


def dppo_kl_loss(
    log_probs: "Tensor", old: "Tensor", advantages: "Tensor", low: float, high: float, most: float
) -> "Tensor":
    """DPPO, with the KL between the token and all others as the distance."""
    now, before = log_probs.exp(), old.exp()
    moved = before * (old - log_probs) + (1 - before) * ((1 - before + 1e-8) / (1 - now + 1e-8)).log()
    kept = ((moved <= high) | (now <= before)).where(advantages > 0, (moved <= low) | (now >= before))
    return _masked_gradient(log_probs, old, advantages, kept, most)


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
    shift = log_probs - sampled_log_probs
    return _ppo(shift, advantages, low, high, dual) * _accepted(shift, tests, limits)


def bypass_reinforce_loss(
    log_probs: "Tensor",
    sampled_log_probs: "Tensor",
    advantages: "Tensor",
    level: str = "",
    bounds: str = "",
    tests: str = "",
    limits: str = "",
) -> "Tensor":
    """The bypass mode without a clip: the importance weights are the present policy's."""
    shift = log_probs.detach() - sampled_log_probs
    return -advantages * log_probs * _weights(shift, level, bounds) * _accepted(shift, tests, limits)


def corrected_ppo_loss(
    log_probs: "Tensor",
    old_log_probs: "Tensor",
    sampled_log_probs: "Tensor",
    advantages: "Tensor",
    low: float,
    high: float,
    dual: float,
    level: str = "",
    bounds: str = "",
    tests: str = "",
    limits: str = "",
) -> "Tensor":
    """Dual-clip PPO, weighted and filtered by how far the step's first policy is from the sampler."""
    gap = old_log_probs - sampled_log_probs
    losses = _ppo(log_probs - old_log_probs, advantages, low, high, dual)
    return losses * _weights(gap, level, bounds) * _accepted(gap, tests, limits)


def distillation_loss(log_probs: "Tensor", teacher: "Tensor", estimator: str, most: float | None = None) -> "Tensor":
    """An estimate of the KL from the teacher at each token, within `most` of 0."""
    gap = log_probs - teacher
    shift = (-gap).clamp(-20, 20)
    k3 = (shift.exp() - shift - 1).clamp(-10, 10)
    estimate = {"k1": gap, "abs": gap.abs(), "k2": gap.square() / 2, "k3": k3}[estimator]
    return estimate if most is None else estimate.clamp(-most, most)


def distillation_ppo_loss(
    log_probs: "Tensor",
    old_log_probs: "Tensor",
    teacher: "Tensor",
    estimator: str,
    low: float,
    high: float,
    most: float | None = None,
) -> "Tensor":
    """On-policy distillation: that estimate, negated, is each token's advantage."""
    advantages = -distillation_loss(log_probs.detach(), teacher, estimator, most)
    return _ppo(log_probs - old_log_probs, advantages, low, high, dual=3)


def _ppo(shift: "Tensor", advantages: "Tensor", low: float, high: float, dual: float) -> "Tensor":
    ratio = shift.clamp(-20, 20).exp()
    losses = (-advantages * ratio).maximum(-advantages * ratio.clamp(1 - low, 1 + high))
    return losses.where(advantages >= 0, losses.minimum(-advantages * dual))


def _masked_gradient(log_probs: "Tensor", old: "Tensor", advantages: "Tensor", kept: "Tensor", most: float) -> "Tensor":
    return -advantages * (log_probs.detach() - old).clamp(-20, 20).exp().clamp(max=most) * log_probs * kept


def _weights(shift: "Tensor", level: str, bounds: str) -> "Tensor | float":
    """Of each token or of the whole row. One bound truncates them, and outside two, such as "0.5_5", they are 0."""
    if not level:
        return 1.0
    weights = (shift.sum() if level == "sequence" else shift).clamp(-20, 20).exp()
    *lower, upper = map(float, bounds.split("_"))
    return weights * ((weights >= lower[0]) & (weights <= upper)) if lower else weights.clamp(max=upper)


def _accepted(shift: "Tensor", tests: str, limits: str) -> "Tensor":
    """The tokens that pass `tests`, such as "token_k1,seq_max_k2" with the `limits` "0.6_1.6,2.5"."""
    shift = shift.detach().clamp(-20, 20)
    estimates = {"k1": -shift, "k2": shift.square() / 2, "k3": shift.exp() - 1 - shift}
    accepted = shift.new_ones(shift.shape)
    for test, limit in zip(filter(None, tests.split(",")), cycle(limits.split(","))):
        *scope, estimator = test.strip().split("_")
        value = estimates[estimator] if scope == ["token"] else getattr(estimates[estimator], scope[1])()
        *lower, upper = map(float, limit.split("_"))
        if estimator == "k1":  # its limits are on the ratio itself
            value = value.exp()
            accepted = accepted * (value >= (lower[0] if lower else 1 / upper))
        accepted = accepted * (value <= upper)
    return accepted


@cache
def _loaded(file: str) -> dict[str, Any]:
    return runpy.run_path(expanduser(file))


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
