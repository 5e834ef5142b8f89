"""One rank of a generator, whichever engine samples for it."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import torch

from distrl.compiler.plan.calls import Adopt, Generate, Sync
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.plan import Plan
from distrl.runtime import columns
from distrl.runtime.batch import Batch, Placed, Ragged, RowSource, even_ranges
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.generation.protocol import Completion, Detokenize, Generator, Request, Sampling, generate
from distrl.runtime.roles.rank import RankWorker
from distrl.runtime.weights.checkpoint import load_views, save_views
from distrl.runtime.weights.layouts import layout_of, slices_of, sync_dtype
from distrl.runtime.weights.slices import TensorSlice, Views, copy_views, on_host


class GeneratorWorker(RankWorker, ABC):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        assert self.role.generation is not None
        self.generation = self.role.generation
        self.tokenizer = Tokenizer(self.model)
        self.held: dict[int, Views] = {}  # weights that a lagged sync has yet to deliver, by the step they follow
        lags = [call.behind for call in plan.calls if isinstance(call, Adopt) and call.role == name]
        self.furthest_behind = max(lags, default=0)
        self.generator = self._start(self._sampling(), partial(self.tokenizer.decode, special=True))
        self._shares_devices = shares_devices(plan, name)

    def generate(self, call: Generate, prompts: RowSource, step: int, refill: int) -> Placed | None:
        # Shares are of samples, so that a few prompts with a large n still occupy every replica.
        share = even_ranges(len(prompts) * call.n, self.role.parallel.dp)[self.dp_rank]
        sources = [row // call.n for row in share]
        own = prompts.fetch(sources, (columns.TOKENS, columns.RECORD, columns.ORIGIN, columns.ID))
        own = own.with_columns(
            {columns.SAMPLE: torch.arange(share.start, share.stop) + refill * _most_rows(call, prompts)}
        )
        top_p, top_k = self.generation.cuts_of(call.top_p, call.top_k)
        assert call.result is not None
        key = (self.plan.experiment.seed, call.id, step, refill)
        groups = (list(rows) for _, rows in groupby(share, lambda row: row // call.n))
        requests = [
            Request(
                id=rows[0],
                prompt=own[columns.TOKENS][rows[0] - share.start].tolist(),
                seeds=[_seed(*key, row) for row in rows],
                max_new_tokens=call.result.new_tokens,
                min_new_tokens=self.generation.min_new_tokens,
                temperature=call.temperature,
                top_p=top_p,
                top_k=top_k,
            )
            for rows in groups
        ]
        completions = generate(self.generator, requests)
        if self._shares_devices:
            self.generator.sleep()
        answers = self.rank % self.role.parallel.tp == 0
        return Placed(samples_of(own, sources, completions, self.tokenizer), share) if answers else None

    def receive(self, call: Sync, step: int) -> None:
        self._forget_before(step - self.furthest_behind)
        sink = self._hold(step - 1) if call.hold else self.generator.weights()
        self._take_from(call.source, sink)
        if not call.hold:
            self.generator.weights_changed(step)

    def adopt(self, call: Adopt, step: int) -> None:
        # They are missing only when the lag was raised on resuming, and the present weights are then the oldest.
        if (version := max(0, step - call.behind)) in self.held:
            copy_views(self.held[version], self.generator.weights())
            self.generator.weights_changed(version)

    def park(self) -> None:
        self.generator.sleep()

    def close(self) -> None:
        super().close()
        self.generator.close()

    def save(self, checkpoint: Path, step: int) -> None:
        self._forget_before(step + 1 - self.furthest_behind)
        folders = {f"{self.name}@{version}": held for version, held in self.held.items()}
        for folder, weights in ({self.name: self.generator.weights()} | folders).items():
            save_views(checkpoint / folder, weights, self.model.shape, self.plan.experiment.seed)

    def load(self, checkpoint: Path) -> None:
        load_views(checkpoint / self.name, self.generator.weights(), self.model, self.role)
        self.generator.weights_changed(0)
        for folder in sorted(checkpoint.glob(f"{self.name}@*")):
            load_views(folder, self._hold(int(folder.name.rpartition("@")[2])), self.model, self.role)

    @abstractmethod
    def _start(self, sampling: Sampling, detokenize: Detokenize) -> Generator: ...

    def _hold(self, version: int) -> Views:
        self.held[version] = on_host(self._slices, self._dtype)
        return self.held[version]

    @cached_property
    def _slices(self) -> list[TensorSlice]:
        return slices_of(layout_of(self.model, self.role), self.rank)

    @cached_property
    def _dtype(self) -> torch.dtype:
        return sync_dtype(self.model, self.role)

    def _forget_before(self, version: int) -> None:
        self.held = {kept: held for kept, held in self.held.items() if kept >= version}

    def _sampling(self) -> Sampling:
        return Sampling(
            end_tokens=self.tokenizer.end_tokens,
            stop=self.generation.stop,
            token_limit=self.tokenizer.size,
        )


def samples_of(prompts: Batch, groups: list[int], completions: list[Completion], tokenizer: Tokenizer) -> Batch:
    """`prompts` has a row for each completion."""
    shared = prompts[columns.TOKENS].lengths
    pairs = zip(prompts[columns.TOKENS], completions, strict=True)
    tokens = Ragged.from_rows([torch.cat([prompt, torch.tensor(it.tokens)]) for prompt, it in pairs], torch.int64)
    targets = [torch.arange(len(row)) >= start for row, start in zip(tokens, shared, strict=True)]
    log_probs = [torch.tensor(each.log_probs) for each in completions]
    finished = [each.finish_reason == "stop" for each in completions]
    if chosen := [each.experts for each in completions if each.experts is not None]:
        prompts = prompts.with_columns({columns.EXPERTS: Ragged.from_rows(chosen)})
    return prompts.with_columns(
        {
            columns.TOKENS: tokens,
            columns.LENGTH: tokens.lengths,
            columns.TARGETS: Ragged.from_rows(targets, torch.bool),
            columns.TRAINED: tokens.lengths - shared,
            columns.GROUP: torch.tensor(groups, dtype=torch.int64),
            columns.SHARED: shared,
            columns.COMPLETION: tokenizer.decode_all([each.tokens for each in completions]),
            columns.SAMPLED_LOG_PROBS: Ragged.from_rows(log_probs, torch.float32),
            columns.FINISHED: torch.tensor(finished, dtype=torch.bool),
        }
    )


def _most_rows(call: Generate, prompts: RowSource) -> int:
    return (call.result and call.result.rows) or len(prompts) * call.n


def _seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
