"""Calls a function of the user's with values of the whole batch."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from distrl.compiler.plan.calls import Function
from distrl.runtime import columns
from distrl.runtime.algorithms.returned import wrapped
from distrl.runtime.algorithms.rewards import scored_rows, token_rewards
from distrl.runtime.batch import Batch
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import call_symbol, parameters_of


def call_step(call: Function, given: Mapping[str, Any], offered: Mapping[str, Any]) -> Batch | dict[str, float]:
    """The function gets those of the `offered` values that it names."""
    named = {name: value for name, value in offered.items() if name in parameters_of(call.function)}
    result = call_symbol(call.function, **{**named, **given})
    if call.result and call.result.type != "metrics":
        return wrapped(result)
    try:
        return {str(name): float(value) for name, value in ({} if result is None else result).items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"`{call.function.name}` returned {result!r:.200}. Without `returns`, only a dict of numbers will do"
        ) from None


def as_argument(value: Any, type: str | None) -> Any:
    """Copies, since what arrives may be read by other calls too. A row that no reward scored has NaN."""
    if type in ("rewards", "row_values") and columns.TOKEN_REWARDS not in value:
        return value[columns.REWARD].where(scored_rows(value), float("nan"))
    if type == "rewards":
        return [each.float() for each in token_rewards(value, value[columns.TOKEN_REWARDS].lengths)]
    if type in ("advantages", "log_probs", "values", "token_values"):
        return [each.clone() for each in value[columns.ADVANTAGES if type == "advantages" else columns.SCORES]]
    if isinstance(value, Batch):
        records = {columns.RECORD: list(map(deepcopy, value[columns.RECORD]))} if columns.RECORD in value else {}
        return value.map_tensors(lambda tensor: tensor.clone()).with_columns(records)
    return value
