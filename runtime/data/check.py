"""A quick look at data files before a launch. It needs no tokenizer, so it cannot find overlong rows."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.runs import is_remote
from distrl.runtime.data.files import count_rows, endings_of
from distrl.runtime.data.listing import Absent, files_of
from distrl.runtime.data.records import read_records
from distrl.runtime.errors import InputError

_ROWS_PER_FILE = 1000
_WHOLE_LOOKS = 4  # of a path's further files, only the first row is read
_MOST_COUNTED_BYTES = 2**30


@dataclass(frozen=True)
class DataCheck:
    problem: str | None = None
    skipped: str | None = None  # why it could not look


def check_data(data: Data) -> DataCheck:
    if data.kind == "random":
        return DataCheck()
    if data.stays_on:
        return DataCheck(skipped=f"it stays on `{data.stays_on}`")
    if find_spec("pyarrow") is None:
        return DataCheck(skipped="the `run` extra is not installed")
    if remote := next(filter(is_remote, data.paths), None):
        return DataCheck(skipped=f"{remote} is read when the run starts")
    enough, rows, absent = max(data.batch or 0, _ROWS_PER_FILE), 0, None
    try:
        for part, path in [(each, path) for each in data.parts.values() for path in each.paths]:
            try:
                files = files_of(replace(part, paths=(path,)))
            except Absent:
                absent = absent or path
                continue
            for number, file in enumerate(files):
                most = enough if number < _WHOLE_LOOKS or rows < enough else 1
                rows += sum(1 for _ in islice(read_records(file.path, part), most))
    except InputError as error:
        return DataCheck(problem=str(error))
    return DataCheck(skipped=f"{absent} is not on this machine") if absent else DataCheck(too_few_rows(data, rows))


def row_count(data: Data) -> int | None:
    """Before any row is dropped. None unless the files are at hand, and quickly read."""
    if not data.paths or data.stays_on or any(map(is_remote, data.paths)) or find_spec("pyarrow") is None:
        return None
    try:
        files = [file for part in data.parts.values() for file in files_of(part)]
        is_quick = sum(it.size for it in files if endings_of(it.path)[0] != ".parquet") < _MOST_COUNTED_BYTES
        return (sum(count_rows(file.path) for file in files) or None) if is_quick else None
    except InputError:
        return None


def too_few_rows(data: Data, rows: int) -> str | None:
    # With weights, a source goes round as often as it must.
    needed = 1 if any(source.weight for source in data.sources.values()) else data.batch or 1
    if rows >= needed:
        return None
    return f"{', '.join(data.paths)}: one batch takes {needed} rows, and only {rows} can be used"
