"""verl's multi-turn rollouts with tools, as an environment. The tools' files are read, and never imported."""

import ast
import os
import sys
from pathlib import Path

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.files import read_text, read_yaml
from distrl.compiler.importers.verl.settings import ROLLOUT, Settings
from distrl.compiler.importers.verl.writing import Entries
from distrl.dsl.values import Quoted

_TURNS = f"{ROLLOUT}.multi_turn"
_LOOP = f"{ROLLOUT}.agent.default_agent_loop"


def read_environment(settings: Settings, prompt_tokens: int, new_tokens: int) -> Entries:
    """Empty for rollouts of one turn."""
    readers = {f"{_TURNS}.tool_config_path": _classes, f"{_TURNS}.function_tool_path": _functions}
    loop = settings.one_of(_LOOP, "the role `tools`", ("single_turn_agent", "tool_agent"))
    files = {key: settings.path(file) for key in readers if (file := settings.text(key, "", "tools.tools"))}
    enabled = settings.flag(f"{_TURNS}.enable", False, "the role `tools`")
    if not files:
        if enabled or loop == "tool_agent":
            settings.note("The script names no tools, so each rollout is one turn.")
        return {}
    if loop != "tool_agent":
        settings.note("Every row gets the tools. In verl, only those whose `agent_name` is tool_agent do.")
    tools: list[Quoted] = []
    for key, file in files.items():
        try:
            tools += readers[key](settings, Path(file).expanduser())
        except RecipeError as error:
            settings.unsupported(key, f"{file} was left out: {error}")
    if not tools:
        return {}
    replies, results = (
        settings.count(f"{_TURNS}.max_{side}_turns", 0, "tools.max_turns") for side in ("assistant", "user")
    )
    settings.note(
        "verl runs one call a turn, and cuts a result to 256 characters. distrl runs all, and cuts only what would "
        "not fit. A reward's `solution_str` is the last turn, where verl gives all turns."
    )
    config = files.get(f"{_TURNS}.tool_config_path")
    return {
        "tools": tools,
        # Each turn has a token, so the tokens bound the turns.
        "max_turns": min(replies or new_tokens, results + 1 if results else new_tokens),
        "max_tokens": prompt_tokens + new_tokens,
        "args": {"tool_config_path": config and Quoted(os.path.expanduser(config))},
    }


def _classes(settings: Settings, file: Path) -> list[Quoted]:
    entries, tools = read_yaml(file).get("tools"), []
    for entry in entries if isinstance(entries, list) and entries else [None]:
        match entry:
            case {"config": {"type": "mcp"}}:
                raise RecipeError("for an MCP server, write `mcp` in the environment")
            case {"class_name": str(name)} if "." in name and all(map(str.isidentifier, name.split("."))):
                *package, name = name.split(".")
            case _:
                raise RecipeError("each item of its `tools` needs a `class_name` such as my.tools.Search")
        folders = [
            os.path.expanduser(settings.path(each))
            for each in (".", *settings.variable("PYTHONPATH").split(":"), *sys.path)
        ]
        places = (os.path.join(folder, *package) + end for folder in folders for end in (".py", "/__init__.py"))
        if (module := next(filter(os.path.isfile, places), None)) is None:
            raise RecipeError(f"the module {'.'.join(package)} is not in the script's folder or on Python's path")
        tools.append(Quoted(f"{module}:{name}"))
    return tools


def _functions(_: Settings, file: Path) -> list[Quoted]:
    try:
        statements = ast.parse(read_text(file)).body
    except (SyntaxError, ValueError) as error:
        raise RecipeError(f"it is not Python: {error}") from None
    tools = []
    for function in (each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)):
        for decorator in map(ast.unparse, function.decorator_list):
            name, _bracket, arguments = decorator.partition("(")
            if name.rpartition(".")[2] != "function_tool":
                continue
            if arguments.removeprefix("name=") not in ("", ")", f"{function.name!r})"):
                raise RecipeError(
                    f"`{function.name}` has another name or schema than its own, on line {function.lineno}"
                )
            tools.append(Quoted(f"{file}:{function.name}"))
    if not tools:
        raise RecipeError("it has no function with @function_tool")
    return tools
