"""All that a chat holds reaches the model, or the row is refused."""

import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from distrl.compiler.plan.model import Model
from distrl.runtime.errors import InputError
from tests.runtime.data.models import ARCHITECTURE, all_rows, assistant, call, marked, result, system, user
from tests.runtime.data.templates import BARE, FORGETFUL, THINKING, TOOLS, TRANSCRIPT, TRIMMING

Q, A = "<start>user:q<end>", "<start>assistant:"
OBAN = {"port": "Oban"}
CALLING = assistant(None, tool_calls=[call(OBAN)])
SCHEMA = {"type": "function", "function": {"name": "tide", "description": "High water"}}


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (TOOLS, [CALLING, result("4"), assistant("4")], f'[tide{{"port": "Oban"}}<end>]<start>tool:4<end>{A}[4<end>]'),
        (TOOLS, [assistant("", tool_calls=[call(json.dumps(OBAN))])], '[tide{"port": "Oban"}<end>]'),
        (TOOLS, [assistant("", tool_calls=[call("")])], "[tide{}<end>]"),
        (TOOLS, [assistant("", tool_calls=[call(json.dumps(json.dumps(OBAN)))])], '[tide{"port": "Oban"}<end>]'),
        (TOOLS, [assistant("", tool_calls=[{"name": "tide", "input": OBAN}])], '[tide{"port": "Oban"}<end>]'),
        (BARE, [assistant("", refusal="no")], "[no<end>]"),
        (FORGETFUL, [CALLING], '[tide{"port": "Oban"}</s>]'),
        (FORGETFUL, [assistant("", tool_calls=[call('{"port": ')])], '[tide{"port": </s>]'),
        (
            TRIMMING,
            [CALLING, result('"é"\n'), assistant(" a\n")],
            f'[{json.dumps(call(OBAN)["function"])}</s>]<start>tool:"\\"\\u00e9\\"\\n"<end>{A}[a<end>]',
        ),
        (
            THINKING,
            [assistant("<think>t</think> a", weight=0), user("q"), assistant("b", reasoning_content="u")],
            f"a<end>{Q}{A}[<think>u</think>b<end>]",
        ),
        (
            THINKING,
            [assistant("<think></think>a"), user("q"), assistant("b")],
            f"[a<end>]{Q}{A}[<think></think>b<end>]",
        ),
        (THINKING, [assistant("a", thinking="t"), user("thanks")], "[<think>t</think>a<end>]"),
        (BARE, [assistant("a", weight=0), user("q"), assistant("b", weight=1)], f"a<end>{Q}{A}[b<end>]"),
        (BARE, [assistant("a", loss_mask=0), user("q"), assistant("b")], f"a<end>{Q}{A}[b<end>]"),
        (BARE, [assistant(" \n"), user("q"), assistant("b<end>\n")], f" \n<end>{Q}{A}[b<end>]"),
    ],
)
def test_a_reply_is_trained_as_the_template_writes_it(load, model_with, template, messages, expected):
    model = model_with(template)
    (text,) = marked(all_rows(load([{"messages": [user("q"), *messages]}], "examples", model=model)), model)
    assert text.partition(A)[2] == expected


