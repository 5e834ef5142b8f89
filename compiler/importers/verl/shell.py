"""Follows a shell script's variables, conditions and functions up to the command that starts verl. It runs nothing."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.shell_tests import Truth, both, either, holds, negated
from distrl.compiler.importers.verl.shell_tokens import Token, tokenize
from distrl.compiler.importers.verl.shell_words import Words, cause_of_doubt, known_part, unknown

LARGEST_SCRIPT = 256 * 1024
_LONGEST_VALUE = 50_000
_MOST_COMMANDS = 20_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PROGRAM = re.compile(r"(?:verl|recipe)\.[\w.]+|(?:.*/)?main_\w+\.py")
_PYTHON = re.compile(r"(?:.*/)?(?:python[\d.]*|torchrun)")
_SEPARATORS = ("\n", ";", "&")
_OPERATORS = (*_SEPARATORS, "&&", "||", "|", "|&", ";;", "(", ")", "")
_DECLARATIONS = ("export", "local", "declare", "readonly")


@dataclass(frozen=True)
class Launch:
    program: str
    arguments: list[str]
    folder: str  # in which it starts
    line: int
    notes: list[str]
    variables: dict[str, list[str]] = field(default_factory=dict, repr=False)  # as they are then


def read_script(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_SCRIPT:
            raise RecipeError(f"it is larger than {LARGEST_SCRIPT // 1024} KiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RecipeError(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RecipeError("it is not UTF-8 text") from None


def find_launch(text: str, path: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    variables = {name: [value] for name, value in environment.items()}
    if nodes := re.search(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)(\d+)", text, re.MULTILINE):
        variables = {name: [nodes[1]] for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")} | variables
    script = [os.path.abspath(path)]
    # A spec expands `~` itself, on whichever machine it runs.
    variables |= {"HOME": ["~"], "PWD": [os.getcwd()], "0": script, "BASH_SOURCE": script, "@": list(arguments)}
    shell = _Shell(variables)
    try:
        shell.follow(tokenize(text), live=True)
    except RecursionError:
        raise RecipeError("it nests too deeply") from None
    if not shell.launches:
        raise RecipeError("it has no command such as `python3 -m verl.trainer.main_ppo ...`")
    if len(shell.launches) > 1:
        lines = " and ".join(str(launch.line) for launch in shell.launches)
        raise RecipeError(f"it starts verl more than once, on lines {lines}: import a copy that has one of them")
    return shell.launches[0]


class _Shell:
    """`live` says whether the shell would run what is being read. What may or may not be assigned becomes unknown."""

    def __init__(self, variables: dict[str, list[str]]) -> None:
        self.launches: list[Launch] = []
        self._words = Words(variables, self._output_of)
        self._functions: dict[str, list[Token]] = {}
        self._tokens: list[Token] = []  # in reverse, so that the next is the last
        self._output: list[str] = []
        self._notes: list[str] = []
        self._line = self._commands = 0

    def follow(self, tokens: list[Token], live: Truth) -> Truth:
        outer, self._tokens = self._tokens, tokens[::-1]
        try:
            return self._block(("",), live)
        finally:
            self._tokens = outer

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead].text if ahead < len(self._tokens) else ""

    def _take(self) -> str:
        if not self._tokens:
            return ""
        text, self._line = self._tokens.pop()
        return text

    def _until(self, end: str) -> list[str]:
        words = []
        while (word := self._take()) != end:
            if not word:
                raise RecipeError(f"line {self._line}: `{end}` is missing")
            words += [word] * (word != "\n")
        return words

    def _skip_separators(self) -> None:
        while self._peek() in _SEPARATORS:
            self._take()

    def _block(self, ends: tuple[str, ...], live: Truth) -> Truth:
        """Commands, up to one of `ends`, which is left to read."""
        status: Truth = True
        self._skip_separators()
        while self._peek() not in ends:
            if not self._tokens:
                raise RecipeError(f"line {self._line}: `{ends[0]}` is missing")
            status = self._command(live)
            while (join := self._peek()) in ("&&", "||", "|", "|&"):
                self._take()
                self._skip_separators()
                following = self._command(both(live, {"&&": status, "||": negated(status)}.get(join, True)))
                status = (
                    both(status, following) if join == "&&" else either(status, following) if join == "||" else None
                )
            self._skip_separators()
        return status

    def _enclosed(self, end: str, live: Truth) -> Truth:
        status = self._block((end,), live)
        self._take()
        return status

    def _command(self, live: Truth) -> Truth:
        self._commands += 1
        if self._commands > _MOST_COMMANDS:
            raise RecipeError(f"it runs more than {_MOST_COMMANDS:,} commands")
        first = self._peek()
        if first == "function" or ((self._peek(1), self._peek(2)) == ("(", ")") and "=" not in first):
            return self._define()
        if first not in ("if", "case", "for", "while", "until", "{", "(", "!", "[[", *_OPERATORS):
            return self._simple(live)
        match self._take():
            case "if":
                self._branches(live)
            case "case":
                self._cases(live)
            case "for" | "while" | "until":
                self._loop(first, live)
            case "{":
                return self._enclosed("}", live)
            case "(":
                outer = dict(self._words.variables)
                self._enclosed(")", live)
                self._words.variables = outer
            case "!":
                return negated(self._command(live))
            case "[[":
                return holds([self._words.text(word) for word in self._until("]]")], self._folder)
            case _:
                raise RecipeError(f"line {self._line}: a command is expected before `{first.strip() or 'the end'}`")
        return None

    def _define(self) -> Truth:
        name = next((word for word in self._until("{") if word != "function"), "")
        before = list(self._tokens)
        self._enclosed("}", live=False)
        self._functions[name] = before[len(self._tokens) + 1 :][::-1]
        return True

    def _branches(self, live: Truth) -> None:
        keyword = "if"
        while keyword != "fi":
            condition = True if keyword == "else" else self._enclosed("then", live)
            self._block(("fi", "elif", "else"), both(live, condition))
            live, keyword = both(live, negated(condition)), self._take()

    def _cases(self, live: Truth) -> None:
        subject = self._words.text("".join(self._until("in")))
        self._skip_separators()
        while self._peek() != "esac":
            condition: Truth = False
            for pattern in (word for word in self._until(")") if word not in "(|"):
                condition = either(condition, holds([subject, "==", self._words.text(pattern)], self._folder))
            self._block(("esac", ";;"), both(live, condition))
            live = both(live, negated(condition))
            if self._peek() == ";;":
                self._take()
            self._skip_separators()
        self._take()

    def _loop(self, keyword: str, live: Truth) -> None:
        maybe = both(live, None)
        if keyword == "for":
            self._assign(self._peek(), [], maybe)
            self._until("do")
        elif self._enclosed("do", maybe) is (keyword == "until"):
            maybe = False
        self._enclosed("done", maybe)

    def _simple(self, live: Truth) -> Truth:
        line = self._tokens[-1].line
        words: list[str] = []
        assignments = []
        while self._peek() not in _OPERATORS:
            word = self._take()
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment and (not words or words[0] in _DECLARATIONS):
                items = self._until(")")[1:] if self._peek() == "(" else None
                assignments.append((assignment, items))
            else:
                words.append(word)
        if live is False:
            return None
        if not words or words[0] in _DECLARATIONS:  # otherwise they are that command's environment alone
            for assignment, items in assignments:
                self._evaluate(*assignment.groups(), items=items, live=live)
            return True
        if words[0].startswith("(("):
            return holds([self._words.arithmetic(words[0][2:-2]), "!=", "0"], self._folder)
        return self._call([field for word in words for field in self._words.fields(word)], line, live)

    def _evaluate(self, *parts: str, items: list[str] | None, live: Truth) -> None:
        name, appends, value = parts
        before = self._words.variables.get(name, []) if appends else []
        if items is None:
            self._assign(name, ["".join(before[:1]) + self._words.text(value), *before[1:]], live)
        else:
            self._assign(name, before + [field for item in items for field in self._words.fields(item)], live)

    def _assign(self, name: str, values: list[str], live: Truth) -> None:
        if sum(map(len, values)) + len(values) > _LONGEST_VALUE:
            raise RecipeError(f"line {self._line}: ${name} grows past {_LONGEST_VALUE:,} characters")
        if live is None and values != self._words.variables.get(name):
            values = [unknown(f"${name}, set by a loop or condition near line {self._line}")]
        if live is not False:
            self._words.variables[name] = values

    def _call(self, command: list[str], line: int, live: Truth) -> Truth:
        match command:
            case [name, *arguments] if name in self._functions:
                outer, self._words.variables["@"] = self._words.variables["@"], arguments
                status = self.follow(self._functions[name], live)
                self._words.variables["@"] = outer
                return status
            case ["[", *words, "]"] | ["test", *words]:
                return holds(words, self._folder)
            case ["true" | ":" | "false" as name, *_]:
                return name != "false"
            case ["cd", *_, folder]:
                self._assign("PWD", [os.path.normpath(self._path(folder))], live)
            case ["unset", *names]:
                for name in set(names) - {"PWD", "@"}:
                    self._assign(name, [], live)
            case ["shift", *count] if "".join(count or "1").isdecimal():
                self._assign("@", self._words.variables["@"][int("".join(count or "1")) :], live)
            case ["source" | ".", file, *_]:
                self._source(file, live)
            case ["echo", *words]:
                self._output.append(" ".join(words))
            case ["pwd"]:
                self._output.append(self._folder)
            case ["dirname" | "basename" as name, path] | ["dirname" | "basename" as name, "--", path]:
                self._output.append(getattr(os.path, name)(path.rstrip("/")) or ".")
            case _:
                self._output.append(unknown(f"the output of {' '.join(command[:1])}"))
                self._note_launch(command, line)
                return None
        return True

    def _note_launch(self, command: list[str], line: int) -> None:
        for index, word in enumerate(command[1:], 1):
            if _PROGRAM.fullmatch(word) and (command[index - 1] == "-m" or _PYTHON.fullmatch(command[index - 1])):
                variables = dict(self._words.variables)
                self.launches.append(Launch(word, command[index + 1 :], self._folder, line, self._notes, variables))
                return

    def _source(self, file: str, live: Truth) -> None:
        try:
            self.follow(tokenize(read_script(Path(self._path(file)).expanduser())), live)
        except RecipeError as error:
            self._notes.append(f"The script sources {known_part(file)}, which was left out: {error}.")

    def _output_of(self, commands: str) -> str:
        outer, variables = self._output, self._words.variables
        self._output, self._words.variables = [], dict(variables)
        self.follow([Token(token.text, self._line) for token in tokenize(commands)], live=True)
        output, self._output, self._words.variables = self._output, outer, variables
        return next(filter(cause_of_doubt, output), "\n".join(output))

    @property
    def _folder(self) -> str:
        return self._words.variables["PWD"][0]

    def _path(self, path: str) -> str:
        return path if path.startswith("~") else os.path.join(self._folder, path)
