"""One rank of a model role. Every call is collective over torch's default world, which is the role's ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import distrl.runtime.engine.megatron.compat.imports  # noqa: F401
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Chunk, Part
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime import progress
from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from distrl.runtime.engine.megatron.head import Head
from distrl.runtime.engine.megatron.holding import changing_weights, frozen_weights, layers_matrices, mask_adapters
from distrl.runtime.engine.megatron.load import load_weights
from distrl.runtime.engine.megatron.masters import Master
from distrl.runtime.engine.megatron.model import Transformer, build_chunk, transformer_config
from distrl.runtime.engine.megatron.optimizer import Optimization
from distrl.runtime.engine.megatron.projections import adapters_off
from distrl.runtime.engine.megatron.schedule import MegatronSchedule, Schedule
from distrl.runtime.engine.megatron.state import MegatronState
from distrl.runtime.engine.micro_batches import MicroBatches
from distrl.runtime.engine.offload import ActivationOffload
from distrl.runtime.engine.packed import PackedBatch
from distrl.runtime.engine.packing import Packed, Packer
from distrl.runtime.engine.parking import Parking
from distrl.runtime.engine.rope import Rotary
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.sequences import Loss, Outputs, Row
from distrl.runtime.weights.config import settled
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.table import has_scalar_head
from distrl.runtime.workers.spans import span

# Turns a micro-batch's row numbers, its packing and its last hidden states into a loss.
Finish = Callable[[list[int], Packed, Tensor], Tensor]


class Engine:
    def __init__(
        self,
        role: ModelRole,
        model: Model,
        seed: int,
        device: torch.device,
        shared: "Engine | None" = None,
        part: Part | None = None,
    ) -> None:
        """Builds the model and loads its weights, or else uses the tensors of the colocated engine `shared`."""
        self.role, self.model, self.device = role, settled(model), device
        (self.part,) = (part,) if part else role.parts
        self.rank = dist.get_rank()
        self.architecture = architecture = self.model.architecture
        self._config = transformer_config(role, architecture, self.part.kernels)
        self._parking, self._owner = Parking(device), shared
        self._training: Optimization | None = None
        self._loads: Tensor | None = None  # of the experts, while they are counted
        offloads = device.type == "cuda" and role.training and "activations" in role.training.offload
        self._state = MegatronState(self.part, seed, device)
        self._offload = ActivationOffload(device) if offloads else None
        self._groups = groups = self._state.groups
        self.dp_rank: int = groups.dp.rank()
        self.is_output: bool = groups.pp.rank() == groups.pp.size() - 1 and groups.tp.rank() == groups.cp.rank() == 0

        self.dtype = dtype = self._config.params_dtype
        self.rope = Rotary(architecture.rope, dtype, device) if architecture.rope else None
        self._packer = Packer(self.rope, device, groups.tp.size(), groups.cp)
        with self.active():
            self.chunks = self._build_chunks()
            self._modules = [module.train(role.training is not None) for _, module in self.chunks]
            if shared:
                self._share_weights(shared)
            else:
                self._place_weights()
            load = partial(self._load_weights, seed)
            if role.training:
                mask_adapters(self)
                settings = self._config, role.training, device
                self._training = Optimization(self._reduced_modules(), *settings, load, partial(layers_matrices, self))
            elif not shared:
                load()
            self.schedule: Schedule = MegatronSchedule(self._config, groups)

    @property
    def optimizer(self) -> Any:
        """Megatron's optimizer, or None for a role that is not trained."""
        return self._training and self._training.optimizer

    @contextmanager
    def active(self) -> Iterator[None]:
        """Anything that touches this role's tensors or Megatron's state runs inside."""
        self.wake()
        with self._state.active():
            yield

    @contextmanager
    def _passing(self, backward: bool) -> Iterator[None]:
        """As `active`, for a pass: each layer waits for its own weights, if they are still being gathered."""
        self._parking.wake()
        with self._state.active(), torch.set_grad_enabled(backward):
            yield

    def infer(self, rows: Sequence[Row], temperature: float = 1.0, entropy: bool = False) -> list[Tensor] | None:
        results: dict[int, Tensor] = {}

        def finish(numbers: list[int], packed: Packed, hidden: Tensor) -> Tensor:
            scores, entropies = self._head().score(hidden, packed, temperature, entropy)
            scores = scores if entropies is None else entropies
            results.update(zip(numbers, (each.clone() for each in scores.cpu().split(packed.counts)), strict=True))
            return scores.new_zeros(())

        with self._passing(backward=False):
            self._run(self._modules, rows, finish, backward=False)
        return [results[number] for number in range(len(rows))] if self.is_output else None

    def without_adapters(self) -> AbstractContextManager[None]:
        return adapters_off(self._modules)

    def accumulate(
        self,
        rows: Sequence[Row],
        loss: Loss,
        temperature: float = 1.0,
        entropy: bool = False,
        keep_groups: bool = False,
    ) -> None:
        """Sets the gradients to the sum, over micro-batches and dp, of the gradients of `loss`."""

        def finish(numbers: list[int], packed: Packed, hidden: Tensor) -> Tensor:
            def scores_at(other: float) -> Tensor:
                return self._head().score(hidden, packed, other, entropy=False)[0]

            scores, entropies = self._head().score(hidden, packed, temperature, entropy)
            # Peers wait for this rank's backward pass, so it must run even for filler or a constant loss.
            nothing = scores[:0].sum()
            return nothing + loss(Outputs(numbers, scores, entropies, scores_at)) if numbers else nothing

        with self._passing(backward=True):
            self._trained().zero_gradients()
            self._run(self._trained().chunks, rows, finish, backward=True, keep_groups=keep_groups)

    @span("gradient norm")
    def gradient_norm(self) -> float:
        with self.active():
            return self._trained().gradient_norm()

    @span("optimizer")
    def apply(self, norm: float, lr: float) -> bool:
        """Clips by `norm` and steps. A norm that is not finite is an error, but in fp16 it only skips the update."""
        with self.active():
            self._parking.changed = True
            return self._trained().apply(norm, lr)

    def count_experts(self) -> None:
        """From now on, each pass adds to the loads of the experts that its targets' predictors go to."""
        if experts := self.architecture.experts:
            layers = len(self.architecture.routed_layers)
            self._loads = torch.zeros(layers, experts.count, dtype=torch.int64, device=self.device)

    def expert_loads(self) -> Tensor | None:
        """[layers with experts, experts], over all ranks. It ends the counting."""
        loads, self._loads = self._loads, None
        if loads is not None:
            dist.all_reduce(loads)
        return loads

    def masters(self) -> list[Master]:
        return self._trained().masters()

    def shortfalls(self) -> list[str]:
        return []

    def changing_weights(self, to_write: bool = True) -> Views:
        return changing_weights(self, to_write)

    def frozen_weights(self) -> Views:
        return frozen_weights(self)

    def save(self, folder: Path, seed: int) -> None:
        save_checkpoint(self, folder, seed)

    def load(self, *folders: Path) -> None:
        load_checkpoint(self, *folders)

    def hidden_states(self, inputs: PackedBatch) -> Tensor:
        """One pass of an unpipelined model, inside `active`."""
        hidden: Tensor = self._modules[0](inputs)
        return hidden.squeeze(1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head().all_logits(hidden)

    def check_tokens(self, rows: Sequence[Tensor], further_inputs: int) -> None:
        """Under tp an unknown token would silently be embedded as zeros."""
        shape = self.model.shape
        for tokens in rows:
            if len(tokens) and (largest := int(tokens.max())) >= shape.vocab:
                raise InputError(f"a row holds the token {largest}, but the model's vocabulary has {shape.vocab}")
            if self.rope is None and (needed := len(tokens) + further_inputs) > shape.context:
                raise InputError(f"a row needs {needed} positions, but the model has learned {shape.context}")

    def parameters(self) -> list[Tensor]:
        return [parameter for module in self._modules for parameter in module.parameters()]

    def park(self, weights: bool = True) -> None:
        """Moves what the role's `park` names to the host, until it is needed. A sync needs the `weights` alone."""
        if self.device.type == "cpu" or not self.role.park:
            return
        if self._training:
            self._training.finish_gathering()
            self._training.park(with_state="optimizer" in self.role.park)
        if weights and "weights" in self.role.park:
            self._parking.park(self.parameters())
        torch.cuda.empty_cache()

    def wake(self, to_write: bool = False) -> None:
        """Makes the weights whole and current. Gradients and the optimizer's state return only when they are needed."""
        self._parking.wake()
        self._parking.changed |= to_write
        if self._owner:
            self._owner.wake()
        if self._training:
            self._training.finish_gathering()

    def close(self) -> None:
        if self._training:
            self._training.finish_gathering()
        self._state.close()

    def _build_chunks(self) -> list[tuple[Chunk, Transformer]]:
        own = [chunk for chunk in self.part.chunks if chunk.pp_rank == self._groups.pp.rank()]
        settings = self.role, self._config, self.architecture.tied
        return [(it, build_chunk(it, stage if len(own) > 1 else None, *settings)) for stage, it in enumerate(own)]

    def _reduced_modules(self) -> list[Any]:
        """Each gets gradient buckets of its own."""
        return self._modules

    def _run(
        self, chunks: Sequence[Any], rows: Sequence[Row], finish: Finish, backward: bool, keep_groups: bool = False
    ) -> None:
        self.check_tokens([row.tokens for row in rows], -1)
        batches = self._plan(rows, keep_groups)
        has_head = {id(chunk): planned.head for chunk, (planned, _) in zip(chunks, self.chunks, strict=True)}

        @span("forward")
        def forward(chunk: Any, number: int) -> Tensor:
            progress.advance()
            packed = self._packer.pack([rows[index] for index in batches[number]])
            if self._loads is not None:
                packed.inputs.tally = self._loads, packed.predictions(self.model.shape.top_k)
            with self._saving():
                hidden: Tensor = chunk(packed.inputs)
            return finish(batches[number], packed, hidden) if has_head[id(chunk)] else hidden

        for chunk in chunks:
            chunk.train(backward)
        lengths = [self._packer.activation_length([rows[index] for index in batch]) for batch in batches]
        self.schedule.run(chunks, forward, lengths, backward)
        self._forget_inputs()

    def _forget_inputs(self) -> None:
        """Megatron would keep a stage's last input and its gradient while other roles work."""
        for module in self._modules:
            module.set_input_tensor(None)

    def _plan(self, rows: Sequence[Row], keep_groups: bool) -> list[list[int]]:
        """Replicas run the same number of micro-batches, and at least one, since they meet in collectives."""
        batches = MicroBatches(rows, self.role.micro_batch, self.role.micro_tokens, keep_groups)
        own = torch.tensor([len(batches), batches.tokens], device=self.device)
        replicas = [torch.empty_like(own) for _ in range(self._groups.dp.size())]
        dist.all_gather(replicas, own, self._groups.dp)
        counts, tokens = torch.stack(replicas).T.tolist()
        for name in self.role.megatron.keys() & {"moe_aux_loss_coeff", "moe_z_loss_coeff"}:
            # Megatron weights these losses by tokens, and counts on a division that our normalised loss does without.
            setattr(self._config, name, self.role.megatron[name] / max(sum(tokens), 1))
        multiple = self.schedule.multiple
        return batches.spread_over(-(-max(*counts, 1) // multiple) * multiple)

    def _head(self) -> Head:
        return Head(
            self._modules[-1].head_weight,
            has_scalar_head(self.role),
            self.model.shape.vocab,
            self._groups,
            self.part.kernels,
        )

    def _saving(self) -> AbstractContextManager[None]:
        return self._offload.forward_pass() if self._offload and torch.is_grad_enabled() else nullcontext()

    def _place_weights(self) -> None:
        training = self.role.training
        for parameter in self.parameters():
            # A distributed optimizer moves what it trains into one buffer, and two copies might not fit.
            moves = parameter.requires_grad and training and training.distributed_optimizer
            blank = torch.empty(() if moves else parameter.shape, dtype=self.dtype, device=self.device)
            parameter.data = blank.expand(parameter.shape)
        for buffer in self._buffers():
            buffer.data = torch.empty(buffer.shape, device=self.device)

    def _buffers(self) -> list[Tensor]:
        return [buffer for module in self._modules for buffer in module.buffers()]

    def _load_weights(self, seed: int) -> None:
        load_weights(self, seed)

    def _share_weights(self, owner: "Engine") -> None:
        ours, theirs = self.parameters() + self._buffers(), owner.parameters() + owner._buffers()
        if [each.shape for each in ours] != [each.shape for each in theirs] or owner.role.dtype != self.role.dtype:
            raise RunError("a generator can share only the weights of a policy with its own dtype and sharding")
        for parameter, source in zip(ours, theirs, strict=True):
            parameter.data = source.data

    def _trained(self) -> Optimization:
        if self._training is None:
            raise RunError(f"this {self.role.kind} is not trained")
        return self._training
