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
_HELD_OUT = re.compile(r"h[eo]ld[-_ ]?out", re.IGNORECASE)
_UNCLEAR = ""  # the split of a file whose name gives none, or two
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
    # To read such a file could train on test rows, and to pass over it could lose training rows.
    if (unclear := splits.pop(_UNCLEAR, None)) and (not splits or "train" in str(split or "train").lower()):
        raise InputError(
            f"{folder} has files of several splits, and the name of {_listed(unclear[:3])} does not say which: "
            "rename or move that, or choose files with a glob or a list"
        )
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
    """`test.csv`, `test/a.csv`, `mathTest.csv` and `test_sft-00000-of-00002.parquet`."""
    splits = defaultdict(list)
    for name in names:
        said = next(filter(None, map(_splits_in, name.split("/"))), set())
        sharded = _SHARDED.search(name)
        is_named = sharded and (name.startswith("data/") or not _WORDS.keys().isdisjoint(sharded[1].split("_")))
        splits[sharded[1] if sharded and is_named else min(said) if len(said) == 1 else _UNCLEAR].append(name)
    if len(splits) <= 1 and not any(_splits_in(name) for name in splits.get(_UNCLEAR, ())):
        return {name or "train": files for name, files in splits.items()} or {"train": []}
    return dict(splits)


def _splits_in(name: str) -> set[str]:
    words = (word.lower().removesuffix("set") for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return {_WORDS[word] for word in words if word in _WORDS} | ({"test"} if _HELD_OUT.search(name) else set())


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