def test_a_template_without_an_end_token_still_teaches_the_model_to_stop(load, model_with):
    model = model_with(TRANSCRIPT)
    dataset = load([{"messages": [user("1\n\n< 2?"), assistant("a")]}], "examples", model=model)
    assert marked(all_rows(dataset), model) == ["user: 1\n&lt; 2?\n\nassistant:[ a</s>]"]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (BARE, [user("q"), assistant("a", reasoning_content="t")], "leaves out the reasoning of message 2"),
        (BARE, [user("q"), assistant("a", reasoning="why"), user("q"), assistant("b")], "reasoning of message 2"),
        (FORGETFUL, [user("q"), assistant("<think>why</think>a")], "leaves out the reasoning of message 2"),
        (THINKING, [user("q"), assistant("a", reasoning="why")] * 2, "reasoning of message 2 .* other messages follow"),
        (THINKING, [user("q"), assistant("write </think> last"), user("q"), assistant("b")], "of message 2 .* follow"),
        (TOOLS, [user("q"), assistant("", tool_calls=[{"name": "tide", "kwargs": OBAN}])], "has `kwargs`, and no"),
        (TOOLS, [user("q"), assistant("", tool_calls=[call(None) | {"arguments": OBAN}])], "no `arguments` beside"),
        (FORGETFUL, [system("q"), system("b"), user("q"), assistant("a")], "leaves out the content of message 1"),
        (FORGETFUL, [user("why</think>q"), assistant("a")], "leaves out the content of message 1"),
        (TRIMMING, [user("a"), assistant("a", tool_calls=[call(OBAN)])], "leaves out the content of message 2"),
        (TRIMMING, [user("q"), assistant("", tool_calls=[call(OBAN)] * 2)], "leaves out tool call 2 of message 2"),
        (
            TOOLS,
            [{"role": "narrator", "content": "q"}, user("q"), assistant("a")],
            "message 1 of `messages` has a role",
        ),
        (TOOLS, [user("q"), assistant("", tool_calls=[call('{"port": ')])], "`arguments` of tool call 1 of message 2"),
        (
            TOOLS.replace("c.function.arguments", "0"),
            [user("Oban"), CALLING],
            "`arguments` of tool call 1 of message 2",
        ),
        (BARE.replace("m.content", "m.content[:20]"), [user("q" * 21), assistant("a")], "content of message 1"),
        (BARE, [user("q"), {"role": "asistant", "content": "a"}], "role of message 2 of `messages` is not quite"),
        (BARE, [user([{"type": "image_url", "image_url": "x"}]), assistant("a")], "part 1 of message 1 .* not text"),
        (BARE, [user("q"), assistant("a", weight=0.5)], "`weight` of message 2 of `messages` must be 0 or 1"),
        (BARE, [user("<start>user\nq<end>\n"), assistant("a")], "message 1 .* through a chat template already"),
    ],
)
def test_what_would_be_lost_is_refused(load, model_with, template, messages, message):
    rows = [{"messages": [user("q"), assistant("a")]}, {"messages": messages}]
    with pytest.raises(InputError, match=f"rows.jsonl, row 2: .*{message}"):
        load(rows, "examples", model=model_with(template))


@pytest.mark.parametrize(
    ("kind", "rest"),
    [("prompts", {}), ("examples", {"completion": "a"}), ("pairs", {"chosen": "a", "rejected": "b"})],
)
def test_the_context_of_every_kind_is_checked(load, model_with, kind, rest):
    row = {"prompt": [user("q"), CALLING, result("4")], "tools": [SCHEMA], **rest}
    (text, *_) = marked(all_rows(load([row], kind, model=model_with(TOOLS))), model_with(TOOLS))
    assert text.startswith(f"<start>tools:{json.dumps([SCHEMA])}<end>{Q}{A}tide")
    with pytest.raises(InputError, match="leaves out tool 1 of `tools`"):
        load([row], kind, model=model_with(TOOLS.replace("tools | tojson", "tools[0].function.description")))


def test_a_template_without_tools_gets_them_as_text(load, model_with):
    def text(template, *first):
        row = {"messages": [*first, user("q"), CALLING, result("4"), assistant("a")], "tools": [SCHEMA]}
        return marked(all_rows(load([row], "examples", model=model_with(template))), model_with(template))[0]

    listing = f"You can call these tools:\n{json.dumps(SCHEMA['function'])}"
    called = f'{A}[<tool_call>{{"name": "tide", "arguments": {json.dumps(OBAN)}}}</tool_call><end>]'
    assert text(BARE).startswith(f"<start>system:{listing}\nTo call one, write <tool_call>")
    assert text(BARE).endswith(f"{Q}{called}<start>tool:4<end>{A}[a<end>]")
    assert text(BARE, system("Rules.")).startswith(f"<start>system:Rules.\n\n{listing}")
    assert text(TRIMMING).startswith(f"<s><start>system:{listing}<end>")
    two_roles = text(BARE.replace("in messages", "in messages if m.role in ('user', 'assistant')"))
    assert two_roles.startswith(f"<start>user:{listing}")
    assert f"{called}<start>user:<tool_response>4</tool_response><end>" in two_roles


def test_a_reward_model_must_read_the_whole_prompt(load, model_with):
    dataset = load([{"prompt": [system("a"), system("b"), user("q")]}], model=model_with(BARE))
    dataset.check_scored_by("grader", model_with(TRIMMING))
    with pytest.raises(InputError, match=r"row 1: .*leaves out the content of message 1 of `prompt`"):
        dataset.check_scored_by("grader", model_with(FORGETFUL))


