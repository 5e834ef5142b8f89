"""The data columns that rewards and environments require, as far as the syntax of their files shows."""

from collections.abc import Mapping

from distrl.compiler.context import Context
from distrl.compiler.plan.calls import Call, Generate
from distrl.compiler.plan.conventions import (
    ENDPOINT,
    Column,
    answer_column,
    rewards_reading,
    rubric_fields,
    sources_of,
    style_of,
)
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole, Role


def columns_needed(
    context: Context, calls: Mapping[str, Call], roles: Mapping[str, Role], data: str, *, nullable: bool
) -> dict[str, tuple[str, ...]]:
    """By role: the columns that must have a value in each row, or those that must only exist."""
    needs = "column" if nullable else "value"
    found = {
        name: tuple(column.name for column in _columns(context, role) if column.needs == needs)
        for name, role in rewards_reading(calls, roles, data).items()
    }
    for call in calls.values() if not nullable else ():
        role = roles.get(getattr(call, "environment", None) or "")
        if isinstance(call, Generate) and isinstance(role, EnvironmentRole) and data_of(calls, call.id) == data:
            found[str(call.environment)] = _environment_columns(context, role)
    return {name: columns for name, columns in found.items() if columns}


def _columns(context: Context, role: RewardRole) -> list[Column]:
    if role.rubric:
        return [source for source in rubric_fields(role.rubric).values() if isinstance(source, Column)]
    if role.function is None:
        return [column] if (column := answer_column(role)) else []
    module, name = context.symbols.get(role.function), role.function.name
    if module is None:
        return []
    is_class = module.is_class(name)
    signature = module.members(name).signature("__call__", bound=True) if is_class else module.signature(name)
    if signature is None:
        return []
    style = style_of(signature.keywords, signature.any_keyword, role.reads_episodes)
    sources = sources_of(style, signature.keywords, signature.required, signature.any_keyword, role.reads_episodes)
    given = () if is_class else role.args  # a class's go to its constructor
    return [source for name, source in sources.items() if isinstance(source, Column) and name not in given]


def _environment_columns(context: Context, role: EnvironmentRole) -> tuple[str, ...]:
    symbol = role.agent or role.environment_class
    if symbol is None or (module := context.symbols.get(symbol)) is None:
        return ()
    signature = module.signature(symbol.name) if role.agent else module.members(symbol.name).signature("reset", True)
    given = ("prompt", "seed", *((*ENDPOINT, *role.args) if role.agent else ()))
    return tuple(name for name in signature.required if name not in given) if signature else ()
