"""The tensors that a loss term reads, and the ways to average and weight what it gives."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from distrl.compiler.plan.calls import LossTerm, Train
from distrl.compiler.plan.losses import OnSamples, cap_of, keep_of
from distrl.compiler.plan.roles import Symbol
from distrl.runtime.algorithms.rewards import row_sums
from distrl.runtime.batch import Batch
from distrl.runtime.columns import AGE, GROUP, SAMPLED_LOG_PROBS, SCORES, TRAINED
from distrl.runtime.sequences import Outputs
from distrl.runtime.transfer import upload
from distrl.runtime.user_code import parameters_of


@dataclass(frozen=True)
class Totals:
    """Counts of a whole mini-batch, over every rank."""

    rows: int
    tokens: int
    token_limit: int  # the most tokens that a sampled row could have
    groups: int = 0  # a pair is one


@dataclass(frozen=True)
class Counted:
    """What a term with a `where` counts."""

    tokens: Tensor  # in each of the rank's rows
    totals: Totals
    shares: Tensor | None = None  # where the rows are segments, each one's part of its episode's tokens


@dataclass
class MiniBatch:
    """One dp rank's rows of it. `sums` gathers the rank's share of each logged mean."""

    call: Train
    rows: Batch
    inputs: Mapping[str, Batch]
    totals: Totals
    sampled: OnSamples | None = None  # given where a policy trains on samples
    counted: Mapping[int, Counted] = field(default_factory=dict)  # by the term's place; absent where all counts
    shares: Tensor | None = None  # as in `Counted`
    sums: dict[str, Tensor] = field(default_factory=lambda: defaultdict(lambda: torch.zeros(())))


class MicroBatch:
    """Flat per-token tensors for the rows of one pass, and the ways to average them."""

    def __init__(self, whole: MiniBatch, outputs: Outputs) -> None:
        self._whole, self.rows = whole, list(outputs.rows)
        self.call, self.totals, self.sampled = whole.call, whole.totals, whole.sampled
        self.scores, self._entropy, self._scores_at = outputs.scores, outputs.entropy, outputs.scores_at
        self._own_lengths: Tensor = whole.rows[TRAINED][self.rows]
        self.lengths = self.upload(self._own_lengths)
        self.metric_makers: dict[object, Symbol] = {}  # of the metrics that custom losses have returned
        self.custom_row_mean = False  # a weighted custom loss gave one number for each row

    def input(self, call: str) -> Batch:
        return self._whole.inputs[call].index(self.rows).map_tensors(self.upload)

    def tokens(self, call: str, column: str) -> Tensor:
        values: Tensor = self.input(call)[column].values
        return values

    @property
    def entropy(self) -> Tensor:
        assert self._entropy is not None
        return self._entropy

    @cached_property
    def old(self) -> Tensor:
        """The trainer's log-probs before this step's first update."""
        return self.tokens(self.call.old_log_probs, SCORES) if self.call.old_log_probs else self.scores.detach()

    def scores_at(self, temperature: float) -> Tensor:
        if temperature == self.call.temperature:
            return self.scores
        assert self._scores_at is not None
        return self._scores_at(temperature)

    def scores_for(self, term: LossTerm) -> Tensor:
        if self.sampled is None:
            return self.scores
        tempered = self.sampled.tempered[self._place(term)] or corrects_itself(term)
        return self.scores_at(self.sampled.temperature if tempered else 1.0)

    @cached_property
    def sampled_log_probs(self) -> Tensor:
        values: Tensor = self._whole.rows[SAMPLED_LOG_PROBS][self.rows].values
        return self.upload(values)

    @property
    def ages(self) -> Tensor | None:
        return self.upload(self._whole.rows[AGE][self.rows].values) if AGE in self._whole.rows else None

    @cached_property
    def mismatch(self) -> Tensor:
        """The trainer's old log-probs less the sampler's."""
        assert self.sampled is not None
        with torch.no_grad():
            old = self.old if self.call.old_log_probs else self.scores_at(self.sampled.temperature)
            return old - self.sampled_log_probs

    def is_weighted(self, term: LossTerm) -> bool:
        return self.sampled is not None and self.sampled.weighted[self._place(term)] and not corrects_itself(term)

    def weights(self, term: LossTerm, gaps: Callable[[Tensor], Tensor] = lambda gap: gap) -> Tensor | float:
        """Truncated importance weights. A row's is the geometric mean of its tokens', as in GSPO's ratio."""
        if not self.is_weighted(term):
            return 1.0
        ratios, cap = gaps(self.mismatch).exp(), cap_of(term, self.call)
        return (ratios.clamp(max=cap) if cap else 1.0) * is_kept(ratios, term)

    def upload(self, values: Tensor) -> Tensor:
        return upload(values, self.scores.device)

    def _place(self, term: LossTerm) -> int:
        return next(place for place, other in enumerate(self.call.loss) if other is term)

    def everything(self) -> "Average":
        return Average(self, None, self._own_lengths, self.totals, self._whole.shares)

    def counted_by(self, term: LossTerm) -> "Average":
        if (counted := self._whole.counted.get(self._place(term))) is None:
            return self.everything()
        tokens = counted.tokens[self.rows]
        mask = (tokens > 0).repeat_interleave(self._own_lengths)
        if term.where:
            mask &= self._whole.inputs[term.where].index(self.rows)[SCORES].values != 0
        return Average(self, mask, tokens, counted.totals, counted.shares)

    def groups(self) -> list[list[int]]:
        """The places of each group's rows in this pass, in the mini-batch's order, whatever the engine's is."""
        numbers = self._whole.rows[GROUP].tolist()
        places = sorted(range(len(self.rows)), key=self.rows.__getitem__)
        return [list(group) for _, group in groupby(places, lambda place: numbers[self.rows[place]])]

    def log(self, name: str, share: Tensor) -> None:
        sums = self._whole.sums
        sums[name] = sums[name] + share.detach()

    def log_term(self, term: LossTerm, name: str, share: Tensor) -> None:
        """Terms of one kind, or of one function, log under `name`, `name_2` and so on."""
        alike = [other for other in self.call.loss if (other.kind, other.function) == (term.kind, term.function)]
        number = next(number for number, other in enumerate(alike, 1) if other is term)
        self.log(name if number == 1 else f"{name}_{number}", share)


