"""One mistake hides no independent other, and brings none that follows from it."""

import pytest

from tests.compiler.support import RL, codes, compiled

pytestmark = pytest.mark.usefixtures("empty_hub")

GRPO, PPO = "grpo_7b.dsl", "ppo_async.dsl"
MISTAKES = [
    ("out-of-range", "actor.parallel.pp=0"),
    ("out-of-range", "actor.parallel.layers=[]"),
    ("out-of-range", "rollout.temperature=-1"),
    ("out-of-range", "train.batch=0"),
    ("out-of-range", "main.cpus_per_device=0"),
    ("out-of-range", "main.devices_per_node=0"),
    ("unknown-choice", "actor.offload=[weights]"),
    ("unknown-choice", "main.device=h1000"),
    ("unknown-choice", "qwen7b.dtype=float16"),
    ("conflicting-keys", ("recompute = selective", "recompute = selective, micro_tokens = 9000")),
    ("bad-slice", "actor.pool=main[8:24]"),
    ("unknown-key", ("recompute = selective", "gradient_checkpointing = true")),
    ("unknown-key", ("distributed_optimizer = true", "zero_stage = 1")),
    ("unknown-key", ("tp = 2, pp = 2 }", "tp = 2, dp = 4, pipeline_model_parallel_size = 2 }")),
    ("unknown-key", ("tp = 2, pp = 2 }", "tp = 2, dp = 4 }, pp = 2")),
    ("unknown-key", ('path = "/data/math/train', 'train_files = "/data/math/train')),
    ("repeated-key", ("tp = 2, pp = 2", "tp = 2, pp = 8, pp = 2")),
]


@pytest.mark.parametrize(("code", "change"), MISTAKES, ids=str)
def test_a_wrong_key_is_one_error_and_hides_no_other(code, change):
    assert codes(GRPO, change) == [code]
    others = "actor.parallel.tp=8", ("n = 8", "n = 1"), "rollout.max_new_tokens=40000"
    assert codes(GRPO, change, *others) == sorted([code, "tensor-split", "no-baseline", "past-context"])


def test_a_size_is_held_to_the_shape_without_the_devices():
    found, _ = compiled(PPO, "critic.pool=learn[12:20]", "critic.parallel.tp=3", goal="lint").diagnostics
    assert (found.message, found.help) == ("in `critic`, 32 heads do not divide by tp = 3", "use tp = 2, or tp = 4")


def test_updates_are_counted_beside_a_refused_loss():
    assert codes(GRPO, ("n = 8", "n = 1"), ("updates = 4", "updates = 512")) == ["no-baseline", "too-many-updates"]


def test_an_unused_role_is_found_beside_an_error_unless_it_may_have_been_meant():
    assert codes(RL, "+role anchor: reference { model = tiny, pool = main }", ("n = 4", "n = 1")) == [
        "no-baseline",
        "unused",
    ]
    assert codes(RL, ("judge.score", "jugde.score")) == ["unknown-name"]
    assert codes(RL, ("judge.score", "actor.score")) == ["wrong-method"]


def test_a_misspelt_method_block_is_one_error():
    assert codes("workers.dsl", ("method make", "method mak")) == ["missing-definition"]


def test_nothing_follows_from_a_wrong_dtype():
    assert codes("tiny_sft.dsl", "main.device=v100", "tiny.dtype=half") == ["unknown-choice"]
    assert codes("edge_cloud.dsl", "qwen7b.dtype=bfloat16") == ["unknown-choice"]
