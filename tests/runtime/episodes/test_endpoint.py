"""Agents that use the official `openai` client, and OpenAI's Agents SDK, as they would with any other server."""

import textwrap

import pytest

from distrl.runtime.episodes.calling import CallFailure
from tests.runtime.episodes.families import FAMILIES
from tests.runtime.episodes.support import END, call, results, role_in
from tests.runtime.episodes.test_templates import script_of

PRELUDE = """
import json, time, openai, pytest
PARAMETERS = {"type": "object", "properties": {"person": {"type": "string", "description": "Who."}}}
TOOLS = [{"type": "function", "function": {"name": "room_of", "description": "A room.", "parameters": PARAMETERS}}]

def solve(prompt, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    messages = [{"role": "user", "content": prompt}]
    def ask(messages, **more):
        return client.chat.completions.create(model="any", messages=messages, **more).choices[0]
"""
EDITING = """
turn = ask(messages, tools=TOOLS).message
calls = [it.model_dump() | {"id": f"mine{n:05}"} for n, it in enumerate(turn.tool_calls)]
messages.append({"role": "assistant", "content": turn.content, "tool_calls": calls})
messages += [{"role": "tool", "tool_call_id": it["id"], "content": "17"} for it in calls]
messages.append(ask(messages, tools=TOOLS).message)
messages[2] = messages[2] | {"content": "(left out)"}
ask([*messages, {"role": "user", "content": "Sure?"}], tools=TOOLS)
return 0.75
"""
LIBRARY = '''
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)

@function_tool
def room_of(person: str) -> int:
    """Gives a person's room."""
    return 10 + len(person)

async def solve(prompt, base_url, api_key, streamed):
    model = OpenAIChatCompletionsModel("any", AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = Agent(name="desk", instructions="Be brief.", tools=[room_of], model=model)
    if not streamed:
        return (await Runner.run(agent, prompt)).final_output == "In yours."
    run = Runner.run_streamed(agent, prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output == "In yours."
'''


