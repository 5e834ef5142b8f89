"""A source's tensors under the names of the model's parameters, through transformers' own table of conversions."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from distrl.compiler.families.names import SCALAR_HEAD
from distrl.compiler.plan.model import Model
from distrl.runtime.errors import InputError
from distrl.runtime.hub import source_of
from distrl.runtime.weights.initial import draw, head_is_fresh
from distrl.runtime.weights.pretrained import StoredTensors
from distrl.runtime.weights.slices import DTYPES, TensorSlice
from distrl.runtime.weights.transformers.skeleton import Skeleton, is_adapter, is_added

NamedTensors = Iterator[tuple[str, Tensor]]
# Masks and frequencies that older files hold and today's code computes, and the scales of a quantized cache.
_OBSOLETE = (r"\.(inv_freq|masked_bias|causal_mask|[kv]_scale)$", r"\.(attn|attention)\.bias$")


@dataclass(eq=False)
class _Conversion:
    """Stored tensors that transformers joins or cuts, such as a layer's experts."""

    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # each with the pattern that it matched


class Source:
    def __init__(self, model: Model, skeleton: Skeleton) -> None:
        repository = source_of(model)
        assert repository is not None
        self.files, self._skeleton = StoredTensors(repository), skeleton
        self._renamed: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._converted: dict[str, Tensor] = {}  # the last conversion's results
        self._aliases: dict[str, list[str]] = {}  # all names of each tied parameter
        first_names: dict[Tensor, str] = {}
        for name, parameter in skeleton.module.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(first_names.setdefault(parameter, name), []).append(name)
        self._match_names()

    def has(self, name: str) -> bool:
        return bool(self.stored_names([name]))

    def stored_names(self, names: Iterable[str]) -> set[str]:
        """The source's tensors that these are read from."""
        found = set()
        for name in (alias for each in names for alias in self._aliases.get(each, [each])):
            if name in self._renamed:
                found.add(self._renamed[name])
            elif name in self._conversions:
                found.update(key for key, _ in self._conversions[name].sources)
        return found

    def read(self, slice_: TensorSlice) -> Tensor:
        aliases = self._aliases.get(slice_.name, [slice_.name])
        names = [name for name in aliases if name in self._renamed or name in self._conversions]
        if not names:
            raise InputError(f"the weights of {self.files.name} have no tensor for `{slice_.name}`")
        values, *copies = (self._read(replace(slice_, name=name)) for name in names)
        if not all(torch.equal(values, each.to(values.dtype)) for each in copies):
            raise InputError(
                f"config.json of {self.files.name} ties `{names[0]}` and `{names[1]}`, but their values differ. "
                "Set `tie_word_embeddings` to false there"
            )
        return values

    def initial(self, slice_: TensorSlice, dtype: torch.dtype, seed: int) -> Tensor:
        """The values that a role starts from, rounded as it holds them, or as its policy does."""
        role, name = self._skeleton.role, slice_.name
        if dtype == DTYPES[role.dtype] and role.generation and role.generation.policy_dtype:
            dtype = DTYPES[role.generation.policy_dtype]
        if is_adapter(name):
            return draw(slice_, "uniform" if name.endswith("lora_A.weight") else "zeros", 0.0, seed).to(dtype)
        if name == SCALAR_HEAD and head_is_fresh(self.files, role):
            return draw(slice_, "normal", 0.02, seed).to(dtype)
        values = self.read(slice_)
        return (self.files.require_floats(name, values) if dtype.is_floating_point else values).to(dtype)

    def published(self, tensors: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        """Whole tensors in the model's order, as the source names and cuts them. A layer's are converted together."""
        for _, group in groupby(tensors, key=lambda each: _layer_of(each[0])):
            yield from revert_weight_conversion(self._skeleton.module, dict(group)).items()

    def fixed(self) -> NamedTensors:
        """The text model's stored tensors that training leaves alone, as the source names them."""
        skeleton = self._skeleton
        names = self.stored_names([*skeleton.buffers(), *(skeleton.held.keys() - skeleton.changing.keys())])
        return ((name, self.files.read_whole(name)) for name in sorted(names))

    def _read(self, slice_: TensorSlice) -> Tensor:
        if slice_.name in self._renamed:
            return self.files.read_stored(self._renamed[slice_.name], slice_)
        if slice_.name not in self._converted:
            self._converted = {}
            self._converted = self._convert(self._conversions[slice_.name])
        values = self._converted[slice_.name]
        if tuple(values.shape) != slice_.shape:
            raise InputError(
                f"`{slice_.name}` of {self.files.name} has shape {list(values.shape)}, "
                f"but must have {list(slice_.shape)}"
            )
        return values[slice_.index]

    def _convert(self, conversion: _Conversion) -> dict[str, Tensor]:
        converter, target, module = deepcopy(conversion.converter), conversion.first_target, self._skeleton.module
        for key, pattern in conversion.sources:
            converter.add_tensor(target, key, pattern, partial(self.files.read_whole, key))
        try:
            results = converter.convert(target, model=module, config=module.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise InputError(f"the weights of {self.files.name} do not make up `{target}`: {error}") from error
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def _match_names(self) -> None:
        module = self._skeleton.module
        state = {name: it for name, it in module.state_dict().items() if not is_added(name)}
        table = get_model_conversion_mapping(module)
        renamings = [each for each in table if isinstance(each, WeightRenaming)]
        converters = [each for each in table if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        paths = {it: name for name, it in module.named_modules()}
        layers = tuple(f"{paths[it]}." for it in self._skeleton.layers)
        obsolete = [*_OBSOLETE, *(module._keys_to_ignore_on_load_unexpected or ())]
        for key in sorted(self.files.names(), key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, module.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if key == SCALAR_HEAD:
                self._renamed[key] = key
            elif name in state and pattern is None:
                self._renamed[name] = key
            elif name in state:
                conversion = self._conversions.get(name) or _Conversion(by_pattern[pattern], name)
                conversion.sources.append((key, pattern))
                targets = conversion.converter.target_patterns
                self._conversions |= {name.replace(targets[0], each): conversion for each in targets}
            elif name.startswith(layers) and not any(re.search(each, name) for each in obsolete):
                raise InputError(
                    f"the weights of {self.files.name} hold `{key}`, for which transformers' code has no place, "
                    "so it would compute another model. Code that comes with a source never runs"
                )
        # As after `from_pretrained`, only the conversions that the source needed are undone.
        module._weight_conversions = [each for each in table if each.was_used()]


def _layer_of(name: str) -> list[str]:
    parts = name.split(".")
    return next((parts[: place + 1] for place, part in enumerate(parts) if part.isdigit()), parts[:-1])
