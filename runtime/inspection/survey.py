"""One `data` block or source: up to a million of its rows are read, and only those that are asked about are encoded.

An index counts the rows of the files from 0. An id counts those that a run keeps, as in `Dataset`.
"""

import gc
import heapq
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from distrl.compiler.plan.conventions import Column, models_scoring, rewards_reading
from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.compiler.plan.wording import counted
from distrl.runtime import hub
from distrl.runtime.collector import collector_paused
from distrl.runtime.data.check import too_few_rows
from distrl.runtime.data.column_types import Census, as_text_in
from distrl.runtime.data.encoding import Sides
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.listing import files_of
from distrl.runtime.data.loading import Fate, Fitter
from distrl.runtime.data.records import read_records
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from distrl.runtime.inspection.fates import CHUNK, Examiner, Finding
from distrl.runtime.rewards.data_check import check_rows

_SAMPLE_ROWS = 1000
_SAMPLE_TOKENS = 250_000  # long rows make a smaller sample
_LONGEST_ROWS = 20
_MOST_CHARACTERS, _ROW_CHARACTERS = 400 * 10**6, 400  # that are held, and that a row counts beside its text


@dataclass(frozen=True, kw_only=True)
class Seen:
    """A row as the model gets it."""

    row: FileRow
    id: int | None  # None if it is dropped, or rows before it that were not encoded may be
    finding: Finding | None  # None where no model reads the data
    sides: Sides


