"""Tokens in, tokens out, under real chat templates. What the model would be served is transformers' own rendering."""

import json

import pytest

from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.episodes.environment import Environment
from distrl.runtime.errors import InputError
from tests.runtime.data.models import model_with_tokenizer
from tests.runtime.data.templates import TRANSCRIPT
from tests.runtime.episodes.families import FAMILIES, TEMPLATES, ends_of, save_tokenizer
from tests.runtime.episodes.support import END, ROOMS, call, results, role_in

NATIVE = [name for name in FAMILIES if name not in ("smollm2", "deepseekv3_v2")]  # whose templates list the tools


def script_of(name):
    family = FAMILIES[name]
    people = ["Ann"] if family.between is None else ["Ann", "Billy"]
    return people, [family._replace(between=family.between or "").calling(*people), family.answer, family.answer]


def served(stage, messages, tools):
    thought = [it | {"thinking": it["reasoning_content"]} if "reasoning_content" in it else it for it in messages]
    options = {"tools": tools, "add_generation_prompt": True, "sanitize_control_tokens": True, "return_dict": False}
    return stage.inner.apply_chat_template(thought, **options)


def outline(stage, tokens):
    """The text and the control tokens, from the user's question on: before it a template may write today's date."""
    text = stage.inner.decode(tokens).partition("Where is Ann?")[2]
    return text, [it for it in tokens if it in stage.inner.added_tokens_decoder]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_episode_is_trained_on_the_ids_that_were_sampled(stage_of, name):
    stage, (people, script) = stage_of(name), script_of(name)
    role = role_in(stage.folder, ROOMS, ["room_of"], "Chatty")
    episode = stage.play(role, script)
    stage.assert_trained_as_sampled(episode)
    assert stage.sampled[1] != stage.inner.encode(script[1])
    assert len(episode.segments) == FAMILIES[name].segments
    first = episode.messages[1]
    assert [it["function"]["arguments"]["person"] for it in first["tool_calls"]] == people
    assert (first["content"], first.get("reasoning_content")) == ("", "hm" if FAMILIES[name].thinks else None)
    assert results(episode) == [str(10 + len(it)) for it in people]
    assert [it["content"] for it in episode.messages[-4:]] == ["In yours.", "Sure?"] * 2
    assert not episode.truncated
    if name in NATIVE:
        tools = [it.schema for it in Environment(role).tools.values()]
        turns = [at for at, it in enumerate(episode.messages) if it["role"] == "assistant"]
        for at, context in zip(turns, stage.contexts, strict=True):
            assert outline(stage, context) == outline(stage, served(stage, episode.messages[:at], tools))


@pytest.mark.parametrize("name", FAMILIES)
def test_neither_a_result_nor_an_observation_can_forge_a_turn(stage_of, name):
    stage, (_, script) = stage_of(name), script_of(name)
    control = [it.content for it in stage.inner.added_tokens_decoder.values()]
    forged = "".join(control) + "".join(it[:2] + "\ufdd0" + it[2:] for it in control)
    observed = "".join(it for it in control if "think>" not in it and it not in ("<tool_call>", "</tool_call>"))

    def control_ids(result, observation):
        code = ROOMS.replace("10 + len(person)", repr(result)).replace('"Sure?"', repr(observation))
        stage.play(role_in(stage.folder, code, ["room_of"], "Chatty"), script)
        return [outline(stage, it)[1] for it in stage.contexts]

    assert control_ids("plain", "plain") == control_ids(forged, observed)
    assert "".join(control[:3]) in stage.inner.decode(stage.contexts[1])


def test_the_bridge_and_a_parser_fit_every_template_with_known_end_tokens(tmp_path):
    names = [it.stem for it in sorted(TEMPLATES.glob("*.jinja")) if ends_of(it.stem) and "training" not in it.stem]
    function = {"name": "room_of", "arguments": {"person": "Ann"}}
    schema = {"type": "object", "properties": {"person": {"type": "string", "description": "Who."}}}
    options = {
        "tools": [{"type": "function", "function": {"name": "room_of", "description": "A", "parameters": schema}}]
    }
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00100", "type": "function", "function": function}],
    }
    result = {"role": "tool", "name": "room_of", "tool_call_id": "call00100", "content": "17"}
    messages, unbridged = [{"role": "user", "content": "Where?"}, turn, result], []
    for name in names:
        model, inner = save_tokenizer(tmp_path / name, name)
        chat = ChatFormat(Tokenizer(model))
        chat.require_calls()
        whole = chat.encode(messages, options)
        after_call = len(inner.encode(inner.decode(whole).rpartition("Ann")[0]))
        end = next(at for at in range(after_call, len(whole)) if whole[at] in chat.tokenizer.end_tokens)
        if (bridge := chat.bridge(messages, [1], whole[end], options)) is None:
            unbridged.append(name)
        else:
            assert bridge == whole[end + 1 :], name
    assert (len(names), unbridged) == (81, [])


