"""Environments, streams and the corrections of their losses: each mistake gives exactly these codes, or none."""

import pytest

from distrl.compiler.lower.shrink import shrunk
from distrl.compiler.plan.file import plan_from_json, plan_to_json
from distrl.compiler.plan.paging import in_flight
from tests.compiler.support import RL, codes, compiled, pipeline, planned

pytestmark = pytest.mark.usefixtures("empty_hub")
CODE = """
raise SystemExit("the compiler must not run this")
from verl.tools.base_tool import BaseTool

def room_of(person: str, seed, floor=1) -> int:
    "A room."
def silent(person: str): ...
def vague(person):
    "A room."
def by_place(person: str, /):
    "A room."
class Check(BaseTool): ...
class Guess:
    def __init__(self, level=1): ...
    def reset(self, secret, seed, hint=None): ...
    def step(self, reply): ...
    def helper(self): ...
class Counter:
    def room_of(self, person: str):
        "Another."
    @property
    def count(self): ...
    def get_reward(self): ...
class Loose:
    def helper(self): ...
class Deaf:
    def step(self): ...
async def solve(prompt, image, base_url, api_key, depth): ...
def offline(prompt, api_key): ...
def judge(completion, messages, answer): ...
def aged(log_probs, age): ...
def chosen(prompts): ...
"""
CLASS, SYNC, LOSS = 'class = "mine.py:Guess"', "rollout.sync(actor)", "ppo_clip(grpo(reward))"
PLAYED = (
    RL.replace("n = 4)", "n = 4, environment = game)").replace("rewards.py:first_number_matches", "mine.py:judge")
    + f"role game: environment {{ {CLASS}, max_turns = 3, max_tokens = 100 }}\n"
)
OWN = ("judge.score(samples)", "judge.score(samples) + game.score(samples)")
STREAM = (SYNC, "rollout.sync(actor, lag = 3, stream = true)")
AGENT = (CLASS, 'agent = "mine.py:solve", args { depth = 2 }')
AGED = (LOSS, f'{LOSS} + custom_loss("mine.py:aged")')
REFILL = (
    ("actor.train(samples", "kept = informative(samples, reward, refill = 2)\nactor.train(kept"),
    ("grpo(reward)", "grpo(rewards_of(kept))"),
)
SITE = ("questions.stays_on=main",)


def tools(*names, more=""):
    return CLASS, f"tools = [{', '.join(f'{chr(34)}mine.py:{it}{chr(34)}' for it in names)}]{more}"


