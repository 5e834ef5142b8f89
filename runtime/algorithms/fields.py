"""A number for each row: its length, a column of its data, or a part of its reward."""

import torch

from distrl.compiler.plan.calls import Field
from distrl.runtime import columns
from distrl.runtime.algorithms.rewards import scored_rows
from distrl.runtime.batch import Batch, RowSource
from distrl.runtime.data.records import number_in
from distrl.runtime.errors import InputError


def field_of(call: Field, rows: RowSource) -> Batch:
    def column(name: str) -> Batch:
        return rows.fetch(columns=[name])

    match call.kind:
        case "length":
            name = columns.TRAINED if columns.TRAINED in rows.columns else columns.LENGTH
            values = column(name)[name]
        case "truncated":
            values = ~column(columns.FINISHED)[columns.FINISHED]
        case "chosen":
            values = torch.arange(len(rows)) % 2 == 0
        case "column":
            batch = rows.fetch(columns=[columns.RECORD, columns.ORIGIN])
            records = zip(batch[columns.RECORD], batch[columns.ORIGIN], strict=True)
            values = torch.tensor([number_in(record, call.name, origin) for record, origin in records])
        case "part":
            return _part(call.name, rows.fetch())
    return Batch({columns.REWARD: values.float()})


def _part(name: str, rewards: Batch) -> Batch:
    """A row whose function failed or declined has no parts, and is unscored."""
    by_row = rewards[columns.REWARD_PARTS]
    for parts, scored in zip(by_row, scored_rows(rewards), strict=True):
        if name not in parts and scored and not parts.get("fallback"):
            found = ", ".join(f"`{it}`" for it in parts if it not in ("fallback", "retries")) or "no part"
            raise InputError(f"the pipeline reads the reward's part `{name}`, but for one row it returned {found}")
    values = torch.tensor([float(parts.get(name, 0)) for parts in by_row])
    return Batch(
        {columns.REWARD: values, columns.UNSCORED: torch.tensor([name not in it for it in by_row], dtype=torch.bool)}
    )
