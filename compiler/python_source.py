"""What a Python file defines, read from its syntax. The file is never imported."""

import ast
import warnings
from collections.abc import Collection, Iterator
from types import UnionType
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "dispatch", "cache", "lru_cache", "no_grad", "inference_mode")
_EMPTY_BASES = ("Worker", "object", "ABC")


class Signature(NamedTuple):
    positional: tuple[str, ...]
    keywords: tuple[str, ...]  # all that can be passed by name
    required: tuple[str, ...]
    any_positional: bool
    any_keyword: bool

    def unknown(self, names: Collection[str]) -> list[str]:
        return [] if self.any_keyword else [name for name in names if name not in self.keywords]

    def missing(self, positional: int, names: Collection[str]) -> list[str]:
        return [name for name in self.required if name not in self.positional[:positional] and name not in names]


class Namespace(NamedTuple):
    """The names of a module or class. It is open when it can have others that its syntax does not show."""

    definitions: dict[str, ast.AST]
    is_open: bool

    def lacks(self, name: str) -> bool:
        return not self.is_open and name not in self.definitions

    def is_class(self, name: str) -> bool:
        return isinstance(self.definitions.get(name), ast.ClassDef)

    def public(self, kind: type | UnionType) -> list[str]:
        return [name for name, node in self.definitions.items() if isinstance(node, kind) and name[0] != "_"]

    def returned_keys(self, name: str) -> list[str] | None:
        """Of the dicts that a function returns. None unless each `return` spells its keys out, or gives a constant."""
        node, keys = self.definitions.get(name), []
        if not isinstance(node, Function) or node.decorator_list:
            return None
        for value in (each.value for each in ast.walk(node) if isinstance(each, ast.Return)):
            if isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys):
                keys += [str(key.value) for key in value.keys if isinstance(key, ast.Constant)]
            elif not isinstance(value, ast.Constant | None):
                return None
        return list(dict.fromkeys(keys))

    def signature(self, name: str, bound: bool = False) -> Signature | None:
        """None where a decorator or an assignment hides it."""
        node = self.definitions.get(name)
        if not isinstance(node, Function):
            return None
        decorators = [_last_name(decorator) for decorator in node.decorator_list]
        if any(decorator not in _PLAIN_DECORATORS for decorator in decorators):
            return None
        arguments = node.args
        skipped = int(bound and "staticmethod" not in decorators)
        positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)][skipped:]
        by_name = dict(zip((each.arg for each in arguments.kwonlyargs), arguments.kw_defaults, strict=True))
        return Signature(
            positional=tuple(positional),
            keywords=(*positional[max(len(arguments.posonlyargs) - skipped, 0) :], *by_name),
            required=(
                *positional[: max(len(positional) - len(arguments.defaults), 0)],
                *(name for name, default in by_name.items() if default is None),
            ),
            any_positional=arguments.vararg is not None,
            any_keyword=arguments.kwarg is not None,
        )

    @property
    def constructor(self) -> Signature | None:
        if self.lacks("__init__") and self.lacks("__new__"):
            return Signature((), (), (), any_positional=False, any_keyword=False)
        return self.signature("__init__", bound=True)

    def members(self, name: str) -> "Namespace":
        """Those of a class in this module, with what it inherits from other classes here."""
        node = self.definitions.get(name)
        if not isinstance(node, ast.ClassDef):
            return Namespace({}, is_open=True)
        others = Namespace({key: value for key, value in self.definitions.items() if key != name}, self.is_open)
        bases = [
            others.members(_last_name(base))
            for base in reversed(node.bases)
            if _last_name(base) not in _EMPTY_BASES
            or isinstance(others.definitions.get(_last_name(base)), ast.ClassDef)
        ]
        inherited = {key: value for base in bases for key, value in base.definitions.items()}
        assigned: dict[str, ast.AST] = {
            each.attr: each
            for each in ast.walk(node)
            if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        }
        own = _namespace(node)
        hidden = own.is_open or bool(node.decorator_list) or any(base.is_open for base in bases)
        return Namespace(assigned | inherited | own.definitions, hidden)


def read_module(source: str) -> Namespace:
    """Raises SyntaxError or ValueError if it is not Python."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source.removeprefix("\ufeff"))
    module = _namespace(tree)
    for node in ast.walk(tree) if "global" in source else ():
        if isinstance(node, ast.Global):
            module.definitions.update(dict.fromkeys(node.names, node))
    return module


def _namespace(scope: ast.AST) -> Namespace:
    definitions = dict(_bindings(scope))
    return Namespace(definitions, is_open="*" in definitions or "__getattr__" in definitions)


def _bindings(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0], node
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            yield from ((target.id, node.value) for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple | ast.List):
            yield from _bindings(node)


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
