"""The `data` blocks of a recipe."""

import re
from collections.abc import Callable

from distrl.compiler.importers.verl.settings import ROLLOUT, Settings
from distrl.compiler.importers.verl.writing import block, unless
from distrl.dsl.values import Quoted

RowCounter = Callable[[str], int | None]  # the rows of a file, if it can be read

_TRUNCATIONS = {"error": "error", "left": "truncate_left", "right": "truncate_right"}
_DEFAULT_FOLDER = "~/data/rlhf/gsm8k/"
# verl needs no key to find images, and its examples train on this data set of them.
_WITH_IMAGES = re.compile(r"geo(metry)?_?3k", re.IGNORECASE)


def training_rows(settings: Settings, rows_of: RowCounter) -> int | None:
    """None unless those of every file can be counted."""
    files = settings.items("data.train_files", f"{_DEFAULT_FOLDER}train.parquet", "train.path")
    counts = [rows_of(settings.path(file)) for file in files]
    return None if None in counts else sum(filter(None, counts))


def data_blocks(settings: Settings, batch: int, prompt_tokens: int, validates: bool) -> list[str]:
    overlong = "drop"
    if not settings.flag("data.filter_overlong_prompts", False, "train.overlong"):
        overlong = settings.choice("data.truncation", "error", "train.overlong", _TRUNCATIONS)
    settings.without_effect("data.truncation", "overlong prompts are dropped first")
    if settings.count(f"{ROLLOUT}.prompt_length", prompt_tokens, "train.max_tokens") < prompt_tokens:
        settings.unsupported(f"{ROLLOUT}.prompt_length", "it is below data.max_prompt_length, and distrl has one limit")
    columns = {
        ours: unless(Quoted(settings.text(key, ours, "train.columns")), ours)
        for ours, key in (("prompt", "data.prompt_key"), ("data_source", "data.reward_fn_key"))
    }

    def data(name: str, key: str, file: str, batch: object, shuffle: bool) -> str:
        default = settings.default_path(key, _DEFAULT_FOLDER + file, f"/path/to/{file}")
        paths = [Quoted(settings.path(path)) for path in settings.items(key, default, f"{name}.path")]
        if any(map(_WITH_IMAGES.search, paths)):
            settings.unsupported(key, "it asks for images, which Geometry3K's problems have")
        if any(path.startswith("hdfs://") for path in paths):
            settings.unsupported(key, "distrl does not read HDFS: copy the files, and give their paths")
        entries = {"path": paths[0] if len(paths) == 1 else paths, "batch": batch, "max_tokens": prompt_tokens}
        more = {"overlong": unless(overlong, "error"), "shuffle": unless(shuffle, True), "columns": columns}
        return block(f"data {name}: prompts", entries | more)

    shuffle = settings.flag("data.shuffle", True, "train.shuffle")
    blocks = [data("train", "data.train_files", "train.parquet", batch, shuffle)]
    return blocks + ([data("holdout", "data.val_files", "test.parquet", "all", shuffle=True)] if validates else [])
