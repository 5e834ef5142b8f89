"""What an evaluation reports beside means: pass@k, maj@k and losses."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from math import comb
from statistics import fmean

import torch

from distrl.compiler.plan.calls import GroupScore, MeasureLoss, Train
from distrl.runtime import columns
from distrl.runtime.algorithms.counting import counted_tokens, totals_of
from distrl.runtime.algorithms.losses import Objective
from distrl.runtime.algorithms.micro_batch import Counted
from distrl.runtime.algorithms.rewards import finite_totals, group_sizes, scored_rows
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.errors import InputError
from distrl.runtime.sequences import Outputs


def group_scores(call: GroupScore, groups: torch.Tensor, rewards: Batch) -> Batch:
    """A prompt with fewer than `k` scored samples is unscored."""
    totals, scored = finite_totals(rewards, call.kind).tolist(), scored_rows(rewards).tolist()
    answers = _answers(call, rewards, totals) if call.kind == "majority" else []
    found: list[float | None] = []
    for size in group_sizes(groups):
        rows = [row for row in range(len(found), len(found) + size) if scored[row]]
        own, score = [totals[row] for row in rows], None
        if len(rows) >= call.k:
            score = majority(own, [answers[row] for row in rows], call.k) if answers else expected_best(own, call.k)
        found += [score] * size
    values = torch.tensor([score or 0.0 for score in found], dtype=torch.float32)
    return Batch(
        {columns.REWARD: values, columns.UNSCORED: torch.tensor([it is None for it in found], dtype=torch.bool)}
    )


def expected_best(rewards: Sequence[float], k: int) -> float:
    """Over all sets of k. A reward is the best of those whose other members are all below it."""
    sets = comb(len(rewards), k)
    return sum(reward * (comb(below, k - 1) / sets) for below, reward in enumerate(sorted(rewards)))


def majority(rewards: Sequence[float], answers: Sequence[Hashable], k: int) -> float:
    """The mean over consecutive sets of k. Tied answers share the vote, and a sample without an answer has none."""
    results = []
    for start in range(0, len(rewards) - k + 1, k):
        votes = defaultdict(list)
        for reward, answer in zip(rewards[start : start + k], answers[start : start + k], strict=True):
            if answer is not None:
                votes[answer].append(reward)
        most = max(map(len, votes.values()), default=0)
        winners = [fmean(each) for each in votes.values() if len(each) == most]
        results.append(fmean(winners) if winners else min(rewards[start : start + k]))
    return fmean(results)


def _answers(call: GroupScore, rewards: Batch, totals: list[float]) -> list[Hashable]:
    given = zip(rewards[columns.REWARD_EXTRAS], rewards[columns.REWARD_PARTS], strict=True)
    found = [texts.get(call.by, numbers.get(call.by)) for texts, numbers in given]
    answers = [None if it is None else str(it).strip() or None for it in found]
    if max(totals, default=0) >= 1 and not any(answers):
        raise InputError(f"`majority` votes on `{call.by}`, and the reward's function gave that for no sample")
    return list(answers)


def loss_on(
    call: MeasureLoss, rows: RowSource, share: list[int], scores: Batch, inputs: Mapping[str, RowSource], pairs: bool
) -> dict[str, float]:
    """As one update on this share of the rows would log it."""
    train = Train(id=call.id, role="", rows=call.rows, loss=call.loss, average=call.average)
    sizes = rows.fetch(columns=[columns.TRAINED, columns.GROUP])
    totals = partial(totals_of, sizes=sizes, rows=share, token_limit=1)
    counted = counted_tokens(train, sizes, inputs, pairs)
    masks = {place: Counted(tokens[share], totals(tokens)) for place, tokens in counted.items()}
    given = {name: source.fetch(share) for name, source in inputs.items()}
    objective = Objective(train, sizes.index(share), given, totals(sizes[columns.TRAINED]), None, masks)
    objective(Outputs(range(len(share)), scores.index(share)[columns.SCORES].values.double()))
    return {name: float(total) for name, total in objective.sums.items()}
