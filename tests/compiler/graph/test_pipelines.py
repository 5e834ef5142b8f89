"""Variants of each mistake in the pipeline. Each gives exactly these codes, or none."""

import pytest

from tests.compiler.support import RL, codes, pipeline

pytestmark = pytest.mark.usefixtures("empty_hub")
GRPO, PPO, EDGE, WORKERS, SFT = "grpo_7b.dsl", "ppo_async.dsl", "edge_cloud.dsl", "workers.dsl", "tiny_sft.dsl"
LOSS, SYNC, SCORE = "ppo_clip(grpo(reward))", "rollout.sync(actor)", "reward = judge.score(samples)"
ANCHOR = "+role anchor: reference { model = tiny, pool = main }"
KL = (LOSS, f"{LOSS} + kl(anchor.log_probs(samples))")
SITE = ("+pool site { devices_per_node = 2, device = cpu }", "questions.stays_on=main")
OTHER = "+model other { family = llama, layers = 4, hidden = 64, heads = 4, vocab = 49_152, context = 128 }"
DAPO = """samples = rollout.generate(questions, n = 4)
reward = judge.score(samples) + overlong(samples, buffer = 4)
kept = informative(samples, reward, refill = 2)
actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept)), high = 0.28, dual = 3))
rollout.sync(actor)"""
REMAX = ("grpo(reward)", "remax(reward, judge.score(rollout.generate(questions, temperature = 0)))")

