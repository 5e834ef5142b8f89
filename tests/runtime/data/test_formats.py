"""A chat gives the same tokens in every format that people save it in."""

import csv
import io
import json

import numpy as np
import pytest

from distrl.runtime.errors import InputError
from tests.runtime.data.models import all_rows, assistant, call, marked, result, system, user
from tests.runtime.data.templates import THINKING, TOOLS

FUNCTION = {"name": "tide", "description": "High water"}
TOOLS_LISTED = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = '{"port": "Oban"}'
WITH_TOOLS = (
    f"<start>tools:{json.dumps(TOOLS_LISTED)}<end><start>system:s<end><start>user:q<end>"
    f'<start>assistant:[tide{ARGUMENTS}<end>]<start>tool:{{"at": 4}}<end><start>assistant:[it\'s 4<end>]'
)


def said(*turns):
    return [{"from": role, "value": value} for role, value in turns]


CHATS = {
    "OpenAI": {
        "tools": TOOLS_LISTED,
        "messages": [
            {"role": "developer", "content": "s"},
            user([{"type": "input_text", "text": "q"}]),
            assistant(None, tool_calls=[call(ARGUMENTS) | {"id": "1"}], refusal=None),
            result({"at": 4}) | {"tool_call_id": "1"},
            assistant([{"type": "text", "text": "it's"}, {"type": "text", "text": " 4"}], weight=1),
        ],
    },
    "OpenAI's functions": {
        "functions": [FUNCTION],
        "messages": [
            system("s"),
            {"role": "User", "content": "q"},
            assistant(None, function_call={"name": "tide", "arguments": ARGUMENTS}),
            {"role": "function", "name": "tide", "content": '{"at": 4}'},
            assistant("it's 4"),
        ],
    },
    "ShareGPT": {
        "system": "s",
        "tools": json.dumps([FUNCTION]),
        "conversations": said(
            ("human", "q"),
            ("function_call", f'{{"name": "tide", "arguments": {ARGUMENTS}}}'),
            ("observation", '{"at": 4}'),
            ("gpt", "it's 4"),
        ),
    },
}


def as_csv(row, printed):
    content = io.StringIO()
    cells = [value if isinstance(value, str) else printed(value) for value in row.values()]
    csv.writer(content).writerows([[name.title() for name in row], cells])
    return content.getvalue().encode()


def as_frame(value):
    if isinstance(value, dict):
        return {key: as_frame(it) for key, it in value.items()}
    return np.array([as_frame(it) for it in value]) if isinstance(value, list) else np.nan if value is None else value


SAVED = {"JSON": json.dumps, "Python": str, "NumPy": lambda value: str(as_frame(value))}


@pytest.mark.parametrize("saved", [None, *SAVED])
@pytest.mark.parametrize("chat", CHATS)
def test_a_chat_with_tools_reads_the_same(load, model_with, chat, saved):
    model = model_with(TOOLS)
    content, file = (as_csv(CHATS[chat], SAVED[saved]), "a.csv") if saved else ([CHATS[chat]], "a.jsonl")
    assert marked(all_rows(load(content, "examples", file, model)), model) == [WITH_TOOLS]


S, Q, A = "<start>system:s<end>", "<start>user:q<end>", "<start>assistant:"
PAIR = [f"{S}{Q}{A}[a<end>]", f"{S}{Q}{A}[b<end>]"]
TITLED = {"text": "title", "conversations": said(("human", "q"), ("gpt", "a"))}
DOLLY = {"instruction": "q", "context": "c", "response": "a"}
SIDES = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}


