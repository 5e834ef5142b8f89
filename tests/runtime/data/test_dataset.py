import json
from dataclasses import replace

import pytest
import torch

from distrl.compiler.plan.experiment import Data
from distrl.compiler.plan.model import Model
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from tests.runtime.data.models import ARCHITECTURE, CHATML, all_rows, assistant, marked, model_with_tokenizer, user

ASKED = "<s><start>user\nq<end>\n<start>assistant\n"


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("prompts", {"prompt": "q"}, ["<s>q"]),
        ("prompts", {"prompt": [user("q")]}, [ASKED]),
        ("prompts", {"prompt": [user([{"type": "text", "text": "q"}]), assistant("so")]}, [ASKED + "so"]),
        ("examples", {"text": "né"}, ["<s>[né</s>]"]),
        ("examples", {"text": "a</s>"}, ["<s>[a</s>]"]),
        ("examples", {"prompt": "q:", "completion": 7}, ["<s>q:[7</s>]"]),
        ("examples", {"prompt": "q: ", "completion": "yes"}, ["<s>q:[ yes</s>]"]),
        ("examples", {"prompt": "q", "messages": [user("q"), assistant("q")]}, [ASKED + "[q<end>]\n"]),
        (
            "examples",
            {"messages": [user("q"), assistant(""), user("b"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]},
            [ASKED + "<end>\n<start>user\nb<end>\n<start>assistant\n[f()<end>]\n"],
        ),
        (
            "examples",
            {"prompt": [user("q"), assistant("a"), user("b")], "completion": [assistant("c")]},
            [ASKED + "a<end>\n<start>user\nb<end>\n<start>assistant\n[c<end>]\n"],
        ),
        ("pairs", {"prompt": "q:", "chosen": "ab", "rejected": "ac"}, ["<s>q:[ab</s>]", "<s>q:[ac</s>]"]),
        ("pairs", {"chosen": "q:ab", "rejected": "q:c"}, ["<s>q:[ab</s>]", "<s>q:[c</s>]"]),
    ],
)
def test_only_what_the_model_should_write_is_trained(load, model, kind, row, expected):
    assert marked(all_rows(load([row], kind=kind)), model) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": [assistant("ab")], "rejected": [assistant("a")]},
        {"prompt": [user("q")], "chosen": "ab", "rejected": "a"},
        {"prompt": "q", "chosen": [assistant("ab")], "rejected": [assistant("a")]},
        {"chosen": [user("q"), assistant("ab")], "rejected": [user("q"), assistant("a")]},
        {"prompt": "q", "chosen": [user("q"), assistant("ab")], "rejected": [user("q"), assistant("a")]},
    ],
)
def test_every_form_of_a_pair_gives_the_same_rows(load, model, row):
    batch = all_rows(load([row, row], kind="pairs"))
    assert marked(batch, model) == [ASKED + "[ab<end>]\n", ASKED + "[a<end>]\n"] * 2
    assert batch["group"].tolist() == [0, 0, 1, 1]
    assert batch["trained"].tolist() == [3, 2, 3, 2]
    assert batch["shared"].tolist() == [21] * 4
    assert batch["length"].tolist() == [25, 24, 25, 24]


