"""Whole runs with episodes: their gradients against plain torch, and the same results under any layout."""

import json

import pytest
import torch
import transformers

from distrl.runtime.errors import RunError
from distrl.runtime.executor.observer import Observer
from tests.support.chat_task import ROLES, save_chat_model
from tests.support.runs import assert_same_results, lines_of

pytestmark = pytest.mark.slow
GRPO = """
role judge: reward { function = "games.py:chatty" }
role anchor: reference { model = tiny, pool = main }
pipeline {
  samples = rollout.generate(levels, n = 3, environment = game)
  reward = game.score(samples) + judge.score(samples) + overlong(samples, buffer = 350)
  loss = ppo_clip(grpo(reward)) + 0.1 * kl(anchor.log_probs(samples))
  actor.train(samples, loss = loss, updates = 2, average = rows)
  rollout.sync(actor)
}
"""
LOSSES = """
param dump = ""
pipeline {
  played = rollout.generate(levels, n = 3, environment = game)
  samples = custom_step("games.py:as_if_older", returns = samples, samples = played)
  gains = reinforce(game.score(samples), gamma = 0.9)
  custom_step("games.py:keep", samples = samples, advantages = gains, path = dump)
  actor.train(samples, loss = ppo_clip(gains, keep = [0.7, 2]), average = limit)
  actor.train(samples, loss = ppo_clip(gains, cap = off, where = gains > 0), average = rows)
  actor.train(samples, loss = gspo(gains))
  actor.train(samples, loss = cispo(gains))
  actor.train(samples, loss = custom_loss("games.py:by_row", advantages = gains), cap = off)
  actor.train(samples, loss = custom_loss("games.py:by_group", per = group), cap = off)
  rollout.sync(actor)
}
"""
TWO = "main.devices_per_node=2"


class Warnings(Observer):
    def __init__(self):
        self.texts = []

    def warn(self, text):
        self.texts.append(text)


def plain_norms(folder, rows):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    segments = []  # of each row
    for row in rows:
        pairs = zip(*(torch.tensor(row[it]).split(row["segments"]) for it in ("tokens", "targets")), strict=True)
        segments.append(
            [
                (module(ids[None]).logits[0, :-1] / 0.9).log_softmax(1).gather(1, ids[1:, None])[mask[1:], 0]
                for ids, mask in pairs
            ]
        )
    own = [torch.cat(it) for it in segments]
    gains = [torch.tensor(it["advantages"]) for it in rows]
    ratios = [(it.detach() - torch.tensor(row["sampled_log_probs"])).exp() for it, row in zip(own, rows, strict=True)]
    pushes, flat = [-a * it for a, it in zip(gains, own, strict=True)], torch.cat(ratios)
    assert 0 < (flat < 0.7).sum() < len(flat)
    positive = [it[a > 0].mean() for it, a in zip(pushes, gains, strict=True) if (a > 0).any()]
    by_segment = [
        torch.cat([it.log().mean().exp().expand(len(it)) for it in ratio.split(list(map(len, parts)))])
        for ratio, parts in zip(ratios, segments, strict=True)
    ]
    losses = [
        (torch.cat(pushes) * flat * (flat >= 0.7)).sum() / (len(rows) * 400),
        sum(positive) / len(positive),
        sum((it * weights).mean() for it, weights in zip(pushes, by_segment, strict=True)) / len(rows),
        (torch.cat(pushes) * flat).mean(),
        sum(it.mean() for it in pushes) / len(rows),
        sum(it.sum() * (place % 3 + 1) for place, it in enumerate(own)) / 100 / 3,
    ]
    gradients = (torch.autograd.grad(it, list(module.parameters()), retain_graph=True) for it in losses)
    return [float(torch.nn.utils.get_total_norm(it)) for it in gradients]


@pytest.mark.parametrize(
    "layout",
    [["actor.micro_batch=1"], pytest.param([TWO], marks=[pytest.mark.devices(2), pytest.mark.long])],
    ids=["a segment at a time", "dp"],
)
def test_the_gradients_of_episodes_with_several_segments_are_plain_torchs(run, chat_task, tmp_path, layout):
    dump, settings = tmp_path / "rows.json", ("play.steps=1", "actor.optimizer.lr=0", "levels.shuffle=false")
    (line,) = run(chat_task, f"dump={dump}", *settings, *layout, text=ROLES + LOSSES)
    rows = json.loads(dump.read_text())
    assert {len(it["segments"]) for it in rows} >= {1, 2}
    norms = [line[f"actor{f'#{it}' * (it > 1)}/grad_norm"] for it in range(1, 7)]
    assert norms == pytest.approx(plain_norms(chat_task.parent / "thinking", rows), rel=2e-4)
    assert 0 < line["actor/masked_fraction"] < 1


