"""Encodes a source's files once, and finds their shards again. A kill loses only the blocks that were under way."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from itertools import count
from pathlib import Path

from distrl.compiler.plan.experiment import Data, site_beside
from distrl.compiler.plan.runs import cache_folder, is_remote
from distrl.runtime import progress
from distrl.runtime.data.files import endings_of, read_blocks
from distrl.runtime.data.listing import DataFile, files_of
from distrl.runtime.data.loading import Fitter
from distrl.runtime.data.records import RowReader
from distrl.runtime.data.shards import BlockEncoder, Made, RowShard, Task
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.files import write_atomically

# Does the tasks that a function lists for each item, and gives their results in order.
Spread = Callable[[BlockEncoder, Callable[[int], Iterator[Task]], list[int], int], Iterator[Made]]

BLOCK_BYTES = 2**22
_UNCACHED_BYTES = 2**20  # such rows take a second
_PARALLEL_BYTES = 2**24  # less is done before other processes have started
_PACKED = 4  # about how much larger a compressed file's text is


def folder_for(data: Data) -> Path:
    """A home folder may be shared with other sites, so rows that stay on a pool are cached beside their files."""
    if not data.stays_on:
        return cache_folder() / "data"
    return Path(data.checkpoint_folder or site_beside(data.paths[0]), "data")


@dataclass(frozen=True)
class SourceCache:
    """Of one source."""

    data: Data
    files: list[DataFile]
    folders: list[Path] | None  # one for each file, unless all stays in memory
    limits: str  # in the names of the shards that hold only for these

    @classmethod
    def of(cls, data: Data, fitter: Fitter | None, home: Callable[[], Path]) -> "SourceCache":
        files = files_of(data)
        if all(file.size for file in files) and sum(map(_text_bytes, files)) < _UNCACHED_BYTES:
            return cls(data, files, None, "")
        reading = data.kind, data.model is None, data.columns, data.numeric, data.chat_template_kwargs
        needed = sorted({column for by_role in (data.needs, data.nullable) for it in by_role.values() for column in it})
        encoding = fitter and (fitter.tokenizer.fingerprint, fitter.vocab)
        shared = key_of(reading, needed, sorted(data.needs.values()), encoding)
        folders = [home() / key_of(shared, file) for file in files]
        return cls(data, files, folders, key_of(fitter and fitter.limits)[:8])

    def shards(self, fitter: Fitter | None, spread: Spread) -> tuple[list[list[RowShard]], bool]:
        """Each file's, and whether any had to be written."""
        maker = BlockEncoder(self.data, fitter)
        if self.folders is None:
            made = (map(maker, self._tasks(file)) for file in range(len(self.files)))
            return [
                [RowShard(it.path, each.content) for each in own] for it, own in zip(self.files, made, strict=True)
            ], False
        found = [self._whole(file) for file in range(len(self.files))]
        missing = [file for file, shards in enumerate(found) if not shards]
        size = sum(_text_bytes(self.files[file]) for file in missing)
        if size < _PARALLEL_BYTES:
            results: Iterator[Made] = (maker(task) for file in missing for task in self._tasks(file))
        else:
            results = spread(maker, self._tasks, missing, size // BLOCK_BYTES)
        for each in results:
            progress.advance()
            with writing_cache(self.folders[each.file]):
                write_atomically(self._names(each.file, each.number)[not each.is_general], each.content)
        return [shards or self._whole(file) for file, shards in enumerate(found)], bool(missing)

    def _tasks(self, file: int) -> Iterator[Task]:
        """For the blocks that have no shard yet."""
        path = self.files[file].path
        blocks = read_blocks(path, BLOCK_BYTES)
        block = next(blocks, None)
        first = next(iter(block or ()), None)
        if first is None:
            raise InputError(f"{path} has no rows")
        task = partial(
            Task, file=file, path=path, columns=RowReader.for_file(path, self.data, *deepcopy(first)).columns
        )
        for number in count():
            if block is None:
                return
            progress.advance()
            following = next(blocks, None)
            if self._stored(file, number) is None:
                yield task(number=number, is_last=following is None, block=block)
            block = following

    def _whole(self, file: int) -> list[RowShard]:
        """None unless all are there."""
        shards: list[RowShard] = []
        while found := self._stored(file, len(shards)):
            shards.append(found[0])
            if found[1]:
                return shards
        return []

    def _stored(self, file: int, number: int) -> tuple[RowShard, bool] | None:
        """With whether it is the file's last. One that is damaged is made again."""
        for name in self._names(file, number) if self.folders else ():
            progress.advance()
            with suppress(RunError), (shard := RowShard(self.files[file].path, name)).opened() as opened:
                return shard, opened.summary.is_last
        return None

    def _names(self, file: int, number: int) -> tuple[Path, Path]:
        assert self.folders is not None
        return self.folders[file] / f"{number:06}.arrow", self.folders[file] / f"{number:06}-{self.limits}.arrow"


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the rows, and they are unpickled
        folder.mkdir(exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot write tokenized rows into {folder.parent}: {error.strerror}. "
            "Name another folder with DISTRL_CACHE, or for data that stays on a pool with `checkpoint_folder`"
        ) from None


def key_of(*parts: object) -> str:
    return hashlib.sha256(f"{_code_version()}{parts!r}".encode()).hexdigest()[:32]


@cache
def _code_version() -> str:
    """Another release may read the same file differently."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(source).hexdigest() + "".join(map(metadata.version, ("transformers", "tokenizers")))


def _text_bytes(file: DataFile) -> int:
    ending, codec = endings_of(file.path)
    return (file.size or _PARALLEL_BYTES * is_remote(file.path)) * (_PACKED if codec or ending == ".parquet" else 1)
