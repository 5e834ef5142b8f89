"""Episodes as the rows of a batch, and what their environment has to say of them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from distrl.runtime import columns
from distrl.runtime.batch import Batch, Ragged, RowSource
from distrl.runtime.episodes.protocol import Episode


def episode_rows(prompts: Batch, groups: list[int], episodes: list[Episode], no_experts: torch.Tensor | None) -> Batch:
    """`prompts` has a row for each episode. Where experts are replayed, `no_experts` has their shape for no token."""
    tokens = ragged([it.tokens for it in episodes], np.int64)
    log_probs = ragged([it.log_probs for it in episodes], np.float32)
    if no_experts is not None:
        chosen = [torch.cat([no_experts, *map(torch.from_numpy, it.experts)]) for it in episodes]
        prompts = prompts.with_columns({columns.EXPERTS: Ragged.from_rows(chosen)})
    return prompts.with_columns(
        {
            columns.TOKENS: tokens,
            columns.LENGTH: tokens.lengths,
            columns.SEGMENTS: ragged([it.segments for it in episodes], np.int64),
            columns.TARGETS: ragged([it.targets for it in episodes], np.bool_),
            columns.TRAINED: log_probs.lengths,
            columns.GROUP: torch.tensor(groups, dtype=torch.int64),
            columns.SHARED: torch.zeros(len(episodes), dtype=torch.int64),
            columns.COMPLETION: [it.completion for it in episodes],
            columns.SAMPLED_LOG_PROBS: log_probs,
            columns.FINISHED: torch.tensor([not it.truncated for it in episodes], dtype=torch.bool),
            columns.MESSAGES: [it.messages for it in episodes],
            columns.EPISODE: [it.account for it in episodes],
            columns.STEP_REWARDS: ragged([it.rewards for it in episodes], np.float32),
        }
    )


def rewards_of(episodes: RowSource, by_turn: bool) -> Batch:
    """An episode whose agent or `get_reward` returned None is unscored."""
    rows = episodes.fetch(columns=[columns.EPISODE, columns.STEP_REWARDS])
    own = [it["reward"] for it in rows[columns.EPISODE]]
    rewards: dict[str, Any] = {
        columns.REWARD: torch.tensor([it or 0.0 for it in own], dtype=torch.float32),
        columns.UNSCORED: torch.tensor([it is None for it in own], dtype=torch.bool),
    }
    return Batch(rewards | ({columns.TOKEN_REWARDS: rows[columns.STEP_REWARDS]} if by_turn else {}))


def ragged(rows: Sequence[Sequence[Any]], dtype: Any) -> Ragged:
    return Ragged(torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype)), list(map(len, rows)))
