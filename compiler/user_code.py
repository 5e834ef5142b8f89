"""Checks the functions and classes that a spec names against the syntax of their files."""

import ast
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.plan.wording import counted
from distrl.compiler.python_source import Function, Namespace, Signature, read_module
from distrl.dsl import limits, values
from distrl.dsl.diagnostic import Check, Edit, Fix, Refusal
from distrl.dsl.source import Span
from distrl.dsl.wording import closest, listing

_REWARDS = {"rewards.py": "def brevity(completion, scale=1):\n    return scale / (1 + len(completion))\n"}

UNREADABLE_PYTHON = Check(
    "unreadable-python",
    "error",
    "A Python file that the spec names is missing, or is not valid Python. Its path is relative to the spec's folder.",
    example="""
    - role judge: reward { function = "reward.py:brevity" }
    + role judge: reward { function = "rewards.py:brevity" }""",
    context=REINFORCED,
    files=_REWARDS,
)
MISSING_DEFINITION = Check(
    "missing-definition",
    "error",
    """A Python file lacks the function, class or method that the spec names.

    The file's syntax is read, and it is never run. Where it can get names in other ways (`import *`, a base class
    from another file), the check is left to the launch.""",
    example="""
    - role judge: reward { function = "rewards.py:brevety" }
    + role judge: reward { function = "rewards.py:brevity" }""",
    context=REINFORCED,
    files=_REWARDS,
)
PYTHON_ARGUMENTS = Check(
    "python-arguments",
    "error",
    "Your function, constructor or method does not take the arguments that the spec gives it, or needs more.",
    example="""
    - role judge: reward { function = "rewards.py:brevity", args { scaling = 2 } }
    + role judge: reward { function = "rewards.py:brevity", args { scale = 2 } }""",
    context=REINFORCED,
    files=_REWARDS,
)


def find_symbol(
    context: Context, named: values.Symbol, kind: Literal["function", "class", "either"], span: Span
) -> Symbol:
    """A reward or a tool is a function or a class."""
    symbol, file = Symbol(*named), os.path.basename(named.file)
    module = _module(context, symbol.file, span)
    if kind == "either":
        kind = "class" if module.is_class(symbol.name) else "function"
    definition = module.definitions.get(symbol.name)
    if module.lacks(symbol.name):
        defined = module.public(Function if kind == "function" else ast.ClassDef)
        advice: dict[str, Any] = {"help": f"it defines {listing(defined, most=8)}" if defined else None}
        if meant := closest(symbol.name, defined):
            advice = {"help": f"did you mean `{meant}`?", "fix": _renaming(span, symbol.name, meant)}
        raise Refusal(MISSING_DEFINITION(f"{file} has no {kind} `{symbol.name}`", span, **advice))
    if isinstance(definition, ast.Constant | (ast.ClassDef if kind == "function" else Function)):
        what = {ast.Constant: "a constant", ast.ClassDef: "a class"}.get(type(definition), "a function")
        raise Refusal(MISSING_DEFINITION(f"`{symbol.name}` in {file} is {what}, not a {kind}", span))
    context.symbols[symbol] = module
    return symbol


def check_method(context: Context, symbol: Symbol, method: str, span: Span) -> None:
    members = context.symbols[symbol].members(symbol.name)
    if members.lacks(method):
        defined = members.public(Function)
        meant = closest(method, defined)
        message = f"class `{symbol.name}` in {os.path.basename(symbol.file)} has no method `{method}`"
        help = f"did you mean `{meant}`?" if meant else f"it has {listing(defined, most=8) or 'no methods'}"
        raise Refusal(MISSING_DEFINITION(message, span, help=help))


def check_names(name: str, signature: Signature, given: Mapping[str, Span]) -> None:
    if unknown := signature.unknown(given):
        meant = closest(unknown[0], signature.keywords)
        help = f"did you mean `{meant}`?" if meant else f"it takes {listing(signature.keywords) or 'none'}"
        message = f"`{name}` has no parameter {listing(unknown, 'or')}"
        raise Refusal(PYTHON_ARGUMENTS(message, *(given[each] for each in unknown), help=help))


def check_call(name: str, signature: Signature, positional: int, given: Mapping[str, Span], span: Span) -> None:
    check_names(name, signature, given)
    most = len(signature.positional)
    if positional > most and not signature.any_positional:
        message = f"`{name}` takes {counted(most, 'argument')} without a name, and is given {positional}"
    elif twice := [each for each in signature.positional[:positional] if each in given]:
        message = f"`{name}` is given {listing(twice)} twice"
    elif missing := signature.missing(positional, given):
        message = f"`{name}` needs {listing(missing)}, which the spec does not give it"
    else:
        return
    raise Refusal(PYTHON_ARGUMENTS(message, span))


def _module(context: Context, file: str, span: Span) -> Namespace:
    if file not in context.modules:
        context.modules[file] = None
        name = os.path.basename(file)
        try:
            source = context.spec.read(Path(file))
            whole = len(source) <= limits.FILE_CHARACTERS
            context.modules[file] = read_module(source) if whole else Namespace({}, is_open=True)
        except OSError as error:
            raise Refusal(UNREADABLE_PYTHON(f"cannot read {name}: {error.strerror}", span, notes=[file])) from None
        except UnicodeError:
            context.modules[file] = Namespace({}, is_open=True)  # Python allows other encodings
        except SyntaxError as error:
            message = f"{name} is not valid Python: {error.msg} on line {error.lineno}"
            raise Refusal(UNREADABLE_PYTHON(message, span)) from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise Refusal(UNREADABLE_PYTHON(f"{name} is not valid Python: {error}", span)) from None
    if (module := context.modules[file]) is None:
        raise Refusal
    return module


def _renaming(span: Span, old: str, new: str) -> Fix | None:
    found = span.text.rfind(f":{old}")
    name = Span(span.source, span.start + found + 1, span.start + found + 1 + len(old))
    return Fix(f"write `{new}`", (Edit(name, new),)) if found >= 0 else None
