"""A `data` block's rows, checked once and then drawn batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.model import Model
from distrl.runtime import columns
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.data.cache import Spread, folder_for, key_of, writing_cache
from distrl.runtime.data.check import too_few_rows
from distrl.runtime.data.encoding import Encoded, Sides, naming, shared_tokens
from distrl.runtime.data.files import Record
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.loading import Fitter
from distrl.runtime.data.order import MixtureOrder, Order
from distrl.runtime.data.parallel import on_cores
from distrl.runtime.data.records import made_up_row
from distrl.runtime.data.rendering import check_scored
from distrl.runtime.data.sources import SourceRows
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError

_VOCAB_WITHOUT_MODEL = 256


class Dataset(Sequence[FileRow]):
    """Reads and checks every row when it is built, so that no bad row can stop a run later.

    A row's id is its place here: a mixture's sources follow each other. Examples and pairs have only their numbers.
    """

    def __init__(self, name: str, data: Data, model: Model | None, seed: int, spread: Spread = on_cores) -> None:
        self.notes: list[str] = []
        self._name, self._data, self._model = name, data, model
        self._fitter = Fitter(name, data, model) if model and data.kind != "random" else None
        self.sources: dict[str, SourceRows] = {}
        for own, part in data.parts.items() if data.kind != "random" else ():
            source = self.sources[own] = SourceRows(part, self._fitter, partial(folder_for, data), spread)
            self.notes += [f"data `{'.'.join(filter(None, (name, own)))}`: {note}" for note in source.notes]
            if own and (problem := too_few_rows(part, len(source))):
                raise InputError("\n".join([problem, *self.notes]))
        self._starts = [0, *accumulate(map(len, self.sources.values()))]
        if self.sources and (problem := too_few_rows(data, len(self))):
            raise InputError("\n".join([problem, *self.notes]))
        self._order = Order(name, len(self), data.shuffle, seed)
        weighted = {own: (it.data.weight, len(it)) for own, it in self.sources.items() if it.data.weight}
        self._mixture = MixtureOrder(name, weighted, data.shuffle, seed) if weighted else None

    def __len__(self) -> int:
        return self._starts[-1] if self.sources else self._data.batch or 0

    def __getitem__(self, id: Any) -> Any:
        return self._take([range(len(self))[id]])[0][1]

    def __iter__(self) -> Iterator[FileRow]:
        return chain.from_iterable(self.sources.values())

    def batch(self, positions: range) -> Batch:
        """The rows at these positions of the endless order."""
        if not self.sources:
            return self._random_batch(positions)
        return self.with_ids((self._mixture or self._order).rows_at(positions))

    def whole(self) -> Batch:
        """Every row once, in the files' order."""
        return self.with_ids(range(len(self))) if self.sources else self._random_batch(range(len(self)))

    def with_ids(self, ids: Sequence[int]) -> Batch:
        names, rows, encoded = zip(*self._take(ids), strict=True)
        by_row: dict[str, Sequence[Any]] = {columns.SOURCE: list(names)} if self._data.sources else {}
        if self._fitter is None or self._data.kind == "prompts":
            return _prompt_batch(rows, encoded if self._fitter else None, ids).with_columns(by_row)
        by_row |= {columns.ORIGIN: [row.origin for row in rows], columns.ID: ids}
        if self._data.numeric:
            by_row[columns.RECORD] = [row.record for row in rows]
        return _training_batch(encoded, by_row)

    def made_up(self, record: Record, origin: str) -> Batch:
        """A prompt that the user's code wrote, held to the rules of the file's. It is of no source."""
        row, encoded = made_up_row(origin, record, self._data), None
        if self._fitter:
            ((sides, fate),) = self._fitter.fit([row])
            if fate.unused:
                limit = f"`max_tokens` of `{self._name}` is {self._data.max_tokens}"
                raise InputError(f"{origin}: it has {fate.size} tokens, and {limit}")
            encoded = [sides]
        return _prompt_batch([row], encoded, [-1]).with_columns({columns.SOURCE: [""]} if self._data.sources else {})

    def digest(self) -> str:
        """Of all that is trained on or reaches a reward, whatever the files are called."""
        return "-".join(f"{source.digest:016x}" for source in self.sources.values()) or "random"

    def check(self, what: object, check: Callable[[Iterable[FileRow]], None], role: str | None = None) -> None:
        """Of each source, or of those that a reward role scores. Cached rows that passed `what` are not read again."""
        for source in (self.sources[name] for name in (self._data.scored_by(role) if role else self.sources)):
            passed = folder_for(self._data) / "checked" / key_of(source.digest, what) if source.is_cached else None
            if passed and passed.exists():
                continue
            check(source)
            if passed:
                with writing_cache(passed.parent):
                    passed.touch()

    def check_scored_by(self, role: str, model: Model) -> None:
        """A reward model renders the prompts with a template and a tokenizer of its own."""

        def check(rows: Iterable[FileRow]) -> None:
            for row in rows:
                with naming(row):
                    check_scored(row, tokenizer)

        if self._data.kind == "prompts" and self._fitter:
            tokenizer = Tokenizer(model)
            self.check(tokenizer.fingerprint, check, role)

    def _take(self, ids: Sequence[int]) -> list[tuple[str, FileRow, Sides]]:
        found: dict[int, tuple[str, FileRow, Sides]] = {}
        for (name, source), start in zip(self.sources.items(), self._starts, strict=False):
            own = [id for id in ids if start <= id < start + len(source)]
            found |= {id: (name, *it) for id, it in zip(own, source.take([id - start for id in own]), strict=True)}
        return [found[id] for id in ids]

    def _random_batch(self, positions: range) -> Batch:
        vocab = self._model.shape.vocab if self._model else _VOCAB_WITHOUT_MODEL
        targets = np.arange(self._data.max_tokens) > 0
        tokens = [self._order.random_at(at).integers(vocab, size=len(targets), dtype=np.int32) for at in positions]
        places = [divmod(at, len(self)) for at in positions]
        origins = [f"{self._name}, draw {draw + 1}, row {row + 1}" for draw, row in places]
        encoded = [(Encoded(row, targets),) for row in tokens]
        return _training_batch(encoded, {columns.ORIGIN: origins, columns.ID: positions})


