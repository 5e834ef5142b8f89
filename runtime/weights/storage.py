"""Slices in a folder of Megatron's `torch_dist` format, with a manifest by which damage is found."""

import json
import os
import pickle
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save

from distrl.compiler.plan.formats import Format, NewerFormatError
from distrl.runtime import progress
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.weights.slices import TensorSlice, Views

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# By this file Megatron recognises its format.
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_METADATA_NAMES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}

T = TypeVar("T")


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank's result. One rank's `RunError` is raised on all, so that none is left waiting."""
    outcome: T | RunError
    try:
        outcome = work()
    except RunError as error:
        outcome = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for each in outcomes:
        if isinstance(each, RunError):
            raise each
    return outcomes


def write(folder: Path, views: Views, facts: dict[str, Any]) -> None:
    """Collective. A slice that several ranks pass is written by one of them. The manifest comes last."""
    rank = dist.get_rank()

    def on_disk(work: Callable[[], T]) -> list[T]:
        def explained() -> T:
            try:
                return work()
            except OSError as error:
                raise _cannot_write(folder, error) from error

        return on_every_rank(explained)

    on_disk(lambda: folder.mkdir(parents=True, exist_ok=True))
    try:
        save({}, storage_writer=FileSystemWriter(folder), planner=_SavePlanner(views))
    except CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise _cannot_write(folder, error) from error
    sums = on_disk(lambda: _checksums(folder.glob(f"__{rank}_*.distcp")))
    files = {name: checksum for each in sums for name, checksum in each.items()}
    on_disk(lambda: _finish(folder, files, facts) if rank == 0 else None)


def read_manifest(folder: Path, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    """What `write` was told, after checking this rank's share of the files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        Format(FORMAT_VERSION).version_of(manifest, f"the checkpoint {folder}")
        if manifest.pop("checksum") != _json_checksum(manifest):
            raise _damaged(folder, f"{MANIFEST} has changed since it was written")
        for name in sorted(manifest["files"])[rank::ranks]:
            if _checksums([folder / name])[name] != manifest["files"][name]:
                raise _damaged(folder, f"{name} has changed since it was written")
    except NewerFormatError as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise _damaged(folder, f"{Path(error.filename or folder).name}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read") from error
    facts: dict[str, Any] = manifest["facts"]
    return facts


class Reader:
    """Reads any slices from the folders that hold a role, however they were cut. It needs no other rank."""

    def __init__(self, *folders: Path) -> None:
        self._place = " with ".join(map(str, folders))
        self._tensors: dict[str, tuple[FileSystemReader, Any]] = {}
        for folder in folders:
            reader, metadata = FileSystemReader(folder), _read_metadata(folder)
            reader.set_up_storage_reader(metadata, is_coordinator=True)
            self._tensors |= {name: (reader, stored) for name, stored in metadata.state_dict_metadata.items()}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def read_into(self, views: Views) -> None:
        items: dict[Any, list[ReadItem]] = {}
        targets = {}
        for slice_, tensor in views:
            reader, stored = self._tensors.get(slice_.name, (None, None))
            if not isinstance(stored, TensorStorageMetadata) or tuple(stored.size) != slice_.shape:
                raise InputError(
                    f"the checkpoint {self._place} is not of this role: "
                    f"it has no `{slice_.name}` of shape {list(slice_.shape)}"
                )
            for item in create_read_items_for_chunk_list(slice_.name, stored, [_chunk(slice_)]):
                items.setdefault(reader, []).append(item)
                targets[id(item)] = tensor
        for reader, wanted in items.items():
            try:
                reader.read_data(LoadPlan(wanted), _LoadPlanner(targets)).wait()
            except pickle.UnpicklingError:  # torch reads with `weights_only`, and its message advises not to
                raise _damaged(Path(reader.path), "a .distcp file holds more than tensors") from None


class _MetadataUnpickler(pickle.Unpickler):
    """A pickle can name any function to be called. This one finds only what describes tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        if name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for `{module}.{name}`, which no checkpoint holds")
        return super().find_class(module, name)


def _read_metadata(folder: Path) -> Metadata:
    try:
        with open(folder / ".metadata", "rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except Exception as error:  # a pickle can fail in any way
        raise _damaged(folder, f".metadata was not loaded: {error}") from None
    if not isinstance(metadata, Metadata):
        raise _damaged(folder, ".metadata does not describe tensors")
    return metadata


class _SavePlanner(DefaultSavePlanner):
    def __init__(self, views: Views) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._views = {MetadataIndex(slice_.name, slice_.offset): (slice_, tensor) for slice_, tensor in views}

    def create_local_plan(self) -> SavePlan:
        return SavePlan(
            [
                WriteItem(
                    index,
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(
                        _chunk(slice_), TensorProperties(tensor.dtype), torch.Size(slice_.shape)
                    ),
                )
                for index, (slice_, tensor) in self._views.items()
            ]
        )

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        progress.advance()
        return self._views[index][1]


class _LoadPlanner(DefaultLoadPlanner):
    def __init__(self, targets: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._targets = targets

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        progress.advance()
        target: torch.Tensor = self.transform_tensor(read_item, self._targets[id(read_item)])
        return target


def _chunk(slice_: TensorSlice) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(slice_.offset), torch.Size(slice_.size))


def _finish(folder: Path, files: dict[str, int], facts: dict[str, Any]) -> None:
    def put(name: str, fill: Callable[[Any], object]) -> Path:
        with open(folder / name, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        return folder / name

    common = put("common.pt", lambda file: torch.save({}, file))
    backends = put("metadata.json", lambda file: file.write(json.dumps(_BACKENDS).encode()))
    files = files | _checksums([folder / ".metadata", common, backends])
    manifest = {"format_version": FORMAT_VERSION, "facts": facts, "files": files}
    text = json.dumps(manifest | {"checksum": _json_checksum(manifest)}, indent=1)
    put(MANIFEST, lambda file: file.write(text.encode()))


def _checksums(paths: Iterable[Path]) -> dict[str, int]:
    sums = {}
    for path in paths:
        sums[path.name] = 0
        with open(path, "rb") as file:
            while block := file.read(2**22):
                progress.advance()
                sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _json_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"the checkpoint {folder} is damaged or incomplete: {cause}")


def _cannot_write(folder: Path, error: BaseException) -> RunError:
    # torch.save can hide the system's own error, so the free space is told as well.
    free = f" ({shutil.disk_usage(folder).free / 2**20:,.0f} MiB are free there)" if folder.is_dir() else ""
    return RunError(f"cannot write the checkpoint {folder}{free}: {error}")
