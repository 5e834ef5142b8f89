"""Tools and classes, ours and those of other libraries, and what becomes of their failures."""

import socket
import subprocess
import sys

import pytest
from transformers.utils import get_json_schema

from distrl.runtime import redaction
from distrl.runtime.episodes.calling import CallFailure
from distrl.runtime.episodes.environment import Environment
from distrl.runtime.errors import InputError
from distrl.runtime.user_code import load_symbol
from tests.runtime.episodes.support import END, ROOMS, call, results, role_in

DONE = "Done." + END
TOOLS = '''
import asyncio, sys, time
from typing import Literal

def add(a: int, b: float = 0.5, unit: Literal["m", "s"] = "m", tags: list[str] | None = None) -> dict:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
        unit: Of both.
        tags: Any.
    """
    return {"sum": a + b}

def scaled(a: int, seed, scale) -> str:
    "Scales."
    return f"{a * scale} {seed}"

def fail(how: str):
    "Fails."
    while how == "spin":
        pass
    {"exit": sys.exit, "stop": lambda: next(iter(())), "raise": lambda: 1 / 0}[how]()

async def doze():
    "Never returns."
    await asyncio.sleep(100)

def repeat(text: str, times: int) -> str:
    "Repeats."
    return "start" + text * times + "end"
'''
GAME = """
import asyncio, threading
log = []

class Guess:
    def __init__(self, hint="Higher."):
        self.hint, self.threads = hint, {threading.get_ident()}
    def reset(self, secret: int, seed, opening=None):
        self.secret, self.seed = secret, seed
        return opening
    def step(self, reply):
        self.threads.add(threading.get_ident())
        right = int(reply) == self.secret
        return self.hint, 1 if right else -0.25, right
    def close(self):
        log.append(len(self.threads))

class Counter:
    def reset(self, **kwargs):
        self.count, self._hidden = 0, 1
        return f" Count to {kwargs['target']}."
    async def increment(self, step: int) -> int:
        "Adds to the counter."
        self.count += step
        return self.count
    def get_reward(self):
        return self.count / 10
"""
VERL = """
from types import SimpleNamespace
log = []

class Schema:
    def model_dump(self, **_):
        return {"type": "function", "function": {"name": "check", "description": "Checks.", "parameters": {}}}

class Check:
    def __init__(self, config, tool_schema):
        self.config, self.tool_schema = config, tool_schema or Schema()
    async def create(self, instance_id=None, **kwargs):
        self.truth = kwargs["create_kwargs"]["truth"]
        return "one", SimpleNamespace(text=None)
    async def execute(self, instance_id, parameters, **kwargs):
        return SimpleNamespace(text=f"{self.config['word']} {parameters['answer'] == self.truth}"), 0.5, {}
    async def release(self, instance_id, **kwargs):
        log.append(instance_id)

class Tutor:
    def __init__(self, config):
        self.config = config
    async def start_interaction(self, instance_id=None, truth=None, **kwargs):
        self.truth = truth
    async def generate_response(self, instance_id, messages, **kwargs):
        right = messages[-1]["content"] == self.truth
        return right, "No.", float(right), {}
    async def finalize_interaction(self, instance_id, **kwargs):
        log.append("finalized")
"""
SERVER = '''
import os, sys
from mcp.server import MCPServer
from mcp.types import EmbeddedResource, TextResourceContents

server = MCPServer("rooms", log_level="CRITICAL")

@server.tool()
def floor_of(room: int) -> str:
    """Gives a room's floor."""
    if room == 666:
        os._exit(1)
    return f"floor {100 // room}"

@server.tool()
def plan() -> EmbeddedResource:
    """Gives the plan."""
    return EmbeddedResource(type="resource", resource=TextResourceContents(uri="file:///plan", text="Two floors."))

if sys.argv[1:]:
    import socket, uvicorn
    uvicorn.Server(uvicorn.Config(server.streamable_http_app())).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
'''


def module_of(symbol):
    return sys.modules[load_symbol(symbol).__module__]