def _prompt_batch(rows: Sequence[FileRow], encoded: Sequence[Sides] | None, ids: Sequence[int]) -> Batch:
    """Rows that only workers read have no tokens."""
    tokens = _token_columns([sides[0] for sides in encoded]) if encoded else {}
    records: dict[str, Any] = {columns.RECORD: [it.record for it in rows], columns.ORIGIN: [it.origin for it in rows]}
    return Batch(tokens | records | {columns.ID: torch.tensor(ids, dtype=torch.int64)})


def _token_columns(rows: Sequence[Encoded]) -> dict[str, Any]:
    lengths = torch.tensor([len(row.tokens) for row in rows])
    tokens = torch.from_numpy(np.concatenate([row.tokens for row in rows], dtype=np.int64))
    return {columns.TOKENS: Ragged(tokens, lengths), columns.LENGTH: lengths}


def _training_batch(encoded: Sequence[Sides], by_row: Mapping[str, Sequence[Any]]) -> Batch:
    rows = [side for sides in encoded for side in sides]
    groups = [group for group, sides in enumerate(encoded) for _ in sides]
    shared = [shared_tokens(sides) for sides in encoded]
    tokens = _token_columns(rows)
    targets = torch.from_numpy(np.concatenate([row.targets for row in rows]))
    return Batch(
        tokens
        | {name: [values[group] for group in groups] for name, values in by_row.items()}
        | {
            columns.ID: torch.tensor([by_row[columns.ID][group] for group in groups]),
            columns.TARGETS: Ragged(targets, tokens[columns.LENGTH]),
            columns.TRAINED: torch.tensor([int(row.targets.sum()) for row in rows]),
            columns.GROUP: torch.tensor(groups),
            columns.SHARED: torch.tensor([shared[group] for group in groups]),
        }
    )
