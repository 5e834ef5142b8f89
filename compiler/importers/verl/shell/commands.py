"""The commands that lead to verl's launch. Any other has an unknown result."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.files import read_text
from distrl.compiler.importers.verl.marks import UNKNOWN, UNSET, known_part, unknown
from distrl.compiler.importers.verl.shell.conditions import Truth, holds
from distrl.compiler.importers.verl.shell.statements import Interpreter
from distrl.compiler.importers.verl.shell.syntax import parse, parts

_PROGRAM = re.compile(r"(?:verl|recipe)\.[\w.]+|(?:\w+\.)*main_\w+|(?:.*/)?(?:main_\w+|\w+_main)\.py")
_PYTHON = re.compile(r"(?:.*/)?(?:python[\d.]*|torchrun)")
_SHELL = re.compile(r"(?:.*/)?(?:ba)?sh")
_OVERRIDE = re.compile(r"\+*\w+(?:\.\w+)+=.*", re.DOTALL)
_NPU_PROBE = re.compile(r"(?:\S*python[\d.]* -c import torch_npu|(?:command -v |which )?npu-smi)\b.*", re.DOTALL)


@dataclass(frozen=True)
class Launch:
    program: str
    arguments: list[str]
    line: int
    notes: list[str]
    variables: dict[str, list[str]] = field(repr=False)  # as they are then


def find_launch(text: str, path: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    variables = {name: [value] for name, value in environment.items()}
    if nodes := re.search(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)(\d+)", text, re.MULTILINE):
        variables = {name: [nodes[1]] for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")} | variables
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
        self.stop = ""  # why the script ends early
        self._notes: list[str] = []
        self._said: tuple[int, str] = (0, "")  # the last `echo`, and its line
        self._returned: Truth = None

    def call(self, command: list[str], environment: dict[str, list[str]]) -> Truth:
        while command and (UNSET.fullmatch(command[0]) or command[0] in ("exec", "time", "nohup", "env")):
            command = command[1:]
            while command and (assignment := re.fullmatch(r"(\w+)=(.*)", command[0], re.DOTALL)):
                environment, command = environment | {assignment[1]: [assignment[2]]}, command[1:]
        if _NPU_PROBE.fullmatch(" ".join(command)):
            return False  # distrl runs on no NPU, so a script takes its branch for GPUs
        match command:
            case [name, *arguments] if name in self.functions:
                return self._function(name, arguments, environment)
            case ["[", *words, "]"] | ["test", *words]:
                return holds(words, self.folder)
            case [] | ["true" | ":" | "false", *_]:
                return command[:1] != ["false"]
            case ["cd" | "pushd", *_, folder]:
                self.assign("PWD", [self.path(folder)])
            case ["popd", *_]:
                self.assign("PWD", [unknown("popd")])
            case ["unset", *names]:
                for name in set(names) - {"PWD", "@"}:
                    self.assign(name, [])
            case ["shift", *count] if re.fullmatch(r"\d{1,9}", "".join(count or "1")):
                self.assign("@", self.words.variables["@"][int("".join(count or "1")) :])
            case ["set", "--", *arguments]:
                self.assign("@", arguments)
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
                self._source(file, arguments)
            case ["eval", *words]:
                return self._evaluate(" ".join(words))
            case _:
                return self._program(command, environment)
        return True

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
                return None
        return True

    def _print(self, text: str) -> None:
        self.output.append(f"{text}\n" if self.live else unknown(f"a condition near line {self.line}"))

    def _start(self, command: list[str], environment: dict[str, list[str]]) -> None:
        """Launchers such as `srun`, `uv run` and `ray job submit` may stand before the program."""
        if _OVERRIDE.fullmatch(command[0]) and self.launches:
            self._note(
                f"The launch ends before line {self.line}, so the overrides there do not reach verl, or the spec."
            )
        for index, word in enumerate(command):
            before, rest = command[:index], command[index + 1 :]
            if _PROGRAM.fullmatch(word) and (before[-1:] == ["-m"] or any(map(_PYTHON.fullmatch, before))):
                variables = self.words.variables | environment
                self.launches.append(Launch(word, rest, self.line, self._notes, variables))
                return
            if _SHELL.fullmatch(word) or (not index and word.endswith(".sh")):
                self._child(rest if _SHELL.fullmatch(word) else command, environment)
                return

    def _child(self, command: list[str], environment: dict[str, list[str]]) -> None:
        options = ""
        while command and command[0].startswith("-"):
            options, command = options + command[0], command[1:]
        if not command or self.launches:
            return
        with self.subshell(keeps_output=False):
            variables = {name: values for name, values in self.words.variables.items() if name in self.exported}
            self.words.variables = variables | environment | {"@": command[1 + ("c" in options) :]}
            self.exported |= environment.keys()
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
        """A check of files or variables may fail here and pass where the script runs, so it does not end the import."""
        guard = next(filter(None, reversed(self.guards)), "")
        said = f': "{known_part(self._said[1])}"' if 0 <= self.line - self._said[0] <= 2 and self._said[1] else ""
        if self.launches or (self.live and guard != "if"):
            self.stop = f"it exits on line {self.line}, before it starts verl{said}"
            self.jump("exit")
        elif self.live:
            self._note(f"Here the script would exit on line {self.line}{said}. The import goes on past that.")

    def _source(self, file: str, arguments: list[str]) -> None:
        path = os.path.expanduser(self.path(file))
        own = {"BASH_SOURCE": [path]} | ({"@": arguments} if arguments else {})
        outer = {name: self.words.variables.get(name, []) for name in own}
        try:
            statements = parts(parse(read_text(Path(known_part(path)))))
        except RecipeError as error:
            self._note(f"The script reads {known_part(file)}, which was left out: {error}.")
            return
        self.words.variables |= own
        self.block(statements, guard="if")
        self.words.variables |= outer
        self.jumps.pop("return", None)

    def _evaluate(self, text: str) -> Truth:
        try:
            statements = parts(parse(text))
        except RecipeError:
            self._note(f"The commands that line {self.line} puts together cannot be read, and were left out.")
            return None
        return self.block(statements)

    def _note(self, text: str) -> None:
        self._notes += [text] * (text not in self._notes)
