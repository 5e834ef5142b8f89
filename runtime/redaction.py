"""Keeps the secrets that this process knows out of its errors and its output."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from distrl.compiler.plan.secret_patterns import secrets_in

_SHORTEST = 6  # a shorter value would be found in text that has nothing to do with it
_known: set[str] = set()


def remember(secrets: Iterable[str]) -> None:
    _known.update(secret for secret in secrets if len(secret) >= _SHORTEST)


def known() -> list[str]:
    """With those of the environment. Another process takes them with `remember`."""
    remember(secret for name, value in os.environ.items() for secret in secrets_in(value, name))
    return list(_known)


def redacted(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def redact_output(secrets: Iterable[str]) -> None:
    """For a process that runs the user's code, whose prints and logging go to the run's logs."""
    remember([*secrets, *known()])
    if not isinstance(sys.stdout, _Redacting):
        sys.stdout, sys.stderr = _Redacting(sys.stdout), _Redacting(sys.stderr)


class _Redacting:
    def __init__(self, stream: TextIO | Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redacted(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
