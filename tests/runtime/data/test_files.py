import io
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data.check import DataCheck, check_data
from distrl.runtime.data.files import read_rows
from distrl.runtime.data.records import lookup
from distrl.runtime.errors import InputError
from tests.runtime.data.models import all_rows, assistant, user

ROWS = [
    {"prompt": 'Say "hi",\nplease', "answer": "007"},
    {"prompt": "二たす二は\u2028شمس", "answer": "2024-01-02"},
    {"prompt": "12", "answer": "NA"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Say ""hi"",\nplease",007\n二たす二は\u2028شمس,2024-01-02\n12,NA\n'


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def records(dataset):
    return list(all_rows(dataset)["record"])


SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no final newline": lambda text: text.rstrip("\n"),
    "blank lines": lambda text: f"\n{text}\n  \n\n",
}
FILES = {"a.jsonl": LINES, "lines.json": LINES, "a.json": json.dumps(ROWS, indent=2), "a.CSV": CSV}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("file", FILES)
def test_a_file_reads_the_same_however_it_was_saved(load, file, saved):
    assert records(load(SAVED[saved](FILES[file]).encode(), file=file, model=None)) == ROWS


def test_parquet_keeps_verls_columns_and_drops_the_nulls_that_it_adds_to_messages(load):
    rows = [
        {"prompt": [user("a") | {"name": "x"}], "reward_model": {"ground_truth": "1"}, "extra_info": {"index": 0}},
        {"prompt": [user("b")], "reward_model": {"ground_truth": "2"}, "extra_info": {"index": 1}},
    ]
    needs = {"judge": ("answer|reward_model.ground_truth",)}
    assert records(load(parquet(rows), file="a.parquet", needs=needs)) == rows


@pytest.mark.parametrize("separator", [b",", b";", b"\t", b", "])
def test_a_spreadsheets_separators_and_empty_cells_change_nothing(load, separator):
    dataset = load(b"prompt ,answer,,\na,1,,\n,,,\nb,2,,\n".replace(b",", separator), file="a.csv")
    assert records(dataset) == [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]


@pytest.mark.parametrize(
    ("lines", "prompts"),
    [
        (['"Ben" in English\t1'], ['"Ben" in English']),
        (['"never closed\t1', "b\t2"], ['"never closed', "b"]),
        (['"Hi"\t1', 'say "no"\t2'], ['"Hi"', 'say "no"']),
        (['"""Ben"" in English"\t1', '"Hi"\t2'], ['"Ben" in English', "Hi"]),
        (['"two\nlines"\t1', '"a\ttab"\t2'], ["two\nlines", "a\ttab"]),
        (['"Excel, who else"\t1', "b\t2"], ["Excel, who else", "b"]),
    ],
)
def test_quotes_between_tabs_are_kept_unless_the_writer_added_them(load, lines, prompts):
    dataset = load("\n".join(["prompt\tanswer", *lines]).encode(), file="a.tsv")
    assert [record["prompt"] for record in records(dataset)] == prompts


def test_headers_are_read_as_people_type_them(load):
    content = b'Prompt , Ground Truth, LEVEL\n"a, b", "7", 1\n'
    (record,) = records(load(content, file="a.csv", needs={"judge": ("answer|ground_truth",)}))
    assert (record["prompt"], record["ground_truth"], lookup(record, "level")) == ("a, b", "7", "1")
    (record,) = records(load(b"The Question\nq\n", file="a.csv", columns={"prompt": "the_question"}))
    assert record["prompt"] == "q"


def test_numbers_become_text_where_text_is_expected(load):
    rows = [
        {"prompt": 12, "answer": "7", "level": 1, "reward_model": {"ground_truth": 3.0}},
        {"prompt": [user(5)], "answer": 7, "level": 2, "reward_model": {"ground_truth": "x"}},
    ]
    dataset = load(rows)
    assert records(dataset) == [
        {"prompt": "12", "answer": "7", "level": 1, "reward_model": {"ground_truth": "3"}},
        {"prompt": [user("5")], "answer": "7", "level": 2, "reward_model": {"ground_truth": "x"}},
    ]
    assert "`answer` mixes text and numbers" in dataset.notes[0]


def test_a_data_frames_nan_is_no_value(load):
    rows = [{"prompt": "a", "answer": "7"}, {"prompt": "b", "answer": float("nan")}]
    dataset = load(rows)
    assert ([record["answer"] for record in records(dataset)], dataset.notes) == (["7", None], [])


def test_columns_can_be_mapped_swapped_and_nested(load):
    row = {"answer": "a", "prompt": "b", "info": {"level": 3}}
    dataset = load([row], columns={"prompt": "answer", "answer": "prompt", "level": "info.level"})
    assert records(dataset) == [{"prompt": "a", "answer": "b", "level": 3, "info": {"level": 3}}]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b",}\n', r"a.jsonl, line 3, column 1\d: invalid JSON"),
        ("a.json", b'\n[{"prompt": "a"},\n oops]', "a.json, line 3, column 2: invalid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": null}\n', r"a.jsonl, row 2 \(line 3\): `prompt` has no value"),
        ("a.jsonl", b'{"prompt": NaN}', "row 1: `prompt` has no value"),
        ("a.jsonl", b'{"prompt": ""}', "row 1: `prompt` is empty"),
        ("a.jsonl", b'{"prompt": {"a": 1}}', "row 1: `prompt` must be text or a list of messages"),
        ("a.jsonl", b'{"prompt": [{"from": "human"}]}', "row 1: message 1 of `prompt` needs `role` and `content`"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "row 1: `prompt` has half of a surrogate pair"),
        ("a.jsonl", b'"text"', "row 1: a row must be a JSON object"),
        (
            "a.jsonl",
            b'{"question": "a"}',
            "row 1: prompts need `prompt`, or `instruction`. The row has `question`.*columns",
        ),
        ("a.jsonl", b"\n", "a.jsonl has no rows"),
        ("a.jsonl", '{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"prompt,answer\n,1\n", "row 1: `prompt` has no value"),
        ("a.csv", b'prompt,answer\n"Ben" is,1\n', "row 1: a cell goes on after its closing quote"),
        ("a.tsv", b'prompt\tanswer\na\t1\n"Hi"\t2\n', "row 2: a cell begins with a quote, and nothing"),
        ("a.tsv", b'prompt\tanswer\n"Hi\t1\n5"\t2\n', "row 1: a cell begins with a quote, and nothing"),
        ("a.csv", b"My sums,\nprompt,answer\na,1\n", "a title above its header, `prompt,answer`"),
        ("a.csv", b"Prompt,PROMPT\na,b\n", "`Prompt` and `PROMPT` could both be `prompt`"),
        ("a.csv", b"prompt,answer\na,1\nb,c,2\n", "a.csv, row 2: it has 3 cells and the header has 2"),
        ("a.csv", b'prompt,answer\na,"1\nb,2\n', "a.csv, row 1: a quote is opened and never closed"),
        ("a.csv", b"prompt,answer\na,1\n\xef\xbb\xbfprompt,answer\nb,2\n", "row 2: it repeats the header"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns called `prompt`"),
        ("a.csv", b"prompt,answer\n", "a.csv has no rows"),
        ("a.parquet", b"version https://git-lfs", "not a readable Parquet file"),
        ("a.xlsx", b"", "must end in one of"),
    ],
)
def test_a_bad_file_is_named_with_its_place_and_cause(load, file, content, message):
    with pytest.raises(InputError, match=message):
        load(content, file=file)


def test_a_row_that_lacks_what_a_reward_needs_is_named(load):
    with pytest.raises(InputError, match="row 2: `judge` needs a value for `answer`"):
        load([{"prompt": "a", "answer": 0}, {"prompt": "b"}], needs={"judge": ("answer",)})


def test_an_example_without_a_reply_is_named(load):
    with pytest.raises(InputError, match="row 2: it has no `assistant` message"):
        load([{"messages": [user("a"), assistant("b")]}, {"messages": [user("a")]}], kind="examples")


def test_the_quick_check_finds_problems_and_says_when_it_cannot_look(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(LINES)

    def check(**settings):
        return check_data(
            Data(**{"kind": "prompts", "model": "m", "paths": (str(path),), "batch": 3, "max_tokens": 9} | settings)
        )

    assert check() == DataCheck()
    assert "takes 4 rows, and only 3" in check(batch=4).problem
    assert "`judge` needs a value for `level`" in check(needs={"judge": ("level",)}).problem
    assert check(batch=4, stays_on="site") == DataCheck(skipped="it stays on `site`")
    assert check(paths=("/absent.jsonl",)) == DataCheck(skipped="/absent.jsonl is not on this machine")


def test_the_quick_check_and_reward_processes_import_nothing_heavy():
    code = "import sys, distrl.runtime.data.check, distrl.runtime.rewards.child; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "transformers", "numpy", "pyarrow"} & set(modules)


def test_parquet_adds_no_null_to_what_a_template_writes_out(tmp_path):
    def row(name):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {name: 1}}]}
        return {
            "messages": [call],
            "tools": [{"name": "f", "parameters": {name: {"type": "integer"}}}],
            "chat_template_kwargs": {name: True},
            "extra_info": {"hint": None},
        }

    rows = [row("city"), row("day")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [record for _, record in read_rows(str(tmp_path / "rows.parquet"))] == rows
