"""A language model as a reward: the question that it gets, and the score in its reply."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from distrl.compiler.plan.conventions import RUBRIC_FIELD, Column, rubric_fields
from distrl.compiler.plan.roles import RewardRole, is_url
from distrl.runtime.rewards.conventions import Convention, Parameter

# In the record of a sample that a generator has judged.
REPLY, FAULT, FINISHED = "the judge's reply", "the judge's fault", "the judge has finished"
# Not the `0 to 10` of a rubric, nor the `No` of `No errors`.
_VERDICT = r"(-?\d+(?:\.\d+)?(?!\.?\d|\s*(?:to|-)\s*\d)|(?:yes|no)(?= *(?:$|[^\w ])))"
_LABEL = r"\b(?:score|rating|grade|verdict)[*\"']*(?: is:?| *[:=])"
# On a line of its own, a number that text follows is a list's first item.
_LABELLED = re.compile(rf"{_LABEL}[ \t*]*(?:\r?\n\s*(?!\d+[.)] +\S))?[ *\"'\[]*{_VERDICT}", re.IGNORECASE)
# A reply may open with yes or no, but a number at its start may only count a list's first item.
_BARE = re.compile(r"[\s*\"'\[]*(?:(yes|no)\s*(?:$|[.,!*\"'\]\n])|(-?\d+(?:\.\d+)?)(?:\s*/\s*\d+)?\W*$)", re.IGNORECASE)
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_OWN_ARGUMENTS = ("pattern", "api_key", "model")
_SHOWN_CHARACTERS = 300


class NoVerdict(Exception):
    """The judge gave no score."""


def judge_of(role: RewardRole) -> tuple[Callable[..., Any], Convention]:
    """As an ordinary reward function."""

    async def ask_endpoint(**values: Any) -> dict[str, Any]:
        settings = {name: value for name, value in role.args.items() if name not in _OWN_ARGUMENTS}
        messages = [{"role": "user", "content": question(str(role.rubric), values)}]
        answer = await _client(role.judge, role.args.get("api_key")).chat.completions.create(
            model=role.args["model"], messages=messages, extra_body=settings
        )
        choice = answer.choices[0]
        return verdict(choice.message.content or "", role.args.get("pattern"), choice.finish_reason != "length")

    def read_reply(**values: Any) -> dict[str, Any]:
        if values[FAULT]:
            raise NoVerdict(values[FAULT])
        return verdict(values[REPLY], role.args.get("pattern"), values[FINISHED])

    parameters = {name: Parameter(source) for name, source in rubric_fields(str(role.rubric)).items()}
    if is_url(str(role.judge)):
        return ask_endpoint, Convention("ours", parameters, concurrent=True)
    return read_reply, Convention(
        "ours", parameters | {it: Parameter(Column(it, "nothing")) for it in (REPLY, FAULT, FINISHED)}
    )


def question(rubric: str, values: dict[str, Any]) -> str:
    """In one pass, so that braces in a sample are never filled in themselves."""
    return RUBRIC_FIELD.sub(lambda it: it[1][1:-1] if it[1] else _as_text(values[it[2]]), rubric)


def verdict(reply: str, pattern: str | None, finished: bool = True) -> dict[str, Any]:
    """The last one counts, since a judge may first think aloud, or quote the sample. A cut-off reply has no last."""
    answer = reply.rpartition("</think>")[2]
    said = "" if "<think>" in answer else answer
    found = [*re.finditer(pattern or _LABELLED, said)] if pattern or finished else []
    found = found or ([] if pattern else [*filter(None, [_BARE.match(said)])])
    if found and (text := next(filter(None, found[-1].groups()), None)):
        with suppress(ValueError):
            return {"score": _WORDS[text.lower()] if text.lower() in _WORDS else float(text), "verdict": reply}
    wanted = "match of its `pattern`" if pattern else "`Score: N`, and is no number, yes or no alone"
    problem = f"has no {wanted}" if finished else "was cut off: give it more tokens"
    raise NoVerdict(f"the judge's reply {problem}. It ends in {reply[-_SHOWN_CHARACTERS:]!r}")


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(it, dict) and "role" in it for it in value):
        if len(value) == 1 and value[0]["role"] == "user":
            return str(value[0]["content"])
        turns = ((it["role"], it.get("content") or "", _as_text(it.get("tool_calls") or "")) for it in value)
        return "\n\n".join(f"{role}: {content}{calls}" for role, content, calls in turns)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@cache
def _client(url: str, key: str | None) -> Any:
    from openai import AsyncOpenAI

    # Given no key, the client would send the one in OPENAI_API_KEY to whichever server this is.
    return AsyncOpenAI(base_url=url.rstrip("/").removesuffix("/chat/completions"), api_key=key or "none", max_retries=5)
