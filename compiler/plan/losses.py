"""What the compiler and the runtime know of each kind of loss term."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from distrl.compiler.plan.calls import Call, LossTerm, Train, Value
from distrl.compiler.plan.graph import on_own_samples, sampling_of

ROWS = ("samples", "examples", "pairs")


@dataclass(frozen=True, kw_only=True)
class Traits:
    trains: tuple[str, ...] = ("policy",)  # kinds of role
    rows: tuple[str, ...] = ROWS  # types of rows
    policy_gradient: bool = False  # it is zero on a row whose advantages are
    old_ratio: bool = False  # it clips a ratio to the old log-probs
    row_mean: bool = False  # a mean over rows, whatever `average` says
    on_pairs: Literal["rows", "pair", "chosen"] = "rows"  # it takes each side by itself, both together, or one
    # On which samples it reads log-probs at the sampling temperature, and on which it is importance-weighted.
    # A policy's own are those of a generator that syncs from it; any other generator is a teacher.
    tempered: Literal["all", "own", "none"] = "all"
    weighted: Literal["all", "own", "none"] = "none"


TRAITS = {
    "ppo_clip": Traits(policy_gradient=True, old_ratio=True, weighted="all"),
    "gspo": Traits(policy_gradient=True, old_ratio=True, weighted="all", row_mean=True),
    "cispo": Traits(policy_gradient=True),
    "kl": Traits(),
    "entropy": Traits(),
    "cross_entropy": Traits(on_pairs="chosen", tempered="none"),
    "value_loss": Traits(trains=("critic",), rows=("samples",), tempered="none"),
    "dpo": Traits(rows=("pairs",), row_mean=True, on_pairs="pair"),
    "custom": Traits(trains=("policy", "critic"), tempered="own", weighted="own"),
}


def has_policy_gradient(loss: Iterable[LossTerm]) -> bool:
    return any(TRAITS[term.kind].policy_gradient for term in loss)


def has_old_ratio(loss: Iterable[LossTerm]) -> bool:
    return any(TRAITS[term.kind].old_ratio for term in loss)


def cap_of(term: LossTerm, train: Train) -> float | None:
    cap: float | None = term.settings.get("cap", train.cap) if TRAITS[term.kind].policy_gradient else train.cap
    return cap


def keep_of(term: LossTerm) -> list[float] | None:
    """A custom loss's settings are its function's own."""
    return term.settings.get("keep") if TRAITS[term.kind].policy_gradient else None


@dataclass(frozen=True, kw_only=True)
class OnSamples:
    """How a policy's update treats sampled rows."""

    temperature: float  # of the sampler's log-probs: 1 for greedy samples
    tempered: tuple[bool, ...]  # for each term, whether it reads log-probs at that temperature, or else at 1
    weighted: tuple[bool, ...]  # for each term, whether it is importance-weighted


def on_samples(by_id: Mapping[str, Call], train: Train) -> OnSamples | None:
    sampling = sampling_of(by_id, train.rows)
    if sampling is None or _value(by_id, train.rows).type == "pairs":  # those are trained as pairs from a file are
        return None
    these = ("all", "own") if on_own_samples(by_id, train) else ("all",)

    def corrects(term: LossTerm) -> bool:
        """A greedy sampler gives one token all the probability, so no weight can turn its samples into the policy's."""
        return sampling.temperature > 0 and bool(cap_of(term, train) or keep_of(term))

    def reads_log_probs(term: LossTerm) -> bool:
        """Those are at the sampling temperature, so the term's own must be too."""
        return term.reads_old or any(_value(by_id, id).type == "log_probs" for id in term.inputs.values())

    return OnSamples(
        temperature=train.sampling_temperature or sampling.temperature or 1.0,
        tempered=tuple(TRAITS[term.kind].tempered in these or reads_log_probs(term) for term in train.loss),
        weighted=tuple(corrects(term) and TRAITS[term.kind].weighted in these for term in train.loss),
    )


def temperatures_of(by_id: Mapping[str, Call], train: Train) -> int:
    """At how many its loss reads log-probs, each from logits of its own."""
    sampled = on_samples(by_id, train)
    return (
        len(set(sampled.tempered))
        if sampled and (sampled.temperature != 1 or "sampling_temperature" in train.schedules)
        else 1
    )


def may_need_entropy(train: Train) -> bool:
    return any(term.kind in ("entropy", "custom") for term in train.loss)


def keeps_groups(by_id: Mapping[str, Call], train: Train) -> bool:
    """Whether the rows of a pair or a group must meet in one pass."""
    return _value(by_id, train.rows).type == "pairs" or any(term.per == "group" for term in train.loss)


def as_passed(by_id: Mapping[str, Call], rows: str, call: Call) -> tuple[Value, int]:
    """The call's rows, where a pair or a group that stays whole counts as one, and the sequences in each."""
    value = _value(by_id, rows)
    if value.type == "pairs":
        return value, 2
    if isinstance(call, Train) and keeps_groups(by_id, call):
        return replace(value, rows=value.rows and -(-value.rows // value.group), group=1), value.group
    return value, 1


def _value(by_id: Mapping[str, Call], id: str) -> Value:
    value = by_id[id].result
    assert value is not None
    return value
