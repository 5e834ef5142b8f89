"""Stores what a user's `state_dict` returns, as JSON and safetensors. Reading it back runs no code."""

import json
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from io import BytesIO
from typing import Any

import numpy as np
import safetensors.torch
import torch

from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.errors import InputError

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict, Counter)}
_TREE, _TENSORS = "state.json", "tensors.safetensors"


def to_bytes(state: object, owner: str) -> bytes:
    """Refuses what would not come back as it is. `owner` is a role's name."""
    packer = _Packer(owner)
    try:
        tree = json.dumps(packer.pack(state, "state"))
    except RecursionError:
        raise InputError(f"the state of `{owner}` cannot be saved: it contains itself") from None
    content = BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # for its checksums
        # A ZipInfo has a fixed date, so that equal states give equal bytes.
        archive.writestr(zipfile.ZipInfo(_TREE), tree)
        archive.writestr(zipfile.ZipInfo(_TENSORS), safetensors.torch.save(packer.tensors))
    return content.getvalue()


def from_bytes(content: bytes, device: torch.device | str = "cpu") -> Any:
    """Tensors that were on a GPU come back on `device`. Raises ValueError if the bytes are damaged."""
    try:
        with zipfile.ZipFile(BytesIO(content)) as archive:
            tensors = safetensors.torch.load(archive.read(_TENSORS))
            return _Unpacker(tensors, device).unpack(json.loads(archive.read(_TREE)))
    except (zipfile.BadZipFile, safetensors.SafetensorError, LookupError, TypeError, EOFError, RuntimeError) as error:
        raise ValueError(error) from None


class _Packer:
    """Anything but a JSON scalar becomes a list of its type's name and its parts."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.tensors: dict[str, torch.Tensor] = {}

    def pack(self, value: Any, place: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._items(value, place)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, self._pairs(value, place)]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", self._pairs(value, place), value.default_factory.__name__]
        if kind is deque:
            return ["deque", self._items(value, place), value.maxlen]
        if kind is bytes:
            return ["bytes", self._raw(value)]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
            return [
                "array" if kind is np.ndarray else "scalar",
                self._raw(value.tobytes()),
                value.dtype.str,
                value.shape,
            ]
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return ["tensor", self._stored(value), value.is_cpu]
        if kind is Ragged:
            return ["Ragged", self._items((value.values, value.lengths), place)]
        if kind is Batch:
            return ["Batch", self._pairs(value, place), self._pairs(value.meta, f"{place}.meta"), len(value)]
        raise InputError(
            f"the state of `{self.owner}` cannot be saved: {place} is a {kind.__name__}. Let `state_dict` return "
            "numbers, text, bytes, tensors, arrays and batches, in lists, tuples, sets, deques and dicts"
        )

    def _items(self, items: Any, place: str) -> list[Any]:
        return [self.pack(item, f"{place}[{index}]") for index, item in enumerate(items)]

    def _pairs(self, mapping: Any, place: str) -> list[Any]:
        return [
            [self.pack(key, f"a key of {place}"), self.pack(it, f"{place}[{key!r}]")] for key, it in mapping.items()
        ]

    def _raw(self, content: bytes) -> str:
        return self._stored(torch.from_numpy(np.frombuffer(content, np.uint8).copy()))

    def _stored(self, tensor: torch.Tensor) -> str:
        name = str(len(self.tensors))
        # A copy, since safetensors refuses tensors that share memory.
        self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return name


class _Unpacker:
    def __init__(self, tensors: dict[str, torch.Tensor], device: torch.device | str) -> None:
        self.tensors, self.device = tensors, device

    def unpack(self, tree: Any) -> Any:
        match tree:
            case [kind, items] if kind in _SEQUENCES:
                return _SEQUENCES[kind](map(self.unpack, items))
            case [kind, pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind](self._dict(pairs))
            case ["defaultdict", pairs, factory]:
                return defaultdict(_FACTORIES[factory], self._dict(pairs))
            case ["deque", items, most]:
                return deque(map(self.unpack, items), most)
            case ["bytes", name]:
                return self.tensors[name].numpy().tobytes()
            case ["array" | "scalar" as kind, name, dtype, shape]:
                array = np.frombuffer(self.tensors[name].numpy().tobytes(), dtype).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["tensor", name, on_cpu]:
                return self.tensors[name].to("cpu" if on_cpu else self.device)
            case ["Ragged", parts]:
                return Ragged(*map(self.unpack, parts))
            case ["Batch", columns, meta, rows]:
                return Batch(self._dict(columns), self._dict(meta), rows=rows)
            case list() | dict():
                raise ValueError("it holds a value of an unknown kind")
        return tree

    def _dict(self, pairs: list[Any]) -> dict[Any, Any]:
        return {self.unpack(key): self.unpack(value) for key, value in pairs}
