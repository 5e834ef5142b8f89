"""A `data` block's rows, checked once and then drawn batch by batch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.model import Model
from distrl.runtime import columns
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.data.encoding import Encoded, Sides, naming, shared_tokens
from distrl.runtime.data.files import Record
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.loading import Fitter, load
from distrl.runtime.data.order import Order, digest_of
from distrl.runtime.data.records import made_up_row, numbers_of
from distrl.runtime.data.rendering import check_scored
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError

_VOCAB_WITHOUT_MODEL = 256


class Dataset:
    """Reads and checks every row when it is built, so that no bad row can stop a run later."""

    def __init__(self, name: str, data: Data, model: Model | None, seed: int) -> None:
        self.notes: list[str] = []
        self._name, self._data, self._model = name, data, model
        self.rows: list[FileRow] = []
        self._encoded: list[Sides] = []
        if data.kind != "random":
            self.rows, self._encoded, self.notes = load(name, data, model)
        self._batch_rows = data.batch or len(self.rows)
        self._order = Order(name, len(self), data.shuffle, seed)

    def __len__(self) -> int:
        return self._batch_rows if self._data.kind == "random" else len(self.rows)

    def batch(self, positions: range) -> Batch:
        """The rows at these positions of the endless order."""
        if self._data.kind == "random":
            return self._random_batch(positions)
        return self.with_ids(self._order.rows_at(positions))

    def with_ids(self, ids: Sequence[int]) -> Batch:
        rows, encoded = [self.rows[id] for id in ids], [self._encoded[id] for id in ids] if self._model else None
        if encoded is None or self._data.kind == "prompts":
            return _prompt_batch(rows, encoded, ids)
        by_row: dict[str, Sequence[Any]] = {columns.ORIGIN: [row.origin for row in rows], columns.ID: ids}
        if self._data.numeric:
            by_row[columns.RECORD] = [numbers_of(row, self._data) for row in rows]
        return _training_batch(encoded, by_row)

    def made_up(self, record: Record, origin: str) -> Batch:
        """A prompt that the user's code wrote, held to the rules of the file's."""
        row = made_up_row(origin, record, self._data)
        if self._fitter is None:
            return _prompt_batch([row], None, [-1])
        ((sides, fate),) = self._fitter.fit([row])
        if fate.unused:
            limit = f"`max_tokens` of `{self._name}` is {self._data.max_tokens}"
            raise InputError(f"{origin}: it has {fate.size} tokens, and {limit}")
        return _prompt_batch([row], [sides], [-1])

    def digest(self) -> str:
        """Of all that is trained on or reaches a reward, whatever the files are called."""
        arrays = (array for sides in self._encoded for side in sides for array in (side.tokens, side.targets))
        return digest_of((row.record for row in self.rows), arrays)

    def check_scored_by(self, model: Model) -> None:
        """A reward model renders the prompts with a template and a tokenizer of its own."""
        if self._data.kind != "prompts" or self._model is None:
            return
        tokenizer = Tokenizer(model)
        for row in self.rows:
            with naming(row):
                check_scored(row, tokenizer)

    @cached_property
    def _fitter(self) -> Fitter | None:
        return Fitter(self._name, self._data, self._model) if self._model else None

    def _random_batch(self, positions: range) -> Batch:
        vocab = self._model.shape.vocab if self._model else _VOCAB_WITHOUT_MODEL
        targets = np.arange(self._data.max_tokens) > 0
        tokens = [self._order.random_at(at).integers(vocab, size=len(targets), dtype=np.int32) for at in positions]
        places = [divmod(at, self._batch_rows) for at in positions]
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