CASES = [
    ("",),
    ("", OWN, STREAM, AGED),
    ("", AGENT, OWN),
    ("", tools("room_of", more=", args { floor = 2 }")),
    ("", tools("Check", more=", args { anything = 2 }"), OWN),
    ("", (CLASS, 'class = "mine.py:Counter"'), OWN),
    ("", (CLASS, 'mcp = ["https://me:${env:KEY}@tools.example/mcp", "python server.py"]')),
    ("bad-tool", tools("room_of")),
    ("bad-tool", tools("silent")),
    ("bad-tool", tools("vague")),
    ("bad-tool", tools("by_place")),
    ("bad-tool", (CLASS, 'class = "mine.py:Loose"')),
    ("bad-tool", tools("room_of", more=', class = "mine.py:Counter", args { floor = 2 }')),
    ("missing-definition", tools("rooms_of")),
    ("missing-definition", tools("Guess")),
    ("missing-definition", (CLASS, 'class = "mine.py:solve"')),
    ("python-arguments", (CLASS, 'class = "mine.py:Deaf"')),
    ("python-arguments", (CLASS, f"{CLASS}, args {{ levels = 2 }}")),
    ("python-arguments", (CLASS, 'agent = "mine.py:offline"')),
    ("conflicting-keys", (CLASS, f'{CLASS}, agent = "mine.py:solve"')),
    ("conflicting-keys", "game.concurrency=1"),
    ("missing-key", (f"{CLASS}, ", "")),
    ("missing-key", ("max_turns = 3, ", "")),
    ("wrong-value", (CLASS, """mcp = "python 'server.py" """)),
    ("nothing-to-score", tools("room_of", more=", args { floor = 2 }"), OWN),
    ("nothing-to-score", (", environment = game", ""), OWN),
    ("bad-argument unused", ("environment = game", "environment = judge")),
    ("wrong-type", ("environment = game", "environment = questions")),
    ("unused", (", environment = game", "")),
    ("short-episode", "game.max_tokens=47"),
    ("short-episode", "questions.overlong=truncate_left"),
    ("past-context", "game.max_tokens=129"),
    ("small-budget", "rollout.cache_tokens=99"),
    ("small-budget", "actor.micro_tokens=99"),
    ("", "game.max_tokens=128", "rollout.cache_tokens=128", ("reward = ", "reward = overlong(samples, 128) + ")),
    ("data-leaves", (CLASS, 'mcp = "http://127.0.0.1:8000/mcp"'), *SITE),
    ("", (CLASS, 'mcp = "python server.py"'), *SITE),
    ("", OWN, *SITE),
    ("bad-stream", (SYNC, "rollout.sync(actor, stream = true)")),
    ("bad-stream", (SYNC, f"every 2 {{ {STREAM[1]} }}")),
    (
        "bad-stream",
        STREAM,
        ("generate(questions", 'generate(custom_step("mine.py:chosen", returns = prompts, prompts = questions)'),
    ),
    ("", STREAM, *REFILL),
    ("bad-stream", STREAM, *REFILL, ("n = 4", "n = 4, temperature = ramp(1, 0.5)")),
    ("", STREAM, ("n = 4", "n = 4, temperature = ramp(1, 0.5)")),
    ("bad-argument", AGED),
    ("", (LOSS, "ppo_clip(grpo(reward), cap = ramp(3, 2), keep = [0.5, 5]) + gspo(grpo(reward), cap = off)")),
    ("bad-argument", (LOSS, "ppo_clip(grpo(reward), keep = [5, 0.5])")),
    ("bad-argument", (LOSS, "cispo(grpo(reward), keep = [0.5, 5])"), "rollout.top_k=20"),
    ("", (LOSS, "cispo(grpo(reward), keep = [0.5, 5])"), "rollout.top_p=0.95"),
    ("bad-argument", (LOSS, "cispo(grpo(reward), cap = 0.5)")),
    ("bad-argument", (LOSS, "cispo(grpo(reward)), cap = 3")),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{str(case[1:])[-50:]}")
def test_variant(case, folder):
    assert codes(PLAYED, *case[1:], folder=folder) == case[0].split()


def test_the_columns_that_reset_and_an_agent_name_must_be_in_the_data(folder):
    assert planned(PLAYED, folder=folder).data["questions"].needs == {"judge": ("answer",), "game": ("secret",)}
    assert planned(PLAYED, AGENT, folder=folder).data["questions"].needs["game"] == ("image",)


def test_a_stream_syncs_after_the_update_and_makes_room_for_its_batches(folder):
    body = f"""{STREAM[1]}
    samples = rollout.generate(questions, n = 4, environment = game)
    actor.train(samples, loss = cispo(grpo(judge.score(samples))), updates = 2)
    report(held = judge.score(rollout.generate(questions)))"""
    text = PLAYED.replace(", environment = game", "").replace(*pipeline(body))
    plan = planned(text, folder=folder)
    assert [it.op for it in plan.calls][:6] == ["draw", "generate", "score", "advantage", "train", "sync"]
    assert [it.ahead for it in plan.calls if it.op == "generate"] == [3, 0]
    assert [it.rows for it in in_flight(plan.calls, "rollout")] == [4 * 32, 8]
    generation = plan.roles["rollout"].generation
    assert (generation.checkpointed, generation.shares_weights_with, plan.steps_overlap) == (False, None, True)
    assert generation.cache_tokens >= 4 * 16 * 100
    assert plan_from_json(plan_to_json(plan)) == plan
    assert shrunk(plan).roles["game"].rehearsed


def test_a_streams_step_is_estimated_to_overlap_sampling_and_training(folder):
    apart = "actor.pool=main[0:1]", "rollout.pool=main[1:2]"
    waiting, streamed = (planned(PLAYED, *apart, *more, folder=folder).estimate for more in ([], [STREAM]))
    assert streamed.step_seconds < 0.99 * sum(it.seconds for it in streamed.calls) < waiting.step_seconds


def test_a_password_in_an_mcp_url_is_not_stored(folder):
    change = CLASS, 'mcp = "https://me:hunter2hunter2@tools.example/mcp"'
    assert "hunter2" not in plan_to_json(planned(PLAYED, change, folder=folder))


def test_a_diagnostic_on_length_names_the_environments_key(folder):
    (found,) = compiled(PLAYED, "game.max_tokens=129", folder=folder).diagnostics
    assert found.help == "set `game.max_tokens` to at most 128"


def test_an_update_in_other_steps_costs_no_pass_for_old_log_probs(folder):
    def passes(first):
        rest = f"when step > 3 {{ actor.train(samples, loss = {LOSS}) }}"
        change = (
            f"actor.train(samples, loss = {LOSS})",
            f"{first} {{ actor.train(samples, loss = cross_entropy()) }}\n{rest}",
        )
        return sum(it.op == "infer" for it in planned(PLAYED, change, folder=folder).calls)

    assert (passes("when step <= 3"), passes("when step <= 4")) == (0, 1)
