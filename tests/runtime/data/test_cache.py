"""Rows that are tokenized once, in blocks, give what they give in one piece."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from distrl.compiler.plan.experiment import Data
from distrl.runtime.data import cache, chats
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.shards import BlockEncoder
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from tests.runtime.data.models import CHATML, all_rows, assistant, marked, system, user
from tests.runtime.data.templates import BARE, THINKING
from tests.runtime.episodes.families import TEMPLATES

CHATS = [{"messages": [user("é y" * (n % 9 + 1)), assistant(f"r{n}")]} for n in range(60)]
PROMPTS = [{"prompt": f"q{n}", "answer": n if n < 50 else str(n)} for n in range(60)]


@pytest.fixture
def cached(tmp_path, monkeypatch, model):
    """Builds data through the cache, in blocks of a few rows, and says how many blocks it encoded."""
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path / "cache"))

    def build(model=model, kind="examples", **settings):
        settings = {
            "batch": None,
            "max_tokens": 500,
            "shuffle": False,
            "paths": (str(tmp_path / "rows.jsonl"),),
        } | settings
        with (
            patch.multiple(cache, BLOCK_BYTES=500, _UNCACHED_BYTES=0),
            patch.object(BlockEncoder, "__call__", autospec=True, side_effect=BlockEncoder.__call__) as made,
        ):
            return Dataset("train", Data(kind=kind, model="m", **settings), model, 0), made.call_count

    return build


@pytest.mark.parametrize("overlong", ["drop", "truncate_left", "truncate_right"])
def test_a_second_start_encodes_nothing_whatever_its_limits(load, cached, model, overlong):
    plain = load(CHATS, "examples", max_tokens=40, overlong=overlong)
    with pytest.raises(InputError, match=r"row 6: it has 42 tokens.*\(25 of 60 rows too long\).* to 52,"):
        cached(max_tokens=40)
    again, encoded = cached(max_tokens=40, overlong=overlong)
    assert (encoded, again.digest(), again.notes) == (0, plain.digest(), plain.notes)
    assert marked(all_rows(again), model) == marked(all_rows(plain), model)
    assert again.digest() != cached()[0].digest()


def test_a_change_to_the_rows_the_tokenizer_or_the_template_encodes_again(load, cached, model, model_with, tmp_path):
    load(CHATS, "examples")
    first, blocks = cached()
    assert blocks > 5
    assert "cached them in" in first.notes[0]
    assert marked(all_rows(cached(chat_template=BARE)[0]), model)[0] == "<start>user:é y<end><start>assistant:[r0<end>]"
    assert cached(model=model_with(BARE))[1] == 0
    assert cached(model=replace(model, chat_template=THINKING, chat_template_kwargs={"enable_thinking": False}))[1]
    (tmp_path / "rows.jsonl").write_text((tmp_path / "rows.jsonl").read_text().replace("r7", "R7"))
    changed, again = cached()
    assert (again, changed.digest() == first.digest()) == (blocks, False)


def test_only_lost_and_damaged_shards_are_made_again(load, cached, tmp_path):
    digest = load(CHATS, "examples").digest()
    cached()
    first, _, third, *_ = sorted((tmp_path / "cache").rglob("*.arrow"))
    first.unlink()
    third.write_bytes(third.read_bytes()[:-20])
    again, encoded = cached()
    assert (again.digest(), encoded) == (digest, 2)


def test_a_columns_types_are_made_one_across_blocks(load, cached):
    plain, (in_blocks, _) = load(PROMPTS), cached(kind="prompts")
    assert list(in_blocks) == list(plain)
    assert in_blocks[0].record["answer"] == "0"


def test_rows_that_passed_a_check_are_not_read_for_it_again(load, cached):
    load(PROMPTS)
    counts = []
    for what in ("a", "a", "b"):
        cached(kind="prompts")[0].check(what, lambda rows: counts.append(len(list(rows))))
    assert counts == [60, 60]


def test_rows_that_stay_on_a_pool_are_cached_beside_their_file(load, cached, tmp_path):
    load(CHATS, "examples")
    cached(stays_on="site")
    assert not (tmp_path / "cache").exists()
    assert (tmp_path / "distrl-site/data").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_other_processes_give_the_same_rows_and_the_first_bad_one(load, model, tmp_path, monkeypatch):
    digest = load(CHATS, "examples").digest()
    for name, value in {"BLOCK_BYTES": 500, "_UNCACHED_BYTES": 0, "_PARALLEL_BYTES": 0}.items():
        monkeypatch.setattr(cache, name, value)
    assert load(CHATS, "examples").digest() == digest
    with pytest.raises(InputError, match="row 31: it has no `assistant` message"):
        load([*CHATS[:30], *[{"messages": [user("a")]}] * 30], "examples")


def test_variables_reach_the_template_from_the_row_the_data_and_the_model(load, model):
    def prompt(of_model=None, of_data=None, of_row=None):
        own = replace(model, chat_template=THINKING, chat_template_kwargs=of_model or {})
        rows = [{"prompt": [user("q")]} | (of_row or {})]
        return marked(all_rows(load(rows, model=own, chat_template_kwargs=of_data or {})), model)[0]

    off, on = {"enable_thinking": False}, {"enable_thinking": True}
    assert prompt() == prompt(off, on) == prompt(on, off, on) == "<start>user:q<end><start>assistant:"
    assert prompt(off) == prompt(on, off) == prompt(on, on, off) == prompt() + "<think></think>"
    with pytest.raises(InputError, match="sets `enable_thinkng`, but the spec's `chat_template` never reads it"):
        prompt(of_data={"enable_thinkng": False})


def test_a_models_own_template_is_saved_with_its_tokenizer(model, tmp_path):
    from transformers import AutoTokenizer

    Tokenizer(replace(model, chat_template=BARE)).save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == BARE != CHATML


_TEXTS = ["Yes", "y 二\n\n y", " led", "trailed\n", "a <end> b", "<think>hm</think> so", "go /no_think", "[x]", '"q"']


@pytest.mark.parametrize("kind", ["examples", "prompts"])
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3", "gemma3", "deepseekv3", "gptoss", "glm4moe", "phi3"])
def test_the_short_cuts_change_no_token_and_no_target(load, model, family, kind):
    own = replace(model, chat_template=(Path(TEMPLATES) / f"{family}.jinja").read_text(), clock="2026-01-01")
    own = replace(own, architecture=replace(own.architecture, context=4096))

    def outcome(messages):
        try:
            rows = [{"messages": messages} if kind == "examples" else {"prompt": messages[:-1]}]
            return marked(all_rows(load(rows, kind, model=own, max_tokens=4096)), model)
        except InputError as error:
            return str(error)

    cases = [[user(it), assistant(it)] for it in _TEXTS] + [[system("s"), *[user("q y"), assistant("y é")] * 2]]
    tokenizer = Tokenizer(own)
    with patch("distrl.runtime.data.loading.Tokenizer", lambda _: tokenizer):
        fast = list(map(outcome, cases))
        assert any(tokenizer.frames.values())
        assert tokenizer._speller.works
        with patch.object(chats, "is_ordinary", lambda _: False), patch.object(tokenizer._speller, "works", False):
            assert json.dumps(fast) == json.dumps(list(map(outcome, cases)))
