"""Folders, globs, compressed files, splits and URLs."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pytest
from backports import zstd

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data import json_files
from distrl.runtime.data.check import row_count
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.listing import files_of
from distrl.runtime.errors import InputError
from tests.runtime.data.test_files import CSV, LINES, ROWS, parquet
from tests.support.servers import hub_with, serving

CARD = """---
configs:
- config_name: easy
  data_files:
  - split: train
    path: easy/train-*
  - split: test
    path: [easy/held.jsonl]
- config_name: hard
  data_dir: hard
---
"""


def data_at(*paths, **settings):
    return Data(kind="prompts", model=None, paths=tuple(map(str, paths)), batch=None, max_tokens=9, **settings)


def prompts(*paths, **settings):
    return [row.record["prompt"] for row in Dataset("rows", data_at(*paths, **settings), None, 0)]


def write(folder, *names):
    """Each has one row, whose prompt is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = {"prompt": name}
        (folder / name).write_bytes(parquet([row]) if name.endswith(".parquet") else json.dumps(row).encode())
    return folder


def carded(folder):
    write(
        folder, "easy/train-0.parquet", "easy/train-1.parquet", "easy/held.jsonl", "hard/train.jsonl", "hard/dev.jsonl"
    )
    (folder / "README.md").write_text(CARD.replace("\n", "\r\n"))
    return folder


@pytest.mark.parametrize(("ending", "codec"), [("gz", gzip), ("GZ", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_has_the_same_rows_and_one_that_was_cut_off_is_refused(tmp_path, ending, codec):
    for name, text in (("a.jsonl", LINES), ("a.CSV", CSV)):
        path = tmp_path / f"{name}.{ending}"
        path.write_bytes(packed := codec.compress(("\ufeff" + text.replace("\n", "\r\n")).encode()))
        assert [row.record for row in Dataset("rows", data_at(path), None, 0)] == ROWS
        assert row_count(data_at(path)) == len(ROWS)
        path.write_bytes(packed[:-9])
        with pytest.raises(InputError, match="cannot be read: Compressed file ended"):
            prompts(path)


def test_a_folder_and_a_glob_pass_over_only_what_is_no_data(tmp_path):
    write(tmp_path, "b.jsonl", "C.JSONL", "more/a.parquet", "._b.jsonl", "~$b.csv", "Thumbs.db", "_SUCCESS", "notes.md")
    write(tmp_path, "b.jsonl:Zone.Identifier", "_delta_log/0.json")
    assert prompts(write(tmp_path / ".own", "_extra.jsonl")) == ["_extra.jsonl"]
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "b.jsonl")
    assert prompts(tmp_path) == ["C.JSONL", "b.jsonl", "b.jsonl", "more/a.parquet"]
    assert prompts(tmp_path / "*.jsonl") == ["C.JSONL", "b.jsonl", "b.jsonl"]
    assert prompts(tmp_path / "**/a.*", tmp_path / "b.jsonl") == ["more/a.parquet", "b.jsonl"]
    assert prompts(f"file://{tmp_path}/more") == ["more/a.parquet"]
    assert Dataset("rows", data_at(tmp_path / "m*/*"), None, 0)[0].origin == f"{tmp_path}/more/a.parquet, row 1"
    write(tmp_path, "part3.xlsx")
    with pytest.raises(InputError, match=r"part3.xlsx: .* Save the sheet as CSV"):
        prompts(tmp_path)


def test_a_name_with_brackets_is_no_pattern(tmp_path):
    assert prompts(write(tmp_path / "copy [2]", "a[1].jsonl") / "a[1].jsonl") == ["a[1].jsonl"]
    assert prompts(tmp_path / "copy [2]") == ["a[1].jsonl"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("*.csv", "matches no file"), ("data\\a.jsonl", "not by a backslash"), ("empty", "holds no data file")],
)
def test_a_path_that_finds_nothing_says_why(tmp_path, path, message):
    (write(tmp_path, "data/a.jsonl") / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        prompts(tmp_path / path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "Test.jsonl"),
        ("train/a.jsonl", "test/a.jsonl"),
        ("sums_training.jsonl", "sums_eval2.jsonl"),
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("trainset.jsonl", "testset.jsonl"),
        ("math_train.jsonl", "mathTest.jsonl"),
        ("train/test_writing.jsonl", "held-out.jsonl"),
    ],
)
def test_a_folder_with_test_rows_is_never_read_whole(tmp_path, train, test):
    write(tmp_path, train, test)
    assert (prompts(tmp_path, split="train"), prompts(tmp_path, split="test")) == ([train], [test])
    with pytest.raises(InputError, match=r"has the splits .* choose one with `split"):
        prompts(tmp_path)


@pytest.mark.parametrize("other", ["all.jsonl", "latest.jsonl", "code/test_writing_train.jsonl"])
def test_a_file_of_no_clear_split_is_neither_trained_on_nor_left_out(tmp_path, other):
    write(tmp_path, "train.jsonl", "test.jsonl", other)
    for split in (None, "train"):
        with pytest.raises(InputError, match=f"`{other}` does not say which"):
            prompts(tmp_path, split=split)
    assert prompts(tmp_path, split="test") == ["test.jsonl"]