def test_a_tool_is_described_as_transformers_describes_it(stage):
    role = role_in(stage.folder, TOOLS, ["add", "scaled"], args={"scale": 3})
    add, scaled = (it.schema["function"] for it in Environment(role).tools.values())
    expected = get_json_schema(load_symbol(role.tools[0]))["function"]
    for each in add["parameters"]["properties"].values():
        each.pop("default", None)
    assert add == {key: value for key, value in expected.items() if key != "return"}
    assert scaled["parameters"] == {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def test_calls_run_in_order_with_our_arguments_and_seeds_of_their_own(stage):
    role = role_in(stage.folder, TOOLS, ["add", "scaled"], args={"scale": 3})
    script = [call("add", '{"a": "2"}') + call("scaled", '{"a": 2}') * 2 + END, DONE]
    first = results(stage.play(role, script))
    assert first[0] == '{"sum": 2.5}'
    assert [it.split()[0] for it in first[1:]] == ["6", "6"]
    assert first[1] != first[2]
    assert results(stage.play(role, script)) == first


@pytest.mark.parametrize(
    ("turn", "result", "is_the_tools"),
    [
        (call("sub"), "there is no tool sub. The tools are add, fail, doze", False),
        (call("add"), "add needs the argument a. It takes a, b, unit, tags", False),
        (call("add", '{"a": 1, "c": 2}'), "add has no argument c", False),
        (call("add", '{"a": "one"}'), "the argument a of add is wrong: Input should be a valid integer", False),
        (call("add", "[1]"), "its `arguments` are no JSON object", False),
        (call("add", '{"a": "\\ud800"}'), "the tool call cannot be read", False),
        ("<tool_call>7</tool_call>", "it has no `name`", False),
        (call("fail", '{"how": "raise"}'), "ZeroDivisionError: division by zero", True),
        (call("fail", '{"how": "exit"}'), "SystemExit", True),
        (call("fail", '{"how": "stop"}'), "StopIteration", True),
        (call("fail", '{"how": "spin"}'), "`fail` did not return within the `timeout` of 0.5 s", True),
        (call("doze"), "`doze` did not return within the `timeout` of 0.5 s", True),
    ],
)
def test_a_failing_call_becomes_its_result(stage, turn, result, is_the_tools):
    role = role_in(stage.folder, TOOLS, ["add", "fail", "doze"], timeout=0.5 if "timeout" in result else 60)
    episode = stage.play(role, [turn + END, call("add", '{"a": 1}') + END, DONE])
    assert result in results(episode)[0]
    assert results(episode)[1] == '{"sum": 1.5}'
    assert (episode.account["tool_errors"], episode.truncated) == (1, False)
    assert [role.tools[0].file in it["detail"] for it in episode.account["faults"]] == [True] * is_the_tools


def test_a_secret_is_hidden_in_an_error_and_a_result_stays_as_it_is(stage, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {"hunter2"})
    turn = call("repeat", '{"text": "hunter2", "times": 1}') + call("fail", '{"how": "hunter2"}') + END
    episode = stage.play(role_in(stage.folder, TOOLS, ["repeat", "fail"]), [turn, DONE])
    assert results(episode) == ["starthunter2end", "Error: KeyError: '***'"]


def test_a_timeout_ends_the_process_that_the_call_waits_for_and_no_others(stage):
    code = """
    import subprocess
    started = []
    def run(wait: bool):
        "Runs."
        started.append(subprocess.Popen(["sleep", "30"]))
        return wait and started[-1].wait()
    """
    role = role_in(stage.folder, code, ["run"], timeout=0.5)
    stage.play(role, [call("run", '{"wait": false}') + call("run", '{"wait": true}') + END, DONE])
    with module_of(role.tools[0]).started[0] as server:
        assert server.poll() is None
        assert module_of(role.tools[0]).started[1].wait(5) is not None
        server.kill()


@pytest.mark.parametrize("times", [3000, 5_000_000])
def test_a_long_result_loses_its_middle_and_leaves_room_for_a_turn(stage, times):
    role = role_in(stage.folder, TOOLS, ["repeat"], max_tokens=1500)
    episode = stage.play(role, [call("repeat", f'{{"text": "ab", "times": {times}}}') + END, DONE], turn_tokens=100)
    (result,) = results(episode)
    assert (result[:7], result[-5:], result.count("[...]")) == ("startab", "abend", 1)
    assert len(stage.contexts[1]) == 1400
    assert not episode.truncated


def test_limits_truncate_an_episode_that_is_still_trained(stage):
    role, asking = role_in(stage.folder, ROOMS, ["room_of"], max_turns=2), call("room_of", '{"person": "Ann"}') + END
    by_turns = stage.play(role, [asking] * 9)
    assert (by_turns.truncated, by_turns.account["turns"], len(results(by_turns))) == (True, 2, 2)
    stage.assert_trained_as_sampled(by_turns)
    first = len(stage.contexts[0]) + len(stage.sampled[0])
    cut = stage.play(role, [asking], turn_tokens=len(stage.sampled[0]) - 1)
    assert (cut.truncated, results(cut)) == (True, [])
    for room in (0, 5, 40):
        full = stage.play(role_in(stage.folder, ROOMS, ["room_of"], max_tokens=first + room), [asking] * 9)
        assert full.truncated
        assert max(full.segments) <= first + room
        stage.assert_trained_as_sampled(full)
    with pytest.raises(CallFailure, match=r"its prompt and tools have \d+ tokens, and `max_tokens` is 99"):
        stage.play(role_in(stage.folder, ROOMS, ["room_of"], max_tokens=99), [])


def test_a_class_plays_on_one_thread_and_rewards_each_turns_last_token(stage):
    role = role_in(stage.folder, GAME, cls="Guess", args={"hint": "More."})
    episode = stage.play(role, ["3" + END, "<think>\n9?\n</think>\n17" + END], {"Secret": "17"})
    assert [it["content"] for it in episode.messages[1:4]] == ["3", "More.", "17"]
    assert episode.rewards == [0, -0.25, *[0] * (len(stage.sampled[1]) - 1), 1]
    assert episode.account["attributes"] == {"hint": "More.", "secret": 17, "seed": 2}
    assert module_of(role.environment_class).log == [1]


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        (" Go.", ["Where is Ann? Go."]),
        ([{"type": "text", "text": " Go."}], ["Where is Ann? Go."]),
        ([{"role": "user", "content": "Go."}], ["Where is Ann?", "Go."]),
        ([{"role": "system", "content": "Rules."}, {"role": "user", "content": "Go."}], ["Rules.", "Go."]),
    ],
)
def test_what_reset_returns_opens_the_episode(stage, opening, expected):
    episode = stage.play(role_in(stage.folder, GAME, cls="Guess"), ["1" + END], {"secret": 1, "opening": opening})
    assert [it["content"] for it in episode.messages[:-2]] == expected


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (("int(reply)", "1 / 0"), "`step` raised ZeroDivisionError"),
        ((", right\n", "\n"), r"`step` did not return \(observation, reward, done\)"),
        (("1 if right", "float('nan') if right"), "`step` returned a reward that is no finite number"),
        (("return opening", "return 'Go.', {}"), "`reset` returned a tuple"),
        (("return opening", "raise KeyError"), "`reset` raised KeyError"),
    ],
)
def test_a_failing_method_fails_the_episode_and_close_still_runs(stage, edit, what):
    role = role_in(stage.folder, GAME.replace(*edit), cls="Guess")
    with pytest.raises(CallFailure, match=what):
        stage.play(role, ["1" + END], {"secret": 1})
    assert module_of(role.environment_class).log == [1]


