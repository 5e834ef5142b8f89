"""Python functions as tools: what the model is told of them, and how they are called."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.errors import PydanticUserError

from distrl.runtime.data.files import Record
from distrl.runtime.episodes.calling import CallFailure, named
from distrl.runtime.errors import InputError

_SECTION = re.compile(r"^\s*(?:Args|Returns|Raises):", re.MULTILINE)


@dataclass(frozen=True)
class ToolCall:
    arguments: Record  # the model's
    seed: int
    record: Record
    instance: Any  # of the environment's class


@dataclass(frozen=True)
class Rewarded:
    """A result that also gives a reward."""

    result: Any
    reward: float


class Tool(Protocol):
    schema: Record  # as chat templates take it

    def bound(self, call: ToolCall) -> Callable[[], Any]: ...


class BadCall(CallFailure):
    """The model's mistake, and none of the tool's."""


class FunctionTool:
    """A parameter that is named `seed`, or as one of the `args`, is ours to give, and the model does not see it."""

    def __init__(self, name: str, function: Callable[..., Any], args: Record, is_method: bool = False) -> None:
        self._name, self._function, self._args = name, None if is_method else function, named(function, args)
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        self._takes_seed = any(it.name == "seed" for it in parameters) and "seed" not in args
        by_name = (it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL))
        own = [it for it in by_name if it.name not in (*args, "seed")]
        self._required = [it.name for it in own if it.default is it.empty]
        try:
            hints = get_type_hints(function, include_extras=True)
            self._types = {it.name: _adapter(hints[it.name]) for it in own}
            self.schema = self._described(inspect.getdoc(function) or "")
        except KeyError as error:
            raise InputError(f"the tool `{name}` has no type hint for `{error.args[0]}`") from None
        except (NameError, TypeError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"the tool `{name}` has a type hint that JSON cannot express: {cause}") from None

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        takes = f"It takes {', '.join(self._types) or 'no arguments'}"
        if unknown := [name for name in call.arguments if name not in self._types]:
            raise BadCall(f"{self._name} has no argument {unknown[0]}. {takes}")
        if missing := [name for name in self._required if name not in call.arguments]:
            raise BadCall(f"{self._name} needs the argument {missing[0]}. {takes}")
        arguments = {"seed": call.seed} if self._takes_seed else {}
        for name, value in call.arguments.items():
            try:
                arguments[name] = self._types[name].validate_python(value)
            except ValidationError as error:
                raise BadCall(f"the argument {name} of {self._name} is wrong: {error.errors()[0]['msg']}") from None
        return partial(self._function or getattr(call.instance, self._name), **arguments, **self._args)

    def _described(self, doc: str) -> Record:
        from transformers.utils.chat_template_utils import parse_google_format_docstring

        if not doc:
            raise InputError(f"the tool `{self._name}` has no docstring, which is what tells the model about it")
        said, properties, shared = parse_google_format_docstring(doc)[1] or {}, {}, dict[str, Any]()
        for name, adapter in self._types.items():
            schema = adapter.json_schema()
            shared |= schema.pop("$defs", {})
            properties[name] = _plain(schema) | ({"description": said[name]} if name in said else {})
        parameters: Record = {"type": "object", "properties": properties}
        parameters |= ({"required": self._required} if self._required else {}) | ({"$defs": shared} if shared else {})
        return schema_of(self._name, _SECTION.split(doc)[0].strip(), parameters)


def schema_of(name: str, description: str, parameters: Record) -> Record:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def text_of(result: Any) -> str:
    def plain(value: Any) -> Any:
        convert = getattr(value, "model_dump", None) or getattr(value, "tolist", None)
        return convert() if convert else str(value)

    text = str(result)
    if isinstance(result, dict | list | tuple) or hasattr(result, "model_dump"):
        with suppress(TypeError, ValueError):  # it has keys that JSON has not
            text = json.dumps(result, ensure_ascii=False, default=plain)
    return text.encode(errors="replace").decode()  # a file's name can hold half a character


def _adapter(hint: Any) -> TypeAdapter[Any]:
    """Models write 7 where a text is wanted."""
    return TypeAdapter(hint, config=ConfigDict(coerce_numbers_to_str=True)) if hint is str else TypeAdapter(hint)


def _plain(schema: Record) -> Record:
    """Templates read `type`, so an optional value is written as transformers writes it."""
    options = [it for it in schema.get("anyOf", ()) if it != {"type": "null"}]
    if len(options) == 1:
        schema = options[0] | {"nullable": True}
    return {key: value for key, value in schema.items() if key != "title"}
