"""A plan names its secrets, as `${env:NAME}`, and never holds their values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from distrl.compiler.plan.calls import Argument, MeasureLoss, Train
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secret_patterns import REFERENCE, is_secret_name, secrets_in

# The fields whose values the user's own code gets.
_OPEN_FIELDS = ("env", "args", "mcp", "kwargs", "settings")
_OPTION = re.compile(r"--[\w-]+|Authorization|X-[\w-]+")

_Change = Callable[[Any, str, str], Any]  # takes a value, its key, and the name that its variable would have


class Held(str):
    """A reference that stands for a secret which was written out. The value is in memory alone."""

    value: Any


def concealed(plan: Plan) -> Plan:
    """The plan with a reference in place of each secret that is written out in it."""
    values: dict[str, object] = dict.fromkeys(variables_of(plan))

    def conceal(value: Any, key: str, wanted: str) -> Any:
        is_secret = secrets_in(value, key) if isinstance(value, str) else type(value) is int and is_secret_name(key)
        if not is_secret:
            return value
        name = wanted = re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", wanted)
        number = 1
        while values.setdefault(name, value) != value:
            number += 1
            name = f"{wanted}_{number}"
        held = Held(f"${{env:{name}}}")
        held.value = value
        return held

    return _changed(plan, conceal)


def variables_of(plan: Plan) -> list[str]:
    """Those that must be set where the plan's file is run."""
    return list(dict.fromkeys(name for value, _ in open_values(plan) for name in REFERENCE.findall(str(value))))


def filled(plan: Plan, environment: Mapping[str, str]) -> Plan:
    """The plan with values in place of references. Raises KeyError for a variable that is not set."""

    def fill(value: Any, *_: str) -> Any:
        value = value.value if isinstance(value, Held) else value
        return REFERENCE.sub(lambda found: environment[found[1]], value) if isinstance(value, str) else value

    return _changed(plan, fill)


def open_values(plan: Plan) -> list[tuple[Any, str]]:
    """Each value of an `env` or of arguments, with its key."""
    found = []

    def collect(value: Any, key: str, _: str) -> Any:
        found.append((value, key))
        return value

    _changed(plan, collect)
    return found


def _changed(plan: Plan, change: _Change) -> Plan:
    def block(held: Any, owner: str) -> Any:
        opened = (field.name for field in fields(held) if field.name in _OPEN_FIELDS)
        changes = {name: inner(getattr(held, name), "", owner) for name in opened}
        if isinstance(held, Train | MeasureLoss):
            changes["loss"] = tuple(block(term, owner) for term in held.loss)
        return replace(held, **changes) if changes else held

    def inner(value: Any, key: str, owner: str) -> Any:
        if isinstance(value, dict):
            return {name: inner(item, name, owner) for name, item in value.items()}
        if isinstance(value, list | tuple):
            # In ["--api-key", ".."] an item is named by the one before it.
            keys = [key, *(it.lstrip("-") if isinstance(it, str) and _OPTION.fullmatch(it) else key for it in value)]
            return type(value)(inner(item, name, owner) for item, name in zip(value, keys, strict=False))
        if isinstance(value, Argument):
            return replace(value, constant=inner(value.constant, key, owner))
        return change(value, key, f"{owner}_{key or 'argument'}".upper() if owner else key)

    return replace(
        plan,
        process_sets={name: block(processes, "") for name, processes in plan.process_sets.items()},
        roles={name: block(role, name) for name, role in plan.roles.items()},
        calls=tuple(block(call, getattr(call, "role", call.id)) for call in plan.calls),
    )
