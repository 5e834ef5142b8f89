"""The order of a data source's rows.

The passes are laid end to end, and a position counts the rows drawn since the first. A batch may so end one pass and
begin the next, and no row is left over.
"""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrl.compiler.plan.calls import Draw
from distrl.compiler.plan.guards import alternatives
from distrl.compiler.plan.plan import Plan
from distrl.runtime.seeds import random_for


class Order:
    """It depends on nothing but the seed, the data's name and the number of rows."""

    def __init__(self, name: str, rows: int, shuffle: bool, seed: int) -> None:
        self._name, self._rows, self._shuffle, self._seed = name, rows, shuffle, seed
        self._last: tuple[int, NDArray[Any]] | None = None

    def rows_at(self, positions: range) -> list[int]:
        places = (divmod(position, self._rows) for position in positions)
        return [int(self._of_pass(passes)[row]) if self._shuffle else row for passes, row in places]

    def random_at(self, position: int) -> np.random.Generator:
        """For a row of `random` data, where a pass is one batch."""
        return self._random(*divmod(position, self._rows))

    def _of_pass(self, passes: int) -> NDArray[Any]:
        if self._last is None or self._last[0] != passes:
            self._last = None  # or two would be held at once
            order = np.arange(self._rows, dtype=np.uint32 if self._rows < 2**32 else np.int64)
            self._random(passes).shuffle(order)
            self._last = passes, order
        return self._last[1]

    def _random(self, *place: int) -> np.random.Generator:
        return random_for(self._seed, self._name, *place)


class MixtureOrder:
    """Each source goes through its rows in an order of its own, and has its share of any run of positions.

    A source's k-th row is due at (k + 1/2) / weight, and rows are taken as they fall due. So a position's row follows
    from the position alone, and a source's count never strays from its share by more than the number of sources.
    """

    def __init__(self, name: str, sources: Mapping[str, tuple[float, int]], shuffle: bool, seed: int) -> None:
        """Each source has its weight and its number of rows."""
        self._orders = [Order(f"{name}.{own}", rows, shuffle, seed) for own, (_, rows) in sources.items()]
        self._weights = [Fraction(str(weight)) for weight, _ in sources.values()]
        self._starts = [0, *accumulate(rows for _, rows in sources.values())]

    def rows_at(self, positions: range) -> list[int]:
        # All that is due by a time at which fewer rows than `positions.start` can be.
        time = max(0, positions.start - len(self._weights)) / sum(self._weights)
        counts = [math.floor(time * weight + Fraction(1, 2)) for weight in self._weights]
        due = [(self._due(source, count), source, count) for source, count in enumerate(counts)]
        heapq.heapify(due)
        rows = []
        for position in range(sum(counts), positions.stop):
            _, source, count = due[0]
            heapq.heapreplace(due, (self._due(source, count + 1), source, count + 1))
            if position >= positions.start:
                rows.append(self._starts[source] + self._orders[source].rows_at(range(count, count + 1))[0])
        return rows

    def _due(self, source: int, count: int) -> Fraction:
        return (count + Fraction(1, 2)) / self._weights[source]


@dataclass(frozen=True, kw_only=True)
class Place:
    """How far a run has come in one data source."""

    position: int = 0
    rows: int
    digest: str | None = None  # None in a checkpoint of an earlier format

    def among(self, rows: int) -> int:
        """The position at the same row of the same pass, when a pass has this many rows."""
        passes, row = divmod(self.position, self.rows)
        return passes * rows + min(row, rows)


class Positions:
    """The driver's count of the rows drawn. With `passes`, the training data ends, and its last batch may be short."""

    def __init__(self, plan: Plan, places: Mapping[str, Place]) -> None:
        self._plan, self.places = plan, dict(places)
        self._ends: dict[str, int] = {}
        if (passes := plan.experiment.passes) and (data := plan.experiment.training_data):
            # Rounded, since 0.1 * 30 is above 3.
            self._ends[data] = max(1, math.ceil(round(passes * places[data].rows, 6)))

    def take(self, data: str) -> range:
        place = self.places[data]
        stop = place.position + min(self._batch(data), self._left(data))
        self.places[data] = replace(place, position=stop)
        return range(place.position, stop)

    def can_refill(self, data: str) -> bool:
        return self._left(data) >= self._batch(data)

    def number_of(self, data: str, rows: range) -> int:
        """Which of the data's batches these rows are, from 1."""
        return rows.start // self._batch(data) + 1

    def batches_per_pass(self, data: str) -> float:
        return self.places[data].rows / self._batch(data)

    def last_step(self, step: int) -> int:
        """The run's, when `step` has made its draws and no later one refills."""
        if self._plan.experiment.steps is not None:
            return self._plan.experiment.steps
        draws = (call for call in self._plan.calls if isinstance(call, Draw) and not call.evaluates)
        (draw,) = (call for call in draws if call.data in self._ends)
        wanted = math.ceil(self._left(draw.data) / self._batch(draw.data))
        if not draw.guards:
            return step + wanted
        # Beyond its guards' numbers the draw repeats with their period, so after a longer gap it never comes again.
        longest_gap = max(math.prod(int(abs(it.value)) + 2 for it in each) for each in alternatives(draw.guards))
        last_draw = step
        while wanted and step - last_draw < longest_gap:
            step += 1
            if draw.runs_at(step):
                wanted, last_draw = wanted - 1, step
        return last_draw

    def _batch(self, data: str) -> int:
        return self._plan.data[data].batch or self.places[data].rows

    def _left(self, data: str) -> int:
        return max(0, self._ends[data] - self.places[data].position) if data in self._ends else self._batch(data)
