"""A trained role's tensors as its source publishes them, rebuilt from its checkpoint one layer at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError
from distrl.runtime.weights import storage
from distrl.runtime.weights.checkpoint import require_shape
from distrl.runtime.weights.table import has_scalar_head
from distrl.runtime.weights.trained import require_faithful_merge
from distrl.runtime.weights.transformers.skeleton import Skeleton, is_adapter, is_added
from distrl.runtime.weights.transformers.source import NamedTensors, Source


class TrainedModel:
    def __init__(self, folder: Path, role: ModelRole, model: Model) -> None:
        facts = storage.read_manifest(folder)
        require_shape(folder, facts, model.shape)
        self._reader, self._role, self._seed = storage.Reader(folder), role, facts["seed"]
        self._model, self._skeleton = model, Skeleton(model, role)

    @property
    def is_transposed(self) -> bool:
        """Whether the adapted matrices are [in, out]."""
        return any(isinstance(module, Conv1D) for module in self._skeleton.adapted.values())

    def class_name(self) -> str:
        module = self._skeleton.module
        if not has_scalar_head(self._role):
            return type(module).__name__
        classifier: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(module.config), None)
        # Without one, the decoder loads in transformers, and its head is left beside it as `score.weight`.
        return str((classifier or type(module.base_model)).__name__)

    def whole(self, dtype: torch.dtype) -> NamedTensors:
        """With LoRA merged, and with what only the source has: a router's bias, or a wrapper's own tensors."""
        skeleton, source = self._skeleton, Source(self._model, self._skeleton)
        if tied := [name for name in skeleton.adapted if f"{name}.weight" not in skeleton.held]:
            raise InputError(
                f"`{tied[0]}` shares its matrix with another layer but has its own adapter, so they cannot be merged; "
                "export with `--adapter`"
            )
        yield from ((name, it.contiguous()) for name, it in source.published(self._held(source, dtype)))
        head = [f"{name}.weight" for name, module in skeleton.module.named_modules() if module is skeleton.head]
        rest = [name for name in skeleton.module.state_dict() if name not in head and not is_added(name)]
        for name in sorted(source.stored_names(rest) - source.stored_names(skeleton.held)):
            yield name, source.files.read_whole(name).clone()

    def adapters(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each adapted projection's name, and its A and B."""
        return ((name, *self._pair(name)) for name in self._skeleton.adapted)

    def _held(self, source: Source, dtype: torch.dtype) -> NamedTensors:
        skeleton, lora = self._skeleton, self._role.lora
        trained = rounded = 0.0  # squared distances
        for name, slice_ in skeleton.held.items():
            if is_adapter(name):
                continue
            blank, module = skeleton.module.get_parameter(name), name.removesuffix(".weight")
            is_frozen = name not in skeleton.changing
            values = source.initial(slice_, blank.dtype, self._seed).clone() if is_frozen else self._stored(name)
            if lora and module in skeleton.adapted:
                first, second = self._pair(module)
                change = lora.alpha / lora.rank * second @ first
                values = values + (change.T if isinstance(skeleton.adapted[module], Conv1D) else change)
                trained += float(change.square().sum())
                rounded += float((values.to(dtype) - values).square().sum())
            # What the model keeps in another dtype than the role's is written in that one.
            is_special = blank.dtype != skeleton.head.weight.dtype
            yield name, values.to(blank.dtype if is_special else dtype).view(blank.shape)
        require_faithful_merge(trained, rounded, dtype)

    def _pair(self, module: str) -> tuple[Tensor, Tensor]:
        return self._stored(f"{module}.lora_A.weight"), self._stored(f"{module}.lora_B.weight")

    def _stored(self, name: str) -> Tensor:
        slice_ = self._skeleton.held[name]
        values = torch.empty(slice_.shape)
        self._reader.read_into([(slice_, values)])
        return values
