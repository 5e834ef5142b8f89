"""A model's source: a Hugging Face folder or hub repository, from which boxes are read one at a time."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from distrl.compiler.plan.hf_config import Maths, UnsupportedConfig, default_maths, read_config
from distrl.compiler.plan.model import Model
from distrl.runtime.engine.weights.boxes import Box
from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def find_file(source: str, name: str) -> Path | None:
    return Repository(source).find(name)


def read_json(source: str, name: str) -> dict[str, Any] | None:
    return Repository(source).read_json(name)


def model_maths(model: Model) -> Maths:
    """Reads the source's config.json, which must agree with the model's shape in all but `context`."""
    if model.source is None:
        return default_maths(model.shape.family)
    config = read_json(model.source, "config.json")
    if config is None:
        raise InputError(f"cannot find config.json of {model.source}")
    try:
        shape, maths = read_config(config)
    except UnsupportedConfig as error:
        raise InputError(f"config.json of {model.source}: {error}") from error
    differences = [
        f"`{field.name}` is {json.dumps(ours)} in the spec and {json.dumps(theirs)} there"
        for field in fields(shape)
        if field.name != "context"
        and (ours := getattr(model.shape, field.name)) != (theirs := getattr(shape, field.name))
    ]
    if differences:
        raise InputError(f"the model disagrees with config.json of {model.source}: {'; '.join(differences)}")
    if not maths.rope_base and model.shape.context > shape.context:
        raise InputError(
            f"`context` is {model.shape.context}, but {model.source} has learned only {shape.context} positions"
        )
    return maths


def fetch_weights(model: Model) -> None:
    """Downloads and checks the source once, so that ranks find it in the cache."""
    model_maths(model)
    if model.source is not None:
        Source(model.source).open_all()


class Source:
    """Files are fetched and mapped when first needed, so a rank touches only what it holds."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._opened: dict[str, Any] = {}
        self._files: dict[str, str]
        if find_file(source, WEIGHTS):
            self._files = dict.fromkeys(self._open(WEIGHTS).keys(), WEIGHTS)
        elif files := (read_json(source, INDEX) or {}).get("weight_map"):
            self._files = files
        else:
            raise InputError(
                f"cannot find {WEIGHTS} or {INDEX} of {source}. Weights in another format can be converted by "
                "loading them in transformers and calling `save_pretrained`"
            )

    def open_all(self) -> None:
        for file in sorted(set(self._files.values())):
            self._open(file)

    def has(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, box: Box, more_rows: bool = False) -> torch.Tensor:
        """With `more_rows`, the stored tensor may be longer than the model's."""
        name = self._stored_name(box.name)
        if name is None:
            raise InputError(f"the weights of {self.source} have no tensor `{box.name}`")
        try:
            stored = self._open(self._files[name]).get_slice(name)
        except SafetensorError as error:
            raise InputError(f"{self._files[name]} of {self.source}: {error}") from error
        shape = tuple(stored.get_shape())
        if shape != box.shape and not (more_rows and shape[1:] == box.shape[1:] and shape[0] > box.shape[0]):
            raise InputError(f"`{name}` of {self.source} has shape {list(shape)}, but must have {list(box.shape)}")
        values: torch.Tensor = stored[box.slices]
        return values

    def _stored_name(self, name: str) -> str | None:
        # A model saved without its head, as GPT-2's own is, lacks the first part of each name.
        return next((each for each in (name, name.partition(".")[2]) if each in self._files), None)

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = find_file(self.source, file)
            if path is None:
                raise InputError(f"cannot find {file} of {self.source}, which {INDEX} names")
            try:
                self._opened[file] = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is damaged or is not a safetensors file: {error}") from error
        return self._opened[file]
