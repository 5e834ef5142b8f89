"""Which of a folder's files make a split, by the rules of the Hugging Face hub: its README.md, or else their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from distrl.runtime.errors import InputError

CARD = "README.md"
_Splits = dict[str, list[str]]
_HEADER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)
_SHARDED = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")
_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def files_of_split(folder: str, names: list[str], card: bytes, split: str | None, subset: str | None) -> list[str]:
    """Without `split`, a folder must have only one, so that no test row is trained on by oversight."""
    subsets = _subsets(folder, card)
    if subset and subset not in subsets:
        known = f"only {_listed(subsets)}" if subsets else f"since its {CARD} lists none"
        raise InputError(f"{folder} has no subset `{subset}`, {known}")
    defaults = [name for name, it in subsets.items() if it.get("default") or name == "default" or len(subsets) == 1]
    if subsets and not (subset or defaults):
        raise InputError(f'{folder} has the subsets {_listed(subsets)}: choose one with `subset = "NAME"`')
    splits = _declared(subsets[subset or defaults[0]], names) if subsets else _by_name(names)
    if split is None and len(splits) > 1:
        raise InputError(
            f'{folder} has the splits {_listed(splits)}: choose one with `split = "NAME"`, or files with a glob'
        )
    chosen = (
        next((it for it in (split, _WORDS.get(str(split).lower())) if it in splits), None) if split else min(splits)
    )
    if chosen is None:
        raise InputError(f"{folder} has no split `{split}`, only {_listed(splits)}")
    if not splits[chosen]:
        raise InputError(f"{folder} lacks the files that its {CARD} names for `{chosen}`")
    return splits[chosen]


def _subsets(folder: str, card: bytes) -> dict[str, Any]:
    import yaml

    header = _HEADER.match(card.decode("utf-8-sig", "replace"))
    try:
        settings = yaml.safe_load(header[1]) if header else None
        listed = settings.get("configs") if isinstance(settings, dict) else None
        return {str(it.get("config_name", "default")): it for it in listed or ()}
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise InputError(f"the header of {folder}/{CARD} cannot be read: {error}") from None


def _declared(subset: dict[str, Any], names: list[str]) -> _Splits:
    from fsspec.utils import glob_translate

    def matching(patterns: str | list[str]) -> list[str]:
        whole = [f"{inside}{it.removeprefix('./')}" for it in ([patterns] if isinstance(patterns, str) else patterns)]
        return [name for pattern in whole for name in names if re.match(glob_translate(pattern), name)]

    inside, files = f"{subset['data_dir'].strip('/')}/" if subset.get("data_dir") else "", subset.get("data_files")
    if not files:
        return _by_name([name for name in names if name.startswith(inside)])
    if isinstance(files, list) and isinstance(files[0], dict):
        return {str(it["split"]): matching(it["path"]) for it in files}
    return {"train": matching(files)}


def _by_name(names: list[str]) -> _Splits:
    """`test.csv`, `test/a.csv` and `test_sft-00000-of-00002.parquet`. A file that says nothing is of `train`."""
    splits = defaultdict(list)
    for name in names:
        said = [_WORDS[word] for word in re.split(r"[-._ 0-9/]+", name.lower()) if word in _WORDS]
        sharded = _SHARDED.search(name)
        is_named = sharded and (name.startswith("data/") or not _WORDS.keys().isdisjoint(sharded[1].split("_")))
        splits[sharded[1] if sharded and is_named else said[0] if said else "train"].append(name)
    return dict(splits) or {"train": []}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
