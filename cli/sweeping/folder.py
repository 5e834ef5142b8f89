"""A sweep's folder: sweep.json, results.jsonl, and a run folder for each launched point."""

import fcntl
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from distrl.cli.sweeping.points import Result, without_secrets
from distrl.compiler.plan.formats import Format, NewerFormatError
from distrl.compiler.plan.secret_patterns import masked
from distrl.runtime.files import write_atomically

_FORMAT = Format(1)


class SweepError(Exception):
    """Its one argument is the whole message."""


def key_of(settings: Mapping[str, object]) -> str:
    return json.dumps(settings, sort_keys=True)


class SweepFolder:
    def __init__(self, path: Path, estimated: bool, secrets: Collection[str]) -> None:
        self.path, self._secrets = path, secrets
        self._results = path / "results.jsonl"
        self._check_header()
        # What was not launched costs nothing to work out again.
        self.launched = {key_of(result.settings): result for result in self._read() if result.digest}
        if estimated and self.launched:
            raise SweepError(f"{path} holds measurements, which --estimate would replace. Choose another --out.")
        self._estimated = estimated

    def begin(self) -> None:
        header = {"format_version": _FORMAT.version, "estimated": self._estimated}
        write_atomically(self.path / "sweep.json", json.dumps(header) + "\n")

    def write(self, results: Iterable[Result]) -> None:
        """These results in order, then every other measurement that the folder holds. The file changes in one step."""
        current = list(results)
        keys = {key_of(result.settings) for result in current}
        former = [result for key, result in self.launched.items() if key not in keys]
        write_atomically(self._results, "".join(map(_line, current + former)))

    def _check_header(self) -> None:
        header = self.path / "sweep.json"
        if not header.exists():
            if any(self.path.iterdir()):
                raise SweepError(f"{self.path} is not empty, and is not a sweep's folder. Choose another --out.")
            return
        try:
            content = json.loads(header.read_bytes())
            _FORMAT.version_of(content, header)
        except ValueError as error:
            raise SweepError(f"{header} is damaged: it does not give a format_version.") from error
        except NewerFormatError as error:
            raise SweepError(str(error)) from None
        if content.keys() != {"format_version", "estimated"}:
            raise SweepError(f"distrl did not write {header}. Choose another --out.")

    def _without_secrets(self, result: Result) -> Result:
        """An earlier release stored them."""
        settings = {key: without_secrets(value, key, self._secrets) for key, value in result.settings.items()}
        return replace(result, settings=settings, reason=result.reason and masked(result.reason, self._secrets))

    def _read(self) -> Iterator[Result]:
        lines = self._results.read_bytes().splitlines() if self._results.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield self._without_secrets(Result(**json.loads(line)))
            except (ValueError, TypeError, AttributeError) as error:
                raise SweepError(
                    f"{self._results}:{number} is not a point's result. Delete the line to run that point again."
                ) from error


@contextmanager
def open_folder(path: Path, estimated: bool, secrets: Collection[str] = ()) -> Iterator[SweepFolder]:
    path.mkdir(parents=True, exist_ok=True)
    lock = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SweepError(f"another sweep is writing to {path}.") from None
        yield SweepFolder(path, estimated, secrets)
    finally:
        os.close(lock)


def _line(result: Result) -> str:
    return json.dumps(asdict(result)) + "\n"
