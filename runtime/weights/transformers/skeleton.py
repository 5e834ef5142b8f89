"""A model as transformers builds it, without values: which tensors a role holds, and which of those it trains."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from distrl.compiler.families.names import SCALAR_HEAD
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import Lora, ModelRole
from distrl.runtime.errors import InputError
from distrl.runtime.weights.config import plain_config
from distrl.runtime.weights.slices import DTYPES, TensorSlice
from distrl.runtime.weights.table import has_scalar_head

# LoRA leaves routers and experts alone, as on the Megatron engine, and the matrices that Mamba reads without a call.
_UNADAPTED = re.compile(r"(^|\.)(gate|\w*router|experts|\w*expert_gate|indexer|dt_proj)(\.|$)")


class Skeleton:
    """Its parameters are on the meta device. A vision wrapper's own stay there, since text never reaches them."""

    def __init__(self, model: Model, role: ModelRole) -> None:
        self.role, self.name = role, model.source
        self.module = _build(model, DTYPES[role.dtype])
        decoder = self.module.get_decoder()  # some models call their head so
        self.decoder: Any = self.module.base_model if isinstance(decoder, nn.Linear) else decoder
        self.text_config = self.module.config.get_text_config()
        self.head = self.module.get_output_embeddings()
        if self.head is None:
            raise InputError(f"transformers does not say which module is the head of {model.source}")
        self.vocab = min(len(self.head.weight), len(self.decoder.get_input_embeddings().weight))
        self._keep_in_fp32()
        self._compute_buffers()
        self._fixed = {name for name, it in self.module.named_parameters() if not it.requires_grad}
        if has_scalar_head(role):
            self.module.score = _matrix(1, self.head.weight.shape[1], DTYPES[role.dtype])
        self.adapted = self._add_adapters(role.lora) if role.lora else {}
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(role.training is not None and name in self.changing)

    @cached_property
    def layers(self) -> list[nn.Module]:
        """The members of the decoder's outermost lists."""
        lists = {name: it for name, it in self.decoder.named_modules() if isinstance(it, nn.ModuleList)}
        outermost = (it for name, it in lists.items() if not any(name.startswith(f"{other}.") for other in lists))
        members = (layer for each in outermost for layer in each if not isinstance(layer, nn.ModuleList))
        return list(dict.fromkeys(layer for layer in members if any(True for _ in layer.children())))

    @cached_property
    def held(self) -> dict[str, TensorSlice]:
        """The role's parameters. A tied one has its first name."""
        is_wrapper, scalar = self.text_config is not self.module.config, has_scalar_head(self.role)
        parts = [self.decoder if is_wrapper or scalar else self.module, self.module.score if scalar else self.head]
        wanted = {parameter for part in parts for parameter in part.parameters()}
        return {name: whole(name, it) for name, it in self.module.named_parameters() if it in wanted}

    @cached_property
    def changing(self) -> dict[str, TensorSlice]:
        """Those that training changes, and so those that are sent and stored."""
        names = (name for name in self.held if is_adapter(name) or not (self.role.lora or name in self._fixed))
        return {name: self.held[name] for name in names}

    def buffers(self) -> dict[str, Tensor]:
        """Those that a source can set, such as a router's bias. Nothing trains them."""
        own, stored = set(self.decoder.buffers()), self.module.state_dict()
        return {name: it for name, it in self.module.named_buffers() if it in own and name in stored}

    def is_sharded(self, name: str) -> bool:
        """FSDP2 takes no scalars, and would round what the model keeps in fp32."""
        return name in self._sharded

    def slice_at(self, name: str, rank: int) -> TensorSlice:
        """FSDP2 cuts the first axis as `torch.chunk` does, so the last ranks may have nothing."""
        tensor = self.held[name]
        if not self.is_sharded(name):
            return tensor
        rows = tensor.shape[0]
        each = -(-rows // self.role.parallel.dp)
        first = min(rank * each, rows)
        return tensor.narrow(0, first, min(each, rows - first))

    def layout(self) -> dict[tuple[int, ...], list[TensorSlice]]:
        """The changing slices, by the ranks that hold them."""
        ranks = range(self.role.parallel.world)
        if not self.role.shards_weights:
            return {tuple(ranks): list(self.changing.values())}
        return {(rank,): [it for name in self.changing if (it := self.slice_at(name, rank)).count] for rank in ranks}

    @cached_property
    def sync_dtype(self) -> torch.dtype:
        """The narrowest that rounds none of the changing tensors."""
        dtypes = {self.module.get_parameter(name).dtype for name in self.changing}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    @cached_property
    def _sharded(self) -> set[str]:
        parameters = self.module.named_parameters() if self.role.shards_weights else ()
        return {
            name for name, it in parameters if name in self.held and it.dim() and it.dtype == DTYPES[self.role.dtype]
        }

    def _keep_in_fp32(self) -> None:
        patterns = [each.replace("*", ".*") for each in self.module._get_dtype_plan(DTYPES[self.role.dtype])]
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
                tensor.data = tensor.data.float()

    def _compute_buffers(self) -> None:
        """RoPE's frequencies and the like are in no file. While the parameters have no values, this draws none."""
        for module in self.decoder.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer.is_meta:
                    unset = torch.nan if buffer.is_floating_point() else 0
                    setattr(module, name, torch.full_like(buffer, unset, device="cpu"))
        self.module.initialize_weights()

    def _add_adapters(self, lora: Lora) -> dict[str, Any]:
        names = {module: name for name, module in self.module.named_modules()}
        adapted = {}
        for parent in [each for layer in self.layers for each in layer.modules()]:
            for own, module in parent.named_children():
                is_mambas = own == "out_proj" and hasattr(parent, "D")
                if isinstance(module, nn.Linear | Conv1D) and not (is_mambas or _UNADAPTED.search(names[module])):
                    adapted[names[module]] = module
        for target in lora.targets:
            if not any(map(replace(lora, targets=(target,)).adapts, adapted)):
                known = ", ".join(dict.fromkeys(f"`{name.rpartition('.')[2]}`" for name in adapted))
                raise InputError(f"{self.name} has no projection `{target}` that LoRA can adapt, only {known}")
        adapted = {name: module for name, module in adapted.items() if lora.adapts(name)}
        for module in adapted.values():
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            dtype = module.weight.dtype
            module.lora_A, module.lora_B = _matrix(lora.rank, inputs, dtype), _matrix(outputs, lora.rank, dtype)
        if not adapted:
            raise InputError(f"the layers of {self.name} have no linear projection for `lora` to adapt")
        return adapted


def whole(name: str, tensor: Tensor) -> TensorSlice:
    """A slice has at least one axis."""
    return TensorSlice.whole(name, tuple(tensor.shape) or (1,))


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def is_added(name: str) -> bool:
    """Whether it is no tensor of the causal language model."""
    return is_adapter(name) or name == SCALAR_HEAD


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> nn.Linear:
    return nn.Linear(columns, rows, bias=False, device="meta", dtype=dtype)


def _build(model: Model, dtype: torch.dtype) -> Any:
    # transformers writes infinity, which JSON lacks, as an object.
    settings = json.loads(
        json.dumps(plain_config(model)),
        object_hook=lambda it: float(it["__float__"]) if set(it) == {"__float__"} else it,
    )
    kind, version = settings.get("model_type"), transformers.__version__
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {version} does not know the `model_type` of {model.source}, {kind!r}")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
        text = config.get_text_config()
        text.output_router_logits = False
        is_wrapper = text is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
        # torch's fused attention cannot cap scores.
        options = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
        with torch.device("meta"):
            module = auto.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    except Exception as error:  # each model has checks of its own
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"transformers {version} cannot build {model.source} from its config.json: {cause}") from error
    # It stays so while it trains, which keeps dropout and the routers' jitter off.
    return module.eval()