@pytest.mark.parametrize(
    ("kind", "row", "columns", "expected"),
    [
        (
            "examples",
            {"system": "s", "history": [["q", "h"]], "instruction": "add", "input": "1 2", "output": 3},
            {},
            [f"{S}{Q}{A}[h<end>]<start>user:add\n1 2<end>{A}[3<end>]"],
        ),
        ("examples", {"instruction": "q", "input": "", "output": "a", "system": None}, {}, [f"{Q}{A}[a<end>]"]),
        (
            "examples",
            {"instruction": "add", "input": "1 2", "output": "3"},
            {"prompt": "instruction", "completion": "output"},
            ["<s>add\n1 2[3</s>]"],
        ),
        ("examples", {"prompt": str([user("q")]), "completion": str([assistant("a")])}, {}, [f"{Q}{A}[a<end>]"]),
        ("examples", {"prompt": "q", "completion": str([user("a")])}, {}, [f"<s>q[{[user('a')]}</s>]"]),
        ("prompts", {"prompt": '[{"role": "admin"}]'}, {}, ['<s>[{"role": "admin"}]']),
        ("examples", {"text": "q a", "instruction": "q", "output": "a"}, {}, ["<s>[q a</s>]"]),
        ("examples", {"text": "q a", "conversations": said(("human", "q"), ("gpt", "a"))}, {}, ["<s>[q a</s>]"]),
        ("examples", TITLED, {"text": "text"}, ["<s>[title</s>]"]),
        ("examples", TITLED, {"conversations": "conversations"}, [f"{Q}{A}[a<end>]"]),
        ("examples", DOLLY, {"input": "context", "output": "response"}, [f"<start>user:q\nc<end>{A}[a<end>]"]),
        ("examples", DOLLY, {"unused": "context", "output": "response"}, [f"{Q}{A}[a<end>]"]),
        ("prompts", {"System Prompt": "s", "instruction": "q"}, {"system": "system_prompt"}, [S + Q + A]),
        ("prompts", {"system": "linux", "instruction": "q", "input": [1]}, {"os": "system", "stdin": "input"}, [Q + A]),
        ("prompts", {"prompt": "use tide", "tools": TOOLS_LISTED, "input": "1 2"}, {}, ["<s>use tide"]),
        ("prompts", {"system": "s", "instruction": "q"}, {}, [S + Q + A]),
        ("prompts", {"system": "s", "prompt": [system("s"), user("q")]}, {}, [S + Q + A]),
        ("pairs", {"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, {"instruction": "question"}, PAIR),
        ("pairs", {"system": "s", **SIDES}, {}, PAIR),
        ("pairs", {"prompt": [system("s")], **SIDES}, {}, PAIR),
        (
            "pairs",
            {
                "conversations": said(("system", "s"), ("human", "q")),
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            {},
            PAIR,
        ),
        (
            "pairs",
            {
                "input": {"messages": [system("s"), user("q")]},
                "preferred_output": [assistant("a")],
                "non_preferred_output": [assistant("b")],
            },
            {},
            PAIR,
        ),
    ],
)
def test_every_column_that_is_meant_for_the_model_reaches_it(load, model_with, kind, row, columns, expected):
    model = model_with(TOOLS)
    assert marked(all_rows(load([row], kind, model=model, columns=columns)), model) == expected


@pytest.mark.parametrize(
    ("value", "reply"),
    [(False, "<think></think>[a<end>]"), ("False", "<think></think>[a<end>]"), (None, "[<think></think>a<end>]")],
)
def test_verls_enable_thinking_reaches_the_template(load, model_with, value, reply):
    model, row = model_with(THINKING), {"messages": [user("q"), assistant("a")], "enable_thinking": value}
    assert marked(all_rows(load([row], "examples", model=model)), model) == [Q + A + reply]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("prompts", {"prompt": "q", "system": "s"}, "`system` cannot reach the model"),
        ("examples", {"prompt": "q", "completion": "a", "history": [["b", "c"]]}, "`history` cannot reach the model"),
        ("examples", {"prompt": "q", "input": "1 2", "completion": "a"}, "`input` cannot reach the model"),
        ("examples", {"prompt": "q", "completion": "a", "tools": json.dumps([FUNCTION])}, "`tools` cannot reach"),
        ("prompts", {"prompt": [user("q")], "history": [["b", "c"]]}, "`history` is read beside `instruction` alone"),
        ("prompts", {"prompt": [user("q")], "System Prompt": "s"}, "`System Prompt` would not reach the model"),
        ("examples", DOLLY | {"output": "a"}, "`context` would not reach the model"),
        ("examples", TITLED, "`conversations` would not be trained"),
        ("examples", {"text": "q", "instruction": "q", "output": "a"}, "`output` would not be trained"),
        ("examples", {"prompt": "q", "completion": "a", "messages": [system("s")]}, "`messages` would not be trained"),
        ("prompts", {"prompt": [system("a"), user("q")], "system": "s"}, "two different system prompts"),
        ("prompts", {"prompt": [user("<image>q")], "images": ["a.png"]}, "refers to `images`"),
        ("prompts", {"prompt": str([user("q"), user("r")])[:-5]}, "`prompt` begins as a list of messages"),
        ("prompts", {"prompt": [user("q"), assistant("", tool_calls=[call({})])]}, "message 2 .* cannot be continued"),
        (
            "examples",
            {"messages": [user("q"), assistant("a"), user("q")], "response": "b"},
            "`response` is not among the messages",
        ),
        ("pairs", {"question": "q", "chosen": "a", "rejected": "b"}, "`question` is in neither side"),
        ("pairs", {"prompt": "other", **SIDES}, "`prompt` is not in it"),
        (
            "examples",
            {"conversations": said(("function_call", "tide("))},
            "tool call 1 of message 1 of `conversations`",
        ),
    ],
)
def test_a_column_that_cannot_reach_the_model_is_refused(load, model_with, kind, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        load([row], kind, model=model_with(TOOLS))


def test_a_column_that_a_reward_reads_is_the_rewards(load, model):
    dataset = load([{"prompt": "q", "system": "linux"}], needs={"judge": ("system",)})
    assert marked(all_rows(dataset), model) == ["<s>q"]


def test_a_reward_that_reads_a_column_does_not_take_it_from_the_model(load, model_with):
    model, row = model_with(TOOLS), {"system": "s", "instruction": "add", "input": "1 2"}
    dataset = load([row], model=model, needs={"judge": ("system", "input")})
    assert marked(all_rows(dataset), model) == [f"{S}<start>user:add\n1 2<end>{A}"]


def test_a_mapped_system_prompt_may_be_in_some_rows_but_not_in_none(load, model_with):
    model, rows = model_with(TOOLS), [{"instruction": "q"}, {"instruction": "q", "system_prompt": "s"}]
    assert marked(all_rows(load(rows, model=model, columns={"system": "system_prompt"})), model) == [Q + A, S + Q + A]
    with pytest.raises(InputError, match="takes `system` from `rules`, which no row has"):
        load(rows[:1], model=model, columns={"system": "rules"})
