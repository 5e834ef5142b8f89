"""Draws tokens on the device, without reading it. A draw depends on its seed and place, whatever else is drawn."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distrl.runtime.generation.protocol import Request, Sampling

_BLOCK = 256
# SplitMix64's constants, as int64.
_STRIDE, _FIRST, _SECOND = (it - 2**64 for it in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@dataclass(frozen=True)
class Draws:
    """The settings of some samples, one row each. The flags spare passes over the logits."""

    seeds: Tensor
    drawn: Tensor  # tokens so far
    min_new_tokens: Tensor
    temperatures: Tensor  # 1 where greedy
    greedy: Tensor
    cuts: dict[tuple[float, int], Tensor | None]  # the rows of each top_p and top_k; None where all have the same
    any_young: bool
    any_scaled: bool
    any_greedy: bool
    any_random: bool

    @staticmethod
    def of(samples: list[tuple[Request, int, int]], device: torch.device) -> "Draws":
        """Each sample is its request, the index of its seed, and its tokens so far."""
        rows = [(it.seeds[index], drawn, it.min_new_tokens, it.temperature == 0) for it, index, drawn in samples]
        seeds, drawn, min_new_tokens, greedy = torch.tensor(rows, device=device).unbind(1)
        temperatures = [request.temperature for request, _, _ in samples]
        cuts = defaultdict(list)
        for row, (request, _, _) in enumerate(samples):
            cuts[request.top_p, request.top_k].append(row)
        return Draws(
            seeds,
            drawn,
            min_new_tokens,
            torch.tensor([each or 1.0 for each in temperatures], dtype=torch.float32, device=device),
            greedy.bool(),
            {cut: torch.tensor(own, device=device) if len(cuts) > 1 else None for cut, own in cuts.items()},
            any_young=any(count < request.min_new_tokens for request, _, count in samples),
            any_scaled=any(each not in (0, 1) for each in temperatures),
            any_greedy=not all(temperatures),
            any_random=any(temperatures),
        )

    def later(self, steps: int) -> "Draws":
        return replace(self, drawn=self.drawn + steps) if steps else self


class Sampler:
    def __init__(self, sampling: Sampling, vocab: int, device: torch.device) -> None:
        self._vocab = min(vocab, sampling.token_limit or vocab)
        ends = sorted(token for token in sampling.end_tokens if token < self._vocab)
        self._ends = torch.tensor(ends, dtype=torch.int64, device=device)
        self._blocks = -(-self._vocab // _BLOCK)
        self._clock_numbers = torch.arange(1, self._blocks + _BLOCK + 1, device=device)

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Each row's token, and its log-prob in the distribution that it came from. It overwrites `logits`."""
        logits = logits[:, : self._vocab]
        if draws.any_scaled:
            logits /= draws.temperatures[:, None]
        if draws.any_young:
            bans = torch.where(draws.drawn < draws.min_new_tokens, -torch.inf, 0.0)
            logits.index_add_(1, self._ends, bans[:, None].expand(-1, len(self._ends)))
        probabilities = logits.softmax(1)
        if not draws.any_greedy:
            return self._race(self._cut_all(probabilities, draws), draws)
        best = logits.argmax(1)
        log_probs = probabilities.gather(1, best[:, None])[:, 0].log()
        if not draws.any_random:
            return best, log_probs
        tokens, chances = self._race(self._cut_all(probabilities, draws), draws)
        return torch.where(draws.greedy, best, tokens), torch.where(draws.greedy, log_probs, chances)

    def _cut_all(self, probabilities: Tensor, draws: Draws) -> Tensor:
        for cut, rows in draws.cuts.items():
            if rows is None:
                return self._cut(probabilities, *cut)
            probabilities[rows] = self._cut(probabilities[rows], *cut)
        return probabilities

    def _cut(self, probabilities: Tensor, top_p: float, top_k: int) -> Tensor:
        top_k = top_k if top_k < self._vocab else 0
        if not top_k and top_p >= 1:
            return probabilities
        best = probabilities.topk(top_k).values if top_k else _descending(probabilities)
        least = best[:, -1:]
        if top_p < 1:
            mass = best.cumsum(1)
            least = best.gather(1, (mass[:, :-1] < top_p * mass[:, -1:]).sum(1, keepdim=True))
        return probabilities.masked_fill_(probabilities < least, 0)

    def _race(self, probabilities: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Picks a block of the vocabulary and then a token in it, each by a race of exponential clocks.

        Rounding rarely changes a race's winner, whereas it shifts every boundary of a cumulative sum, so tokens repeat
        across layouts. Two levels need a few hundred random numbers in place of one for each token.
        """
        if padding := -self._vocab % _BLOCK:
            probabilities = torch.nn.functional.pad(probabilities, (0, padding))
        blocks = probabilities.unflatten(1, (-1, _BLOCK))
        masses, clocks = blocks.sum(2), self._clocks(draws)
        block = (masses / clocks[:, _BLOCK:]).argmax(1, keepdim=True)
        inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
        within = (inside / clocks[:, :_BLOCK]).argmax(1, keepdim=True)
        return (block * _BLOCK + within)[:, 0], (inside.gather(1, within)[:, 0] / masses.sum(1)).log()

    def _clocks(self, draws: Draws) -> Tensor:
        """SplitMix64 is a hash of a counter, so a sample needs no state, and a preempted one goes on unchanged."""
        counters = (draws.drawn * len(self._clock_numbers))[:, None] + self._clock_numbers
        bits = counters.mul_(_STRIDE).add_(draws.seeds[:, None])
        bits = bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST)
        bits = bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND)
        bits = bits.bitwise_xor_(_shifted(bits, 31))
        return _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52).log_().neg_()


def _descending(probabilities: Tensor) -> Tensor:
    if not probabilities.is_cpu:
        return probabilities.sort(descending=True).values
    # numpy sorts with vector instructions and without indices, over ten times as fast as torch.
    negated = probabilities.neg()
    negated.numpy().sort()
    return negated.neg_()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, filling with zeros: torch would fill with the sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)
