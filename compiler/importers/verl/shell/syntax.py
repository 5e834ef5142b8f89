"""tree-sitter's tree of a script, and the places where its grammar is not bash's."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from distrl.compiler.importers.verl.errors import RecipeError

Word = list[Node]

_MOST_PASSES = 20
_BACKTICK_COMMENT = re.compile(r"(?<!\S)`\s*#[^`\n]*`(?=[ \t]*\\?$)", re.MULTILINE)  # the grammar misses its end


def parse(text: str, lenient: bool = False) -> Node:
    text = _BACKTICK_COMMENT.sub("", text)
    script = "".join(f"{_arithmetic_quoted(line)}\n" for line in text.split("\n")).encode(errors="replace")
    root = _parser().parse(script).root_node
    for _ in range(_MOST_PASSES):
        if (braced := _variables_braced(script, root)) == script:
            break
        script, root = braced, _parser().parse(braced).root_node
    else:
        raise RecipeError("its variables cannot be read: write each as ${NAME}")
    if not lenient and (fault := next(_faults(root), None)):
        cause = f"`{fault.type}` is missing" if fault.is_missing else "this cannot be read as bash"
        raise RecipeError(f"line {line_of(fault)}: {cause}")
    return root


def source(node: Node | None, start: int | None = None, end: int | None = None) -> str:
    """A node's text, or the part of it between two bytes of the script."""
    if node is None or node.text is None:
        return ""
    first, last = (None if byte is None else byte - node.start_byte for byte in (start, end))
    return node.text[first:last].decode(errors="replace")


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def parts(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def words(nodes: Iterable[Node], parent: Node) -> list[Word]:
    """The grammar ends a word at a `\\` that continues the line, and at some brackets. bash does not."""
    found: list[Word] = []
    for node in nodes:
        if found and not source(parent, found[-1][-1].end_byte, node.start_byte).replace("\\\n", ""):
            found[-1].append(node)
        else:
            found.append([node])
    return found


def has_broken_continuation(command: Node) -> bool:
    """A `\\` with a blank behind it is a space to the grammar, and an argument to bash."""
    root = command
    while root.parent:
        root = root.parent
    return bool(re.match(r"[ \t]*\\[ \t]+[\n#]", source(root, command.end_byte, command.end_byte + 200)))


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _arithmetic_quoted(line: str) -> str:
    """Inside `${X:-..}`, the grammar takes `$((..))` for a command unless it is quoted, which changes no result."""
    characters, opened = list(line), []
    for bracket in re.finditer(r"[()]", line if "$((" in line else ""):
        if bracket[0] == "(":
            opened.append(bracket.start())
        elif opened and (start := opened.pop() - 1) >= 0 and line.startswith("$((", start):
            before = re.sub(r"\$\{[^{}]*}", "", line[:start]).rpartition("${")
            if before[1] and not re.search(r"""[}"'(]""", before[2]):
                characters[start], characters[bracket.start()] = '"$', ')"'
    return "".join(characters).replace("$(((", "$(( (")


def _variables_braced(script: bytes, root: Node) -> bytes:
    """In `$a/b/$c/d`, the grammar parts the second `$` from its name. It reads `${c}` well."""

    def braced(variable: re.Match[bytes]) -> bytes:
        sign = root.descendant_for_byte_range(variable.start(), variable.start() + 1)
        is_parted = sign and sign.type == "$" and sign.parent and sign.parent.type != "simple_expansion"
        return b"${%s}" % variable[1] if is_parted else variable[0]

    return re.sub(rb"\$([A-Za-z_]\w*|[\d@*#])", braced, script)


def _faults(node: Node) -> Iterator[Node]:
    # The brackets of `${X:-['a','b']}` are errors to the grammar. They are read as plain text.
    if node.is_missing or (node.is_error and source(node).strip("[],")):
        yield node
    elif node.has_error:
        for child in node.children:
            yield from _faults(child)
