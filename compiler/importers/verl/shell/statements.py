"""Follows a script's assignments, conditions and loops. What may or may not be assigned becomes unknown."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from tree_sitter import Node

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.marks import UNKNOWN, UNSET, cause_of_doubt, known_part, unknown
from distrl.compiler.importers.verl.shell.conditions import FILES, Truth, both, either, holds, negated
from distrl.compiler.importers.verl.shell.expansion import BLANKS, Expander
from distrl.compiler.importers.verl.shell.syntax import has_broken_continuation, line_of, parts, source, words

Jump = Literal["continue", "break", "return", "exit"]

_LONGEST_VALUE = 50_000
_MOST_STATEMENTS = 20_000
_MOST_ROUNDS = 200
_SHELLS_OWN = ("@", "0", "BASH_SOURCE", "HOME", "IFS", "PWD")

EXPORTS_ALL = "-a"  # among the exported names, while `set -a` holds


class Interpreter(ABC):
    def __init__(self, variables: dict[str, list[str]]) -> None:
        self.words = Expander(self._output_of, self.assign)
        self.words.variables = variables | {"IFS": [BLANKS]}
        self.exported = set(variables)
        self.functions: dict[str, Node] = {}
        self.locals: list[dict[str, list[str] | None]] = []  # for each call, the values that `local` hides
        self.jumps: dict[Jump, Truth] = {}
        self.output: list[str] = []
        self.guards: list[str] = []  # the kinds of statement around this one
        self.line = 0
        self.notes: list[str] = []
        self.stop = ""  # why the script does not reach a launch
        self.written: set[str] = set()  # files that the script may have changed by now
        self._given = variables
        self._file_tests = 0
        self._reached: Truth = True
        self._statements = 0
        self._trailing: dict[int, list[Node]] = {}

    @abstractmethod
    def call(self, command: list[str], environment: dict[str, list[str]]) -> Truth: ...

    @property
    def live(self) -> Truth:
        """Whether the shell would run what is being read."""
        live = self._reached
        for jumped in self.jumps.values():
            live = both(live, negated(jumped))
        return live

    @property
    def folder(self) -> str:
        return "".join(self.words.variables["PWD"])

    def path(self, path: str) -> str:
        return os.path.normpath(path if path.startswith("~") else os.path.join(self.folder, path))

    def assign(self, name: str, values: list[str]) -> None:
        if sum(map(len, values)) + len(values) > _LONGEST_VALUE:
            raise RecipeError(f"line {self.line}: ${name} grows past {_LONGEST_VALUE:,} characters")
        if self.live is None and values != self.words.variables.get(name):
            values = [unknown(f"${name}, set by a loop or condition near line {self.line}")]
        self.words.variables[name] = values
        if EXPORTS_ALL in self.exported:
            self.exported.add(name)

    def doubt(self, what: str) -> None:
        """Something that is not followed may set any variable. Those given to the import keep their values."""
        cause, variables = f"{what} on line {self.line}", self.words.variables
        self.note(f"Variables are unknown after {cause}, except those that your environment gives.")
        for name in [
            name for name in variables if name not in _SHELLS_OWN and variables[name] != self._given.get(name)
        ]:
            del variables[name]
        variables["ANY_*"] = [unknown(cause)]
        self.exported.add("ANY_*")

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def test(self, words: list[str], patterns: bool = False) -> Truth:
        truth = holds(words, self.folder, patterns)
        for test, path in zip(words, map(known_part, words[1:]), strict=False):
            if test in FILES and truth is not None:
                self._file_tests += 1
                found = "holds" if holds([test, path], self.folder) else "fails"
                self.note(f"Line {self.line} tests `{test} {path}`, which {found} here and may not where it runs.")
        return truth

    def jump(self, kind: Jump) -> None:
        self.jumps[kind] = either(self.jumps.get(kind, False), self.live)

    @contextmanager
    def subshell(self, keeps_output: bool = True) -> Iterator[list[str]]:
        """Gives what the commands print."""
        outer = self.words.variables, self.exported, self.jumps, self._reached, self.output
        self._reached = self.live
        self.words.variables, self.exported, self.jumps, self.output = dict(outer[0]), set(outer[1]), {}, []
        self.guards.append("subshell")
        try:
            yield self.output
        finally:
            outer[-1].extend(self.output * keeps_output)
            self.words.variables, self.exported, self.jumps, self._reached, self.output = outer
            self.guards.pop()

    def block(self, nodes: list[Node], condition: Truth = True, guard: str = "") -> Truth:
        """Follows statements that run if `condition` holds, and gives the last one's success."""
        outer, self._reached = self._reached, both(self._reached, condition)
        self.guards.append(guard)
        status: Truth = True
        try:
            for node in nodes:
                if self.live is not False and node.is_named and node.type != "comment":
                    status = self._statement(node)
        finally:
            self._reached = outer
            self.guards.pop()
        return status

    def _statement(self, node: Node) -> Truth:
        self.line, self._statements = line_of(node), self._statements + 1
        if self._statements > _MOST_STATEMENTS:
            raise RecipeError(f"it runs more than {_MOST_STATEMENTS:,} commands")
        inner = parts(node)
        match node.type:
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._assignment(node)
            case "declaration_command":
                self._declaration(node)
            case "unset_command":
                return self.call(["unset", *self._fields(inner, node)], {})
            case "function_definition":
                self.functions[source(inner[0])] = inner[1]
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                return holds([self.words.arithmetic(inner, source(node)), "!=", "0"], self.folder)
            case "test_command":
                return self._test(node)
            case "negated_command":
                return negated(self.block(inner))
            case "list":
                tests, conjoined = self._file_tests, any(child.type == "&&" for child in node.children)
                first = self.block(inner[:1])
                guard = "file" if self._file_tests > tests else "if"
                second = self.block(inner[1:], first if conjoined else negated(first), guard)
                return both(first, second) if conjoined else either(first, second)
            case "pipeline" | "subshell":
                stages = [inner] if node.type == "subshell" else [[each] for each in inner]
                for stage in stages:
                    with self.subshell(keeps_output=stage is stages[-1]):
                        status = self.block(stage)
                return status
            case "redirected_statement":
                return self._redirected(node)
            case "if_statement":
                self._branches(node)
                return None
            case "case_statement":
                self._cases(node)
                return None
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
                return None
            case "compound_statement" | "variable_assignments" | "do_group":
                return self.block(inner)
            case _:
                return None
        return True

    def _fields(self, nodes: list[Node], parent: Node) -> list[str]:
        return [field for word in words(nodes, parent) for field in self.words.fields(word)]

    def _command(self, node: Node) -> Truth:
        line, inner = self.line, [each for each in parts(node) if not each.type.endswith("_redirect")]
        environment: dict[str, list[str]] = {}
        command: list[str] = []
        for first, *rest in words(inner, node):
            if first.type == "variable_assignment":
                environment[source(first.children[0])] = [self.words.text(first.children[2:] + rest)]
            else:
                command += self.words.fields([first, *rest])
        for name in environment if not command else ():
            self.assign(name, environment[name])
        command += [field for each in self._trailing.pop(node.end_byte, []) for field in self.words.fields([each])]
        self.line = line
        return self.call(command + [" "] * has_broken_continuation(node), environment)

    def _redirected(self, node: Node) -> Truth:
        body = node.children_by_field_name("body")
        files = [each for each in node.children if each.type == "file_redirect"]
        # The grammar takes the arguments behind a redirection for further files.
        if trailing := [word for each in files for word in each.children_by_field_name("destination")[1:]]:
            self._trailing[body[0].end_byte if body else 0] = trailing
        documents = [each for each in node.children if each.type == "heredoc_redirect"]
        if any(re.search(r"\bverl\.\w", source(each)) for each in documents):
            self.stop = f"line {self.line} has the launch in a here-document, which is not read: import that text alone"
        printed, status = len(self.output), self.block(body)
        behind = [each for document in documents for each in parts(document)]  # the rest of the line after `<<END`
        self.block([stage for each in behind if each.type == "pipeline" for stage in parts(each)])
        for each in files + [each for each in behind if each.type == "file_redirect"]:
            if re.match(r"[\d&]?>", source(each)):
                self.written.add(self.path(self.words.text(each.children_by_field_name("destination")[:1])))
        if any(source(each).startswith((">", "1>", "&>")) for each in files) and "subshell" in self.guards:
            del self.output[printed:]
        return status

    def _assignment(self, node: Node) -> None:
        target, value = node.children[0], node.children_by_field_name("value")
        name, appends = source(target).partition("[")[0], node.children[1].type == "+="
        before = self.words.get(name)
        if value and value[0].type == "array":
            items = words(parts(value[0]), value[0])
            if name not in self.words.associative:
                self.assign(name, before * appends + [field for item in items for field in self.words.fields(item)])
            for item in items * (name in self.words.associative):
                key, _, text = self.words.text(item).partition("]=")
                self.assign(f"{name}{key}]", [text])
            return
        text, index = self.words.text(value), self.words.text(target.children_by_field_name("index")) or "0"
        if name in self.words.associative:
            self.assign(f"{name}[{index}]", [text])
        elif (at := self.words.position(index)) is None or not 0 <= at <= len(before):
            self.assign(name, [unknown(source(target))])
        else:
            self.assign(name, [*before[:at], "".join(before[at:][:1]) * appends + text, *before[at + 1 :]])

    def _declaration(self, node: Node) -> None:
        keyword = node.children[0].type
        options = "".join(source(each) for each in parts(node) if source(each).startswith("-"))
        for written, assignment in self._declared(node):
            name, assigns, text = written.partition("=")
            is_hidden = (mark := UNKNOWN.search(written)) and mark.start() < len(name)
            if is_hidden or ("n" in options and keyword != "export" and name.isidentifier()):
                self.doubt(f"`{keyword}`")
            if not (name := name.removesuffix("+").partition("[")[0]).isidentifier():
                continue
            if keyword in ("local", "declare", "typeset") and self.locals and "g" not in options:
                self.locals[-1].setdefault(name, self.words.variables.get(name))
                if not assigns:
                    self.assign(name, [])
            self.words.associative |= {name} if "A" in options else set()
            self.exported |= {name} if keyword == "export" or "x" in options else set()
            if set(options) & set("inlu"):  # these change a value as it is assigned
                self.assign(name, [unknown(f"`{keyword} {options} {name}`")])
            elif assignment:
                self._assignment(assignment)
            elif assigns:
                self.assign(name, [text])

    def _declared(self, node: Node) -> Iterator[tuple[str, Node | None]]:
        for word in words(parts(node), node):
            if word[0].type == "variable_assignment":
                yield source(word[0]), word[0]
            else:
                yield from ((field, None) for field in self.words.fields(word))

    def _test(self, node: Node) -> Truth:
        """The grammar has other precedences than bash, so only its leaves are taken."""

        def leaves(node: Node) -> list[Node]:
            nested = node.type in ("binary_expression", "unary_expression", "parenthesized_expression")
            return [leaf for child in node.children for leaf in leaves(child)] if nested else [node]

        found = [leaf for child in node.children[1:-1] for leaf in leaves(child) if leaf.type != "comment"]
        if node.children[0].type == "[":
            return self.test(self._fields(found, node))
        texts: list[str] = []
        for leaf in found:
            is_pattern = texts[-1:] in (["=="], ["="], ["!="])
            texts.append(self.words.pattern([leaf]) if is_pattern else self.words.text([leaf]))
        if len(texts) == 2 and texts[0] == "-v":
            values = self.words.get(texts[1])
            return None if any(map(UNKNOWN.fullmatch, values)) else bool(values)
        return self.test(texts, patterns=True)

    def _branches(self, node: Node) -> None:
        remaining: Truth = True
        guard = "if"
        for branch in (node, *(each for each in node.children if each.type in ("elif_clause", "else_clause"))):
            own = [each for each in branch.children if each.type not in ("elif_clause", "else_clause")]
            then = next((index for index, each in enumerate(own) if each.type == "then"), 0)
            tests, condition = self._file_tests, self.block(own[:then], remaining)
            guard = "file" if self._file_tests > tests else guard
            self.block(own[then:], both(remaining, condition), guard)
            remaining = both(remaining, negated(condition))

    def _cases(self, node: Node) -> None:
        subject = self.words.text(node.children_by_field_name("value"))
        remaining: Truth = True
        fallen: Truth = False
        for item in (each for each in node.children if each.type == "case_item"):
            values, matches = item.children_by_field_name("value"), fallen
            for pattern in map(self.words.pattern, words(values, item)):
                fits = pattern == "*" or holds([f"_{subject}", "==", f"_{pattern}"], self.folder, patterns=True)
                matches = either(matches, both(remaining, fits))
            self.block([each for each in item.children if each not in values], matches, "case")
            ending = item.children[-1].type
            fallen = matches if ending == ";&" else False
            remaining = remaining if ending == ";;&" else both(remaining, negated(matches))

    def _loop(self, node: Node) -> None:
        for condition in self._rounds(node):
            self.block(node.children_by_field_name("body"), condition, "if")
            self.jumps.pop("continue", None)
            if not condition or self.live is False:
                break
        self.jumps.pop("break", None)

    def _rounds(self, node: Node) -> Iterator[Truth]:
        """Whether each round runs. One that may run stands for all the rest."""

        def field(name: str) -> list[Node]:
            return [each for each in node.children_by_field_name(name) if each.is_named]

        if node.type == "for_statement":
            listed = any(child.type == "in" for child in node.children)
            for value in self._fields(field("value"), node) if listed else self.words.variables["@"]:
                if not UNSET.fullmatch(value):
                    self.assign(source(field("variable")[0]), [value])
                    yield None if UNKNOWN.fullmatch(value) else True
            return
        self.words.arithmetic(field("initializer"), "")
        for _ in range(_MOST_ROUNDS):
            if node.type == "while_statement":
                status = self.block(field("condition"))
                yield negated(status) if node.children[0].type == "until" else status
            else:
                yield holds([self.words.arithmetic(field("condition"), ""), "!=", "0"], self.folder)
                self.words.arithmetic(field("update"), "")
            if self.live is None:
                break
        yield None

    def _output_of(self, node: Node) -> str:
        line = self.line
        with self.subshell(keeps_output=False) as output:
            self._reached = True
            self.block(parts(node))
        self.line = line
        if any(each.type == "file_redirect" for each in node.children):
            return unknown(source(node))
        return next(filter(cause_of_doubt, output), "".join(output)).rstrip("\n")
