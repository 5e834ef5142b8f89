"""The built-in rewards. Each is an ordinary reward function."""

import math
import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from typing import Any

from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.data.values import is_number, number_text
from distrl.runtime.errors import InputError

_DELIMITED = re.compile(r"(?<!\\)\$|\\boxed")


def exact_match(completion: str, answer: Any) -> float:
    return float(completion.strip() in _accepted(answer))


def regex(completion: str, pattern: str, answer: Any = None) -> float:
    captured = _captured(completion, pattern)
    return float(captured is not None and (not re.compile(pattern).groups or captured in _accepted(answer)))


def _captured(completion: str, pattern: str) -> str | None:
    match = re.search(pattern, completion)
    # With alternatives such as `(a)|(b)`, the answer is in whichever group took part.
    return next((it.strip() for it in match.groups() or [match[0]] if it is not None), None) if match else None


def math_verify(completion: str, answer: Any) -> float:
    from math_verify import parse, verify

    given = parse(completion)
    return float(any(verify(parse(_latex(text)), given) for text in _accepted(answer)))


def with_answer(rule: str) -> Callable[..., dict[str, Any]]:
    """The rule, which then also says what the completion answered."""

    def scored(completion: str, **arguments: Any) -> dict[str, Any]:
        if rule == "math_verify":
            from math_verify import parse
            from sympy import Float, Rational

            # 18, 18.00 and 36/2 are one vote.
            answer = next((str(Rational(str(it)) if isinstance(it, Float) else it) for it in parse(completion)), None)
        else:
            answer = _captured(completion, arguments["pattern"]) if rule == "regex" else completion
        return {"score": globals()[rule](completion, **arguments), "answer": answer}

    return scored


def check_rule(role: RewardRole) -> None:
    """Refuses a rule that cannot run."""
    if role.rule == "math_verify" and find_spec("math_verify") is None:
        raise InputError("the rule `math_verify` needs an extra: in a clone of distrl, pip install '.[math]'")
    if role.rule == "regex":
        try:
            re.compile(role.args["pattern"])
        except (KeyError, TypeError, re.error) as error:
            raise InputError(f"the rule `regex` needs a regular expression as `pattern` in `args`: {error}") from None


def why_incomparable(role: RewardRole, answer: Any) -> str | None:
    """Why no completion could equal this answer. It completes "the answer ..." and quotes no value."""
    if answer == []:
        return "is an empty list"
    for one in answer if isinstance(answer, list) else [answer]:
        if what := _unusable(one):
            return f"has an item that is {what}" if isinstance(answer, list) else f"is {what}"
    texts = _accepted(answer)
    if role.rule == "regex" and not any(_can_capture(role.args["pattern"], text) for text in texts):
        return "is text that no group of its `pattern` can capture"
    if role.rule == "math_verify" and find_spec("math_verify") and not any(map(_has_math, texts)):
        return "is text in which Math-Verify finds no expression"
    return None


def _accepted(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    texts = [number_text(one) if is_number(one) else str(one).strip() for one in answers]
    return texts + [str(one).lower() for one in answers if isinstance(one, bool)]  # as JSON and CSV spell it


def _unusable(one: Any) -> str | None:
    if isinstance(one, str):
        return None if one.strip() else "empty"
    if isinstance(one, float | Decimal):
        return None if math.isfinite(one) else "not a finite number"
    if isinstance(one, int) or type(one) is date:
        return None
    return "null" if one is None else "an object" if isinstance(one, dict) else f"of the type {type(one).__name__}"


def _latex(text: str) -> str:
    """The library finds LaTeX only between delimiters, and data sets store it bare."""
    if re.fullmatch(r"-?[\d.]+e[-+]\d\d", text):  # a float as Python prints it, whose `e` is not Euler's
        text = f"{Decimal(text):f}"
    return text if _DELIMITED.search(text) else f"\\boxed{{{text}}}"


def _has_math(text: str) -> bool:
    from math_verify import parse

    # Parsing takes milliseconds a row, and what we box ourselves is at least compared as text.
    boxed_whole = not _DELIMITED.search(text) and text.count("{") == text.count("}")
    return boxed_whole or bool(parse(_latex(text), parsing_timeout=None))


def _can_capture(pattern: str, text: str) -> bool:
    groups = _groups(pattern)
    padded = [f"{before}{text}{after}" for before in ("", " ", "\n") for after in ("", " ", "\n")]
    return not groups or any(group.fullmatch(each) for group in groups for each in padded)


@cache
def _groups(pattern: str) -> list[re.Pattern[str]]:
    """Each capture group as a pattern of its own, or none where what they match depends on the text around them."""
    whole = re.compile(pattern)
    if re.search(r"\(\?(?!:|P<|[aimsux]+\))|\\[\dbB]", pattern) or whole.flags & re.VERBOSE:
        return []
    groups, opened = [], []
    for token in re.finditer(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[()]", pattern, re.DOTALL):
        if token[0] == "(":
            opened.append(token.start())
        elif token[0] == ")" and re.match(r"\((?!\?)|\(\?P<", group := pattern[opened.pop() : token.end()]):
            groups.append(re.compile(group, whole.flags))
    return groups
