"""Finds a source's files in its folder or in the Hugging Face cache, without the network."""

import os
import re
from pathlib import Path

from distrl.dsl.spec import Reader
from distrl.dsl.values import Quoted

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_source(text: Quoted, read: Reader) -> str:
    """An absolute folder, a run's URL or a hub id. As in transformers, a folder that exists wins."""
    if text.is_url:
        return text.rstrip("/")
    if not _HUB_ID.fullmatch(text):
        return text.path
    marks = ("config.json", "tokenizer_config.json", "tokenizer.json", "run.json", "state.json")
    return text.path if any(_read(Path(text.path, name), read) is not None for name in marks) else str(text)


def source_file(source: str, name: str, read: Reader) -> Path | None:
    """Where the file would be. None for a hub id that was never downloaded."""
    if os.path.isabs(source):
        return Path(source, name)
    repository = _hub_cache() / f"models--{source.replace('/', '--')}"
    revision = _read(repository / "refs" / "main", read)
    return repository / "snapshots" / revision.strip() / name if revision else None


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def _read(path: Path, read: Reader) -> str | None:
    try:
        return read(path)
    except OSError:
        return None
    except ValueError:
        return ""
