"""The commands that lead to verl's launch. Any other has an unknown result."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.files import read_text
from distrl.compiler.importers.verl.marks import UNKNOWN, UNSET, cause_of_doubt, known_part, unknown
from distrl.compiler.importers.verl.shell.conditions import Truth, holds
from distrl.compiler.importers.verl.shell.expansion import BLANKS
from distrl.compiler.importers.verl.shell.launchers import launcher_variables, passes_environment, slurm_variables
from distrl.compiler.importers.verl.shell.statements import EXPORTS_ALL, Interpreter
from distrl.compiler.importers.verl.shell.syntax import parse, parts

_PROGRAM = re.compile(r"(?:verl|recipe)\.[\w.]+|(?:\w+\.)*main_\w+|(?:.*/)?(?:main_\w+|\w+_main)\.py")
_PYTHON = re.compile(r"(?:.*/)?(?:python[\d.]*|torchrun)")
_SHELL = re.compile(r"(?:.*/)?(?:ba)?sh")
_OVERRIDE = re.compile(r"\+*\w+(?:\.\w+)+=.*", re.DOTALL)
_NPU_PROBE = re.compile(r"(?:\S*python[\d.]* -c import torch_npu|(?:command -v |which )?npu-smi)\b.*", re.DOTALL)
# These set up paths for Python or a toolkit, and none of a recipe's variables.
_SETUP_FILE = re.compile(r"(?:^|/)activate$|/(?:conda|mamba|modules|lmod)\.sh$|/Ascend/.*/set_env\.sh$")
_SETUP_OUTPUT = re.compile(r"the output of (?:.*/)?(?:conda|mamba|micromamba|pyenv)")
_READERS = ("cat", "grep", "head", "ls", "chmod", "echo")


@dataclass(frozen=True)
class Launch:
    program: str
    arguments: list[str]
    line: int
    notes: list[str]
    variables: dict[str, list[str]] = field(repr=False)  # as they are then


def find_launch(text: str, path: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    variables = slurm_variables(text) | {name: [value] for name, value in environment.items()}
    script = [os.path.abspath(path)]
    # A spec expands `~` itself, on whichever machine it runs.
    variables |= {"HOME": ["~"], "PWD": [os.getcwd()], "0": script, "BASH_SOURCE": script, "@": list(arguments)}
    shell = _Shell(variables | {"RANDOM": [unknown("$RANDOM")]})
    try:
        shell.block(parts(parse(text)))
    except RecursionError:
        raise RecipeError("it nests too deeply") from None
    if not shell.launches:
        raise RecipeError(shell.stop or "it has no command such as `python3 -m verl.trainer.main_ppo ...`")
    if len(shell.launches) > 1:
        lines = list(dict.fromkeys(str(launch.line) for launch in shell.launches))
        where = f"line{'s' * (len(lines) > 1)} {' and '.join(lines)}"
        raise RecipeError(f"it starts verl more than once, on {where}: import a copy that starts it once")
    return shell.launches[0]


class _Shell(Interpreter):
    def __init__(self, variables: dict[str, list[str]]) -> None:
        super().__init__(variables)
        self.launches: list[Launch] = []
        self._said: tuple[int, str] = (0, "")  # the last `echo`, and its line
        self._returned: Truth = None

    def call(self, command: list[str], environment: dict[str, list[str]]) -> Truth:
        while command and (UNSET.fullmatch(command[0]) or command[0] in ("exec", "time", "nohup", "env", "builtin")):
            command = command[1:]
            while command and (assignment := re.fullmatch(r"(\w+)=(.*)", command[0], re.DOTALL)):
                environment, command = environment | {assignment[1]: [assignment[2]]}, command[1:]
        if _NPU_PROBE.fullmatch(" ".join(command)):
            return False  # distrl runs on no NPU, so a script takes its branch for GPUs
        match command:
            case [name, *arguments] if name in self.functions:
                return self._function(name, arguments, environment)
            case ["[", *words, "]"] | ["test", *words]:
                return self.test(words)
            case [] | ["true" | ":" | "false", *_]:
                return command[:1] != ["false"]
            case ["cd" | "pushd", *_, folder]:
                self.assign("PWD", [self.path(folder)])
            case ["popd", *_]:
                self.assign("PWD", [unknown("popd")])
            case ["unset" | "read" | "let", *names] | ["printf", "-v", *names] if UNKNOWN.match("".join(names[:1])):
                self.doubt(f"`{command[0]}`")
            case ["unset", *names]:
                for name in set(names) - {"PWD", "@"}:
                    self.assign(name, [])
            case ["shift", *count] if re.fullmatch(r"\d{1,9}", "".join(count or "1")):
                self.assign("@", self.words.variables["@"][int("".join(count or "1")) :])
            case ["shift", *_]:
                self.assign("@", [unknown(f"`shift` on line {self.line}")])
            case ["set", *arguments]:
                self._set(arguments)
            case ["read" | "mapfile" | "readarray" | "getopts" | "let", *names] | ["printf", "-v", *names]:
                for name in re.findall(r"(?<![-\w])[A-Za-z_]\w*", " ".join(names)) + ["OPTARG"] * (
                    "getopts" in command
                ):
                    self.assign(name, [unknown(f"`{command[0]}` on line {self.line}")])
                return None
            case ["break", *_]:
                self.jump("break")
            case ["continue", *_]:
                self.jump("continue")
            case ["return", *code]:
                self._returned = holds([*code, "=", "0"], "") if code and self.live else None
                self.jump("return")
            case ["exit", *_]:
                self._exit()
            case ["source" | ".", file, *arguments]:
                if not _SETUP_FILE.search(file) and not self._source(file, arguments):
                    self.doubt(f"`source {known_part(file)}`")
            case ["eval", *words]:
                status = self._evaluate(" ".join(words))
                if (cause := cause_of_doubt(" ".join(words))) and not _SETUP_OUTPUT.fullmatch(cause):
                    self.doubt("`eval`")
                return status
            case _:
                return self._program(command, environment)
        return True

    def note(self, text: str) -> None:
        if not self.launches:  # what comes later cannot change the launch
            super().note(text)

    def _set(self, arguments: list[str]) -> None:
        while arguments and re.fullmatch(r"[-+][A-Za-z]+", option := arguments[0]):
            size = 1 + option.endswith("o")
            if "a" in option or "allexport" in arguments[:size]:
                (self.exported.add if option[0] == "-" else self.exported.discard)(EXPORTS_ALL)
            arguments = arguments[size:]
        if arguments:
            self.assign("@", arguments[arguments[0] == "--" :])

    def _program(self, command: list[str], environment: dict[str, list[str]]) -> Truth:
        match [word for word in command if word != "--"]:
            case ["echo", *words] if not any(re.fullmatch("-[neE]+", word) for word in words[:1]):
                self._said = self.line, " ".join(words)
                self._print(" ".join(words))
            case ["pwd"]:
                self._print(self.folder)
            case ["dirname" | "basename" as name, path]:
                self._print(path if UNKNOWN.search(path) else getattr(os.path, name)(path.rstrip("/")) or ".")
            case ["realpath", path] | ["readlink", "-f", path]:
                self._print(self.path(path))
            case _:
                self._print(unknown(f"the output of {command[0]}"))
                self._start(command, environment)
                if command[0] not in _READERS and not any(map(_SHELL.fullmatch, command)):
                    self.written.update(map(self.path, command[1:]))
                return None
        return True

    def _print(self, text: str) -> None:
        self.output.append(f"{text}\n" if self.live else unknown(f"a condition near line {self.line}"))

    def _start(self, command: list[str], environment: dict[str, list[str]]) -> None:
        """Launchers such as `srun`, `uv run` and `ray job submit` may stand before the program."""
        if _OVERRIDE.fullmatch(command[0]) and self.launches:
            super().note(
                f"The launch ends before line {self.line}, so the overrides there do not reach verl, or the spec."
            )
        for index, word in enumerate(command):
            before, rest = command[:index], command[index + 1 :]
            if _PROGRAM.fullmatch(word) and (before[-1:] == ["-m"] or any(map(_PYTHON.fullmatch, before))):
                variables = self.words.variables | environment
                self.launches.append(Launch(word, rest, self.line, self.notes, variables))
                return
            if _SHELL.fullmatch(word) or (not index and word.endswith(".sh")):
                self._child(rest if _SHELL.fullmatch(word) else command, before, environment)
                return

    def _child(self, command: list[str], launcher: list[str], environment: dict[str, list[str]]) -> None:
        options = ""
        while command and command[0].startswith("-"):
            options, command = options + command[0], command[1:]
        if not command or self.launches:
            return
        with self.subshell(keeps_output=False):
            variables = {name: values for name, values in self.words.variables.items() if name in self.exported}
            self.words.variables = variables | environment
            if not passes_environment(launcher):
                self.doubt(f"`{known_part(launcher[0])}`")
            named = launcher_variables(launcher)
            self.exported = (self.exported | environment.keys() | named.keys()) - {EXPORTS_ALL}
            self.words.variables |= named | {"@": command[1 + ("c" in options) :], "IFS": [BLANKS]}
            if "c" in options:
                self._evaluate(command[0])
            else:
                self.words.variables["0"] = [self.path(command[0])]
                self._source(command[0], [])

    def _function(self, name: str, arguments: list[str], environment: dict[str, list[str]]) -> Truth:
        variables = self.words.variables
        self.locals.append({each: variables.get(each) for each in ("@", *environment)})
        variables |= environment | {"@": arguments}
        status = self.block([self.functions[name]])
        for each, values in self.locals.pop().items():
            variables.pop(each, None)
            variables |= {} if values is None else {each: values}
        returned = self.jumps.pop("return", False)
        return status if returned is False else returned and self._returned

    def _exit(self) -> None:
        """A check of files may fail here and pass where the script runs, so it does not end the import."""
        guard = next(filter(None, reversed(self.guards)), "")
        said = f': "{known_part(self._said[1])}"' if 0 <= self.line - self._said[0] <= 2 and self._said[1] else ""
        if self.launches or (self.live and guard != "file"):
            self.stop = f"it exits on line {self.line}, before it starts verl{said}"
            self.jump("exit")
        elif self.live:
            self.note(f"Here the script would exit on line {self.line}{said}. The import goes on past that.")

    def _source(self, file: str, arguments: list[str]) -> bool:
        """Whether the file could be read."""
        path = os.path.expanduser(self.path(file))
        own = {"BASH_SOURCE": [path]} | ({"@": arguments} if arguments else {})
        outer = {name: self.words.variables.get(name, []) for name in own}
        try:
            if cause := cause_of_doubt(path):
                raise RecipeError(f"its path depends on {cause}")
            if self.path(file) in self.written:
                raise RecipeError("the script may write it first")
            statements = parts(parse(read_text(Path(known_part(path)))))
        except RecipeError as error:
            self.note(f"The script reads {known_part(file)}, which was left out: {error}.")
            return False
        self.words.variables |= own
        self.block(statements, guard="source")
        self.words.variables |= outer
        self.jumps.pop("return", None)
        return True

    def _evaluate(self, text: str) -> Truth:
        try:
            statements = parts(parse(text))
        except RecipeError:
            self.doubt("text that cannot be read as bash")
            return None
        return self.block(statements)