@pytest.fixture(scope="module")
def alone(run, chat_task, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    return run(chat_task, text=ROLES + GRPO, out=out), lines_of(out, "samples.jsonl")


def conversations(samples):
    return [(it["step"], it["id"], it["messages"]) for it in samples]


def test_the_trainer_agrees_with_the_sampler_and_whole_conversations_are_logged(alone):
    lines, samples = alone
    assert all(line["actor/mismatch"] < 1e-5 and line["game/turns"] >= line["game/segments"] > 1 for line in lines)
    played = [it for it in samples if it["role"] == "game" and it["step"] == 1]
    turns = [sum(message["role"] == "assistant" for message in it["messages"]) for it in played]
    assert sum(turns) / 9 == pytest.approx(lines[0]["game/turns"])
    assert sum(it["truncated"] for it in played) / 9 == pytest.approx(lines[0]["game/truncated"])
    assert len({it["messages"][0]["content"] for it in played}) == 3  # a group's `reset` has one seed
    judged = [it for it in samples if it["role"] == "judge"]
    assert [it["reward"] for it in judged] == pytest.approx(
        [len(it["messages"]) + len(it["completion"]) / 10 for it in judged]
    )


@pytest.mark.devices(2)
@pytest.mark.parametrize(
    "layout",
    [
        ["rollout.parallel.tp=2", "game.concurrency=2"],
        pytest.param(["actor.parallel.pp=2", "game.workers=2", "game.args.pause=0.02"], marks=pytest.mark.long),
        pytest.param(
            ["actor.parallel.cp=2", "rollout.cache_tokens=400", "actor.micro_tokens=400"], marks=pytest.mark.long
        ),
    ],
    ids=["tp", "pp and workers", "cp and a small cache"],
)
def test_neither_the_layout_nor_resuming_changes_an_episode(run, chat_task, alone, tmp_path, layout):
    if "game.concurrency=2" not in layout:
        run(chat_task, TWO, "play.steps=1", text=ROLES + GRPO, out=tmp_path)
    assert_same_results(run(chat_task, TWO, *layout, text=ROLES + GRPO, out=tmp_path), alone[0])
    assert conversations(lines_of(tmp_path, "samples.jsonl")) == conversations(alone[1])


@pytest.mark.long
@pytest.mark.devices(2)
def test_a_mixture_replays_its_episodes_experts_with_its_replicas_in_lockstep(run, chat_task, tmp_path):
    save_chat_model(tmp_path / "moe", "qwen2_5", family="qwen3_moe")
    common = f"tiny.source={tmp_path / 'moe'}", TWO, "actor.replay_routing=true"
    lines = run(chat_task, *common, "rollout.parallel.ep=2", text=ROLES + GRPO)
    assert all(line["actor/mismatch"] < 1e-5 and line["game/segments"] == 1 for line in lines)
    assert_same_results(lines, run(chat_task, *common, text=ROLES + GRPO))


@pytest.mark.long
def test_episodes_on_the_transformers_engine_and_in_bf16(run, chat_task, tmp_path):
    folder = tmp_path / "granite"
    save_chat_model(folder, "qwen2_5")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "granite", "architectures": ["GraniteForCausalLM"]})
    )
    for settings, gap in ([f"tiny.source={folder}"], 1e-5), (["tiny.dtype=bf16"], 0.03):
        assert all(
            line["actor/mismatch"] < gap and line["game/turns"] > 1
            for line in run(chat_task, *settings, text=ROLES + GRPO)
        )


@pytest.mark.long
def test_an_agent_trains_a_critic_and_pairs(run, chat_task):
    text = ROLES.replace('class = "games.py:Game"', 'agent = "games.py:agent"')
    text += """
    role critic: critic { model = tiny, pool = main, optimizer { lr = 1e-3 } }
    pipeline {
      samples = rollout.generate(levels, n = 3, environment = game)
      reward = game.score(samples) + samples.length
      gains = gae(reward, critic.values(samples))
      duels = pairs(samples, by = reward)
      old = actor.log_probs(duels)
      critic.train(samples, loss = value_loss(gains))
      actor.train(samples, loss = ppo_clip(gains))
      actor.train(duels, loss = dpo(old))
      rollout.sync(actor)
    }"""
    lines = run(chat_task, text=text)
    assert all(it["actor/mismatch"] < 1e-5 and it["game/turns"] > 1 and it["actor#2/grad_norm"] > 0 for it in lines)
    flaky = text.replace('agent = "games.py:agent"', 'class = "games.py:Unlucky", fallback = -1')
    assert all(it["game/fallbacks"] and it["actor#2/grad_norm"] > 0 for it in run(chat_task, text=flaky))
    with pytest.raises(RunError, match="every episode of `game` failed in 3 steps in a row"):
        run(chat_task, "play.steps=5", text=flaky.replace("Unlucky", "Down"))


def test_a_failing_episode_is_retried_and_then_gets_its_fallback(run, chat_task, tmp_path):
    text = (ROLES + GRPO).replace(":Game", ":Flaky")
    settings = "levels.shuffle=false", "game.retries=1", "game.fallback=-1", "play.steps=2"
    first, _ = run(chat_task, *settings, text=text, out=tmp_path, observer=(seen := Warnings()))
    failed = [it for it in lines_of(tmp_path, "samples.jsonl") if (it["id"], it["length"]) == (1, 0)]
    assert first["game/retries"] == first["game/fallbacks"] == len(failed) / 2 > 0  # each has a line for both rewards
    assert {it["reward"] for it in failed} == {-1}
    assert first["actor/mismatch"] < 1e-5
    again, fell = seen.texts
    assert "environment `game`: `step` raised KeyError on " in again
    assert ("played again" in again, "its `fallback`" in fell, "no such level" in fell) == (True, True, True)


@pytest.mark.long
def test_without_a_fallback_the_run_stops_and_names_the_row(run, chat_task):
    with pytest.raises(
        RunError, match=r"(?s)environment `game`: `step` raised KeyError on \S+, row 2\n.*no such level"
    ):
        run(chat_task, "levels.shuffle=false", text=(ROLES + GRPO).replace(":Game", ":Flaky"))


@pytest.mark.long
def test_a_reward_of_trls_gets_the_replies_and_the_environments_attributes(run, chat_task, tmp_path):
    run(chat_task, "play.steps=1", text=(ROLES + GRPO).replace(":chatty", ":as_in_trl"), out=tmp_path)
    judged = [it for it in lines_of(tmp_path, "samples.jsonl") if it["role"] == "judge"]
    answered = [sum(message["role"] == "user" for message in it["messages"][1:]) for it in judged]
    assert [it["reward"] for it in judged] == [
        len(it["messages"]) - 1 + 10 * n for it, n in zip(judged, answered, strict=True)
    ]
