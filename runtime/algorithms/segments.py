"""An episode's row holds several sequences. An engine takes each by itself, and a loss still counts the row once."""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from distrl.runtime import columns
from distrl.runtime.algorithms.micro_batch import Counted, MiniBatch
from distrl.runtime.algorithms.rewards import row_sums
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.sequences import Row


class Segments:
    """Those of some episodes, in order."""

    def __init__(self, episodes: Batch) -> None:
        self._episodes, sizes = episodes, episodes[columns.SEGMENTS]
        self.counts: Tensor = sizes.lengths
        self.rows = torch.repeat_interleave(self.counts)  # each one's episode
        self._sizes = sizes.values
        self.trained = row_sums(episodes[columns.TARGETS].values.long(), sizes.values)

    def engine_rows(self) -> list[Row]:
        episodes, sizes = self._episodes, self._sizes
        tokens, targets = (Ragged(episodes[it].values, sizes) for it in (columns.TOKENS, columns.TARGETS))
        experts = (
            Ragged(episodes[columns.EXPERTS].values, sizes - 1) if columns.EXPERTS in episodes else [None] * len(sizes)
        )
        fields = zip(tokens, targets, episodes[columns.GROUP][self.rows].tolist(), experts, strict=True)
        rows = [Row(own, mask, group, experts=chosen) for own, mask, group, chosen in fields]
        return [it for _, group in groupby(rows, lambda row: row.group) for it in _sharing(list(group))]

    def joined(self, by_segment: list[Tensor]) -> Ragged:
        """Values for each segment's targets, as those of the episodes."""
        return Ragged(Ragged.from_rows(by_segment, torch.float32).values, self._episodes[columns.TRAINED])

    def spread(self, batch: MiniBatch) -> None:
        """Gives each segment a row of its own in the mini-batch, and its share of its episode's tokens."""
        lengths, masks = self._episodes[columns.TRAINED], {}
        for place, counted in batch.counted.items():
            mask = (counted.tokens > 0).repeat_interleave(lengths)
            if where := batch.call.loss[place].where:
                mask &= batch.inputs[where][columns.SCORES].values != 0
            tokens = row_sums(mask.long(), self.trained)
            masks[place] = Counted(tokens, counted.totals, tokens / counted.tokens[self.rows].clamp(min=1))
        by_token = (it for it in (columns.GROUP, columns.SAMPLED_LOG_PROBS, columns.AGE) if it in batch.rows)
        batch.rows = self._split(batch.rows.select(by_token)).with_columns({columns.TRAINED: self.trained})
        batch.inputs = {name: self._split(values) for name, values in batch.inputs.items()}
        batch.counted, batch.shares = masks, self.trained / lengths[self.rows]

    def _split(self, values: Batch) -> Batch:
        by_token = {name: Ragged(it.values, self.trained) for name, it in values.items() if isinstance(it, Ragged)}
        split = values.select(it for it in values.columns if it not in by_token).index(self.rows).with_columns(by_token)
        if columns.TOKEN_REWARDS not in split:
            return split
        is_last = self.rows.diff(append=torch.tensor([-1])) != 0  # a row's own reward goes to its last token
        return split.with_columns({columns.REWARD: split[columns.REWARD] * is_last})


def longest_segments(episodes: Batch) -> Tensor:
    return torch.tensor([max(it.tolist(), default=0) for it in episodes[columns.SEGMENTS]], dtype=torch.int64)


def _sharing(group: list[Row]) -> list[Row]:
    """What a group's segments have in common is known only now: `reset` and agents write their own prompts."""
    shared = min(int(row.targets.int().argmax()) for row in group)
    for row in group[1:]:
        if len(differing := (row.tokens[:shared] != group[0].tokens[:shared]).nonzero()):
            shared = int(differing[0])
    return [replace(row, shared=shared) for row in group]
