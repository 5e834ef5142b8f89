"""Makes a completion of a row's gold answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from distrl.compiler.plan.conventions import Column, answer_column
from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.messages import is_message
from distrl.runtime.data.records import lookup
from distrl.runtime.data.values import is_missing, is_number, number_text, present
from distrl.runtime.errors import InputError
from distrl.runtime.rewards.conventions import either

PLACE = "{gold}"
_USUAL = ("reward_model.ground_truth", "ground_truth", "answer", "solution", "gold", "target", "label", "completion")


@dataclass(frozen=True, kw_only=True)
class Gold:
    column: str | None = None
    format: str = PLACE
    full: float = 1.0  # the reward that it should get

    def column_for(self, role: RewardRole, read: Sequence[Column], rows: Sequence[FileRow]) -> str:
        """The column that the reward reads, if that says which, and otherwise one with a usual name."""
        own = [column.name for column in read if column.name not in ("prompt", "data_source")]
        if self.column:
            names = [self.column]
        elif rule := answer_column(role):
            names = [rule.name]
        else:
            names = [*(name for name in own if name.split("|")[0] in _USUAL), *own * (len(own) == 1), *_USUAL]
        for name in names:
            if any(not is_missing(lookup(row.record, name)) for row in rows):
                return name
        lack = (
            f"no row has a value in {either(names[0])}" if len(names) == 1 else "no column is plainly the gold answer"
        )
        raise InputError(f"{lack}. {present(rows[0].record)}. Name one with `--gold-column`")

    def completion(self, row: FileRow, column: str) -> str | None:
        """None for a row without an answer. Of several that are accepted, the first stands for all."""
        answer = lookup(row.record, column)
        if isinstance(answer, list):
            answer = answer[0] if answer else None
        if is_message(answer):
            answer = answer.get("content")
        if is_missing(answer):
            return None
        if isinstance(answer, dict):
            answer = json.dumps(answer, ensure_ascii=False, default=str)
        return self.format.replace(PLACE, number_text(answer) if is_number(answer) else str(answer))
