"""Finds, before the first step, the rows that a reward could not grade."""

from collections.abc import Iterable, Mapping
from typing import Any

from distrl.compiler.plan.conventions import Column, answer_column, rewards_reading
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.listing import Absent, files_of
from distrl.runtime.data.records import lookup, read_records
from distrl.runtime.data.values import is_missing
from distrl.runtime.errors import InputError
from distrl.runtime.rewards.conventions import either
from distrl.runtime.rewards.rules import why_incomparable

_QUICK_ROWS = 1000


def check_rows(role: RewardRole, columns: Iterable[Column], rows: Iterable[FileRow], enough: int | None = None) -> None:
    """With `enough`, it stops after that many rows unless a column has yet to be found."""
    columns, answer = list(columns), answer_column(role)
    unseen = [column.name for column in columns if column.needs == "column"]
    first = None
    for number, row in enumerate(rows):
        if enough is not None and number >= enough and not unseen:
            return
        first = first or row
        unseen = [column for column in unseen if not _has(row.record, column)]
        for column in columns:
            if column.needs == "value" and is_missing(lookup(row.record, column.name)):
                raise InputError(f"{row.origin} has no value in {either(column.name)}")
        if answer:
            _check_answer(role, answer, row)
    if unseen and first:
        raise InputError(
            f"it takes the column {either(unseen[0])}, which no row has. {first.origin} has "
            f"{', '.join(f'`{name}`' for name in first.record)}. "
            "If it needs no value, write null there, or give the parameter a default"
        )


def quick_problem(plan: Plan, name: str) -> str | None:
    """What shows in a data block's files without running any of the user's code."""
    data = plan.data[name]
    for role_name, role in rewards_reading({call.id: call for call in plan.calls}, plan.roles, name).items():
        for part in (data.parts[each] for each in data.scored_by(role_name)):
            columns = [Column(column, "column") for column in part.nullable.get(role_name, ())]
            try:
                if columns or role.rule:
                    rows = (row for file in files_of(part) for row in read_records(file.path, part))
                    check_rows(role, columns, rows, _QUICK_ROWS)
            except Absent:
                continue
            except InputError as error:
                return f"reward `{role_name}`: {error}"
    return None


def _check_answer(role: RewardRole, column: Column, row: FileRow) -> None:
    name = next((name for name in column.name.split("|") if lookup(row.record, name) is not None), column.name)
    answer = lookup(row.record, name)
    if why := why_incomparable(role, answer):
        advice = "Mend the row, or score it with a `function`"
        if isinstance(answer, dict) and answer:
            keys = ", ".join(f"`{key}`" for key in answer)
            advice = f'Name the key that holds it, of {keys}: `args {{ column = "{name}.{next(iter(answer))}" }}`'
        raise InputError(f"{row.origin}: the answer in {either(name)} {why}, so `{role.rule}` cannot compare. {advice}")


def _has(record: Mapping[str, Any], column: str) -> bool:
    """Whether the row has the key, be its value null."""

    def nested(value: Any, keys: list[str]) -> bool:
        return not keys or (isinstance(value, dict) and keys[0] in value and nested(value[keys[0]], keys[1:]))

    return any(name in record or nested(record, name.split(".")) for name in column.split("|"))