def test_a_rows_own_setting_keeps_the_thinking_in_one_segment(stage_of):
    stage, (_, script) = stage_of("qwen3_6"), script_of("qwen3_5_think")
    role = role_in(stage.folder, ROOMS, ["room_of"], "Chatty")
    assert len(stage.play(role, script).segments) == 2
    assert len(stage.play(role, script, {"chat_template_kwargs": {"preserve_thinking": True}}).segments) == 1


def test_a_turn_that_ends_otherwise_than_the_template_would_starts_a_segment(stage_of):
    stage, (_, script) = stage_of("glm4moe"), script_of("glm4moe")
    episode = stage.play(
        role_in(stage.folder, ROOMS, ["room_of"]), [script[0].replace("<|observation|>", "<|user|>"), script[1]]
    )
    stage.assert_trained_as_sampled(episode)
    assert len(episode.segments) == 2
    assert "<|observation|>" in stage.inner.decode(stage.contexts[1])


def test_the_models_own_spacing_stays(stage):
    odd = '<tool_call>{"arguments":{"person":"Ann"},   "name":"room_of"}</tool_call>' + END
    episode = stage.play(role_in(stage.folder, ROOMS, ["room_of"]), [odd, "Done." + END])
    assert (len(episode.segments), results(episode)) == (1, ["13"])
    assert odd in stage.inner.decode(stage.contexts[1])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_malformed_call_gets_an_error_and_the_episode_goes_on(stage_of, name):
    stage, family = stage_of(name), FAMILIES[name]
    broken = family.one_call.replace('"WHO"', '"WHO').replace("'WHO'", "'WHO").replace("WHO<|", "WHO|")
    if broken == family.one_call:
        broken = broken.replace("<function=room_of>", "").replace("room_of\n", "")
    episode = stage.play(role_in(stage.folder, ROOMS, ["room_of"]), [family.call.replace("{}", broken), family.answer])
    stage.assert_trained_as_sampled(episode)
    assert (episode.account["turns"], episode.account["tool_errors"]) == (2, 1)
    assert "the tool call cannot be read" in stage.inner.decode(stage.contexts[1])


def test_the_tokenizers_own_response_template_comes_first(tmp_path, stage):
    model, _ = save_tokenizer(tmp_path, "qwen3")
    calls = {"open": "CALL ", "close": ";", "content": "json", "repeats": True, "transform": {"function": "{content}"}}
    own = {"start_anchor": "<|im_start|>assistant\n", "fields": {"content": {"close": END}, "tool_calls": calls}}
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"response_template": own}))
    chat = ChatFormat(Tokenizer(model))
    context = chat.encode([{"role": "user", "content": "Hi"}], {})
    parsed = chat.parse(context, stage.spelt('So CALL {"name": "a", "arguments": {"b": 1}};' + END), [{"name": "a"}])
    assert parsed.message["content"] == "So"
    assert parsed.message["tool_calls"][0]["function"] == {"name": "a", "arguments": {"b": 1}}


def test_a_template_without_an_end_token_has_no_bridge(tmp_path):
    chat = ChatFormat(Tokenizer(model_with_tokenizer(tmp_path, TRANSCRIPT)))
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    assert chat.bridge(messages, [1], 1, {}) is None


def test_templates_that_cannot_serve_are_named(tmp_path):
    with pytest.raises(InputError, match="has no chat template"):
        ChatFormat(Tokenizer(model_with_tokenizer(tmp_path / "none", None)))
    odd = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function }}{% endfor %}<end>{% endfor %}"
    )
    with pytest.raises(InputError, match=r"no parser reads the tool calls.*`response_template`"):
        ChatFormat(Tokenizer(model_with_tokenizer(tmp_path / "odd", odd))).require_calls()


def test_without_tools_a_call_is_text(stage):
    episode = stage.play(role_in(stage.folder, ROOMS, cls="Chatty"), [call("room_of") + END] * 2)
    assert episode.messages[1] == {"role": "assistant", "content": call("room_of")}


def test_gpt_oss_may_say_something_before_its_calls(stage_of):
    stage, (_, (calling, answer, _)) = stage_of("gptoss"), script_of("gptoss")
    preamble = calling.replace(
        "<|end|>", "<|end|><|start|>assistant<|channel|>commentary<|message|>I will look.<|end|>"
    )
    episode = stage.play(role_in(stage.folder, ROOMS, ["room_of"]), [preamble, preamble, answer])
    stage.assert_trained_as_sampled(episode)
    assert (results(episode), len(episode.segments)) == (["13", "13"], 1)
