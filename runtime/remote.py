"""Files and folders by path or by URL, through fsspec."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distrl.compiler.plan.runs import is_remote
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.redaction import redacted

_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "DISTRL_CACHE")
_HINTS = {
    "s3": "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL; a public bucket needs FSSPEC_S3_ANON=1",
    "hf": "A data set is written hf://datasets/OWNER/NAME, and a private or gated one needs HF_TOKEN",
}


class StorageUnavailable(RunError):
    """A server did not answer, or broke off. A later attempt may succeed."""


def filesystem(place: str) -> tuple[Any, str]:
    """The file system, and the place's path in it."""
    import fsspec

    if not is_remote(place):
        return fsspec.filesystem("file"), place
    try:
        # A listing that was remembered would hide what another process has written since.
        found, path = fsspec.url_to_fs(place, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        extra = ". In a clone of distrl, pip install '.[s3]'" if place.startswith("s3") else ""
        raise InputError(f"{place} cannot be opened: {error}{extra}") from None
    return found, path


@contextmanager
def reaching(place: str, verb: str = "read") -> Iterator[None]:
    """Each file system and each codec has errors of its own."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = "it does not exist" if isinstance(error, FileNotFoundError) and is_remote(place) else redacted(cause)
        hint = _HINTS.get(place.partition("://")[0])
        lasts = not is_remote(place) or isinstance(error, FileNotFoundError | PermissionError | EOFError | ValueError)
        message = f"{place} cannot be {verb}: {cause}" + (f". {hint}" if hint else "")
        raise (InputError if lasts else StorageUnavailable)(message) from None


def storage_environment() -> dict[str, str]:
    """What a process on a running cluster needs of the driver's variables, to read as the driver does."""
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
