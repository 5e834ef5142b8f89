"""A gated delta net's convolution and recurrence, over packed rows that may share their beginnings.

For each head, a state S of [key size, value size] follows the tokens of a row:

    S = exp(decay) * S;  S += beta * outer(key, value - key @ S);  output = query @ S

Rows are cut into chunks, also wherever one row parts from another. All that lies inside a chunk is solved for all
chunks at once. What remains is one product for each step down the tree of chunks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distrl.compiler.plan.kernels import DELTA_CHUNK
from distrl.runtime.kernels.spans import select, selection
from distrl.runtime.transfer import upload

# Consecutive tokens: the first's place, their number, and the place of the token before them, unless they start a row.
Run = tuple[int, int, int | None]


class DeltaInputs(NamedTuple):
    mixed: Tensor  # [tokens, channels]: all queries, all keys, all values, before the convolution
    filters: Tensor  # [channels, taps]
    decay: Tensor  # [tokens, value heads], in fp32
    beta: Tensor
    key_heads: int
    key_size: int


class RecurrentState(NamedTuple):
    """All that later tokens need of each row so far."""

    history: Tensor  # [rows, taps - 1, channels], oldest first
    state: Tensor  # [rows, value heads, key size, value size], in fp32


class _Chunk(NamedTuple):
    depth: int
    start: int
    stop: int
    parent: int  # the place of its parent's last token, or at depth 0 the number of its row


class Forest:
    """The order of a packed batch's tokens, as tables on the device."""

    def __init__(self, runs: Sequence[Run], taps: int, device: torch.device) -> None:
        runs, kept = sorted(runs), taps - 1
        tokens = sum(length for _, length, _ in runs)
        roots = [start for start, _, before in runs if before is None]
        self.rows = len(roots)
        # Each row's history follows the tokens.
        previous = np.arange(tokens + self.rows * kept) - 1
        previous[[start for start, _, before in runs if before is not None]] = [b for *_, b in runs if b is not None]
        previous[roots] = tokens + kept * np.arange(1, self.rows + 1) - 1
        ends = np.array([start + length - 1 for start, length, _ in runs])
        back = [np.arange(tokens)]
        for _ in range(kept):
            back.append(previous[back[-1]])
        self.earlier = upload(np.stack(back[::-1]), device)  # for each tap
        self.latest = upload(np.stack(back[::-1])[1:, ends].T.ravel(), device)

        chunks = sorted(_chunks(runs))
        self.size = max(chunk.stop - chunk.start for chunk in chunks)
        members, results = np.full((len(chunks), self.size), tokens), np.empty(tokens, np.int64)
        for number, (_, start, stop, _) in enumerate(chunks):
            members[number, : stop - start] = np.arange(start, stop)
            results[start:stop] = number * self.size + np.arange(stop - start)
        self.members, self.results = upload(members.ravel(), device), upload(results, device)
        self.counts, self.parents = [], []  # for each depth: its chunks, and their parents' places at the depth before
        places = {row: row for row in range(self.rows)}
        for _, found in groupby(chunks, key=lambda chunk: chunk.depth):
            level = list(found)
            self.counts.append(len(level))
            self.parents.append(selection(np.array([places[chunk.parent] for chunk in level]), device))
            places = {chunk.stop - 1: place for place, chunk in enumerate(level)}
        last_chunks = {chunk.stop - 1: number for number, chunk in enumerate(chunks)}
        self.last_chunks = upload(np.array([last_chunks[end] for end in ends.tolist()]), device)


def _chunks(runs: Sequence[Run]) -> list[_Chunk]:
    partings = sorted({before + 1 for *_, before in runs if before is not None})
    chunks, depths, rows = [], dict[int, int](), 0
    for start, length, before in runs:
        inner = partings[bisect_right(partings, start) : bisect_left(partings, start + length)]
        firsts = [at for piece in pairwise([start, *inner, start + length]) for at in range(*piece, DELTA_CHUNK)]
        depth, parent = (0, rows) if before is None else (depths[before] + 1, before)
        rows += before is None
        for first, stop in pairwise([*firsts, start + length]):
            chunks.append(_Chunk(depth, first, stop, parent))
            depths[stop - 1] = depth
            depth, parent = depth + 1, stop - 1
    return chunks


