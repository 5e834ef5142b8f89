"""Which of a batch's rows and tokens each loss term counts. Every rank works out the same."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from distrl.compiler.plan.calls import Train
from distrl.compiler.plan.losses import TRAITS
from distrl.runtime.algorithms.micro_batch import Totals
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.columns import GROUP, NONZERO, REWARD, SIGNAL, TRAINED, UNSCORED


def counted_tokens(call: Train, sizes: Batch, inputs: Mapping[str, RowSource], are_pairs: bool) -> dict[int, Tensor]:
    """In each row, by the place of each term that does not count all."""
    counted = {}
    for place, term in enumerate(call.loss):
        takes = "rows" if not are_pairs else "pair" if term.per == "pair" else TRAITS[term.kind].on_pairs
        given = (inputs[id] for id in term.inputs.values() if term.function)
        unscored = [it.fetch(columns=[UNSCORED])[UNSCORED] for it in given if {REWARD, UNSCORED} <= set(it.columns)]
        if term.where is None and takes != "chosen" and not unscored:
            continue
        tokens = inputs[term.where].fetch(columns=[NONZERO])[NONZERO] if term.where else sizes[TRAINED]
        if unscored:  # the function would take their 0 for a reward
            tokens = tokens * ~torch.stack(unscored).any(0)
        if takes == "chosen":
            tokens = tokens * (torch.arange(len(tokens)) % 2 == 0)
        elif takes == "pair":  # which needs both of its sides
            tokens = tokens * (tokens.view(-1, 2) > 0).all(1).repeat_interleave(2)
        counted[place] = tokens
    return counted


def totals_of(tokens: Tensor, sizes: Batch, rows: Sequence[int], token_limit: int) -> Totals:
    own = tokens[list(rows)]
    groups = sizes[GROUP][list(rows)][own > 0].unique_consecutive()
    return Totals(int((own > 0).sum()), int(own.sum()), token_limit, len(groups))


def rows_with_gradient(
    call: Train, counted: Mapping[int, Tensor], inputs: Mapping[str, RowSource], rows: int
) -> list[bool]:
    """A row with no advantage adds nothing to a policy gradient. It still counts in the means."""
    wanted = torch.zeros(rows, dtype=torch.bool)
    for place, term in enumerate(call.loss):
        own = counted[place] > 0 if place in counted else torch.ones_like(wanted)
        if TRAITS[term.kind].policy_gradient:
            own &= inputs[term.inputs["advantages"]].fetch(columns=[SIGNAL])[SIGNAL]
        wanted |= own
    result: list[bool] = wanted.tolist()
    return result
