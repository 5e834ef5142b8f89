"""What the compiler decides and refuses for a generator with `engine = vllm`."""

from importlib.util import find_spec

import pytest

from distrl.compiler.plan.file import plan_from_json, plan_to_json
from tests.compiler.support import RL, SPECS, codes, compiled, planned
from tests.support.commands import distrl

VLLM = "rollout.engine=vllm"
MIXTURE = ("tiny.family=qwen3_moe", "tiny.experts=4", "tiny.top_k=2", "main.devices_per_node=4")
GPU = ("main.device=h100",)


def test_it_gets_processes_of_its_own_and_sleeps_beside_another_role():
    plan = planned(RL, VLLM)
    actor, rollout = plan.model_roles["actor"], plan.model_roles["rollout"]
    assert rollout.processes != actor.processes
    assert plan.process_sets[rollout.processes].devices == plan.process_sets[actor.processes].devices
    assert plan.process_sets[rollout.processes].env["VLLM_NO_USAGE_STATS"] == "1"
    assert (rollout.park, rollout.generation.shares_weights_with) == (("weights",), None)
    assert not rollout.generation.layout_independent
    assert plan_from_json(plan_to_json(plan)) == plan
    assert planned(RL, VLLM, "rollout.park=auto", *GPU).model_roles["rollout"].park == ("weights",)
    assert planned(RL, VLLM, "actor.pool=main[0:1]", "rollout.pool=main[1:2]").model_roles["rollout"].park == ()
    assert planned(RL).model_roles["rollout"].generation.layout_independent


def test_its_sizes_follow_from_the_plan():
    limits = planned(RL, VLLM, "rollout.cache_tokens=100").model_roles["rollout"].generation.vllm_limits
    assert (limits.max_model_len, limits.max_num_seqs, limits.gpu_memory_utilization) == (48, 16, None)
    # Four blocks and a spare one, of keys and values in 4 layers of width 64, in fp32.
    assert limits.kv_cache_memory_bytes == 5 * 32 * 2 * 4 * 64 * 4


def test_its_share_of_a_gpu_covers_its_weights_and_cache_and_leaves_room_for_the_trainer():
    plan = planned("grpo_7b.dsl", VLLM)
    role, (usage,) = plan.model_roles["rollout"], plan.estimate.devices
    limits = role.generation.vllm_limits
    share = limits.gpu_memory_utilization * usage.limit_bytes
    others = max(it.total - it.held["rollout"].total for it in usage.phases if it.role == "rollout")
    assert 2 * role.parameters / role.parallel.tp + limits.kv_cache_memory_bytes < share < usage.limit_bytes - others


def test_its_share_is_of_the_whole_gpu_where_the_pool_allows_less():
    def share(*changes):
        plan = planned("ppo_async.dsl", VLLM, "rollout.cache_tokens=65536", *changes)
        return plan.model_roles["rollout"].generation.vllm_limits.gpu_memory_utilization

    assert share("sample.memory=20GiB") == share() < 0.25


def test_the_estimate_follows_its_batch_and_a_sync_through_the_host():
    def seconds(*changes):
        return planned("grpo_7b.dsl", *changes).estimate.step_seconds

    assert seconds(VLLM, "rollout.vllm.max_num_seqs=8") > 2 * seconds(VLLM)
    assert seconds(VLLM) > seconds() + 3  # each rank gets 7.6 GB


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [("tp=2", (2, 1, 2)), ("tp=4 ep=4", (4, 4, 1)), ("tp=auto ep=2", (2, 2, 1)), ("dp=1 tp=auto", (4, 1, 4))],
)
def test_experts_are_spread_over_the_tp_ranks(sizes, expected):
    plan = planned(RL, VLLM, *MIXTURE, *(f"rollout.parallel.{size}" for size in sizes.split()))
    parallel = plan.model_roles["rollout"].parallel
    assert (parallel.tp, parallel.ep, parallel.expert_tp) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ((*MIXTURE, "rollout.parallel.ep=2"), "spreads experts over the tp ranks"),
        ((*MIXTURE, "rollout.parallel.tp=2", "rollout.parallel.expert_tp=1"), "spreads experts over the tp ranks"),
        (
            (
                "tiny.heads=3",
                "tiny.hidden=96",
                "tiny.ffn=96",
                "tiny.vocab=50_000",
                "main.devices_per_node=3",
                "rollout.parallel.tp=3",
            ),
            "padded vocabulary of 50,048",
        ),
        (("rollout.temperature=0.001",), "temperature of 0.001"),
        ((("n = 4", "n = 4, temperature = 2.5"),), "temperature of 2.5"),
        (("actor.lora.rank=600",), "rank of at most 512"),
        (("actor.lora.rank=8", "tiny.family=gpt2"), "no LoRA for GPT-2"),
        (("actor.lora.rank=8", "tiny.dtype=fp32", *GPU), "no fp32 kernels"),
        (("main.share=process",), "vLLM needs its own"),
        (("rollout.vllm.gpu_memory_utilization=0.5",), "follows from `cache_tokens`"),
        (("rollout.vllm.enforce_eager=1",), "must be `true` or `false`"),
        (("rollout.vllm.attention_backend=FLASH_ATN",), "must be `FLASH_ATTN`"),
        (("rollout.vllm.max_num_seqs=0",), "at least 1"),
        (("rollout.vllm.optimization_level=true",), "must be `0`"),
        (("rollout.vllm.max_num_seqs=64", "rollout.vllm.max_num_batched_tokens=32"), "at least `max_num_seqs`"),
        (('rollout.env.VLLM_NO_USAGE_STATS="0"',), "sets `VLLM_NO_USAGE_STATS` to 1"),
    ],
)
def test_what_vllm_cannot_do_is_one_error(changes, message):
    (error,) = [each for each in compiled(RL, VLLM, *changes).diagnostics if each.severity == "error"]
    assert message in error.message


def test_settings_reach_the_plan_and_warn_where_they_have_no_effect():
    settings = "rollout.vllm.max_num_seqs=5000", "rollout.vllm.attention_backend=FLASH_ATTN"
    generation = planned(RL, VLLM, *settings).model_roles["rollout"].generation
    assert generation.vllm == {"max_num_seqs": 5000, "attention_backend": "FLASH_ATTN"}
    assert generation.vllm_limits.max_num_batched_tokens == 5000
    assert codes(RL, *settings) == codes(RL, VLLM, "rollout.megatron.deterministic_mode=true")
    assert codes(RL, *settings) == ["unused-engine-setting"]


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_missing_vllm_stops_a_run_before_anything_starts(tmp_path):
    done = distrl("run", SPECS / "sums.dsl", "--set", VLLM, cwd=tmp_path)
    assert done.returncode == 1
    assert "`rollout` has `engine = vllm`, but vLLM is not installed" in done.stderr
    assert not list(tmp_path.iterdir())
