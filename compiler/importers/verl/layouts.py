"""How each role is laid out, batched and kept in memory. None of it changes the result."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

from distrl.compiler.importers.verl.models import Model
from distrl.compiler.importers.verl.settings import ACTOR, MODEL, REF, ROLLOUT, Settings
from distrl.compiler.importers.verl.writing import Entries, unless

# What can be left to the compiler although the script sets it.
Choice = Literal[
    "generator sizes", "micro-batches", "offloading and recomputation", "parallel sizes", "sampling engine"
]

_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "expert_tp": "expert_tensor_parallel_size",
}
_ULYSSES = (
    *(f"{engine}ulysses_sequence_parallel_size" for engine in ("", "fsdp_config.", "fsdp.")),
    "veomni.ulysses_parallel_size",
)


@dataclass(frozen=True)
class Layouts:
    settings: Settings
    megatron: bool  # else FSDP, whose sharding has no counterpart among our sizes
    devices: int
    left_open: tuple[Choice, ...]

    def trained(self, role: str, key: str, model: Model) -> Entries:
        sizes = self._sizes(role, key, model)
        entries = {"parallel": sizes} | self._micro(role, key, "ppo_", "", 16384 if key == ACTOR else 32768)
        if self._is_open("offloading and recomputation"):
            return entries | dict.fromkeys(("recompute", "offload", "park"), "auto") | {"distributed_optimizer": True}
        settings, megatron = self.settings, f"{key}.megatron"
        recompute = f"{megatron}.override_transformer_config.recompute_granularity"
        on_host = f"{key}.optim.override_optimizer_config.optimizer_cpu_offload"
        parked = {"weights": "param_offload", "optimizer": "optimizer_offload"}
        return entries | {
            "recompute": unless(self._recompute(role, recompute, MODEL if key == ACTOR else f"{key}.model"), "none"),
            "offload": ["optimizer"] if settings.flag(on_host, False, f"{role}.offload") else None,
            "park": [
                what for what, name in parked.items() if settings.flag(f"{megatron}.{name}", False, f"{role}.park")
            ]
            or None,
            "distributed_optimizer": settings.flag(
                f"{megatron}.use_distributed_optimizer", True, f"{role}.distributed_optimizer"
            ),
        }

    def reference(self, model: Model) -> Entries:
        sizes = self._sizes("anchor", REF, model)
        budget = 16384
        if "micro-batches" not in self.left_open:
            budget = self.settings.value(f"{ACTOR}.ppo_max_token_len_per_gpu", budget)
        entries = {"parallel": sizes} | self._micro("anchor", REF, "log_prob_", "log_prob_", budget)
        if self._is_open("offloading and recomputation"):
            return entries | {"park": "auto"}
        inherited = self.settings.value(f"{ACTOR}.megatron.param_offload", False)
        parked = self.settings.flag(f"{REF}.megatron.param_offload", inherited, "anchor.park")
        return entries | {"park": ["weights"] if parked else None}

    def generator(self, model: Model) -> Entries:
        mixture = bool(model.shape and model.shape.experts)
        if "generator sizes" in self.left_open:
            return {"parallel": dict.fromkeys(["tp", *["ep"] * mixture], "auto"), "park": "auto"}
        sizes = {"tp": self.settings.count(f"{ROLLOUT}.tensor_model_parallel_size", 2, "rollout.parallel.tp")}
        if mixture:  # vLLM and SGLang shard the experts one way or the other
            ep = self.settings.count(f"{ROLLOUT}.expert_parallel_size", 1, "rollout.parallel.ep")
            sizes |= {"ep": ep} if ep > 1 else {"expert_tp": sizes["tp"]}
        return {"parallel": {size: unless(value, 1) for size, value in sizes.items()}, "park": "auto"}

    def open_sizes(self, model: Model) -> Entries:
        return dict.fromkeys(["tp", "pp", *["ep"] * bool(model.shape and model.shape.experts)], "auto")

    def _is_open(self, choice: Choice) -> bool:
        return not self.megatron or choice in self.left_open

    def _recompute(self, role: str, key: str, model_key: str) -> str:
        checkpointing = self.settings.flag(f"{model_key}.enable_gradient_checkpointing", False, f"{role}.recompute")
        options = {mode: mode for mode in ("none", "selective", "full")}
        return self.settings.choice(key, "full" if checkpointing else "none", f"{role}.recompute", options)

    def _sizes(self, role: str, key: str, model: Model) -> Entries:
        if self._is_open("parallel sizes"):
            splits_rows = max(self._given(key, "cp"), self._ulysses(key)) > 1
            mixture = model.shape.experts if model.shape else self._given(key, "ep") > 1
            return dict.fromkeys(["tp", "pp", *["cp"] * splits_rows, *["ep"] * bool(mixture)], "auto")
        sizes = {
            size: self.settings.count(f"{key}.megatron.{name}", self._given(key, size), f"{role}.parallel.{size}")
            for size, name in _SIZES.items()
        }
        if not (model.shape.experts if model.shape else sizes["ep"] > 1):
            sizes["expert_tp"] = 1
        entries: Entries = {size: unless(value, 1) for size, value in sizes.items()}
        return entries | {"layers": self._stage_layers(role, key, model, sizes["pp"] * sizes["vpp"])}

    def _given(self, key: str, size: str) -> int:
        """A Megatron size, with verl's defaults: the reference follows the actor, and experts follow tp."""
        default = self._given(key, "tp") if size == "expert_tp" else 1
        if key == REF:
            default = self.settings.value(f"{ACTOR}.megatron.{_SIZES[size]}", default)
        value = self.settings.value(f"{key}.megatron.{_SIZES[size]}", default)
        return value if isinstance(value, int) else 1

    def _ulysses(self, key: str) -> int:
        sizes = [self.settings.value(f"{key}.{name}") for name in _ULYSSES]
        given = [size for size in sizes if isinstance(size, int)] or [self._ulysses(ACTOR) if key == REF else 1]
        return 1 if self.megatron else max(*given, 1)

    def _stage_layers(self, role: str, key: str, model: Model, stages: int) -> list[int] | None:
        if model.shape is None or stages == 1:
            return None
        config, into = f"{ACTOR if key == REF else key}.megatron.override_transformer_config", f"{role}.parallel.layers"
        fixed = {
            stage: count
            for stage, end in ((0, "first"), (stages - 1, "last"))
            if (count := self.settings.count(f"{config}.num_layers_in_{end}_pipeline_stage", 0, into))
        }
        # The embedding and the loss can each stand in for a layer.
        first, last = (
            self.settings.flag(f"{config}.account_for_{part}_in_pipeline_split", False, into)
            for part in ("embedding", "loss")
        )
        if not (fixed or first or last):
            return None
        each = (model.shape.layers + first + last - sum(fixed.values())) // max(stages - len(fixed), 1)
        layers = [fixed.get(stage, each) for stage in range(stages)]
        return [layers[0] - first, *layers[1:-1], layers[-1] - last]

    def _micro(self, role: str, key: str, prefix: str, flag_prefix: str, budget: int) -> Entries:
        if "micro-batches" in self.left_open:
            return {}
        settings = self.settings
        dynamic = settings.value(f"{ACTOR}.use_dynamic_bsz", False)
        if settings.flag(f"{key}.{flag_prefix}use_dynamic_bsz", dynamic, f"{role}.micro_tokens"):
            # verl's budget is for one GPU, and ours for all that share a row.
            tokens = settings.count(f"{key}.{prefix}max_token_len_per_gpu", budget, f"{role}.micro_tokens")
            return {"micro_tokens": tokens * self._given(key, "cp") * self._ulysses(key)}
        if rows := settings.count(f"{key}.{prefix}micro_batch_size_per_gpu", 0, f"{role}.micro_batch"):
            return {"micro_batch": rows}
        replica = self._given(key, "tp") * self._given(key, "pp") * self._given(key, "cp") * self._ulysses(key)
        over_all = settings.count(f"{key}.{prefix}micro_batch_size", 0, f"{role}.micro_batch, divided over the GPUs")
        return {"micro_batch": ceil(over_all * replica / self.devices) or None}
