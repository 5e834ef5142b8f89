"""One rank of a model role. Every call is collective over torch's default world, which is the role's dp ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.engine.allocator import keep_freed_memory
from distrl.runtime.engine.micro_batches import MicroBatches
from distrl.runtime.engine.parking import Parking
from distrl.runtime.engine.transformers import placing
from distrl.runtime.engine.transformers.batches import Inputs, pack, pad, padded_batches
from distrl.runtime.engine.transformers.head import Head
from distrl.runtime.engine.transformers.layers import adapt_layers, adapters_off
from distrl.runtime.engine.transformers.network import Network
from distrl.runtime.engine.transformers.optimizer import Optimization
from distrl.runtime.engine.transformers.probes import StartupChecks
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.sequences import Loss, Outputs, Row
from distrl.runtime.weights import storage
from distrl.runtime.weights.checkpoint import checked_facts, save_views
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.slices import DTYPES, Views
from distrl.runtime.weights.transformers.skeleton import Skeleton
from distrl.runtime.workers.spans import span


class TransformersEngine:
    is_output = True

    def __init__(
        self, role: ModelRole, model: Model, seed: int, device: torch.device, shared: "TransformersEngine | None" = None
    ) -> None:
        """Builds the model and loads its weights, or else uses the tensors of the colocated engine `shared`."""
        self.role, self.model, self.device, self.dtype = role, settled(model), device, DTYPES[role.dtype]
        self.dp_rank: int = dist.get_rank()
        self.kernels, self.skeleton = role.parts[0].kernels, Skeleton(model, role)
        self.network = Network(self.skeleton, self.kernels)
        self.timed: Callable[[Inputs], AbstractContextManager[object]] = nullcontext  # encloses each forward pass
        self._parking = Parking(device)
        if device.type == "cpu":
            keep_freed_memory()
        adapt_layers(self.skeleton)
        self._parameters: dict[str, torch.nn.Parameter] = {}
        if shared:
            self._parameters = placing.share(self.skeleton, shared.skeleton)
        else:
            storage.on_every_rank(lambda: self._parameters.update(placing.load(self.network, model, seed, device)))
        self.probes = StartupChecks(self.network, self.dtype, device, self.model.shape.context)
        self.probes.require_causal()
        self.network.tail = None if self.network.is_scalar else self.probes.tail()
        self._obstacle = self.probes.obstacle_to_packing()
        self.packs = self._obstacle is None
        self._reshard()
        settings = role.training and role.training.optimizer
        self._training = Optimization(self.skeleton, self._parameters, settings, device) if settings else None

    def shortfalls(self) -> list[str]:
        own_head = not (self.network.tail or self.network.is_scalar)
        padded = [] if self.packs else [f"its rows are padded and share no prefixes, since {self._obstacle}"]
        return padded + ["it holds all targets' logits at once, since its head is no plain product"] * own_head

    def infer(self, rows: Sequence[Row], temperature: float = 1.0, entropy: bool = False) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        with torch.no_grad():
            for numbers in self._plan(rows, keep_groups=False):
                with span("forward"):
                    scores, entropies, _ = self._pass([rows[number] for number in numbers], temperature, entropy)
                scores = scores if entropies is None else entropies
                counts = [int(rows[number].targets.sum()) for number in numbers]
                own = scores.cpu().split(counts) if numbers else ()
                results.update(zip(numbers, (each.clone() for each in own), strict=True))
        self._reshard()
        return [results[number] for number in range(len(rows))]

    def without_adapters(self) -> AbstractContextManager[None]:
        return adapters_off(self.skeleton)

    def accumulate(
        self,
        rows: Sequence[Row],
        loss: Loss,
        temperature: float = 1.0,
        entropy: bool = False,
        keep_groups: bool = False,
    ) -> None:
        self._trained().zero_gradients()
        with torch.enable_grad():
            for numbers in self._plan(rows, keep_groups):
                with span("forward"):
                    outputs = Outputs(numbers, *self._pass([rows[number] for number in numbers], temperature, entropy))
                    # Peers wait for this rank's backward pass, so it must run even for filler or a constant loss.
                    nothing = outputs.scores[:0].sum()
                    total = nothing + loss(outputs) if numbers else nothing
                with span("backward"):
                    total.backward()
                del outputs, nothing, total
        with span("reduce gradients"):
            self._trained().finish_gradients()

    @span("gradient norm")
    def gradient_norm(self) -> float:
        return self._trained().gradient_norm()

    @span("optimizer")
    def apply(self, norm: float, lr: float) -> bool:
        self.wake(to_write=True)
        self._trained().apply(norm, lr)
        return True

    def count_experts(self) -> None:
        """A model's own routers do not report their choices in any common form."""

    def expert_loads(self) -> None:
        return None

    def changing_weights(self, to_write: bool = True) -> Views:
        return self._views(list(self.skeleton.changing), to_write)

    def frozen_weights(self) -> Views:
        return self._views([name for name in self.skeleton.held if name not in self.skeleton.changing], to_write=False)

    def save(self, folder: Path, seed: int) -> None:
        self.wake()
        training = self._trained()
        save_views(folder, training.views(), self.model.shape, seed, optimizer={"updates": training.updates})

    def load(self, *folders: Path) -> None:
        (folder,) = folders
        facts = checked_facts(folder, self.model.shape)
        if "optimizer" not in facts:
            raise InputError(f"the checkpoint {folder} is not of this role: it has no optimizer")
        self.wake(to_write=True)
        storage.on_every_rank(lambda: storage.Reader(folder).read_into(self._trained().views()))
        self._trained().resume_at(facts["optimizer"]["updates"])

    def check_tokens(self, rows: Sequence[Tensor], further_inputs: int) -> None:
        vocab, context = self.skeleton.vocab, self.model.shape.context
        for tokens in rows:
            if len(tokens) and (largest := int(tokens.max())) >= vocab:
                raise InputError(f"a row holds the token {largest}, but the model's vocabulary has {vocab}")
            if (needed := len(tokens) + further_inputs) > context:
                raise InputError(f"a row needs {needed} positions, but the model's `context` is {context}")

    def park(self, weights: bool = True) -> None:
        if self.device.type == "cpu" or not self.role.park:
            return
        if self._training:
            self._training.park(with_state="optimizer" in self.role.park)
        if weights and "weights" in self.role.park:
            self._parking.park(map(placing.local, self._parameters.values()))
        torch.cuda.empty_cache()

    def wake(self, to_write: bool = False) -> None:
        self._parking.wake()
        self._parking.changed |= to_write

    def close(self) -> None:
        self._training = None

    def _pass(
        self, rows: list[Row], temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None, Callable[[float], Tensor]]:
        progress.advance()
        inputs, packed = (pack if self.packs else pad)(rows, self.device)
        heads = []

        def work() -> tuple[Tensor, Tensor | None]:
            heads.append(Head(self.network, inputs, packed, self.kernels))
            return heads[0].score(temperature, entropy)

        with self.timed(inputs):
            scores, entropies = self.network(work)
        # FSDP2 keeps the root's weights, the head among them, gathered until the backward pass.
        return scores, entropies, lambda other: heads[0].score(other, entropy=False)[0]

    def _plan(self, rows: Sequence[Row], keep_groups: bool) -> list[list[int]]:
        """Sharded ranks meet in every layer, so they all run the same number of micro-batches."""
        self.check_tokens([row.tokens for row in rows], -1)
        self.wake()
        limits = self.role.micro_batch, self.role.micro_tokens, keep_groups
        if self.packs:
            fitted = MicroBatches(rows, *limits)
            batches = fitted.spread_over(len(fitted))
        else:
            batches = padded_batches(rows, *limits)
        if not self.role.shards_weights:
            return batches
        most = torch.tensor(len(batches), device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return batches + [[]] * (int(most) - len(batches))

    def _reshard(self) -> None:
        """Without a backward pass, the root's gathered weights would outlive an update."""
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _views(self, names: list[str], to_write: bool) -> Views:
        self.wake(to_write)
        slices = (self.skeleton.slice_at(name, self.dp_rank) for name in names)
        return [(each, placing.local(self._parameters[each.name])) for each in slices if each.count]

    def _trained(self) -> Optimization:
        if self._training is None:
            raise RunError(f"this {self.role.kind} is not trained")
        return self._training