@pytest.mark.parametrize("path", ["", "a*"])
def test_a_file_beside_its_compressed_copy_is_refused(tmp_path, path):
    (write(tmp_path, "a.jsonl") / "a.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "a.jsonl"}'))
    with pytest.raises(InputError, match="read twice"):
        prompts(tmp_path / path)


@pytest.mark.parametrize("path", ["", "*/x.jsonl", "**/*.jsonl"])
def test_links_are_followed_and_an_edit_behind_one_is_noticed(tmp_path, path):
    write(tmp_path, "data/a/x.jsonl", "far/x.jsonl", "alone.jsonl")
    (tmp_path / "data/b").symlink_to(tmp_path / "far")
    (tmp_path / "data/c").mkdir()
    (tmp_path / "data/c/x.jsonl").symlink_to(tmp_path / "alone.jsonl")
    (tmp_path / "data/c/up").symlink_to(tmp_path / "data")
    place = tmp_path / "data" / path
    assert prompts(place) == ["data/a/x.jsonl", "far/x.jsonl", "alone.jsonl"]
    before = files_of(data_at(place))
    os.utime(tmp_path / "alone.jsonl", (1, 1))
    assert [old == new for old, new in zip(before, files_of(data_at(place)), strict=True)] == [True, True, False]


def test_a_card_names_subsets_and_splits(tmp_path):
    carded(tmp_path)
    assert prompts(tmp_path, subset="easy", split="train") == ["easy/train-0.parquet", "easy/train-1.parquet"]
    assert prompts(tmp_path, subset="easy", split="test") == ["easy/held.jsonl"]
    assert prompts(tmp_path, subset="hard", split="validation") == ["hard/dev.jsonl"]
    for settings, message in [
        ({"split": "train"}, "has the subsets `easy`, `hard`"),
        ({"subset": "eazy"}, "no subset `eazy`, only `easy`, `hard`"),
        ({"subset": "easy", "split": "dev"}, "no split `dev`, only `train`, `test`"),
    ]:
        with pytest.raises(InputError, match=message):
            prompts(tmp_path, **settings)


@pytest.mark.long
def test_the_splits_are_those_of_the_datasets_library(tmp_path):
    datasets = pytest.importorskip("datasets")
    with_card = write(tmp_path / "a", "easy/train-0.jsonl", "easy/held.jsonl", "hard/train.jsonl", "hard/dev.jsonl")
    (with_card / "README.md").write_text(CARD)
    sharded = write(
        tmp_path / "b", *(f"data/{it}-0000{n}-of-00002.jsonl" for it in ("train_sft", "test_sft") for n in (0, 1))
    )
    named = write(tmp_path / "c", "my_train.jsonl", "val.jsonl", "x.test.jsonl")
    for folder, subset in [(with_card, "easy"), (with_card, "hard"), (sharded, None), (named, None)]:
        for split, rows in datasets.load_dataset(str(folder), subset, cache_dir=tmp_path / "cache").items():
            assert prompts(folder, subset=subset, split=split) == list(rows["prompt"])


def test_a_hub_data_set_is_read_through_the_hubs_own_client(tmp_path):
    code = """
from tests.runtime.data.test_sources import *
url = "hf://datasets/owner/sums"
assert prompts(url, subset="easy", split="train") == ["easy/train-0.parquet", "easy/train-1.parquet"]
assert prompts(f"{url}@main/hard", split="train") == prompts(f"{url}/hard/t*.jsonl") == ["hard/train.jsonl"]
assert Dataset("rows", data_at(f"{url}@main/*/held.*"), None, 0)[0].origin == f"{url}@main/easy/held.jsonl, row 1"
with pytest.raises(InputError, match="hf://datasets/OWNER/NAME"):
    prompts("hf://owner/other")
"""
    with hub_with(carded(tmp_path / "hub")) as url:
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_file_on_a_web_server():
    files = {"/a.csv.gz": gzip.compress(CSV.encode()), "/a.parquet": parquet(ROWS)}
    with serving(lambda path, *_: (200, files[path]) if path in files else (404, {})) as url:
        assert prompts(f"{url}/a.csv.gz?download=true") == prompts(f"{url}/a.parquet") == [it["prompt"] for it in ROWS]
        with pytest.raises(InputError, match=r"b.csv cannot be read: it does not exist"):
            prompts(f"{url}/b.csv")


@pytest.mark.parametrize("window", [1, 7, 50])
def test_a_json_list_is_read_a_window_at_a_time(tmp_path, monkeypatch, window):
    monkeypatch.setattr(json_files, "_WINDOW", window)
    rows = [row | {"level": 12.5e3, "done": False} for row in ROWS * 3]
    (path := tmp_path / "a.json").write_text(text := "\n" + json.dumps(rows, indent=1))
    assert [row.record for row in Dataset("rows", data_at(path), None, 0)] == rows
    for broken in (text[:-40], text + "[]", text.replace('"NA"', "NA"), text.replace("},", "}")):
        with pytest.raises(json.JSONDecodeError) as plain:
            json.loads(broken)
        path.write_text(broken)
        with pytest.raises(InputError, match=f"line {plain.value.lineno}, column {plain.value.colno}: invalid JSON"):
            prompts(path)


@pytest.mark.parametrize(
    "text", ["sep=;\r\nPrompt;Answer\r\na, b;1\r\n", "PROMPT|answer\ra, b|1\r", "prompt\tanswer\na, b\t1"]
)
def test_a_spreadsheets_ways_of_saving_give_the_clean_row(load, text):
    assert load(text.encode(), file="a.csv")[0].record["prompt"] == "a, b"


@pytest.mark.parametrize("title", ["Sums", "Sums;", "Sums, as of March;\r\n;", "Table 1\r\nExported today"])
def test_a_title_row_is_named(load, title):
    with pytest.raises(InputError, match="a title above its header, `Prompt;Answer`"):
        load(f"{title}\r\nPrompt;Answer\r\na;1\r\n".encode(), file="a.csv")