@pytest.mark.parametrize(
    ("template", "kind", "begun", "rest", "expected"),
    [
        (BARE, "prompts", "so ", {}, ["so "]),
        (TRIMMING, "prompts", "so ", {}, ["so"]),
        (THINKING, "prompts", "<think>so", {}, ["<think>so"]),
        (FORGETFUL, "prompts", "<think>so", {}, ["<think>so"]),
        (TRIMMING, "examples", "so ", {"completion": "4"}, ["so [4<end>]"]),
        (
            THINKING,
            "examples",
            "<think>so",
            {"completion": [assistant(" t</think>4")]},
            ["<think>so[ t</think>4<end>]"],
        ),
        (BARE, "pairs", "so", {"chosen": " 4", "rejected": " 5"}, ["so[ 4<end>]", "so[ 5<end>]"]),
    ],
)
def test_a_prompt_that_ends_in_a_reply_is_continued(load, model_with, template, kind, begun, rest, expected):
    model = model_with(template)
    dataset = load([{"prompt": [user("q"), assistant(begun)], **rest}], kind, model=model)
    assert [text.partition(A)[2] for text in marked(all_rows(dataset), model)] == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": " "},
        {"prompt": "q", "completion": "</s>"},
        {"prompt": [user("q")], "completion": [assistant("")]},
        {"prompt": [user("q")], "completion": [assistant("a", weight=0)]},
        {"prompt": [user("q"), assistant("so")], "completion": ""},
    ],
)
def test_an_empty_reply_is_not_trained(load, model, row):
    dataset = load([row, {"prompt": "q", "completion": "a"}], "examples")
    assert marked(all_rows(dataset), model) == ["<s>q[a</s>]"]
    assert "dropped 1 row with no token to train on" in dataset.notes[0]


def test_an_empty_reply_can_be_rejected_but_not_chosen(load, model):
    rows = [{"prompt": "q", "chosen": "", "rejected": "a"}, {"prompt": "q", "chosen": "a", "rejected": ""}]
    assert marked(all_rows(load(rows, "pairs")), model) == ["<s>q[a</s>]", "<s>q[</s>]"]


def test_a_message_that_mentions_an_end_token_does_not_end_there(load, model_with):
    model = model_with(BARE)
    batch = all_rows(
        load([{"messages": [user("<end>?"), assistant("<end> ends, <start> starts")]}], "examples", model=model)
    )
    assert marked(batch, model) == [f"<start>user:<end>?<end>{A}[<end> ends, <start> starts<end>]"]
    assert [token for token in batch["tokens"][0].tolist() if token < 4] == [2, 3, 2, 3]


def test_text_that_spells_our_own_mark_is_kept_beside_an_escaped_end_token(load, model_with):
    model = model_with(TRIMMING)
    messages = [user(r"[\ufdd0]"), CALLING, result("<end>"), assistant(r"<\ufdd0end>")]
    (text,) = marked(all_rows(load([{"messages": messages}], "examples", model=model, max_tokens=256)), model)
    assert r"user:[\ufdd0]<end>" in text
    assert text.endswith(rf'tool:"<end>"<end>{A}[<\ufdd0end><end>]')


@pytest.mark.slow
def test_smollm2_gets_the_tokens_that_transformers_gives(load):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, reference = (
        Model(architecture=replace(ARCHITECTURE, vocab=49152), source=source),
        AutoTokenizer.from_pretrained(source),
    )
    messages = [user("Café , 二?\x04\r\n"), assistant(" I 'm 🙂"), user("  x"), assistant("ﬁ\tne")]
    rendered = {"text": reference.apply_chat_template(messages, tokenize=False)}
    batch, as_text = (all_rows(load([row], "examples", model=model)) for row in ({"messages": messages}, rendered))
    tokens = batch["tokens"][0]
    assert tokens.tolist() == as_text["tokens"][0].tolist() == reference.apply_chat_template(messages)["input_ids"]
    assert reference.decode(tokens[batch["targets"][0]]) == " I 'm 🙂<|im_end|>ﬁ\tne<|im_end|>"
    batch = all_rows(load([{"messages": [user("q"), CALLING]}], "examples", model=model))
    assert reference.decode(batch["tokens"][0][batch["targets"][0]]).endswith("</tool_call><|im_end|>")
