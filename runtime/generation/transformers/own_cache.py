"""Rows that are decoded together with a model's own cache, and the start-up check of what that cache gets right."""

import inspect
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from distrl.runtime.engine.transformers.batches import Padded
from distrl.runtime.engine.transformers.engine import TransformersEngine
from distrl.runtime.engine.transformers.probes import acts_far

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by the model and the version of transformers


class Caching(Enum):
    """From the fastest to the safest."""

    PADDED = "it samples with the model's own cache, whose rows are padded and share no pages"
    EQUAL = "it samples with the model's own cache, and only prompts of one length together"
    NONE = "it computes whole rows again for each token, since the model's own cache failed a trial"


class Rows:
    def __init__(self, engine: TransformersEngine, caching: Caching, rows: Sequence[Sequence[int]]) -> None:
        self._engine, self._network, self._caching = engine, engine.network, caching
        self._takes = inspect.signature(self._network.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), _CACHE_NAMES[-1])
        self._rows, self._cache = [list(row) for row in rows], None
        width = max(map(len, rows))
        self._mask = self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])

    def start(self) -> Tensor:
        """The logits that follow each row."""
        if self._caching is Caching.NONE:
            return self._whole()
        # Padding repeats the row's first token, since the model may give a fixed one a meaning.
        return self._cached(self._tensor([row[:1] * (self._mask.shape[1] - len(row)) + row for row in self._rows]))

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        """The rows become these of them, each with one more token. A row may be left out, or taken several times."""
        if self._caching is Caching.NONE:
            self._rows = [[*self._rows[parent], token] for parent, token in zip(parents, tokens, strict=True)]
            return self._whole()
        if parents != list(range(len(self._mask))):
            assert self._cache is not None
            self._cache.reorder_cache(index := self._tensor(parents))
            self._mask = self._mask[index]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._cached(self._tensor(tokens)[:, None])

    def _cached(self, tokens: Tensor) -> Tensor:
        # A pure state-space model masks its new tokens alone.
        new, is_recurrent = tokens.shape[1], hasattr(self._network.skeleton.text_config, "state_size")
        arguments: dict[str, Any] = {"input_ids": tokens, "use_cache": True, self._cache_name: self._cache}
        if "attention_mask" in self._takes:
            arguments["attention_mask"] = self._mask[:, -new:] if is_recurrent else self._mask
        if "position_ids" in self._takes:
            arguments["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        self._network.use_attention(packed=False)
        with self._engine.timed(Padded(tokens, self._mask.shape[1] - new)):
            output = self._network.call(lambda head, states: head(states[:, -1:]), **arguments)
        self._cache = next(output[name] for name in _CACHE_NAMES if name in output)
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def _whole(self) -> Tensor:
        width = max(map(len, self._rows))
        tokens = self._tensor([row + row[-1:] * (width - len(row)) for row in self._rows])
        ends = self._tensor([line * width + len(row) - 1 for line, row in enumerate(self._rows)])
        return self._network.own_logits(Padded(tokens), ends).float()

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._engine.device)


def sound_caching(engine: TransformersEngine) -> Caching:
    """The fastest way that gives the logits of whole rows."""
    probes = engine.probes
    first, second, further = probes.tokens.tolist()

    def logits(caching: Caching, short: int) -> Tensor:
        rows = Rows(engine, caching, [first[:-2], second[:short]])
        return torch.cat([rows.start(), rows.extend([1, 0, 1], further[:3]), rows.extend([2, 1], further[2:4])])

    def is_sound(caching: Caching, short: int) -> bool:
        return probes.passes(lambda: probes.agree(logits(caching, short), logits(Caching.NONE, short)))

    if not acts_far(engine.skeleton.text_config) and is_sound(Caching.PADDED, 2):
        return Caching.PADDED
    return Caching.EQUAL if is_sound(Caching.EQUAL, len(first) - 2) else Caching.NONE
