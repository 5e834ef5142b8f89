"""Finds what becomes of many rows, on all cores, and goes on past those that a run would refuse."""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass

from distrl.runtime.data.encoding import naming
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.loading import Fate, Fitter
from distrl.runtime.data.parallel import become_child
from distrl.runtime.data.rendering import check_scored
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError, RunError

Finding = Fate | str  # or the error with which a run stops at the row

CHUNK = 100
_WORTH_FORKING = 3000  # rows
_MOST_PROCESSES = 16


@dataclass(frozen=True)
class Examiner:
    rows: list[FileRow]
    fitter: Fitter
    scorers: list[Tokenizer]  # of the reward models that read these prompts

    def findings(self, indices: Sequence[int]) -> Iterator[Finding]:
        chunks = [indices[start : start + CHUNK] for start in range(0, len(indices), CHUNK)]
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1  # elsewhere, forking is not safe
        if cores == 1 or len(indices) < _WORTH_FORKING:
            for chunk in chunks:
                yield from self.of_chunk(chunk)
            return
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or the library warns in each child
        # Forked, so that the children have the rows and the tokenizer without reading them again.
        pool = ProcessPoolExecutor(min(cores, _MOST_PROCESSES), multiprocessing.get_context("fork"), _adopt, (self,))
        try:
            for found in pool.map(_of_chunk, chunks):
                yield from found
        except BrokenExecutor:
            raise RunError("a process that encoded rows was killed, perhaps for lack of memory") from None
        finally:
            pool.shutdown(cancel_futures=True)

    def of_chunk(self, indices: Sequence[int]) -> list[Finding]:
        rows = [self.rows[index] for index in indices]
        try:
            fates = [fate for _, fate in self.fitter.fit(rows)]
            for row, fate in zip(rows, fates, strict=True):
                for tokenizer in self.scorers if not fate.unused else ():
                    with naming(row):
                        check_scored(row, tokenizer)
        except InputError as error:
            return [str(error)] if len(rows) == 1 else [self.of_chunk([index])[0] for index in indices]
        return [*fates]


_examiner: Examiner


def _adopt(examiner: Examiner) -> None:
    global _examiner
    _examiner = examiner
    become_child()


def _of_chunk(indices: Sequence[int]) -> list[Finding]:
    return _examiner.of_chunk(indices)