def delta_rule(
    forest: Forest, inputs: DeltaInputs, memory: RecurrentState | None = None
) -> tuple[Tensor, RecurrentState | None]:
    """Gives [tokens, value heads, value size]. Given each row's memory, it also gives that at the end of each run."""
    mixed, (channels, taps) = inputs.mixed, inputs.filters.shape
    history = memory.history.flatten(0, 1) if memory else mixed.new_zeros(forest.rows * (taps - 1), channels)
    known = torch.cat([mixed, history])
    convolved = sum(
        (known.index_select(0, at).float() * tap for at, tap in zip(forest.earlier, inputs.filters.T, strict=True)),
        start=mixed.new_zeros((), dtype=torch.float32),
    )

    def chunked(values: Tensor) -> Tensor:
        """[chunks, heads, tokens, ..]. Padding has no decay and no beta, so it leaves the state as it is."""
        padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, forest.members)
        return torch.unflatten(padded, 0, (-1, forest.size)).transpose(1, 2)

    query, key, value = map(chunked, _heads(convolved, inputs))
    decay, beta = chunked(inputs.decay).cumsum(2)[..., None], chunked(inputs.beta)[..., None]
    later = torch.ones(forest.size, forest.size, dtype=torch.bool, device=mixed.device).triu(1)
    fading = (decay - decay.mT).masked_fill(later, -torch.inf).exp()
    # What each token writes is `fresh - erased @ S`, where S is the state at its chunk's start.
    wanted = torch.cat([value, key * decay.exp()], 3) * beta
    solved = torch.linalg.solve_triangular(key @ key.mT * beta * fading, wanted, upper=False, unitriangular=True)
    fresh, erased = solved.split([value.shape[3], key.shape[3]], 3)
    added, removed = ((key * (decay[:, :, -1:] - decay).exp()).mT @ solved).split([value.shape[3], key.shape[3]], 3)
    kept = torch.eye(key.shape[3], device=mixed.device) * decay[:, :, -1:].exp() - removed

    state, starts, ends = memory.state if memory else added.new_zeros(forest.rows, *added.shape[1:]), [], []
    for parents, keeps, adds in zip(forest.parents, kept.split(forest.counts), added.split(forest.counts), strict=True):
        starts.append(select(state, parents))
        state = torch.baddbmm(*(each.flatten(0, 1) for each in (adds, keeps, starts[-1]))).view(adds.shape)
        ends += [state] if memory else []
    state = torch.cat(starts)
    output = query * decay.exp() @ state + (query @ key.mT * fading) @ (fresh - erased @ state)
    output = output.transpose(1, 2).flatten(0, 1).index_select(0, forest.results)
    if memory is None:
        return output, None
    history = known.index_select(0, forest.latest).view(memory.history.shape)
    return output, RecurrentState(history, torch.cat(ends).index_select(0, forest.last_chunks))


def delta_step(inputs: DeltaInputs, memory: RecurrentState) -> tuple[Tensor, RecurrentState]:
    """The same for one token of each row. It overwrites the state."""
    known = torch.cat([memory.history, inputs.mixed[:, None]], 1)
    query, key, value = (each[:, :, None] for each in _heads((known.float() * inputs.filters.T).sum(1), inputs))
    state = memory.state.mul_(inputs.decay.exp()[..., None, None])
    state.addcmul_(key.mT, (value - key @ state) * inputs.beta[..., None, None])
    return (query @ state)[:, :, 0], RecurrentState(known[:, 1:], state)


def _heads(convolved: Tensor, inputs: DeltaInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys of unit length, and values, each for every value head."""
    width, heads = 2 * inputs.key_heads * inputs.key_size, inputs.beta.shape[1]
    pairs, value = functional.silu(convolved).split([width, convolved.shape[1] - width], 1)
    pairs = pairs.unflatten(1, (2, inputs.key_heads, 1, -1))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = pairs.expand(-1, -1, -1, heads // inputs.key_heads, -1).flatten(2, 3).unbind(1)
    return query * inputs.key_size**-0.5, key, value.unflatten(1, (heads, -1))
