"""The user's functions, on whichever node a role runs."""

from dataclasses import replace
from typing import TypeVar

from distrl.compiler.plan.calls import Advantage, Function, LossTerm
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole
from distrl.runtime.workers.shipping import local_symbol

_WithFunction = TypeVar("_WithFunction", Advantage, Function, LossTerm, RewardRole)


def with_local_function(owner: _WithFunction) -> _WithFunction:
    """Points at this node's copy of the user's file."""
    return replace(owner, function=local_symbol(owner.function)) if owner.function else owner


def with_local_files(role: EnvironmentRole) -> EnvironmentRole:
    return replace(
        role,
        tools=tuple(map(local_symbol, role.tools)),
        environment_class=role.environment_class and local_symbol(role.environment_class),
        agent=role.agent and local_symbol(role.agent),
    )
