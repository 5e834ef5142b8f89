"""Checks the functions and classes that roles name."""

from distrl.compiler.context import Context
from distrl.compiler.roles.environments import check_environment
from distrl.compiler.user_code import PYTHON_ARGUMENTS, check_call, check_method, check_names, find_symbol
from distrl.dsl.diagnostic import Refusal
from distrl.dsl.schema.roles import Environment, Reward, Worker
from distrl.dsl.wording import listing


def check_python(context: Context) -> None:
    spec = context.spec
    for name, block in spec.roles.items():
        args = {key: spec.span(f"{name}.args.{key}") for key in getattr(block, "args", ())}
        with context.attempt():
            if isinstance(block, Reward) and block.function:
                span = spec.span(f"{name}.function")
                symbol = find_symbol(context, block.function, "either", span)
                if context.symbols[symbol].is_class(symbol.name):
                    check_method(context, symbol, "__call__", span)
                    if signature := context.symbols[symbol].members(symbol.name).constructor:
                        check_call(symbol.name, signature, 0, args, span)
                elif signature := context.symbols[symbol].signature(symbol.name):
                    check_names(symbol.name, signature, args)
                    if unnamed := [each for each in signature.required if each not in signature.keywords]:
                        message = f"`{symbol.name}` takes {listing(unnamed)} by position alone, and is called by name"
                        raise Refusal(PYTHON_ARGUMENTS(message, span, help="remove its `/`"))
            elif isinstance(block, Environment):
                check_environment(context, name, block)
            elif isinstance(block, Worker):
                span = spec.span(f"{name}.class")
                symbol = find_symbol(context, block.worker_class, "class", span)
                for method in block.method:
                    with context.attempt():
                        check_method(context, symbol, method, spec.span(f"{name}.method.{method}"))
                if signature := context.symbols[symbol].members(symbol.name).constructor:
                    check_call(symbol.name, signature, 0, args, span)
