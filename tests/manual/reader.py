"""Follows pages as a reader would: saves their files, types their commands into one shell, and compares the output.

`python -m tests.manual.reader PAGE..` does so in the current folder.
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.manual.pages import blocks_of, replaced

_ENDED = "the block ended with"


class Reader:
    def __init__(self, folder, start):
        """`start` opens the shell, given its command and its pipes."""
        self.folder = Path(folder)
        self._shell = start(["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.type(f"cd '{folder}'; export COLUMNS=120\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shell.stdin.close()
        self._shell.wait()  # not for the end of its output, which a server that it started may hold open
        self._shell.stdout.close()

    def type(self, commands):
        """Their exit code and output. They stop at the first that fails."""
        body = f"block() {{\ntrap 'code=$?; trap - ERR; return $code' ERR\n{commands}trap - ERR\n}}\n"
        self._shell.stdin.write(f'{body}block </dev/null\necho "\n{_ENDED} $? $PWD"\n')
        self._shell.stdin.flush()
        lines = []
        while not (line := self._shell.stdout.readline()).startswith(_ENDED):
            assert line, f"the shell ended:\n{''.join(lines)}"
            lines.append(line)
        code, folder = line.removeprefix(_ENDED).split(maxsplit=1)
        self.folder = Path(folder.strip())
        return int(code), "".join(lines)

    def follow(self, blocks):
        output = ""
        for block in blocks:
            if block.title:
                (self.folder / block.title).write_text(block.text, encoding="utf-8")
            elif block.note.startswith("replaces in "):
                file = self.folder / block.note.split()[-1]
                file.write_text(replaced(file.read_text(), block.text))
            elif block.language == "sh" and block.note != "needs a GPU":
                code, output = self.type(block.text)
                print(f"{block}\n{block.text}{output}", flush=True)
                assert code == (1 if block.note == "fails" else 0), f"{block} ended with {code}:\n{output}"
            elif block.language == "text":
                assert not (absent := missing_lines(block.text, output)), f"{block} shows {absent}, but got:\n{output}"


def missing_lines(shown, output):
    """White space does not count, nor do a step's results, which depend on the processor."""

    def plain(line):
        line = " ".join(line.split())
        return re.sub(r"(reward) [\d.]+ loss .*", r"\1", line) if line.startswith("step ") else line

    printed = [plain(line) for line in output.splitlines()]
    return [line for line in shown.splitlines() if line != "..." and not any(plain(line) in it for it in printed)]


def shell(environment=None):
    return lambda command, **pipes: subprocess.Popen(command, env=environment, encoding="utf-8", **pipes)


if __name__ == "__main__":
    with Reader(Path.cwd(), shell()) as reader:
        for page in sys.argv[1:]:
            reader.follow(blocks_of(Path(page)))
