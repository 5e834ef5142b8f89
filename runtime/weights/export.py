"""Turns a role's checkpoint into a folder that transformers or peft loads, in one process and with bounded memory."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from distrl.compiler.families.registry import names_of
from distrl.compiler.plan.model import Dtype, Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.hub import source_of, tokenizer_of
from distrl.runtime.weights.checkpoint import require_finite
from distrl.runtime.weights.config import settled, source_architecture, source_config, written_config
from distrl.runtime.weights.pretrained import INDEX, WEIGHTS, Pretrained
from distrl.runtime.weights.slices import DTYPES, TensorSlice
from distrl.runtime.weights.table import has_scalar_head
from distrl.runtime.weights.trained import NamedTensors, TrainedWeights

if TYPE_CHECKING:
    from distrl.runtime.weights.transformers.trained import TrainedModel

FILE_BYTES = 5 * 10**9
_DRAFT = ".distrl-export-"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def export(
    folder: Path,
    role: ModelRole,
    model: Model,
    out: Path,
    file_bytes: int = FILE_BYTES,
    others: Sequence[Path] = (),
    dtype: Dtype | None = None,
) -> None:
    """`others` are the further parts of a role that was split."""
    # 16-bit weights cannot hold a small adapter's product, so a merged model is wider.
    written = DTYPES[dtype or ("fp32" if role.lora else role.dtype)]
    with _new_folder(out) as draft:
        config: dict[str, Any]
        if model.architecture.on_transformers:
            trained = _trained_model(folder, role, model)
            config = written_config(model, has_scalar_head(role)) | {"architectures": [trained.class_name()]}
            tensors = trained.whole(written)
        else:
            weights, whole = TrainedWeights([folder, *others], role, model), _at_full_length(model)
            config, tensors = (
                written_config(whole, has_scalar_head(role)),
                _with_untrained(weights.whole(written), whole),
            )
        ids = _write_vocabulary(role, model, draft)
        # A null would replace a default of the model's class, from which some models build their embeddings.
        unset = [key for key in ids if ids[key] is None and key not in config and model.architecture.on_transformers]
        config |= {key: it for key, it in ids.items() if key not in unset}
        name = str(written).removeprefix("torch.")
        for part in (config, config.get("text_config", {})):
            part |= {"dtype": name, "torch_dtype": name}
        _write_json(draft / "config.json", config)
        _write_weights(_finite(tensors), draft, file_bytes)
        _copy_processors(model, draft)


def export_adapter(folder: Path, role: ModelRole, model: Model, out: Path, others: Sequence[Path] = ()) -> None:
    """Writes LoRA's matrices as peft stores them."""
    if role.lora is None:
        raise InputError("the role was trained without `lora`, so it has no adapter; leave out `--adapter`")
    if model.source is None:
        raise InputError("the role's model has no `source` for an adapter to be loaded on; leave out `--adapter`")
    with _new_folder(out) as draft:
        if model.architecture.on_transformers:
            trained = _trained_model(folder, role, model)
            adapters, transposed = list(trained.adapters()), trained.is_transposed
            targets = [name for name, _, _ in adapters]  # in full, since a vision tower has the same endings
        else:
            adapters = list(TrainedWeights([folder, *others], role, model).adapters())
            transposed = names_of(model.architecture).transposed
            targets = sorted(role.lora.targets or {name.rpartition(".")[2] for name, _, _ in adapters})
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.copy or model.source,
            "revision": model.revision,
            "r": role.lora.rank,
            "lora_alpha": int(role.lora.alpha) if role.lora.alpha % 1 == 0 else role.lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,
            "fan_in_fan_out": transposed,
            "inference_mode": True,
        }
        if model.architecture.wrapped:
            # On the text model alone, peft would match no tensor and only warn. Whole names make that an error.
            is_guessed = model.architecture.on_transformers
            wrapper = trained.class_name() if is_guessed else written_config(model)["architectures"][0]
            base = {"base_model_class": wrapper, "parent_library": "transformers"}
            config |= {"task_type": None, "auto_mapping": base, "target_modules": [name for name, _, _ in adapters]}
        _write_json(draft / "adapter_config.json", config)
        _write_vocabulary(role, model, draft)
        tensors = (
            (f"base_model.model.{name}.lora_{letter}.weight", matrix.clone())
            for name, *matrices in adapters
            for letter, matrix in zip("AB", matrices, strict=True)
        )
        _write_tensors(dict(_finite(tensors)), draft / "adapter_model.safetensors")


