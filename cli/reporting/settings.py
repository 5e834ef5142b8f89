"""A plan's settings as the page lists them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from distrl.cli.reporting.secrecy import safe_text
from distrl.compiler.plan.calls import Call
from distrl.compiler.plan.changes import settings_of
from distrl.compiler.plan.plan import Plan

_RANK_TABLES = ("parts", "groups")  # they follow from `parallel`, and grow with the cluster
_WIRING = ("id", "op", "result", "role", "uses", "redo", "inputs", "kind", "name", "old_log_probs")


class Setting(NamedTuple):
    key: str
    value: str
    written: bool  # by the spec, and so neither a default nor inferred


def list_settings(plan: Plan) -> list[Setting]:
    def is_written(key: str) -> bool:
        # Format 1 does not say which keys were written.
        place = f"{key}.".replace(".paths.", ".path.")
        return not plan.written or any(place.startswith(f"{it}.") for it in plan.written if "." in it)

    blocks = [
        Setting(key, _text(value), is_written(key))
        for key, value in settings_of(plan).items()
        if key.split(".")[1] not in _RANK_TABLES
    ]
    return blocks + [Setting(key, _text(value), True) for call in plan.calls for key, value in _arguments(call)]


def _arguments(call: Call) -> Iterator[tuple[str, Any]]:
    """Runs often differ in the pipeline alone: in `n`, the advantage, or a term of the loss."""
    fields = asdict(call)
    fields["guards"] = _guards(fields["guards"]) or None
    if fields.get("text"):  # arithmetic, as the spec writes it
        fields["formula"] = fields.pop("text")
    if terms := fields.pop("loss", None):
        kinds = [term["kind"] for term in terms]
        fields["loss"] = " + ".join(kinds)
        for position, (kind, term) in enumerate(zip(kinds, terms, strict=True)):
            earlier = kinds[:position].count(kind)
            fields[f"{kind}#{earlier + 1}" if earlier else kind] = _without_wiring(term)
    return _flattened(f"pipeline.{call.id}", _without_wiring(fields))


def _guards(guards: Iterable[dict[str, Any]]) -> str:
    def text(guard: dict[str, Any]) -> str:
        if options := guard.get("options"):
            return f"({' or '.join(map(_guards, options))})"
        return f"{'' if guard['test'] == 'every' else 'step '}{guard['test']} {guard['value']:g}"

    return " and ".join(map(text, guards))


def _without_wiring(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in fields.items() if name not in _WIRING}
    own: dict[str, Any] = kept.pop("settings", {})
    return kept | own


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner)
    elif value is not None and value != ():
        yield key, value


def _text(value: Any) -> str:
    # The plan has concealed the values that a name marks as secret.
    return safe_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
