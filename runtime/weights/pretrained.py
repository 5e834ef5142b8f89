"""A model's source: a Hugging Face folder or hub repository, from which slices are read one at a time."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from distrl.compiler.families.quantization import block_of
from distrl.compiler.families.registry import names_of, read_config
from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository
from distrl.runtime.weights.quantized import (
    BLOCK_SCALES,
    BLOCKS,
    PACKED,
    SCALES,
    Stored,
    shape_of_blocks,
    widened,
    widened_blocks,
)
from distrl.runtime.weights.slices import TensorSlice

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")


class StoredTensors:
    """Files are fetched and mapped when first needed, so a rank touches only what it holds."""

    def __init__(self, repository: Repository) -> None:
        self.name, self._repository = repository.name, repository
        self._block = block_of(repository.read_json("config.json") or {})
        self._opened: dict[str, Any] = {}
        self._files: dict[str, str]
        # Offline, the cache of a model in several files may not know that there is no single one.
        if repository.at_hand(WEIGHTS) or (not repository.at_hand(INDEX) and repository.find(WEIGHTS)):
            self._files = dict.fromkeys(self._open(WEIGHTS).keys(), WEIGHTS)
        elif files := (repository.read_json(INDEX) or {}).get("weight_map"):
            self._files = files
        else:
            raise InputError(
                f"cannot find {WEIGHTS} or {INDEX} of {self.name}. Weights in another format can be converted by "
                "loading them in transformers and calling `save_pretrained`"
            )

    def names(self) -> list[str]:
        """As the model has them: without the endings and the scales of quantized tensors."""
        stems = {name: name.removesuffix(PACKED).removesuffix(BLOCKS) for name in self._files}
        scaled = (stem for name, stem in stems.items() if name != stem or stem.endswith(("weight", "_proj")))
        scales = {stem + end for stem in scaled for end in (*SCALES, BLOCK_SCALES)}
        return [stem for name, stem in stems.items() if name not in scales]

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, slice_: TensorSlice) -> torch.Tensor:
        return self.read_stored(slice_.name, slice_)

    def read_stored(self, name: str, slice_: TensorSlice) -> torch.Tensor:
        """That slice of one of `names`."""
        if name + BLOCKS in self._files:
            return widened_blocks(self._stored(name + BLOCKS), self._stored(name + BLOCK_SCALES), slice_)
        return self._read(name if name in self._files else name + PACKED, slice_, more_rows=False)

    def read_whole(self, name: str) -> torch.Tensor:
        if name + BLOCKS in self._files:
            return self.read(TensorSlice.whole(name, shape_of_blocks(self._stored(name + BLOCKS))))
        stored = self._stored(name if name in self._files else name + PACKED)
        values = self.read(TensorSlice.whole(name, stored.shape))
        return values if stored.lazy.get_shape() else values[0]

    def require_floats(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            raise InputError(f"`{name}` of {self.name} holds integers, of a quantization that distrl cannot widen")
        return values

    def _read(self, name: str, form: TensorSlice, more_rows: bool) -> torch.Tensor:
        stored = self._stored(name)
        shape = stored.shape
        if shape != form.shape and not (more_rows and shape[1:] == form.shape[1:] and shape[0] > form.shape[0]):
            raise InputError(f"`{name}` of {self.name} has shape {list(shape)}, but must have {list(form.shape)}")
        if not stored.is_narrow:
            return stored.read(form)
        scales = [each for end in SCALES if (each := name.removesuffix(PACKED) + end) in self._files]
        if not scales:
            raise InputError(f"`{name}` of {self.name} is quantized, but has no `{name.removesuffix(PACKED)}_scale`")
        return widened(stored, self._stored(scales[0]), form, self._block)

    def _stored(self, name: str) -> Stored:
        if name not in self._files:
            raise InputError(f"the weights of {self.name} have no tensor `{name}`")
        try:
            return Stored(name, self._open(self._files[name]).get_slice(name))
        except SafetensorError as error:
            raise InputError(f"{self._files[name]} of {self.name}: {error}") from error

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self._repository.find(file)
            if path is None:
                raise InputError(f"cannot find {file} of {self.name}, which {INDEX} names")
            try:
                self._opened[file] = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is damaged or is not a safetensors file: {error}") from error
        return self._opened[file]


class Pretrained(StoredTensors):
    """Under the canonical names of one of our families."""

    def __init__(self, repository: Repository) -> None:
        architecture = read_config(repository.read_json("config.json") or {})
        self._shape, self._names = architecture.shape, names_of(architecture)
        super().__init__(repository)

    def has(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def whole_tensors(self, prefix: str) -> Iterator[TensorSlice]:
        """Those whose names start so, without a quantized one's scales."""
        for name in sorted(self._files):
            if name.startswith(prefix) and not name.endswith(SCALES):
                yield TensorSlice.whole(name.removesuffix(PACKED), self._stored(name).shape)

    def read(self, slice_: TensorSlice, more_rows: bool = False) -> torch.Tensor:
        """With `more_rows`, the stored tensor may be longer than the model's."""
        found = next(((it, name) for it in self._forms(slice_) if (name := self._stored_name(it.name))), None)
        if found is None:
            raise InputError(f"the weights of {self.name} have no tensor `{slice_.name}`")
        form, name = found
        return self.require_floats(name, self._read(name, form, more_rows)).reshape(slice_.size)

    def _forms(self, slice_: TensorSlice) -> Iterator[TensorSlice]:
        """The places at which transformers would find these values, in the order that it prefers."""
        yield slice_
        names, pair = self._names, (self._names.embedding, self._names.head)
        if self._shape.tied and slice_.name in pair:
            yield replace(slice_, name=pair[slice_.name == names.embedding])
        # In its own form, transformers 5 calls every feed-forward `mlp`, and stacks a layer's experts.
        name = slice_.name.replace(f".{names.mlp}.", ".mlp.")
        yield replace(slice_, name=name)
        if expert := _EXPERT.fullmatch(name):
            experts, index, projection = expert[1], int(expert[2]), expert[3]
            stack, parts = ("gate_up_proj", names.up) if projection in names.up else ("down_proj", (projection,))
            rows, columns = slice_.shape
            shape = (self._shape.experts, len(parts) * rows, columns)
            offset = (index, parts.index(projection) * rows + slice_.offset[0], slice_.offset[1])
            yield TensorSlice(f"{experts}.{stack}", shape, offset, (1, *slice_.size))

    def _stored_name(self, name: str) -> str | None:
        # A model saved without its head, as GPT-2's own is, lacks the first part of each name.
        # One that was taken out of its vision wrapper may have kept its names from there.
        forms = name, name.partition(".")[2], name + PACKED, name.replace("model.", "model.language_model.", 1)
        return next((each for each in forms if each in self._files), None)
