"""What the processes that run the user's code print."""

import codecs
import os
from contextlib import suppress

from distrl.runtime.workers import prints

_PIPE_BYTES = 2**16  # what a pipe holds


class ChildOutput:
    """A child's stdout and stderr, so that what its libraries and its own children print is taken too."""

    def __init__(self, name: str, rank: int) -> None:
        self._ours, self.theirs = os.pipe()  # both stay open here, since a closed pipe would always wake `wait`
        os.set_blocking(self._ours, False)
        self._lines, self._decoder = prints.Lines(name, rank), codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def fileno(self) -> int:
        return self._ours

    def pass_on(self, ended: bool = False) -> None:
        with suppress(BlockingIOError):
            self._lines.write(self._decoder.decode(os.read(self._ours, _PIPE_BYTES)))
        if ended:
            self._lines.end()

    def close(self) -> None:
        self.pass_on(ended=True)
        os.close(self._ours)
        os.close(self.theirs)