def agent(stage, body, is_async=False, **settings):
    code = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")
    return role_in(
        stage.folder, code.replace("def solve", "async def solve") if is_async else code, agent="solve", **settings
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_goes_on_in_its_segment_until_its_history_is_edited(stage_of, name):
    stage = stage_of(name)
    episode = stage.play(agent(stage, EDITING), script_of(name)[1])
    stage.assert_trained_as_sampled(episode)
    assert episode.segments == [len(stage.contexts[at]) + len(stage.sampled[at]) for at in (1, 2)]
    assert "(left out)" in stage.inner.decode(stage.contexts[2])
    assert (episode.account["reward"], episode.account["turns"]) == (0.75, 3)
    assert [it[2]["content"] for it in (*episode.account["other_conversations"], episode.messages)] == [
        "17",
        "(left out)",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_third_party_agent_library_drives_an_episode(stage, streamed):
    role = role_in(stage.folder, LIBRARY, agent="solve", args={"streamed": streamed})
    episode = stage.play(role, script_of("qwen3")[1])
    stage.assert_trained_as_sampled(episode)
    assert (episode.account["reward"], results(episode), len(episode.segments)) == (1, ["13", "15"], 1)


def test_sub_agents_and_repeated_requests_get_segments_and_seeds_of_their_own(stage):
    body = """
    first = ask(messages).message
    ask([{"role": "user", "content": "Help."}])
    ask(messages)
    ask([*messages, first, {"role": "user", "content": "More."}])
    """
    episode = stage.play(agent(stage, body), [f"Turn {number}.{END}" for number in range(4)])
    stage.assert_trained_as_sampled(episode)
    assert (len(episode.segments), len(set(stage.seeds)), episode.account["reward"]) == (3, 4, None)
    assert [it["content"] for it in episode.messages] == ["Where is Ann?", "Turn 0.", "More.", "Turn 3."]


def test_a_request_may_lower_the_limit_and_add_a_stop(stage):
    body = """
    assert [it.id for it in client.models.list()] == ["policy"]
    short = ask(messages, max_tokens=3, temperature=0)
    assert (short.message.content, short.finish_reason) == ("One", "length")
    stopped = ask(messages, stop=", t")
    assert (stopped.message.content, stopped.finish_reason) == ("One", "stop")
    ask([*messages, stopped.message, {"role": "user", "content": "On."}], tools=TOOLS, tool_choice="none")
    """
    episode = stage.play(agent(stage, body), ["One, two" + END] * 2 + [call("room_of") + END])
    stage.assert_trained_as_sampled(episode)
    assert not episode.truncated
    assert "tool_calls" not in episode.messages[-1]


def test_what_cannot_be_served_is_refused_with_its_cause(stage):
    body = """
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    for more, cause in [
        ({"n": 2}, "`n` must be 1"),
        ({"response_format": {"type": "json_object"}}, "`response_format` must be text"),
        ({"tools": TOOLS, "tool_choice": "required"}, "`tool_choice` must be auto"),
        ({"max_tokens": 0}, "`max_tokens` is wrong"),
        ({"messages": []}, "`messages` is empty"),
        ({"messages": [image]}, "part 1 of message 1 is not text"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(**{"messages": messages} | more)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sk-other").models.list()
    with pytest.raises(openai.NotFoundError, match="/v1/responses"):
        client.responses.create(model="any", input="Hi")
    return 1
    """
    episode = stage.play(agent(stage, body), [])
    assert (episode.segments, episode.account["reward"]) == ([], 1)


@pytest.mark.parametrize("limit", [{"max_turns": 3}, {"max_tokens": 100}])
def test_an_agent_that_raises_at_a_limit_is_truncated_and_trained(stage, limit):
    body = """
    while True:
        try:
            messages += [ask(messages).message, {"role": "user", "content": "On."}]
        except openai.BadRequestError as error:
            assert error.code == "context_length_exceeded"
            raise
    """
    episode = stage.play(agent(stage, body, **limit), ["Yes." + END] * 9)
    stage.assert_trained_as_sampled(episode)
    assert (episode.truncated, episode.account["reward"], episode.account["turns"]) == (True, 0, 3)


@pytest.mark.long
@pytest.mark.parametrize("is_async", [False, True], ids=["on a thread", "blocking the loop"])
def test_waiting_for_the_generator_never_counts(stage, is_async):
    stage.play(agent(stage, "ask(messages)"), ["Warm." + END])
    role = agent(stage, "ask(messages)\nreturn 1", is_async, timeout=3)
    assert stage.play(role, ["Late." + END], delay=3.5).account["reward"] == 1


def test_an_agents_own_time_counts(stage):
    with pytest.raises(CallFailure, match=r"`solve` did not return within the `timeout` of 0\.3 s"):
        stage.play(agent(stage, "while True: time.sleep(0.01)", timeout=0.3), [])


@pytest.mark.long
def test_a_turn_that_the_client_gave_up_on_is_not_trained(stage):
    body = """
    with pytest.raises(openai.APITimeoutError):
        ask(messages, timeout=1)
    time.sleep(0.5)
    ask(messages)
    """
    episode = stage.play(agent(stage, body), ["Once." + END], delay=3)
    stage.assert_trained_as_sampled(episode)
    assert episode.account["turns"] == 1


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ("ask(messages, max_tokens=3)\nraise ConnectionError", "raised ConnectionError"),
        ("ask(messages)\nwith pytest.raises(openai.BadRequestError): ask(messages)\nrun_tsets()", "raised NameError"),
        ("ask(messages)\nwhile True: time.sleep(0.01)", "did not return"),
    ],
)
def test_a_limit_hides_no_other_failure(stage, body, what):
    with pytest.raises(CallFailure, match=what):
        stage.play(
            agent(stage, body, max_turns=1, timeout=1 if "sleep" in body else 60),
            ["Too long to end." + END],
            turn_tokens=8,
        )


def test_an_agent_that_raises_at_a_cut_turn_gets_the_fallback_and_is_shown(stage):
    role = agent(stage, "json.loads(ask(messages).message.content)", fallback=-2)
    episode = stage.play(role, ["[1, 2, 3]" + END], turn_tokens=4)
    assert (episode.truncated, episode.account["reward"], sum(episode.targets)) == (True, -2, 4)
    assert [it["what"] for it in episode.account["faults"]] == ["`solve` raised JSONDecodeError"]


def test_a_last_aside_is_not_taken_for_the_answer(stage):
    body = """
    rules = [{"role": "system", "content": "Solve it."}]
    ask(rules + messages)
    ask([{"role": "user", "content": "Title?"}])
    """
    episode = stage.play(agent(stage, body), ["Room 13." + END, "A search" + END])
    assert (episode.completion, len(episode.account["other_conversations"])) == ("Room 13.", 1)
