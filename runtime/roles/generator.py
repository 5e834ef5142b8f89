"""One rank of a generator, whichever engine samples for it."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path

import torch

from distrl.compiler.plan.calls import Adopt, Generate, Sync
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.graph import data_of, generations, judges
from distrl.compiler.plan.plan import Plan, encoding
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime import redaction
from distrl.runtime.batch import Placed, RowSource, even_ranges
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.protocol import Setup
from distrl.runtime.episodes.replica import Replica
from distrl.runtime.episodes.rollouts import Rollouts
from distrl.runtime.generation.protocol import Detokenize, Generator, Sampling, generate
from distrl.runtime.roles.functions import with_local_files
from distrl.runtime.roles.rank import RankWorker
from distrl.runtime.roles.sampling import Share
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
        self._aside: Views = []
        lags = [call.behind for call in plan.calls if isinstance(call, Adopt) and call.role == name]
        self.furthest_behind = max(lags, default=0)
        self._shares_devices = shares_devices(plan, name)
        self._rollouts = self._open_rollouts()
        self.generator = self._start(self._sampling(), partial(self.tokenizer.decode, special=True))
        if self._rollouts:
            self._rollouts.generator = self.generator
            self._rollouts.wait_until_loaded()

    def generate(self, call: Generate, prompts: RowSource, step: int, refill: int, batch: int = 0) -> Placed | None:
        """A streamed batch goes by its number in the data, since a refill can move it to an earlier step."""
        share = Share(self.plan, call, prompts, self.dp_rank, (batch, 0) if call.ahead else (step, refill))
        if self._rollouts:
            self._rollouts.start(share.key, partial(share.work, step if call.ahead else 0))
            results = self._rollouts.collect(share.key)
        else:
            results = generate(self.generator, share.work().requests)
        if self._shares_devices:
            self.generator.sleep()
        return share.placed(results, self.tokenizer, step, refill) if self.rank % self.role.parallel.tp == 0 else None

    def prefetch(self, call: Generate, prompts: RowSource, step: int, batch: int) -> None:
        """Starts the batch of a later step."""
        assert self._rollouts is not None
        share = Share(self.plan, call, prompts, self.dp_rank, (batch, 0))
        self._rollouts.start(share.key, partial(share.work, step))

    def expect_weights(self, call: Sync, step: int) -> None:
        assert self._rollouts is not None
        self._rollouts.expect_weights(partial(self.offers[call.source].stands, step), partial(self.receive, call, step))

    def await_weights(self) -> None:
        assert self._rollouts is not None
        self._rollouts.await_weights()

    def receive(self, call: Sync, step: int) -> None:
        if call.temporary:
            self._aside = on_host(self._slices, self._dtype)
            copy_views(self.generator.weights(), self._aside)
            self._take_from(call.source, self.generator.weights())
            self.generator.weights_changed(step)
            return
        self._forget_before(step - self.furthest_behind)
        sink = self._hold(step - 1) if call.hold else self.generator.weights()
        self._take_from(call.source, sink)
        if self._rollouts and call.stream:
            self._rollouts.weights_changed(step)
        elif not call.hold:
            self.generator.weights_changed(step)

    def put_back(self) -> None:
        """The weights that it had before a temporary sync."""
        copy_views(self._aside, self.generator.weights())
        self._aside = []
        self.generator.weights_changed(0)

    def adopt(self, call: Adopt, step: int) -> None:
        # They are missing only when the lag was raised on resuming, and the present weights are then the oldest.
        if (version := max(0, step - call.behind)) in self.held:
            copy_views(self.held[version], self.generator.weights())
            self.generator.weights_changed(version)

    def park(self) -> None:
        self.generator.sleep()

    def close(self) -> None:
        super().close()
        if self._rollouts:
            self._rollouts.close()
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

    def _open_rollouts(self) -> Rollouts | None:
        """Without episodes or a stream, every rank knows all of a call's requests, and none needs to lead."""
        names = dict.fromkeys(filter(None, (call.environment for call in generations(self.plan.calls, self.name))))
        if not names and not self.plan.streams(self.name):
            return None
        rollouts = Rollouts(Replica(self.role.parallel, self.rank, not self.role.on_vllm))
        for name in names:
            role = self.plan.roles[name]
            assert isinstance(role, EnvironmentRole)
            most_open = role.concurrency and max(
                1, len(even_ranges(role.concurrency, self.role.parallel.dp)[self.dp_rank])
            )
            rollouts.add_environment(name, Setup(with_local_files(role), self.model, redaction.known()), most_open)
        return rollouts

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
        by_id = {call.id: call for call in self.plan.calls}
        sampled = (it for it in generations(self.plan.calls, self.name) if not judges(by_id, it))
        read = (self.plan.data[data_of(by_id, call.id)] for call in sampled)
        models = {encoding(self.model, data) for data in read if data.chat_template}
        return Sampling(
            end_tokens=self.tokenizer.end_tokens.union(*(Tokenizer(model).end_tokens for model in models)),
            stop=self.generation.stop,
            token_limit=self.tokenizer.size,
        )
