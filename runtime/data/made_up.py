"""Prompts that the user's code writes during a run."""

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data.files import Record
from distrl.runtime.data.formats import FileRow, read_row
from distrl.runtime.data.records import _check_needs
from distrl.runtime.data.values import BadRow, present
from distrl.runtime.errors import InputError


def made_up_row(origin: str, record: Record, data: Data) -> FileRow:
    """The record has our column names, as those of drawn prompts do."""
    try:
        if "prompt" not in record:
            raise BadRow(f"it needs `prompt`. {present(record)}")
        row = read_row(origin, dict(record), "prompts", ("prompt",))
        _check_needs(row.record, data)
    except BadRow as problem:
        raise InputError(f"{origin}: {problem}") from None
    return row