def test_a_class_of_trls_has_its_methods_as_tools(stage):
    script = [call("increment", '{"step": 2}') * 2 + END, DONE]
    episode = stage.play(role_in(stage.folder, GAME, cls="Counter"), script, {"target": 4})
    assert episode.messages[0]["content"] == "Where is Ann? Count to 4."
    assert (results(episode), episode.account["reward"], episode.account["attributes"]) == (
        ["2", "4"],
        0.4,
        {"count": 4},
    )


def test_verls_tools_and_interactions_are_called_as_verl_calls_them(stage):
    role = role_in(stage.folder, VERL, ["Check"], "Tutor", args={"word": "It is"})
    extra = {"tools_kwargs": {"check": {"create_kwargs": {"truth": "7"}}}, "interaction_kwargs": {"truth": "7"}}
    episode = stage.play(role, [call("check", '{"answer": "7"}') + END, "6" + END, "7" + END], {"extra_info": extra})
    assert (results(episode), [it for it in episode.rewards if it]) == (["It is True"], [0.5, 1])
    assert module_of(role.tools[0]).log == ["one", "finalized"]


def test_tools_that_cannot_be_described_are_refused_as_they_load(stage):
    for code, message in [
        ("def a(b: int): pass", "`a` has no docstring"),
        ("def a(b):\n  'A.'", "`a` has no type hint for `b`"),
        ("import threading\ndef a(b: threading.Thread):\n  'A.'", "a type hint that JSON cannot express"),
    ]:
        with pytest.raises(InputError, match=message):
            Environment(role_in(stage.folder, code, ["a"]))


@pytest.mark.slow
def test_a_real_mcp_server_gives_tools_and_is_started_again_when_it_dies(stage, tmp_path):
    (tmp_path / "my server.py").write_text(SERVER)
    role = role_in(stage.folder, ROOMS, ["room_of"], mcp=("python 'my server.py'",), folder=str(tmp_path))
    calls = [call("floor_of", f'{{"room": {room}}}') for room in (20, 0, 666, 50)]
    episode = stage.play(role, ["".join(calls) + call("room_of", '{"person": "Ann"}') + call("plan") + END, DONE])
    found = results(episode)
    assert (found[0], found[3:]) == ("floor 5", ["floor 2", "13", "Two floors."])
    assert all(it.startswith("Error: ") for it in found[1:3])
    assert "Gives a room's floor." in stage.inner.decode(stage.contexts[0])


@pytest.mark.slow
def test_an_mcp_server_at_a_url(stage, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as held, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        role, other = (
            role_in(stage.folder, "", mcp=(f"http://127.0.0.1:{it.getsockname()[1]}/mcp",)) for it in (held, deaf)
        )
        command = [sys.executable, tmp_path / "server.py", str(held.fileno())]
        with subprocess.Popen(command, pass_fds=[held.fileno()]) as server:
            try:
                assert results(stage.play(role, [call("floor_of", '{"room": 25}') + END, DONE])) == ["floor 4"]
            finally:
                server.kill()
        with pytest.raises(InputError, match=f"the MCP server `{other.mcp[0]}` gave no tools"):
            stage.play(other, [])
