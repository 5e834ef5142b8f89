"""Which of each prompt's samples a filter keeps."""

import torch
from torch import Tensor

from distrl.compiler.plan.calls import Filter
from distrl.runtime.algorithms.rewards import finite_totals, group_sizes, scored_rows
from distrl.runtime.batch import Batch
from distrl.runtime.columns import GROUP, TRAINED


def kept_rows(call: Filter, samples: Batch, rewards: Batch) -> Tensor:
    """Their numbers. A row that no reward scored, or that has nothing to train, is neither the best nor the worst."""
    totals, scored = finite_totals(rewards, call.keep).tolist(), scored_rows(rewards).tolist()
    usable = (samples[TRAINED] > 0).tolist()
    kept, start = [], 0
    for size in group_sizes(samples[GROUP]):
        group, start = range(start, start + size), start + size
        ranked = sorted(
            (row for row in group if usable[row] and (scored[row] or call.keeps_all)), key=lambda row: -totals[row]
        )
        differ = call.keeps_all or (bool(ranked) and totals[ranked[0]] > totals[ranked[-1]])
        if call.keep == "best":
            kept += sorted(ranked[: call.k])
        elif differ and call.keep == "informative":
            kept += group
        elif differ and len(ranked) > 1:
            kept += [ranked[0], min(ranked[1:], key=totals.__getitem__)]
    return torch.tensor(kept, dtype=torch.int64)