def _trained_model(folder: Path, role: ModelRole, model: Model) -> "TrainedModel":
    from distrl.runtime.weights.transformers.trained import TrainedModel  # transformers' models take seconds to import

    return TrainedModel(folder, role, model)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A draft that becomes `out` when it is whole. Nothing that is there already is replaced."""
    _require_empty(out)
    out = out.resolve()
    try:
        # A mount point or a shell's current folder must stay the same folder, and its parent may be read-only.
        home = out if out.exists() else out.parent
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=_DRAFT, dir=home) as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            yield draft
            _require_empty(out)  # a large model takes minutes
            if out.exists():
                # The settings come last, since a folder that has them passes for a model.
                for file in sorted(draft.iterdir(), key=lambda file: file.name.endswith("config.json")):
                    file.rename(out / file.name)
            else:
                draft.rename(out)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {error}") from error


def _require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(not each.name.startswith(_DRAFT) for each in out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")


def _at_full_length(model: Model) -> Model:
    """A spec's shorter `context` limits its own rows, and not the model."""
    longest = max(model.shape.context, source_architecture(model).context if model.source else 0)
    return replace(model, architecture=replace(settled(model).architecture, context=longest))


def _with_untrained(tensors: NamedTensors, model: Model) -> NamedTensors:
    """Adds what only the source has: learned positions beyond the spec's `context`, and a wrapper's own tensors."""
    source, shape, names = source_of(model), model.shape, names_of(model.architecture)
    for name, tensor in tensors:
        if source and name == names.positions and len(tensor) < shape.context:
            rest = TensorSlice.whole(name, (shape.context, shape.hidden)).narrow(
                0, len(tensor), shape.context - len(tensor)
            )
            tensor = torch.cat([tensor, Pretrained(source).read(rest, more_rows=True).to(tensor.dtype)])
        yield name, tensor
    if source and names.untrained:
        weights = Pretrained(source)
        yield from ((each.name, weights.read(each).clone()) for each in weights.whole_tensors(names.untrained))


def _copy_processors(model: Model, out: Path) -> None:
    """A wrapper's settings for images and videos."""
    source = source_of(model)
    for name in _PROCESSOR_FILES if source and model.architecture.wrapped else ():
        if source and (path := source.find(name)):
            shutil.copyfile(path, out / name)


def _finite(tensors: NamedTensors) -> NamedTensors:
    for name, tensor in tensors:
        require_finite([(TensorSlice.whole(name, tuple(tensor.shape)), tensor)], "nothing was exported")
        yield name, tensor


def _write_weights(tensors: NamedTensors, out: Path, file_bytes: int) -> None:
    files: list[list[str]] = []
    batch: dict[str, torch.Tensor] = {}
    filled = total = 0

    def flush() -> None:
        _write_tensors(batch, out / str(len(files)))
        files.append(list(batch))
        batch.clear()

    for name, tensor in tensors:
        if batch and filled + tensor.nbytes > file_bytes:
            flush()
            filled = 0
        batch[name] = tensor
        filled += tensor.nbytes
        total += tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(files):
        file = WEIGHTS if len(files) == 1 else f"model-{index + 1:05}-of-{len(files):05}.safetensors"
        (out / str(index)).rename(out / file)
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        _write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors makes files that their owner alone can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_vocabulary(role: ModelRole, model: Model, out: Path) -> dict[str, Any]:
    """Writes the tokenizer and generation_config.json, and gives the token ids for config.json."""
    source, vocabulary = source_of(model), tokenizer_of(model)
    own = vocabulary == source  # otherwise the source's ids are those of another vocabulary
    original = source_config(model) if own else {}
    ids = {key: original.get("text_config", original).get(key) for key in _TOKEN_IDS}
    generation = (source.read_json("generation_config.json") if source and own else None) or {}
    # A source that was trained on `random` data alone may have no tokenizer.
    if vocabulary and (not own or any(vocabulary.find(name) for name in _TOKENIZER_FILES)):
        tokenizer = Tokenizer(model)
        tokenizer.save(out)
        ids = {key: tokenizer.token_ids[key] if ids[key] is None else ids[key] for key in _TOKEN_IDS}
        # Some tokenizers add a padding token of their own, and transformers refuses one that has no embedding.
        ids = {key: None if isinstance(it, int) and it >= model.shape.vocab else it for key, it in ids.items()}
        if ends := sorted(tokenizer.end_tokens, key=lambda it: (it != tokenizer.token_ids["eos_token_id"], it)):
            ids["eos_token_id"] = generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if generation and not has_scalar_head(role):
        _write_json(out / "generation_config.json", {key: it for key, it in ids.items() if it is not None} | generation)
    return ids


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
