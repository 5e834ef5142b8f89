"""Reads what a step of the user's returned as the type that it declared."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.compiler.plan.calls import Conform
from distrl.runtime import columns
from distrl.runtime.algorithms.arithmetic import as_batch
from distrl.runtime.algorithms.rewards import group_sizes, require_finite
from distrl.runtime.algorithms.segments import longest_segments
from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.data.formats import FileRow
from distrl.runtime.errors import InputError

_WRAPPED = "distrl.returned"
_COLUMN_OF = {"rewards": columns.REWARD, "advantages": columns.ADVANTAGES}


def wrapped(result: object) -> Batch:
    """Only a Batch is sure not to pass through the driver."""
    return result if isinstance(result, Batch) else Batch({_WRAPPED: [result]})


def prompts_in(call: Conform, returned: object, most: int, rows: Sequence[FileRow]) -> list[int | dict[str, Any]]:
    """Each is the id of a row of the data, or a new row."""
    result = _unwrapped(returned)
    if isinstance(result, Batch):
        if columns.ID not in result:
            raise _wrong(call, "a batch without the column `id`")
        ids = _listed(result[columns.ID])
        own = result[columns.RECORD] if columns.RECORD in result else [None] * len(ids)
        # A row whose record was edited is a new one.
        is_same = (
            it is None or (0 <= id < len(rows) and repr(it) == repr(rows[id].record))
            for id, it in zip(ids, own, strict=True)
        )
        result = [id if same else it for id, it, same in zip(ids, own, is_same, strict=True)]
    prompts = _listed(result)
    if not isinstance(prompts, list):
        raise _wrong(call, f"{_kind(result)}, where a list of row ids or of new rows was expected")
    if not 0 < len(prompts) <= most:
        raise _wrong(call, f"{len(prompts):,} of them, and must return from 1 to the {most:,} that it was given")
    prompts = [_listed(each) for each in prompts]
    for each in prompts:
        if type(each) is int and not 0 <= each < len(rows):
            raise _wrong(call, f"the id {each}, and the data's rows have ids from 0 to {len(rows) - 1}")
        if type(each) is not int and not isinstance(each, Mapping):
            raise _wrong(
                call, f'{_kind(each)} among them, where a row id or a row such as {{"prompt": ..}} was expected'
            )
    return [each if type(each) is int else dict(each) for each in prompts]


def samples_in(call: Conform, returned: object, given: Batch) -> Batch:
    """`given` has the rewards' columns too, where the step was given those."""
    assert call.result is not None
    result, value = _unwrapped(returned), call.result
    if not isinstance(result, Batch):
        try:
            result = given.index(_row_numbers(torch.as_tensor(result), len(given)))
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise _wrong(call, f"{_kind(result)} that is no batch, mask or list of row numbers: {error}") from None
    if not len(result):
        return given.index([])
    needed = [name for name in given.columns if name not in columns.OF_REWARDS]
    if missing := [name for name in needed if name not in result]:
        raise _wrong(call, f"a batch without the column `{missing[0]}`")
    _check_tokens(call, result)
    result = result.with_columns({columns.GROUP: _groups(result)})
    longest = longest_segments(result) if value.episodes else result[columns.LENGTH]
    limits = {
        "rows": (len(result), len(given) if value.rows is None else max(value.rows, len(given))),
        "samples of one prompt": (max(group_sizes(result[columns.GROUP])), value.group),
        "sampled tokens in a row": (0 if value.episodes else int(result[columns.TRAINED].max()), value.new_tokens),
        "tokens in a row": (int(longest.max()), value.prompt_tokens + value.new_tokens),
    }
    for what, (found, most) in limits.items():
        if found > most:
            raise _wrong(call, f"{found:,} {what}, and the plan has room for {most:,}")
    return result