class Average:
    """Sums over the tokens that count, divided by counts of the whole mini-batch."""

    def __init__(
        self, micro: MicroBatch, mask: Tensor | None, tokens: Tensor, totals: Totals, shares: Tensor | None
    ) -> None:
        """The tensors are on the host, so that nothing has to wait for the device."""
        self._micro, self._totals, self.tokens_by_row = micro, totals, tokens
        self._tokens = micro.lengths if mask is None else micro.upload(tokens)
        self._places = None if mask is None else micro.upload(mask.nonzero()[:, 0])
        self._shares = None if shares is None else micro.upload(shares[micro.rows])

    def as_parts(self, values: Tensor, rows: list[int] | None = None) -> Tensor:
        """Of a value for each row, or for these. An episode's segments together weigh as much as one row."""
        if self._shares is None:
            return values
        return values * (self._shares if rows is None else self._shares[self._micro.upload(torch.tensor(rows))])

    def counted(self, values: Tensor) -> Tensor:
        """Of a flat per-token tensor."""
        return values if self._places is None else values.index_select(0, self._places)

    def row_sums(self, values: Tensor) -> Tensor:
        return row_sums(self.counted(values), self._tokens)

    def row_means(self, values: Tensor) -> Tensor:
        return self.row_sums(values) / self._tokens.clamp(min=1)

    def by_token(self, values: Tensor) -> Tensor:
        """Each row's value at each of its tokens. The size is given, so that the host need not wait for it."""
        return values.repeat_interleave(self._micro.lengths, output_size=len(self._micro.scores))

    def over_tokens(self, values: Tensor) -> Tensor:
        return self.over_counted(self.counted(values))

    def over_counted(self, values: Tensor) -> Tensor:
        return values.sum() / max(self._totals.tokens, 1)

    def over_rows(self, values: Tensor) -> Tensor:
        """Of a value for each row that counts, and 0 or nothing for the others."""
        return values.sum() / max(self._totals.rows, 1)

    def over_groups(self, values: Tensor) -> Tensor:
        return values.sum() / max(self._totals.groups, 1)

    def mean(self, values: Tensor) -> Tensor:
        return self.mean_of_counted(self.counted(values))

    def mean_of_counted(self, values: Tensor) -> Tensor:
        """Of per-token losses, as the call's `average` says."""
        if self._micro.call.average == "rows":
            return self.over_rows(self.as_parts(row_sums(values, self._tokens) / self._tokens.clamp(min=1)))
        if self._micro.call.average == "limit":
            return self.over_rows(values) / self._totals.token_limit
        return self.over_counted(values)


def is_kept(ratios: Tensor, term: LossTerm) -> Tensor | float:
    """1 where an importance ratio lies within the term's `keep`, and else 0."""
    keep = keep_of(term)
    return ((ratios >= keep[0]) & (ratios <= keep[1])).to(ratios.dtype) if keep else 1.0


def corrects_itself(term: LossTerm) -> bool:
    """A function that asks for the sampler's log-probs forms its own ratio, which a weight would count twice."""
    return "sampled_log_probs" in parameters_of(term.function) - term.inputs.keys() - term.settings.keys()