class Survey:
    def __init__(
        self, plan: Plan, name: str, progress: Callable[[int, int], None] = lambda done, of: None, source: str = ""
    ) -> None:
        whole = plan.data[name]
        self.name, self.data = ".".join(filter(None, (name, source))), whole.parts[source]
        self._has_ids = source == next(iter(whole.parts))  # those of a later source follow all that the earlier keep
        self._seed, self._progress = plan.experiment.seed, progress
        calls = {call.id: call for call in plan.calls}
        rewards = rewards_reading(calls, plan.roles, name)
        self.rewards = {role: it for role, it in rewards.items() if source in whole.scored_by(role)}
        self.found: dict[int, Finding] = {}
        self.fitter: Fitter | None = None
        scorers = []
        with collector_paused():  # importing transformers gains too
            if self.data.model:
                # At the commit that a new run would take, which the cache may not have seen.
                model = hub.pin(replace(plan, roles={}, data={name: self.data})).models[self.data.model]
                self.fitter = Fitter(name, self.data, model)
                scoring = models_scoring(calls, plan.roles, name).items()
                scorers = [Tokenizer(plan.models[it]) for role, it in scoring if source in whole.scored_by(role)]
            self.paths = [file.path for file in files_of(self.data)]
            self.rows, self.notes = _first_rows(self.paths, self.data)
            gc.freeze()
        self._examiner = self.fitter and Examiner(self.rows, self.fitter, scorers * (self.data.kind == "prompts"))

    def examine(self, indices: Iterable[int]) -> None:
        new = [index for index in indices if index not in self.found]
        for done, finding in enumerate(self._examiner.findings(new) if self._examiner else ()):
            self.found[new[done]] = finding
            self._progress(done + 1, len(new))

    def sample(self, size: int | None = None) -> list[int]:
        """Examines that many rows, drawn by the experiment's seed, or else as many as are quickly done."""
        drawn = random.Random(self._seed).sample(range(len(self.rows)), min(size or _SAMPLE_ROWS, len(self.rows)))
        tokens = 0
        for start in range(0, len(drawn) if size is None else 0, CHUNK):
            self.examine(chunk := drawn[start : start + CHUNK])
            tokens += sum(fate.tokens for fate in self.fates(chunk).values())
            if tokens > _SAMPLE_TOKENS:
                del drawn[start + CHUNK :]
                break
        self.examine(drawn := sorted(drawn))
        return drawn

    def examine_longest(self) -> None:
        """One overlong row can stop a run, and a sample would miss it. It is likely among those with most text."""
        if self.fitter and self.data.overlong == "error" and len(self.found) < len(self.rows):
            self.examine(heapq.nlargest(_LONGEST_ROWS, range(len(self.rows)), lambda at: _characters(self.rows[at])))

    def fates(self, indices: Iterable[int]) -> dict[int, Fate]:
        return {index: fate for index in indices if isinstance(fate := self.found.get(index), Fate)}

    def is_dropped(self, index: int) -> bool:
        """Of a row that was examined. One that stops the run is not: it has its id once that is mended."""
        fate = self.found.get(index)
        return isinstance(fate, Fate) and bool(fate.unused and self.fitter and not self.fitter.stops_run(fate))

    def is_usable(self, index: int) -> bool:
        fate = self.found.get(index)
        return isinstance(fate, Fate) and not fate.unused

    def first_kept(self, count: int) -> list[int]:
        """The rows with the first ids. There are fewer if the first thousand rows do not hold that many."""
        return self._kept(count, min(len(self.rows), _SAMPLE_ROWS))

    def with_id(self, id: int) -> int:
        if not self._has_ids:
            raise InputError(f"the ids of `{self.name}` follow those of other sources. Use `--row` with the `origin`")
        kept = self._kept(id + 1, len(self.rows))
        if id >= len(kept):
            raise InputError(f"data `{self.name}` has no id {id}: a run keeps {len(kept)} rows, and ids start at 0")
        return kept[id]

    def numbered(self, file: str, numbers: range) -> list[int]:
        """By the numbers that errors and samples.jsonl give, in each file whose path ends so."""
        paths = [path for path in self.paths if f"/{path}".endswith(f"/{file}") or not file]
        if not paths:
            raise InputError(f"data `{self.name}` has no file {file}, only {', '.join(self.paths[:8])}")
        places = (row.origin.rpartition(", row ") for row in self.rows)
        indices = [at for at, (path, _, rest) in enumerate(places) if path in paths and int(rest.split()[0]) in numbers]
        if not indices:
            own = (row for row in reversed(self.rows) if row.origin.startswith(f"{paths[-1]}, row "))
            last = next(own, self.rows[-1]).origin
            raise InputError(
                f"data `{self.name}` has no row {numbers.start}. Rows count from 1, and the last is {last}"
            )
        return indices

    def seen(self, index: int) -> Seen:
        self.examine(range(index + 1) if self._may_drop and index < _SAMPLE_ROWS else [index])
        finding, id = self.found.get(index), None
        if not self._may_drop:
            id = index
        elif not self.is_dropped(index) and all(earlier in self.found for earlier in range(index)):
            id = index - sum(map(self.is_dropped, range(index)))
        sides = self.fitter.fit([self.rows[index]])[0][0] if self.fitter and isinstance(finding, Fate) else ()
        return Seen(row=self.rows[index], id=id if self._has_ids else None, finding=finding, sides=sides)

    def problems(self) -> list[str]:
        """What would stop a run, as far as the rows that were examined show it."""
        examined = sorted(self.found)
        among = None if len(examined) == len(self.rows) else f"the {len(examined):,} encoded rows"
        problems = [finding for index in examined if isinstance(finding := self.found[index], str)]
        if len(problems) > 3:
            problems[3:] = [f"{len(problems) - 3:,} more of {among or 'the rows'} would be refused too"]
        if self.fitter:
            fates = self.fates(examined)
            among = among or (f"the {len(fates):,} other rows" if problems else None)
            if overlong := [at for at, fate in fates.items() if self.fitter.stops_run(fate)]:
                first, longest = overlong[0], max(fates.values(), key=lambda fate: fate.tokens)
                counts = len(overlong), among or counted(len(fates), "row"), bool(among)
                problems.append(self.fitter.too_long(self.rows[first].origin, fates[first], longest, *counts))
        most = len(self.rows) - sum(map(self.is_dropped, examined))
        if (few := too_few_rows(self.data, most)) and (not self.fitter or len(examined) == len(self.rows)):
            problems.append(few)
        elif few:
            problems.append(f"one batch takes {self.data.batch} rows, and at most {most} can be used")
        for name, role in self.rewards.items():
            columns = [Column(column, "column") for column in self.data.nullable.get(name, ())]
            try:
                self.check_for(role, columns)
            except InputError as error:
                problems.append(f"reward `{name}`: {error}")
        return problems

    def check_for(self, role: RewardRole, columns: list[Column]) -> None:
        """A run's check of the rows that it keeps. A row that was not examined is examined if it fails."""
        if not columns and not role.rule:
            return
        # Math-Verify takes milliseconds for an answer.
        indices = sorted(self.found) if role.rule == "math_verify" else range(len(self.rows))
        waiting, last = iter(indices), -1

        def kept() -> Iterable[FileRow]:
            nonlocal last
            for last in waiting:
                if not self.is_dropped(last):
                    yield self.rows[last]

        in_some_row = [column for column in columns if column.needs == "column"]
        while True:
            try:
                check_rows(role, [column for column in columns if column not in in_some_row], kept())
                break
            except InputError:
                self.examine([last])
                if not self.is_dropped(last):
                    raise
        if in_some_row:
            rows = (row for index, row in enumerate(self.rows) if not self.is_dropped(index))
            check_rows(replace(role, rule=None), in_some_row, rows, enough=0)

    @property
    def _may_drop(self) -> bool:
        return self.fitter is not None and self.fitter.may_drop

    def _kept(self, count: int, within: int) -> list[int]:
        if not self._may_drop:
            return list(range(min(count, within)))
        kept: list[int] = []
        end = 0
        while len(kept) < count and end < within:
            more = range(end, end := min(within, end + max(count - len(kept), min(end, CHUNK))))
            self.examine(more)
            kept += [index for index in more if not self.is_dropped(index)]
        return kept[:count]


def _first_rows(paths: list[str], data: Data) -> tuple[list[FileRow], list[str]]:
    """With notes on what was changed in them, and left out."""
    rows, types, size, notes = [], Census(), 0, []
    for row in (row for path in paths for row in read_records(path, data)):
        if size > _MOST_CHARACTERS:
            notes.append(f"There are more rows, from {row.origin} on. To look at those, name their file in `path`")
            break
        rows.append(row)
        types.count(row.record)
        size += _characters(row) + _ROW_CHARACTERS
    for row in rows if (mixed := types.mixed) else ():
        as_text_in(row.record, mixed)
    return rows, types.notes + notes


def _characters(row: FileRow) -> int:
    contents = (row.record[column] for column in row.form)
    return sum(len(it) if isinstance(it, str) else sum(len(each["content"]) for each in it) for it in contents)