def values_in(call: Conform, returned: object, lengths: Tensor) -> Batch:
    assert call.result is not None
    result, type = _unwrapped(returned), call.result.type
    if isinstance(result, Batch):
        name = result.columns[0] if len(result.columns) == 1 else _COLUMN_OF.get(type, "values")
        if name not in result:
            raise _wrong(call, f"a batch of several columns, none of which is `{name}`")
        result = result[name]
    try:
        rows = [torch.as_tensor(each).detach().to("cpu", torch.float64) for each in result]
    except (TypeError, ValueError, RuntimeError):
        raise _wrong(call, f"{_kind(result)} that does not hold numbers for each row") from None
    if len(rows) != len(lengths):
        raise _wrong(call, f"{len(rows):,} of them for {len(lengths):,} rows")
    flat = torch.cat([torch.empty(0), *(each.flatten() for each in rows)])
    is_by_row = all(each.dim() == 0 for each in rows)
    unscored = flat.isnan() & (is_by_row and type in ("rewards", "row_values"))
    advice = "check its divisions, and the NaN that stands for an unscored row"
    require_finite(flat[~unscored].float(), f"the {type} that `{call.maker}` returned", advice)
    if unscored.any():
        return as_batch(type, lengths, flat.nan_to_num(), None).with_columns({columns.UNSCORED: unscored})
    if is_by_row:
        return as_batch(type, lengths, flat, None)
    if type in ("rewards", "row_values"):
        raise _wrong(call, "several numbers for a row. Return one, or declare `token_values` and add those to rewards")
    for row, (each, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        if each.shape != (length,):
            raise _wrong(call, f"the shape {list(each.shape)} for row {row}, which has {length} trained tokens")
    return as_batch(type, lengths, None, flat)


def _row_numbers(chosen: Tensor, rows: int) -> Tensor:
    """As row numbers, a 0 or a 1 for every row would only repeat the first two."""
    if chosen.shape == (rows,) and rows > 2 and bool(((chosen == 0) | (chosen == 1)).all()):
        chosen = chosen.bool()
    return torch.arange(rows)[chosen if len(chosen) else []].sort().values


def _check_tokens(call: Conform, samples: Batch) -> None:
    tokens, targets, log_probs = (samples[it] for it in (columns.TOKENS, columns.TARGETS, columns.SAMPLED_LOG_PROBS))
    if not all(isinstance(each, Ragged) for each in (tokens, targets, log_probs)):
        raise _wrong(call, "samples whose `tokens`, `targets` or `sampled_log_probs` are no `Ragged` column")
    sizes = zip(*(samples[it].tolist() for it in (columns.LENGTH, columns.TRAINED, columns.SHARED)), strict=True)
    for row, (length, trained, shared) in enumerate(sizes):
        fits = len(tokens[row]) == len(targets[row]) == length and len(log_probs[row]) == targets[row].sum() == trained
        if columns.SEGMENTS in samples and samples[columns.SEGMENTS][row].sum() != length:
            raise _wrong(call, f"episodes in whose row {row} `segments` do not add up to `length`")
        if not fits or targets[row][: max(shared, 1)].any():
            names = "`tokens`, `length`, `targets`, `trained`, `shared` and `sampled_log_probs`"
            raise _wrong(call, f"samples in whose row {row} {names} disagree")


def _groups(samples: Batch) -> Tensor:
    """Samples of two steps can have the same number, and a group's prompt is computed only once."""
    rows = zip(samples[columns.GROUP].tolist(), samples[columns.TOKENS], samples[columns.SHARED].tolist(), strict=True)
    keys = [(group, tokens[:shared].tolist()) for group, tokens, shared in rows]
    return torch.tensor([0, *(after != before for before, after in pairwise(keys))]).cumsum(0)


def _unwrapped(returned: object) -> Any:
    return returned[_WRAPPED][0] if isinstance(returned, Batch) and _WRAPPED in returned else returned


def _listed(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of the type {type(value).__name__}"


def _wrong(call: Conform, what: str) -> InputError:
    assert call.result is not None
    return InputError(f"`{call.maker}` is declared to return {call.result.type}, but returned {what}")
