"""Checks an environment's tools, class and agent against the syntax of their files."""

import ast
from collections.abc import Collection

from distrl.compiler.context import Context
from distrl.compiler.examples import AGENTIC, GAME
from distrl.compiler.plan.conventions import ENDPOINT, NOT_TOOLS, STEPS
from distrl.compiler.plan.roles import Symbol
from distrl.compiler.python_source import Function, Namespace, Signature
from distrl.compiler.user_code import PYTHON_ARGUMENTS, check_call, check_method, check_names, find_symbol
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.roles import Environment
from distrl.dsl.source import Span
from distrl.dsl.wording import listing

BAD_TOOL = Check(
    "bad-tool",
    "error",
    """A tool cannot be described to the model: it lacks a docstring or a type hint, or has another tool's name.

    Of a class without `step`, every public method but `reset`, `get_reward` and `close` is a tool.""",
    example="""
      role game: environment {
        class = "game.py:Guess", max_turns = 4, max_tokens = 128
    -   tools = ["game.py:hint"]
    +   tools = ["game.py:parity"]
      }""",
    context=AGENTIC,
    files=GAME,
)


def check_environment(context: Context, name: str, block: Environment) -> None:
    spec, errors = context.spec, context.error_count
    args = {key: spec.span(f"{name}.args.{key}") for key in block.args}
    if block.agent:
        span = spec.span(f"{name}.agent")
        _check_agent(context, find_symbol(context, block.agent, "function", span), args, span)
        return
    takers: list[Signature | None] = []  # of the `args`; None may take any
    tools: list[tuple[str, Span]] = []
    for tool in block.tools:
        with context.attempt():
            symbol = find_symbol(context, tool, "either", span := spec.span(f"{name}.tools"))
            module = context.symbols[symbol]
            takers.append(module.signature(symbol.name))
            if module.is_class(symbol.name):
                check_method(context, symbol, "execute", span)
            else:
                tools.append((symbol.name, span))
                _check_tool(module, symbol.name, args, span, bound=False)
    if block.environment_class:
        symbol = find_symbol(context, block.environment_class, "class", span := spec.span(f"{name}.class"))
        members = context.symbols[symbol].members(symbol.name)
        takers.append(None if "generate_response" in members.definitions else members.constructor)
        if constructor := takers[-1]:
            own = {key: place for key, place in args.items() if not constructor.unknown([key])}
            check_call(symbol.name, constructor, 0, own, span)
        for method in _tool_methods(symbol.name, members, span):
            with context.attempt():
                tools.append((method, span))
                takers.append(members.signature(method, bound=True))
                _check_tool(members, method, args, span, bound=True)
    names = [each for each, _ in tools]
    for again, span in (it for place, it in enumerate(tools) if it[0] in names[:place]):
        context.report(BAD_TOOL(f"`{name}` has two tools named `{again}`", span, help="rename one of them"))
    unused = [key for key in args if all(taker and taker.unknown([key]) for taker in takers)]
    if unused and context.error_count == errors:
        message = f"no tool or constructor of `{name}` has a parameter {listing(unused, 'or')}"
        raise Refusal(PYTHON_ARGUMENTS(message, *(args[key] for key in unused)))


def _check_agent(context: Context, symbol: Symbol, args: dict[str, Span], span: Span) -> None:
    if signature := context.symbols[symbol].signature(symbol.name):
        if lacking := signature.unknown(ENDPOINT):
            message = f"`{symbol.name}` has no parameter {listing(lacking, 'or')}, so it cannot reach the model"
            help = "an agent passes both to its client: `OpenAI(base_url=base_url, api_key=api_key)`"
            raise Refusal(PYTHON_ARGUMENTS(message, span, help=help))
        check_names(symbol.name, signature, args)


def _tool_methods(name: str, members: Namespace, span: Span) -> list[str]:
    """Also checks how its other methods are called."""
    for method, count in (("step", 1), ("get_reward", 0), ("close", 0)):
        if signature := members.signature(method, bound=True):
            check_call(
                f"{name}.{method}", signature, count, dict.fromkeys({"seed"} & {*signature.keywords}, span), span
            )
    if not all(map(members.lacks, STEPS)):
        return []
    methods = [it for it in members.public(Function) if it not in NOT_TOOLS]
    return [it for it in methods if not _is_property(members.definitions[it])]


def _is_property(node: ast.AST) -> bool:
    names = map(ast.unparse, getattr(node, "decorator_list", ()))
    return any(name.endswith(("property", ".setter", "classmethod")) for name in names)


def _check_tool(namespace: Namespace, name: str, args: Collection[str], span: Span, bound: bool) -> None:
    node, signature = namespace.definitions.get(name), namespace.signature(name, bound)
    if signature is None or not isinstance(node, Function):
        return
    hinted = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg) and each.annotation}
    help = "every public method of a class without `step` is a tool: a leading `_` hides one" if bound else None
    if not ast.get_docstring(node):
        fault = "has no docstring, which is what tells the model about it"
    elif bare := [it for it in signature.keywords if it not in (*hinted, *args, "seed")]:
        fault = f"has no type hint for {listing(bare)}"
    elif unnamed := [it for it in signature.required if it not in signature.keywords]:
        fault = f"takes {listing(unnamed)} by position alone, and is called by name"
    else:
        return
    raise Refusal(BAD_TOOL(f"the tool `{name}` {fault}", span, notes=[f"it is on line {node.lineno}"], help=help))
