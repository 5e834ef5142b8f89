"""Fetches, loads and copies the files of a tokenizer."""

import json
import shutil
from pathlib import Path
from typing import Any

from distrl.runtime.errors import InputError
from distrl.runtime.hub import Repository

_SETTINGS = "tokenizer_config.json"
_NAMED_TEMPLATES = "additional_chat_templates"
# What transformers reads beside tokenizer.json, and in place of it.
_BESIDE = (_SETTINGS, "special_tokens_map.json", "chat_template.jinja")
_INSTEAD = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


def fetch(repository: Repository) -> Path:
    """A folder with all of the files. transformers would take one that is not downloaded yet for one that is absent."""
    names = ["tokenizer.json", *_BESIDE]
    if not repository.find("tokenizer.json"):
        names += _INSTEAD
    if "tokenizer_class" not in (repository.read_json(_SETTINGS) or {}):
        names.append("config.json")  # the model's type then decides the class
    if repository.find("chat_template.jinja"):
        names.append(f"{_NAMED_TEMPLATES}/tool_use.jinja")
    found = [path for name in names if (path := repository.find(name))]
    if not found:
        raise InputError(f"{repository.name} has no tokenizer files: set the model's `tokenizer`")
    return found[0].parent


def load(folder: Path, name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the parser of tokenizer.json raises a bare Exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"the tokenizer of {name} needs code from that repository, which distrl never runs. "
                "Set the model's `tokenizer` to a copy that has a tokenizer.json and no `auto_map`"
            ) from None
        raise InputError(f"the tokenizer of {name} cannot be loaded: {error}") from None
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # as transformers builds one from a config.json alone
        raise InputError(f"{name} has no tokenizer files: set the model's `tokenizer`")
    if not tokenizer.is_fast:
        raise InputError(f"the tokenizer of {name} needs a tokenizer.json")
    return tokenizer


def copy(folder: Path, out: Path, added: dict[str, bool], template: str | None) -> None:
    """Copies the files so that transformers 4 reads them too. `added` is `add_bos_token` and `add_eos_token`."""
    named = [str(path.relative_to(folder)) for path in folder.glob(f"{_NAMED_TEMPLATES}/*.jinja") if not template]
    for name in ("tokenizer.json", *_BESIDE, *_INSTEAD, *named):
        if (folder / name).is_file():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, out / name)
    if template:
        (out / "chat_template.jinja").write_text(template, encoding="utf-8")
    if (out / _SETTINGS).exists():
        settings = json.loads((out / _SETTINGS).read_bytes())
        portable = _for_version_4(settings, added)
        if template:  # some servers read it here first
            portable.pop("chat_template", None)
        if portable != settings:
            (out / _SETTINGS).write_text(json.dumps(portable, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _for_version_4(settings: dict[str, Any], added: dict[str, bool]) -> dict[str, Any]:
    """A source that transformers 5 saved has settings that only it knows."""
    settings = dict(settings)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if "backend" in settings:  # version 5 leaves these to tokenizer.json, which some classes of version 4 overrule
        settings |= added
    return settings
