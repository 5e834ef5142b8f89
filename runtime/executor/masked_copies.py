"""Puts stars in place of the secrets in a spec or a Python file, and leaves its code as it is."""

import ast
import re
from collections.abc import Collection, Iterator

from distrl.compiler.plan.secret_patterns import masked, secrets_in

# Comments and texts. Elsewhere `token = vocabulary.first` or `api_key = os.environ[..]` only looks like a secret.
_PROSE = re.compile(
    r"""#[^\n]*|\"\"\"(?:\\.|[^\\])*?\"\"\"|'''(?:\\.|[^\\])*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL
)
# So does `micro_tokens = 131072`.
_COUNT = re.compile(r"_tokens *[=:] *[\d_]+( -> \d+)?(?![\w.-])")


def masked_line(text: str, secrets: Collection[str]) -> str:
    return _with_counts(masked(text, secrets), text)


def masked_source(text: str, secrets: Collection[str]) -> str:
    starred, result = masked(text, secrets), list(text)
    spans = [found.span() for found in _PROSE.finditer(text)]
    spans += [it.span() for each in secrets for it in re.finditer(re.escape(each), text)]
    for start, end in spans:
        result[start:end] = starred[start:end]
    return _with_counts("".join(result), text)


def python_secrets(source: str) -> Iterator[str]:
    """Those that only Python's syntax ties to a name: `key: str = ".."`, `environ["KEY"] = ".."`, and defaults."""
    try:
        tree = ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return  # the worker that imports it shows the error
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[target, *_], value=ast.Constant(value=str(value)))
                | ast.AnnAssign(target=target, value=ast.Constant(value=str(value)))
            ):
                yield from secrets_in(value, ast.unparse(target))
            case ast.Call(args=[ast.Constant(value=str(name)), ast.Constant(value=str(value))]) if name.isupper():
                yield from secrets_in(value, name)
            case ast.arguments():
                named = [*zip([*node.posonlyargs, *node.args][::-1], node.defaults[::-1], strict=False)]
                for argument, default in [*named, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                    if isinstance(default, ast.Constant) and isinstance(default.value, str):
                        yield from secrets_in(default.value, argument.arg)


def _with_counts(starred: str, text: str) -> str:
    for found in _COUNT.finditer(text):
        if starred.startswith("_tokens", found.start()):
            starred = starred[: found.start()] + found[0] + starred[found.end() :]
    return starred
