"""Draws tokens. Each completion's randomness comes from its own seed, whatever else is in the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distrl.runtime.errors import NonFiniteError
from distrl.runtime.sequences import Sampling

_BLOCK = 256


def draw(
    logits: Tensor, sampling: Sampling, sources: Sequence[np.random.Generator], lengths: Sequence[int]
) -> tuple[list[int], list[float]]:
    """The next token of completions of these lengths, and its log-prob in the distribution that it came from."""
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(1)
    allowed = log_probs[:, : sampling.token_limit]
    ends = [token for token in sampling.end_tokens if token < allowed.shape[1]]
    young = [row for row, length in enumerate(lengths) if length < sampling.min_new_tokens]
    if ends and young:
        allowed = allowed.clone()
        allowed[torch.tensor(young)[:, None], torch.tensor(ends)] = -torch.inf
    if sampling.temperature == 0:
        tokens = allowed.argmax(1)
        chosen = log_probs.gather(1, tokens[:, None]).squeeze(1)
    else:
        probabilities = _probabilities(allowed, sampling)
        tokens = _race(probabilities, sources)
        chosen = (probabilities.gather(1, tokens[:, None]).squeeze(1) / probabilities.sum(1)).log()
    if chosen.isnan().any():
        raise NonFiniteError("the generator's logits are not finite: its weights have diverged, or its dtype overflows")
    return tokens.tolist(), chosen.tolist()


def _probabilities(scores: Tensor, sampling: Sampling) -> Tensor:
    probabilities = scores.softmax(1)
    top_k = sampling.top_k if 0 < sampling.top_k < scores.shape[1] else 0
    if not top_k and sampling.top_p >= 1:
        return probabilities
    best = probabilities.topk(top_k).values if top_k else probabilities.sort(descending=True).values
    least = best[:, -1:]
    if sampling.top_p < 1:
        mass = best.cumsum(1)
        least = best.gather(1, (mass[:, :-1] < sampling.top_p * mass[:, -1:]).sum(1, keepdim=True))
    return probabilities.masked_fill_(probabilities < least, 0)


def _race(probabilities: Tensor, sources: Sequence[np.random.Generator]) -> Tensor:
    """Picks a block of the vocabulary and then a token in it, each by a race of exponential clocks.

    Rounding rarely changes a race's winner, whereas it shifts every boundary of a cumulative sum, so tokens repeat
    across layouts. Two levels need a few hundred random numbers in place of one for each token.
    """
    if padding := -probabilities.shape[1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    times = np.stack([source.standard_exponential(blocks.shape[1] + _BLOCK) for source in sources])
    clocks = torch.from_numpy(times).to(blocks.device)
    block = (blocks.sum(2) / clocks[:, _BLOCK:]).argmax(1)
    within = (blocks[torch.arange(len(blocks), device=blocks.device), block] / clocks[:, :_BLOCK]).argmax(1)
    tokens: Tensor = block * _BLOCK + within
    return tokens
