"""The arguments of a reward function's calls, in our convention, verl's or TRL's."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from distrl.compiler.plan.conventions import Column, Source, Style, Supplied, sources_of, style_of
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.records import lookup
from distrl.runtime.data.values import is_number, number_text
from distrl.runtime.errors import InputError
from distrl.runtime.rewards.trainer_state import TrainerState

_SCALAR_ANNOTATION = re.compile(r"(?:(?:list|List|Sequence|Optional)\[)*(str|int|float)(?:]| \| None)*")
LOGGERS: tuple[Supplied, ...] = ("log_metric", "log_extra")  # the function's own process supplies them


@dataclass(frozen=True)
class RewardInput:
    origin: str
    record: Record
    completion: str
    tokens: list[int] | None = None
    messages: Messages | None = None  # of an episode
    attributes: Record = field(default_factory=dict)  # of its environment's instance

    @property
    def conversation(self) -> Messages:
        if self.messages is not None:
            return self.messages
        prompt = self.record["prompt"]
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [*asked, {"role": "assistant", "content": self.completion}]

    @property
    def replies(self) -> Messages:
        """From the first turn after those of the prompt."""
        prompt = self.record["prompt"]
        given = 0 if isinstance(prompt, str) else sum(it["role"] == "assistant" for it in prompt)
        turns = [place for place, it in enumerate(self.conversation) if it["role"] == "assistant"][given:]
        return self.conversation[turns[0] :] if turns else [{"role": "assistant", "content": self.completion}]


class Attributes(SimpleNamespace):
    """Stands in for an environment's instance, which stays in the process that played."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`environments` has no `{name}`: it has the public numbers and texts of a played episode")


@dataclass(frozen=True)
class Parameter:
    source: Source
    has_default: bool = False
    annotation: str | None = None  # "str", "int" or "float", where the function says so


@dataclass(frozen=True)
class Convention:
    style: Style
    parameters: dict[str, Parameter]
    takes_all_columns: bool = False
    concurrent: bool = False
    constants: dict[str, Any] = field(default_factory=dict)
    stateful: bool = False
    dry_run: bool = False  # it asks to be tried on every row before the first step

    @property
    def batched(self) -> bool:
        return self.style in ("trl", "verl_batched")

    @property
    def columns(self) -> list[Column]:
        return [each.source for each in self.parameters.values() if isinstance(each.source, Column)]

    def takes(self, source: Source) -> bool:
        return any(parameter.source == source for parameter in self.parameters.values())

    def arguments(
        self, samples: Sequence[RewardInput], state: TrainerState, all_columns: Sequence[str]
    ) -> dict[str, Any]:
        """The keyword arguments of one call, less constants and loggers. Unless batched, that is for one sample."""
        parameters = self.parameters
        if self.takes_all_columns:
            # TRL passes every column of the data, whether or not this batch's rows have it.
            names = [*(all_columns if self.batched else ()), *(name for sample in samples for name in sample.record)]
            given = {"prompt", "completion", *self.constants}
            parameters = {name: Parameter(Column(name, "nothing")) for name in names if name not in given} | parameters
        arguments: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if parameter.source == "trainer_state":
                arguments[name] = state
            elif parameter.source not in LOGGERS:
                values = [self._value(name, parameter, sample) for sample in samples]
                in_data = self.style == "trl" and name in all_columns
                if in_data or not parameter.has_default or any(value is not None for value in values):
                    arguments[name] = values if self.batched else values[0]
        return arguments

    def _value(self, name: str, parameter: Parameter, sample: RewardInput) -> Any:
        match parameter.source:
            case Column(column, needs):
                value = lookup(sample.record, column)
                if value is None and needs == "value":
                    raise InputError(f"{sample.origin} has no value in {either(column)}, for the parameter `{name}`")
                return _converted(value, parameter.annotation)
            case "tokens":
                return sample.tokens
            case "extra_info":
                given = sample.record.get("extra_info")
                if given is not None and not isinstance(given, dict):
                    return given
                # verl counts the prompt and the reply as a turn each.
                turns = 1 + len(sample.replies) if sample.messages else 2
                return (given or {}) | {"num_turns": turns, "rollout_reward_scores": {}}
            case "messages":
                return sample.conversation
            case "environments":
                return Attributes(**sample.attributes)
            case "text_or_messages" if sample.messages is not None:
                return sample.replies
            case "text_or_messages" if not isinstance(sample.record["prompt"], str):
                return [{"role": "assistant", "content": sample.completion}]
        return sample.completion


def either(column: str) -> str:
    return " or ".join(f"`{name}`" for name in column.split("|"))


def convention_of(function: Callable[..., Any], constants: dict[str, Any], episodes: bool = False) -> Convention:
    try:
        signature = inspect.signature(function)
        signature.bind_partial(**constants)
    except (TypeError, ValueError) as error:
        raise InputError(f"it cannot be called with these `args`: {error}") from None
    declared = signature.parameters.values()
    for each in declared:
        if each.kind is each.POSITIONAL_ONLY and each.default is each.empty:
            raise InputError(f"its parameter `{each.name}` is positional-only, and rewards are called by name")
    named = {each.name: each for each in declared if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    required = [name for name, each in named.items() if each.default is each.empty]
    any_keyword = any(each.kind is each.VAR_KEYWORD for each in declared)
    style = style_of(named, any_keyword, episodes)
    parameters = {
        name: Parameter(source, name not in required, _scalar(named[name].annotation))
        if name in named
        else Parameter(source)
        for name, source in sources_of(style, named, required, any_keyword, episodes).items()
        if name not in constants
    }
    return Convention(
        style,
        parameters,
        takes_all_columns=any_keyword and style in ("ours", "trl"),
        concurrent=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
        constants=constants,
        dry_run=getattr(function, "dry_run", False) is True,
    )


def as_annotated(value: Any, annotation: Any) -> Any:
    return _converted(value, _scalar(annotation))


def _scalar(annotation: Any) -> str | None:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    match = _SCALAR_ANNOTATION.fullmatch(text.replace("collections.abc.", "").replace("typing.", ""))
    return match and match[1]


def _converted(value: Any, annotation: str | None) -> Any:
    """Gives an annotated parameter the same value whether the file wrote 7 or "7"."""
    if annotation == "str" and is_number(value):
        return number_text(value)
    if annotation in ("int", "float") and isinstance(value, str):
        with suppress(ValueError):
            return int(value) if annotation == "int" else float(value)
    return value