TEMPLATES = {
    "drops earlier reasoning": (
        "{% for m in messages %}<start>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}"
        "<think>{{ m.content.split('|')[0] if '|' in m.content }}</think>{% endif %}"
        "{{ m.content.split('|')[-1] }}<end>{% endfor %}{% if add_generation_prompt %}<start>assistant:{% endif %}",
        "<start>user:q<end><start>assistant:a<end><start>user:r<end><start>assistant:[<think>u</think>b<end>]",
    ),
    "has no generation prompt, and changes the last question": (
        "{% for m in messages %}{% if m.role == 'user' %}({{ 'rules ' if loop.last }}{{ m.content }})"
        "{% else %}{{ m.content | trim }} </s>{% endif %}{% endfor %}",
        "(q)[t|a </s>](r)[u|b </s>]",
    ),
    "has generation markers": (
        "{% for m in messages %}<start>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
        "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
        "<start>q<end><start>[t|a<end>]<start>r<end><start>[u|b<end>]",
    ),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_assistant_turns_are_found_in_a_template_that(load, tmp_path, template):
    text, expected = TEMPLATES[template]
    model = model_with_tokenizer(tmp_path / "model", text)
    first = assistant("t|a", weight=template != "drops earlier reasoning")
    row = {"messages": [user("q"), first, user("r"), assistant("u|b")]}
    assert marked(all_rows(load([row], kind="examples", model=model)), model) == [expected]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('roles must alternate') }}", "roles must alternate")],
)
def test_a_template_that_cannot_render_a_row_names_it(load, tmp_path, template, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load([{"prompt": "q"}, {"prompt": [user("q")]}], model=model_with_tokenizer(tmp_path / "model", template))


LONG = [
    {"prompt": "a", "completion": "bc"},
    {"prompt": "de", "completion": "fghi"},
    {"prompt": "jklmn", "completion": "o"},
]


@pytest.mark.parametrize(
    ("mode", "expected", "notes"),
    [
        ("drop", ["<s>a[bc</s>]"], ["dropped 2 rows of more than 5 tokens"]),
        ("truncate_left", ["<s>a[bc</s>]", "f[ghi</s>]", "lmn[o</s>]"], ["cut 2 rows"]),
        ("truncate_right", ["<s>a[bc</s>]", "<s>de[fg]"], ["cut 2 rows", "dropped 1 row with no token to train on"]),
    ],
)
def test_overlong_rows_are_dropped_or_cut(load, model, mode, expected, notes):
    dataset = load(LONG, kind="examples", max_tokens=5, overlong=mode)
    assert marked(all_rows(dataset), model) == expected
    assert all(part in note for part, note in zip(notes, dataset.notes, strict=True))


def test_overlong_rows_are_an_error_by_default(load):
    with pytest.raises(InputError, match=r"row 2: it has 8 tokens.*2 of 3 rows too long.*`max_tokens` to 8"):
        load(LONG, kind="examples", max_tokens=5)


def test_a_cut_pair_keeps_one_prompt(load, model):
    row = {"prompt": "abcd", "chosen": "ef", "rejected": "g"}
    batch = all_rows(load([row], kind="pairs", max_tokens=5, overlong="truncate_left"))
    assert marked(batch, model) == ["cd[ef</s>]", "cd[g</s>]"]
    assert batch["shared"].tolist() == [2, 2]


def test_too_few_rows_says_where_the_others_went(load):
    with pytest.raises(InputError, match=r"(?s)takes 2 rows, and only 1 can be used.*dropped 2 rows"):
        load(LONG, kind="examples", max_tokens=5, overlong="drop", batch=2)


def test_each_pass_is_shuffled_anew_and_any_draw_can_be_repeated(load):
    rows = [{"prompt": f"p{index}"} for index in range(23)]

    def drawn(dataset, draws):
        return [record["prompt"] for draw in draws for record in dataset.batch(range(5 * draw, 5 * draw + 5))["record"]]

    dataset = load(rows, batch=5, shuffle=True)
    rows_drawn = drawn(dataset, range(10))
    first, second = rows_drawn[:23], rows_drawn[23:46]
    assert (len(dataset), len(set(first)), len(set(second))) == (23, 23, 23)
    assert first != second
    assert drawn(load(rows, batch=5, shuffle=True), [6, 1]) == rows_drawn[30:35] + rows_drawn[5:10]
    assert drawn(load(rows, batch=5, shuffle=True, seed=1), range(4)) != first[:20]
    in_order = load(rows, batch=5)
    assert drawn(in_order, [1, 4]) == [f"p{index}" for index in (5, 6, 7, 8, 9, 20, 21, 22, 0, 1)]
    assert [record["prompt"] for record in in_order.batch(range(21, 23))["record"]] == ["p21", "p22"]


def test_random_rows_depend_on_seed_draw_and_row_alone():
    def tokens(batch, draw, seed=0):
        data = Data(kind="random", model="m", batch=batch, max_tokens=64)
        rows = Dataset("noise", data, Model(architecture=ARCHITECTURE), seed).batch(
            range(draw * batch, (draw + 1) * batch)
        )
        assert rows["trained"].tolist() == [63] * batch
        return torch.stack(list(rows["tokens"]))

    assert torch.equal(tokens(8, 3)[:2], tokens(2, 3))
    assert len(torch.cat([tokens(2, 3), tokens(2, 4), tokens(2, 3, seed=1)]).unique(dim=0)) == 6
    assert 290 < tokens(8, 0).max() < ARCHITECTURE.vocab


def test_text_needs_a_tokenizer_that_fits_the_model(load, model, tmp_path):
    with pytest.raises(InputError, match="no `source` or `tokenizer`"):
        load([{"prompt": "q"}], model=Model(architecture=ARCHITECTURE))
    with pytest.raises(InputError, match="row 1: it has a token outside the model's vocabulary of 10"):
        load([{"prompt": "q"}], model=replace(model, architecture=replace(ARCHITECTURE, vocab=10)))
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(InputError, match=r"tokenizer.*bare|bare has no tokenizer"):
        load([{"prompt": "q"}], model=Model(architecture=ARCHITECTURE, source=str(tmp_path / "bare")))


def test_the_tokenizer_serves_generators_and_reward_models(tmp_path):
    model = model_with_tokenizer(tmp_path, CHATML)
    assert Tokenizer(model).end_tokens == {1, 3}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 2]}))
    tokenizer = Tokenizer(model)
    assert (tokenizer.end_tokens, tokenizer.size) == ({1, 2, 3}, 261)
    assert tokenizer.decode(tokenizer.encode("né , 二<end>")) == "né , 二"
    assert tokenizer.encode_scored({"prompt": "q"}, "a") == tokenizer.encode("qa")
    assert tokenizer.encode_scored({"prompt": [user("q")]}, "a") == tokenizer.encode(ASKED[3:] + "a<end>\n")
    begun = {"prompt": [user("q"), assistant("so ")]}
    assert tokenizer.encode_scored(begun, "a") == tokenizer.encode(ASKED[3:] + "so a<end>\n")
