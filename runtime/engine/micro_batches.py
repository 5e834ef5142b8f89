"""Cuts one dp replica's rows into micro-batches, each a list of row numbers."""

from collections.abc import Hashable, Iterable, Sequence

from distrl.runtime.sequences import Row

_Unit = list[int]  # rows that stay together


def input_length(row: Row) -> int:
    """The tokens that the model must read: those before the last target."""
    places = row.targets.numpy().nonzero()[0]
    return int(places[-1]) if len(places) else 0


def prefix_sharers(rows: Sequence[Row]) -> list[list[int]]:
    """The rows by the prefix that they share. A row that shares none stands alone."""
    return _gather((row.group, row.shared) if row.group >= 0 and row.shared else n for n, row in enumerate(rows))


class MicroBatches:
    def __init__(self, rows: Sequence[Row], most_rows: int | None, most_tokens: int | None, keep_groups: bool) -> None:
        """With `keep_groups` a group counts as one row, as a pair does. What exceeds the budget alone runs alone."""
        self._rows = rows
        self._lengths = [input_length(row) for row in rows]
        if keep_groups:
            groups = _gather((row.group,) if row.group >= 0 else n for n, row in enumerate(rows))
            prefix_groups = [[group] for group in groups]
        else:
            prefix_groups = [[[index] for index in members] for members in prefix_sharers(rows)]
        if most_tokens is None:
            units = [unit for sharers in prefix_groups for unit in sharers]
            size = most_rows or 1
            self._batches = [units[start : start + size] for start in range(0, len(units), size)]
        else:
            self._batches = self._fit(prefix_groups, most_tokens)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def tokens(self) -> int:
        return sum(map(self._cost, self._batches))

    def spread_over(self, count: int) -> list[list[int]]:
        """Exactly `count` micro-batches: the largest are halved, and empty ones fill up the rest."""
        batches = list(self._batches)
        while len(batches) < count and (divisible := [batch for batch in batches if len(batch) > 1]):
            largest = max(divisible, key=self._cost)
            place, half = batches.index(largest), len(largest) // 2
            batches[place : place + 1] = largest[:half], largest[half:]
        batches += [[]] * (count - len(batches))
        return [sorted(index for unit in batch for index in unit) for batch in batches]

    def _fit(self, prefix_groups: list[list[_Unit]], budget: int) -> list[list[_Unit]]:
        """First fit, largest first. Rows that share a prefix are parted only when they exceed the budget."""
        pieces: list[list[_Unit]] = []
        for sharers in prefix_groups:
            pieces.append(sharers[:1])
            for unit in sharers[1:]:
                if self._cost([*pieces[-1], unit]) > budget:
                    pieces.append([])
                pieces[-1].append(unit)
        batches: list[list[_Unit]] = []
        room: list[int] = []
        for piece in sorted(pieces, key=self._cost, reverse=True):
            cost = self._cost(piece)
            place = next((place for place, free in enumerate(room) if cost <= free), len(room))
            if place == len(room):
                batches.append([])
                room.append(budget)
            batches[place] += piece
            room[place] -= cost
        return batches

    def _cost(self, units: list[_Unit]) -> int:
        """The most tokens that the packed batch can have."""
        indices = [index for unit in units for index in unit]
        total = 0
        for members in prefix_sharers([self._rows[index] for index in indices]):
            shared = self._rows[indices[members[0]]].shared if len(members) > 1 else 0
            total += shared + sum(max(self._lengths[indices[member]] - shared, 0) for member in members)
        return total


def _gather(keys: Iterable[Hashable]) -> list[list[int]]:
    places: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return list(places.values())
