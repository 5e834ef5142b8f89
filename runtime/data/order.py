"""The order of a data source's rows.

The passes are laid end to end, and a position counts the rows drawn since the first. A batch may so end one pass and
begin the next, and no row is left over.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Order:
    """It depends on nothing but the seed, the data's name and the number of rows."""

    def __init__(self, name: str, rows: int, shuffle: bool, seed: int) -> None:
        self._name, self._rows, self._shuffle, self._seed = name, rows, shuffle, seed
        self._last: tuple[int, NDArray[np.int64]] | None = None

    def rows_at(self, positions: range) -> list[int]:
        places = (divmod(position, self._rows) for position in positions)
        return [int(self._of_pass(passes)[row]) if self._shuffle else row for passes, row in places]

    def random_at(self, position: int) -> np.random.Generator:
        """For a row of `random` data, where a pass is one batch."""
        return self._random(*divmod(position, self._rows))

    def _of_pass(self, passes: int) -> NDArray[np.int64]:
        if self._last is None or self._last[0] != passes:
            self._last = passes, self._random(passes).permutation(self._rows)
        return self._last[1]

    def _random(self, *place: int) -> np.random.Generator:
        key = hashlib.sha256(repr((self._seed, self._name, *place)).encode()).digest()
        return np.random.default_rng(int.from_bytes(key))


def digest_of(records: Iterable[Any], arrays: Iterable[NDArray[Any]]) -> str:
    """Of all rows in their order, as read and as encoded. A file's name and format play no part."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record, sort_keys=True, default=repr).encode())
    for array in arrays:
        digest.update(len(array).to_bytes(8) + array.tobytes())
    return digest.hexdigest()[:32]


class Positions(Counter[str]):
    def take(self, data: str) -> int:
        self[data] += 1
        return self[data] - 1

    def can_refill(self, data: str) -> bool:
        return True
