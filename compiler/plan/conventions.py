"""What the user's parameters receive. The compiler's checks and the runtime's calls both follow this one account."""

import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from distrl.compiler.plan.calls import Call, Score
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.roles import ModelRole, RewardRole, Role

Style = Literal["ours", "verl", "verl_batched", "trl"]
Supplied = Literal[
    "text",
    "text_or_messages",
    "tokens",
    "extra_info",
    "trainer_state",
    "log_metric",
    "log_extra",
    "messages",
    "environments",
]

# The methods by which an environment's class answers a turn: ours, and that of verl's interactions.
STEPS = ("step", "generate_response")
NOT_TOOLS = ("reset", "get_reward", "close")
RUBRIC_FIELD = re.compile(r"(\{\{[^\W\d][\w.]*\}\})|\{([^\W\d][\w.]*)\}")
ENDPOINT = ("base_url", "api_key")  # what an agent is given


class Column(NamedTuple):
    """A column of the data. `a.b` is nested, and `a|b` is the first of the two that has a value."""

    name: str
    # What a parameter with no default asks: a value in each row, or only that the data has such a column.
    needs: Literal["value", "column", "nothing"] = "value"


Source = Supplied | Column

_GROUND_TRUTH = Column("reward_model.ground_truth|ground_truth", "column")
_SOURCES: dict[Style, dict[str, Source]] = {
    "ours": {"prompt": Column("prompt", "nothing"), "completion": "text", "completion_ids": "tokens"},
    "trl": {
        "prompts": Column("prompt", "nothing"),
        "completions": "text_or_messages",
        "completion_ids": "tokens",
        "trainer_state": "trainer_state",
        "log_metric": "log_metric",
        "log_extra": "log_extra",
    },
    "verl": {
        "data_source": Column("data_source"),
        "solution_str": "text",
        "ground_truth": _GROUND_TRUTH,
        "extra_info": "extra_info",
    },
    "verl_batched": {
        "data_sources": Column("data_source"),
        "solution_strs": "text",
        "ground_truths": _GROUND_TRUTH,
        "extra_infos": "extra_info",
    },
}
_OF_EPISODES: dict[str, Source] = {"messages": "messages", "environments": "environments"}


def style_of(names: Collection[str], any_keyword: bool, episodes: bool = False) -> Style:
    if (
        "completions" in names
        or "prompts" in names
        or (episodes and "environments" in names and "completion" not in names)
    ):
        return "trl"
    if "solution_strs" in names:
        return "verl_batched"
    if "solution_str" in names:
        return "verl"
    # TRL passes every argument, so a function of its that names neither list must have `**kwargs`.
    only_trl = any_keyword and "completion" not in names and "prompt" not in names
    return "trl" if only_trl and any(name in _SOURCES["trl"] for name in names) else "ours"


def sources_of(
    style: Style, names: Collection[str], required: Collection[str], any_keyword: bool, episodes: bool = False
) -> dict[str, Source]:
    """For each parameter that is filled, and for those of the convention that `**kwargs` takes."""
    offered = _SOURCES[style] | (_OF_EPISODES if episodes else {})
    sources = {name: source for name, source in offered.items() if any_keyword or name in names}
    for name in names:
        # In verl, a parameter such as `score=1.0` is a setting, and never filled from a column of that name.
        if name in required or not style.startswith("verl"):
            sources.setdefault(name, Column(name, "column" if style == "trl" else "value"))
    return {
        name: source._replace(needs="nothing") if isinstance(source, Column) and name not in required else source
        for name, source in sources.items()
    }


def answer_column(role: RewardRole) -> Column | None:
    """The column that a rule compares with, if it reads one."""
    if role.rule is None or (role.rule == "regex" and not re.compile(role.args["pattern"]).groups):
        return None
    return Column(role.args.get("column", "answer|reward_model.ground_truth"))


def rubric_fields(rubric: str) -> dict[str, Source]:
    """What a judge's rubric names. Doubled braces stand for themselves."""
    own = _SOURCES["ours"] | _OF_EPISODES
    return {name: own.get(name) or Column(name) for doubled, name in RUBRIC_FIELD.findall(rubric) if not doubled}


def rewards_reading(calls: Mapping[str, Call], roles: Mapping[str, Role], data: str) -> dict[str, RewardRole]:
    """The reward roles that score samples of this data."""
    return {name: role for name in _scoring(calls, data) if isinstance(role := roles.get(name), RewardRole)}


def models_scoring(calls: Mapping[str, Call], roles: Mapping[str, Role], data: str) -> dict[str, str]:
    """By the name of each reward model that scores samples of this data, its model."""
    return {name: role.model for name in _scoring(calls, data) if isinstance(role := roles.get(name), ModelRole)}


def _scoring(calls: Mapping[str, Call], data: str) -> list[str]:
    return [call.role for call in calls.values() if isinstance(call, Score) and data_of(calls, call.samples) == data]