CASES = [
    ("unknown-name", RL, ("score(samples)", "score(sample)")),
    ("unknown-name", RL, ("judge.score", "juge.score")),
    ("unknown-name", RL, ("n = 4", "n = group")),
    ("unknown-name", RL, (LOSS, f"{LOSS} - 0.1 * entropy")),
    ("unknown-function", RL, ("grpo(", "gpro(")),
    ("unknown-function unknown-name", RL, ("grpo(reward)", "gpro(rewad)")),
    ("wrong-method", RL, ("actor.train", "rollout.train")),
    ("wrong-method", RL, ("judge.score", "tiny.score")),
    ("wrong-method", GRPO, ("anchor.log_probs", "anchor.values")),
    ("wrong-method", PPO, ("critic.values", "critic.log_probs")),
    ("assigned-twice", RL, (SCORE, f"{SCORE}\n{SCORE}")),
    ("assigned-twice", RL, (SCORE, f"{SCORE}\njudge = reward")),
    ("", RL, (SYNC, f"{SYNC}\nevery 2 {{ extra = reward }}\nevery 3 {{ extra = 2 * reward }}")),
    ("out-of-scope", RL, (SCORE, f"every 2 {{ {SCORE} }}")),
    ("out-of-scope", RL, (SCORE, ""), (SYNC, f"{SYNC}\n{SCORE}")),
    ("", RL, ("samples =", "size = 2\nsamples ="), ("n = 4", "n = size * 2")),
    ("", RL, "+param entropy = 0.01", (LOSS, f"{LOSS} - entropy * entropy()")),
    ("", RL, ANCHOR, (LOSS, f"{LOSS} + kl"), (SCORE, f"{SCORE}\nkl = 0.1 * kl(anchor.log_probs(samples), k1)")),
    ("bad-argument", RL, ("n = 4", "n = 0")),
    ("bad-argument", RL, ("n = 4", "n = 2.5")),
    ("bad-argument", RL, (SYNC, "rollout.sync(actor, lag = -1)")),
    ("bad-argument", PPO, ("lam = 0.95", "lam = 1.5")),
    ("bad-argument", GRPO, ("kl(base)", "kl(base, estimator = k4)")),
    ("bad-argument", RL, (SYNC, f"every 0 {{ {SYNC} }}")),
    ("bad-argument", SFT, ("cross_entropy()", "cross_entropy(), average = limit")),
    ("bad-argument", RL, pipeline(DAPO), ("buffer = 4", "buffer = 17")),
    ("unknown-argument", RL, ("n = 4", "n = 4, n = 4")),
    ("unknown-argument", RL, ("n = 4", "n = 4, min_new_tokens = 2")),
    ("wrong-type", SFT, ("cross_entropy()", "cross_entropy(noise)")),
    ("missing-argument", PPO, (", critic.values(samples)", "")),
    ("wrong-type", RL, ("score(samples)", "score(questions)")),
    ("wrong-type", RL, ("train(samples", "train(questions")),
    ("wrong-type", RL, (LOSS, "grpo(reward)")),
    ("wrong-type", RL, ("questions: prompts", "questions: examples")),
    ("wrong-type", RL, (SYNC, f"done = {SYNC}")),
    ("wrong-type", RL, (SYNC, f"{SYNC}\nreport(text = samples)")),
    ("wrong-type", RL, ("grpo(reward)", "grpo(rewards_of(samples))")),
    ("wrong-type", PPO, ("critic.values(samples)", "actor.log_probs(samples)")),
    ("bad-operands", RL, ("grpo(reward)", "grpo(reward * samples)")),
    ("bad-operands", RL, (LOSS, f"{LOSS} + reward")),
    ("bad-operands", GRPO, ("kl(base)", "base")),
    ("", GRPO, ("grpo(reward)", "grpo(1 - -reward / 2 - 0.01 * (actor.log_probs(samples) - base))")),
    ("bad-arithmetic", RL, ("grpo(reward)", "grpo(reward / 0)")),
    ("other-rows", GRPO, ("log_probs(samples)", "log_probs(rollout.generate(train, n = 8))")),
    ("other-rows", PPO, ("editor.score(samples)", "editor.score(rollout.generate(train))")),
    ("other-rows", PPO, ("values(samples)", "values(rollout.generate(train))")),
    ("other-rows", RL, pipeline(DAPO), ("rewards_of(kept)", "reward")),
    ("", RL, pipeline(DAPO)),
    ("wrong-loss", PPO, ("value_loss(advantages)", "ppo_clip(advantages)")),
    ("wrong-loss", PPO, ("ppo_clip(advantages)", "value_loss(advantages)")),
    ("wrong-loss", PPO, ("value_loss(advantages)", "value_loss(reinforce(reward))")),
    ("wrong-loss", GRPO, ("kl(base)", "dpo(base)")),
    ("no-baseline", RL, (", n = 4", ""), ("grpo", "rloo")),
    ("no-baseline", RL, "rollout.temperature=0"),
    ("no-baseline", RL, "rollout.top_k=1"),
    ("no-baseline", RL, pipeline(DAPO), ("n = 4", "n = 1")),
    ("", RL, "rollout.temperature=0", ("n = 4", "n = 4, temperature = 1")),
    ("", RL, (", n = 4", ""), ("grpo", "reinforce")),
    ("", RL, REMAX),
    ("", RL, REMAX, (", n = 4", "")),
    ("no-baseline", RL, ("grpo(reward)", "remax(reward, reward)"), (", n = 4", "")),
    ("bad-argument", RL, REMAX, ("temperature = 0", "n = 2")),
    ("other-rows", RL, REMAX, ("questions, temperature", "spare, temperature"),
        '+data spare: prompts { path = "x.jsonl", batch = 8, max_tokens = 8 }'),
    ("wrong-type", RL, pipeline(DAPO), ("grpo(rewards_of(kept))", REMAX[1].replace("reward,", "rewards_of(kept),"))),
    ("greedy-samples", PPO, "rollout.temperature=0"),
    ("too-many-updates", SFT, ("cross_entropy()", "cross_entropy(), updates = 9")),
    ("", SFT, ("cross_entropy()", "cross_entropy(), updates = 8")),
    ("", RL, "questions.batch=all", (LOSS, f"{LOSS}, updates = 1000")),
    ("never-runs", PPO, ("step > 10", "5 > 10")),
    ("", PPO, ("step > 10", "10 < step")),
    ("never-runs", PPO, ("step > 10", "step > 300")),
    ("never-runs", RL, (SYNC, f"{SYNC}\nevery 2 {{ when step == 3 {{ report(one = reward) }} }}")),
    ("reported-twice", RL, (SYNC, f"{SYNC}\nreport(a = reward)\nevery 2 {{ report(a = 1) }}")),
    ("", RL, (SYNC, f"{SYNC}\nwhen step < 3 {{ report(a = reward) }}\nwhen step >= 3 {{ report(a = 1) }}")),
    ("unused-value", GRPO, (" + 0.001 * kl(base)", "")),
    ("unused", RL, '+data spare: prompts { path = "x.jsonl", batch = 1, max_tokens = 8 }'),
    ("never-trained", RL, (f"actor.train(samples, loss = {LOSS})", "")),
    ("stale-generator", RL, (SYNC, ""), (SCORE, f"{SCORE}\n{SYNC}")),
    ("", RL, (SYNC, ""), ("samples =", f"{SYNC}\nsamples =")),
    ("", RL, (SYNC, f"every 4 {{ {SYNC} }}")),
    ("", RL, OTHER, 'other.tokenizer="HuggingFaceTB/SmolLM2-135M"', "rollout.model=other", (SYNC, ""),
        (LOSS, "cross_entropy()")),
    ("stale-generator", RL, (SYNC, f"when step < 4 {{ {SYNC} }}")),
    ("", RL, (SYNC, f"when step < 12 {{ {SYNC} }}")),
    ("stale-generator", RL, "+role twin: policy { model = tiny, pool = main, optimizer { lr = 1e-5 } }",
        (SYNC, f"twin.train(samples, loss = {LOSS})\n{SYNC}")),
    ("bad-sync", GRPO, ("sync(actor)", "sync(anchor)")),
    ("bad-sync", PPO, ("sync(actor", "sync(critic")),
    ("bad-sync", RL, (SYNC, f"{SYNC}\nrollout.sync(actor, lag = 1)")),
    ("sync-between-models", RL, OTHER, "other.layers=2", "rollout.model=other"),
    ("", RL, OTHER, "other.dtype=bf16", "other.context=64", "rollout.model=other"),
    ("other-vocabulary", PPO, "critic.model=qwen7b"),
    ("other-vocabulary", RL, OTHER, "other.vocab=32000", ANCHOR, "anchor.model=other", KL),
    ("", GRPO, '+model small { source = "Qwen/Qwen2.5-0.5B" }', "anchor.model=small", "anchor.parallel.tp=2"),
    ("", RL, '+model rm { source = "Qwen/Qwen2.5-0.5B" }',
        ('function = "rewards.py:first_number_matches"', "model = rm, pool = main")),
    ("past-context", RL, OTHER, "other.context=40", ANCHOR, "anchor.model=other", KL),
    ("", RL, *SITE[1:]),
    ("data-leaves", RL, *SITE, "actor.pool=site"),
    ("data-leaves", RL, *SITE, "rollout.pool=main + site"),
    ("data-leaves", RL, *SITE, ANCHOR, "anchor.pool=site", KL),
    ("data-leaves", EDGE, "records.stays_on=rented"),
    ("bare-embeddings", EDGE, "student.edge.last_layers=0", "student.edge.first_layers=2"),
    ("data-leaves", EDGE, "+role base: reference { model = qwen7b, pool = rented }",
        ("cross_entropy()", "kl(base.log_probs(records))")),
    ("", EDGE, "+role base: reference { model = qwen7b, pool = rented, edge { pool = onsite } }",
        ("cross_entropy()", "kl(base.log_probs(records))")),
    ("unreadable-python", RL, ("rewards.py", "absent.py")),
    ("missing-definition", WORKERS, ("py:Shift", "py:Shifter")),
    ("missing-definition", WORKERS, ("add_one", "add_two")),
    ("missing-definition", RL, ("rewards.py:first_number_matches", "workers.py:Shift")),
    ("wrong-method", WORKERS, ("shift.add_one", "shift.measure")),
    ("python-arguments", WORKERS, ("rows = 10", "count = 10")),
    ("python-arguments", WORKERS, ("  args { rows = 10 }\n", "")),
    ("python-arguments", WORKERS, "shift.args.by=2"),
    ("python-arguments", WORKERS, ("make()", "make(3)")),
    ("", WORKERS, ("measure(shifted)", "measure(batch = shifted)"), (", returns = metrics", "")),
    ("bad-dispatch", WORKERS, ("returns = metrics", "returns = batch")),
    ("bad-dispatch", WORKERS, ("source.make()", "3")),
    ("bad-dispatch", WORKERS, ("= rank_zero", "= broadcast"), ("= split }", "= scatter }")),
    ("wrong-type", WORKERS, ("meter.measure(shifted)", "shifted")),
    ("bad-argument", RL, (LOSS, f"{LOSS}, cap = 0.5")),
    ("bad-argument", RL, (LOSS, f"{LOSS}, cap = false")),
    ("bad-argument", RL, (LOSS, "cross_entropy(), cap = 3")),
    ("", RL, "+param limit = off", (LOSS, f"{LOSS}, cap = limit")),
    ("long-warmup", RL, "actor.optimizer.warmup=13"),
    ("", RL, "actor.optimizer.warmup=12"),
    ("long-warmup", PPO, "actor.optimizer.warmup=291"),
    ("endless-passes", SFT, ("steps = 3", "passes = 3")),
    ("nothing-to-run", RL, ("experiment trial { steps = 12 }", "")),
]  # fmt: skip


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(str(change)[-50:] for change in case[2:])[:80])
def test_variant(case):
    expected, *spec = case
    assert codes(*spec) == expected.split()


KEEPER = """
experiment kept { steps = 2 }
pool site { device = cpu }
pool away { device = cpu }
data secrets: random { batch = 4, max_tokens = 8, stays_on = site }
role near: worker {
  class = "keeper.py:Keeper", pool = site
  method put { dispatch = rank_zero, returns = metrics }
  method take { dispatch = rank_zero }
}
role far: worker { class = "keeper.py:Keeper", pool = away, method put { dispatch = rank_zero, returns = metrics } }
pipeline { BODY }
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("report(seen = far.put(near.take()))\nreport(kept = near.put(secrets))", ["data-leaves"]),
        ("report(seen = far.put(near.put(secrets)))\nnear.take()", []),
    ],
)
def test_a_worker_may_keep_rows_for_a_later_step(tmp_path, body, expected):
    (tmp_path / "keeper.py").write_text("class Keeper:\n    def put(self, rows): ...\n    def take(self): ...\n")
    assert codes(KEEPER.replace("BODY", body), folder=tmp_path) == expected
