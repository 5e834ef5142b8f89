import json
import re
import sys

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from distrl.cli.import_verl import FUNCTIONS, app
from distrl.compiler.driver import compile_loaded
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.importer import import_script
from distrl.compiler.plan.formulas import Input, inputs_in
from distrl.dsl.formatter import formatted
from distrl.dsl.load import load, load_text
from distrl.dsl.source import Source
from distrl.runtime.algorithms.schedule import rate_of

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SCRIPT = f"""
set -x
python3 -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=grpo \\
    data.train_files="['$HOME/a.parquet', '/data/b.parquet']" \\
    data.train_batch_size=64 \\
    data.max_response_length=256 \\
    data.filter_overlong_prompts=True \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \\
    actor_rollout_ref.model.use_remove_padding=True \\
    {ACTOR}.ppo_mini_batch_size=16 \\
    {ACTOR}.ppo_micro_batch_size_per_gpu=4 \\
    {ROLLOUT}.n=5 \\
    {ROLLOUT}.tensor_model_parallel_size=1 \\
    trainer.experiment_name="0.5b-$(date +%F)" \\
    trainer.val_before_train=False \\
    trainer.n_gpus_per_node=2 $@
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "run.sh"
    path.write_text(SCRIPT)
    return path


def imported(script, *overrides):
    return import_script(script, overrides, {}, None, str(FUNCTIONS))


def planned(script, *overrides):
    result = imported(script, *overrides)
    assert (result.errors, result.left_open) == ([], ())
    assert not [finding for finding in result.findings if finding.changes_maths]
    return compile_loaded(load_text(result.text)).plan


def calls(plan, op):
    return [call for call in plan.calls if call.op == op]


def test_verls_defaults_and_units_reach_the_plan(script):
    plan = planned(script)
    (train,), (generate,), actor = calls(plan, "train"), calls(plan, "generate"), plan.roles["actor"]
    assert (plan.data["train"].batch, generate.n, train.updates, actor.micro_batch) == (64, 5, 4, 4)
    assert (plan.data["train"].max_tokens, plan.data["train"].overlong, plan.experiment.passes) == (512, "drop", 30)
    assert (actor.training.optimizer.lr, actor.training.optimizer.weight_decay) == (1e-6, 0.01)
    assert [(term.kind, term.settings) for term in train.loss] == [("ppo_clip", {"low": 0.2, "high": 0.2, "dual": 3})]
    assert plan.pools["main"].device == "h100"


def test_every_key_has_one_fate_and_the_spec_is_formatted(script):
    result = imported(script, f"{ACTOR}.kl_loss_coef=0.1", "critic.optim.lr=1", "trainer.new_idea=1")
    fates = {finding.key: finding.fate for finding in result.findings}
    assert len(fates) == SCRIPT.count("=") + 3
    assert {key for key, fate in fates.items() if fate != "translated"} == {
        "actor_rollout_ref.model.use_remove_padding",
        f"{ACTOR}.kl_loss_coef",
        "critic.optim.lr",
        "trainer.new_idea",
    }
    assert fates["trainer.new_idea"] == "unsupported"
    assert "tp = auto" in result.text
    assert 'path = ["~/a.parquet", "/data/b.parquet"]' in result.text
    assert formatted(Source("spec.dsl", result.text)) == result.text


def test_ppo_with_megatrons_sizes_a_critic_and_kl_in_the_reward(script):
    plan = planned(
        script,
        "--config-name=ppo_megatron_trainer.yaml",
        "algorithm.adv_estimator=gae",
        "algorithm.lam=0.9",
        "algorithm.use_kl_in_reward=true",
        "critic.model.path=Qwen/Qwen2.5-0.5B-Instruct",
        "critic.ppo_mini_batch_size=32",
        "critic.optim.lr_warmup_steps_ratio=0.1",
        f"{ACTOR}.megatron.context_parallel_size=2",
        f"{ACTOR}.use_dynamic_bsz=True",
        f"{ACTOR}.ppo_max_token_len_per_gpu=1000",
        "trainer.critic_warmup=3",
        "trainer.total_training_steps=50",
    )
    trains = {call.role: call for call in calls(plan, "train")}
    assert [trains["actor"].runs_at(step) for step in (2, 3)] == [False, True]
    assert (trains["critic"].updates, plan.roles["critic"].training.optimizer.warmup) == (2, 5)
    assert calls(plan, "advantage")[0].settings["lam"] == 0.9
    assert [it for it in calls(plan, "combine")[-1].formula if not isinstance(it, Input)] == [0.001, "-", "*", "-"]
    for role in ("actor", "anchor"):
        assert (plan.roles[role].parallel.cp, plan.roles[role].micro_tokens) == (2, 2000)


def test_dapo_with_validation_and_the_users_reward(script, tmp_path):
    (tmp_path / "mine.py").write_text("def compute_score(solution_str, ground_truth, strict, style): ...")
    overlong = "+reward_model.reward_kwargs.overlong_buffer_cfg"
    plan = planned(
        script,
        "reward_model.reward_manager=dapo",
        f"{overlong}.enable=True",
        f"{overlong}.len=64",
        "algorithm.filter_groups.enable=True",
        "algorithm.filter_groups.max_num_gen_batches=2",
        "data.gen_batch_size=192",
        f"custom_reward_function.path={tmp_path}/mine.py",
        "+custom_reward_function.reward_kwargs.strict=True",
        '+custom_reward_function.reward_kwargs.style=a"} #',
        "trainer.test_freq=5",
        "trainer.val_before_train=True",
    )
    assert (calls(plan, "filter")[0].refill, calls(plan, "overlong")[0].buffer) == (5, 64)
    assert plan.roles["judge"].args == {"strict": True, "style": 'a"} #'}
    (report,) = calls(plan, "report")
    assert (report.evaluates, [step for step in range(1, 11) if report.runs_at(step)]) == (True, [5, 10])


@pytest.mark.parametrize(
    ("estimator", "loss"),
    [("rloo", "gspo"), ("gpg", "gpg"), ("reinforce_plus_plus", "cispo"), ("reinforce_plus_plus_baseline", "sapo")],
)
def test_other_algorithms(script, estimator, loss):
    plan = planned(script, f"algorithm.adv_estimator={estimator}", f"{ACTOR}.policy_loss.loss_mode={loss}")
    for used, name in ((calls(plan, "advantage")[0], estimator), (calls(plan, "train")[0].loss[0], loss)):
        assert used.function.name.startswith(name) if used.function else name.startswith(used.kind)


@pytest.mark.parametrize(
    ("mode", "kind", "average", "weight"),
    [
        ("seq-mean-token-mean", "gspo", "rows", 1),
        ("token-mean", "gspo_loss", "tokens", 1),
        ("seq-mean-token-sum", "gspo_loss", "limit", 256),
    ],
)
def test_gspo_is_averaged_as_the_recipe_says(script, mode, kind, average, weight):
    (train,) = calls(planned(script, f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ACTOR}.loss_agg_mode={mode}"), "train")
    (term,) = train.loss
    assert (term.function.name if term.function else term.kind, train.average, term.weight) == (kind, average, weight)


def test_the_keys_under_reward_mean_the_same_as_their_earlier_names(script, tmp_path):
    (tmp_path / "mine.py").write_text("def compute_score(solution_str, strict): ...")
    function = [f"custom_reward_function.{it}" for it in (f"path={tmp_path}/mine.py", "reward_kwargs.strict=True")]
    overlong = [f"reward_kwargs.overlong_buffer_cfg.{it}" for it in ("enable=True", "len=64")]
    earlier = [*function, *(f"reward_model.{it}" for it in ("reward_manager=dapo", "enable=False", *overlong))]
    later = [f"reward.{it}" for it in (*function, "reward_manager.name=dapo", "reward_model.enable=False", *overlong)]
    assert imported(script, *later).text == imported(script, *earlier).text
    assert calls(planned(script, *later), "overlong")[0].buffer == 64
    findings = imported(script, *later, "reward.new_idea=1").findings
    assert [finding.key for finding in findings if finding.changes_maths] == ["reward.new_idea"]


def test_remax_scores_a_greedy_sample_as_it_does_the_others(script):
    overlong = "+reward_model.reward_kwargs.overlong_buffer_cfg"
    shaping = "reward_model.reward_manager=dapo", f"{overlong}.enable=True", f"{overlong}.len=64"
    plan = planned(script, "algorithm.adv_estimator=remax", *shaping)
    by_id, (advantage,) = {call.id: call for call in plan.calls}, calls(plan, "advantage")
    baseline = by_id[advantage.values]
    assert (advantage.kind, by_id[advantage.samples].n) == ("remax", 5)
    assert (by_id[baseline.rows].n, by_id[baseline.rows].temperature) == (1, 0)
    assert [by_id[term].op for term in inputs_in(baseline.formula)] == ["score", "overlong"]


def test_a_recipe_that_only_lacks_recomputation_keeps_its_sizes_and_micro_batches(script):
    sizes = "--config-name=ppo_megatron_trainer", "data.max_response_length=8192", "data.max_prompt_length=8192"
    result = imported(script, *sizes, "actor_rollout_ref.model.path=Qwen/Qwen2.5-7B", f"{ROLLOUT}.n=1",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", "trainer.n_gpus_per_node=8")  # fmt: skip
    assert (result.errors, result.left_open) == ([], ("offloading and recomputation",))
    assert "micro_batch = 1" in result.text


def test_tuning_that_cannot_work_here_gives_way_with_a_note(script):
    result = imported(script, f"{ROLLOUT}.tensor_model_parallel_size=8")
    assert (result.errors, result.left_open) == ([], ("generator sizes",))
    assert "The compiler picks the generator sizes" in result.notes[-1]


def test_a_blank_path_stays_for_the_user_to_fill_in(script):
    result = imported(script, "actor_rollout_ref.model.path=")
    assert 'source = "/path/to/policy"' in result.text
    assert "actor_rollout_ref.model.path is empty in the script: replace /path/to/policy in the spec." in result.notes


def test_a_local_folder_with_a_known_name_is_checked_by_that_shape(script):
    plan = planned(script, "actor_rollout_ref.model.path=/absent/Qwen2.5-Math-1.5B", "data.max_response_length=4096")
    assert (plan.models["policy"].shape.layers, plan.models["policy"].shape.context) == (28, 4608)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train_batch_size=many", "must be a whole number"),
        ("data.train_batch_size=8", "ppo_mini_batch_size, 16, is above"),
        (f"{ACTOR}.optim.lr=1e-6,1e-5", "must be a number"),
    ],
)
def test_a_bad_value_is_named(script, override, message):
    with pytest.raises(RecipeError, match=message):
        imported(script, override)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_change_to_the_maths_fails_the_import_until_it_is_allowed(script):
    refused = run(script, "algorithm.use_pf_ppo=True")
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert "algorithm.use_pf_ppo=True: it asks for resampling" in refused.stderr.partition("error:")[2]
    allowed = run(script, "algorithm.use_pf_ppo=True", "--allow", "*pf_ppo", "--device", "a100_80g")
    assert (allowed.exit_code, "Unsupported (1)" in allowed.stderr) == (0, True)
    assert load_text(allowed.stdout).pools["main"].device == "a100_80g"


def test_a_saved_spec_has_its_functions_beside_it_and_is_never_overwritten(script, tmp_path):
    out = tmp_path / "new" / "spec.dsl"
    script.write_bytes(b"\xef\xbb\xbf# for 2 x H20\r\n" + SCRIPT.replace("\n", "\r\n").encode())
    assert run(script, "--out", out).exit_code == 0
    plan = compile_loaded(load(out)).plan
    assert (plan.roles["judge"].function.file, plan.pools["main"].device) == (str(out.with_name(FUNCTIONS.name)), "h20")
    assert "exists" in run(script, "--out", out).stderr


def test_an_edited_copy_of_the_functions_is_kept_and_another_file_of_that_name_is_not_used(script, tmp_path):
    copy = tmp_path / FUNCTIONS.name
    copy.write_text(edited := f"{FUNCTIONS.read_text()}# mine\n")
    assert "Kept" in run(script, "--out", tmp_path / "a.dsl").stderr
    assert (copy.read_text(), (tmp_path / "a.dsl").exists()) == (edited, True)
    copy.write_text("notes = 1\n")
    assert "lacks it" in run(script, "--out", tmp_path / "b.dsl").stderr
    assert (copy.read_text(), (tmp_path / "b.dsl").exists()) == ("notes = 1\n", False)


@pytest.mark.parametrize("name", ["spec.dsl", FUNCTIONS.name])
def test_nothing_is_written_through_a_link(script, tmp_path, name):
    (tmp_path / name).symlink_to(tmp_path / "elsewhere")
    assert run(script, "--out", tmp_path / "spec.dsl").exit_code == 1
    assert (tmp_path / name).is_symlink()
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("override", "keep"),
    [("max_actor_ckpt_to_keep=null", None), ("max_actor_ckpt_to_keep=5", 5), ("remove_previous_ckpt_in_save=True", 1)],
)
def test_as_many_checkpoints_are_kept_as_in_verl(script, override, keep):
    saves = planned(script, "trainer.save_freq=10", f"trainer.{override}").experiment.checkpoint
    assert (saves.every, saves.keep) == (10, keep)


def corrected(*overrides):
    return [f"algorithm.rollout_correction.{override}" for override in overrides]


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        ((), None),
        (("rollout_is=null", "rollout_is_threshold=5", "bypass_mode=false", "loss_type=ppo_clip"), None),
        (("rollout_is=token", "rollout_rs=null", "rollout_is_batch_normalize=false"), 2),
        (("rollout_is=token", "rollout_is_threshold=3.5"), 3.5),
    ],
)
def test_verls_correction_becomes_the_cap(script, overrides, cap):
    assert calls(planned(script, *corrected(*overrides)), "train")[0].cap == cap


@pytest.mark.parametrize(
    "override",
    [
        "rollout_is=sequence",
        "rollout_is_threshold=1.5_5",
        "rollout_rs=token_k1",
        "rollout_is_batch_normalize=true",
        "bypass_mode=true",
    ],
)
def test_a_correction_that_distrl_lacks_for_a_loss_is_not_dropped(script, override):
    findings = imported(
        script, f"{ACTOR}.policy_loss.loss_mode=cispo", *corrected("rollout_is=token", override)
    ).findings
    assert [f"{found.key}={found.value}" for found in findings if found.changes_maths] == corrected(override)


def test_the_bypass_mode_takes_its_ratio_to_the_sampler(script):
    (term,) = calls(planned(script, *corrected("bypass_mode=true", "rollout_is=token")), "train")[0].loss
    assert (term.function.name, term.settings) == ("bypass_ppo_loss", {"low": 0.2, "high": 0.2, "dual": 3})


@pytest.mark.parametrize(("theirs", "ours"), [("kl", "k1"), ("k1+", "k1"), ("low_var_kl+", "k2"), ("k3", "k3")])
def test_kl_losses(script, theirs, ours):
    plan = planned(script, f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.kl_loss_type={theirs}")
    assert calls(plan, "train")[0].loss[1].settings == {"estimator": ours}


@pytest.mark.parametrize(("mode", "factor", "divisor"), [("-norm", "null", 256), ("-norm", 64, 64), ("", 64, 1)])
def test_a_sum_over_tokens_is_divided_as_in_verl(script, mode, factor, divisor):
    sums = f"{ACTOR}.loss_agg_mode=seq-mean-token-sum{mode}", f"{ACTOR}.loss_scale_factor={factor}"
    ppo = "algorithm.adv_estimator=gae", "critic.model.path=Qwen/Qwen2.5-0.5B-Instruct"
    trains = calls(planned(script, *sums, *ppo, f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.entropy_coeff=0.01"), "train")
    assert {train.average for train in trains} == {"limit"}
    weights = [term.weight / 256 for train in trains for term in train.loss]
    assert weights == pytest.approx([weight / divisor for weight in (1, 1, 0.001, -0.01)])


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
@pytest.mark.parametrize("steps", [8, 30])
def test_the_actors_warmup_starts_after_the_critics(script, estimator, steps):
    plan = planned(
        script,
        f"algorithm.adv_estimator={estimator}",
        "critic.model.path=Qwen/Qwen2.5-0.5B-Instruct",
        "trainer.critic_warmup=5",
        "trainer.test_freq=2",
        f"trainer.total_training_steps={steps}",
        f"{ACTOR}.optim.lr_warmup_steps=10",
    )
    assert [rate_of(plan, "actor", step, steps) for step in (5, 6, 8)] == pytest.approx([1e-7, 2e-7, 4e-7], rel=1e-9)


def test_secrets_reach_neither_the_spec_nor_the_report(script, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def compute_score(solution_str, **settings): ...")
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-shell")
    argument = " +custom_reward_function.reward_kwargs."
    values = ["a=$JUDGE_API_KEY", "b=key:$OTHER_SECRET", "password=in-the-line", "strict=yes"]
    script.write_text("export OTHER_SECRET=in-the-script" + SCRIPT.replace(" $@", argument.join(["", *values])))
    result = run(script, f"custom_reward_function.path={tmp_path}/mine.py")
    assert result.exit_code == 0, result.stderr
    assert not re.search("from-the-shell|in-the-script|in-the-line", result.stdout + result.stderr)
    assert load_text(result.stdout).roles["judge"].args == {
        "a": "${env:JUDGE_API_KEY}",
        "b": "key:${env:OTHER_SECRET}",
        "password": "${env:PASSWORD}",
        "strict": "yes",
    }


def refused(script, *overrides):
    return [finding.key for finding in imported(script, *overrides).findings if finding.changes_maths]


def loss_of(plan):
    (term,) = calls(plan, "train")[0].loss
    return term.function.name, term.settings


def test_weights_for_sequences_and_rejection_go_into_the_loss(script):
    keys = "rollout_is=sequence", "rollout_is_threshold=1_5", "rollout_rs=seq_mean_k1", "rollout_rs_threshold='0.9_1.1'"
    correction = {"level": "sequence", "bounds": "1_5", "tests": "seq_mean_k1", "limits": "0.9_1.1"}
    clips = {"low": 0.2, "high": 0.2, "dual": 3}
    assert loss_of(planned(script, *corrected(*keys))) == ("corrected_ppo_loss", clips | correction)
    bypass = corrected(*keys, "bypass_mode=true", "loss_type=reinforce")
    assert loss_of(planned(script, *bypass)) == ("bypass_reinforce_loss", correction)


def test_sapos_temperatures_are_read_in_both_places(script):
    keys = f"{ACTOR}.policy_loss.loss_mode=sapo", f"+{ACTOR}.policy_loss.tau_pos=2", f"{ACTOR}.tau_neg=3"
    assert loss_of(planned(script, *keys)) == ("sapo_loss", {"tau_pos": 2, "tau_neg": 3})


def test_vllm_samples_where_it_can(script):
    keys = f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.enforce_eager=True", f"{ROLLOUT}.response_length=300"
    generation = planned(script, *keys).roles["rollout"].generation
    assert (generation.engine, generation.vllm, generation.max_new_tokens) == ("vllm", {"enforce_eager": True}, 300)
    too_hot = imported(script, *keys, f"{ROLLOUT}.temperature=2.5")
    assert (too_hot.errors, too_hot.left_open, "vllm" in too_hot.text) == ([], ("sampling engine",), False)


def test_templates_adapters_and_the_floor(script):
    result = imported(
        script,
        "+data.apply_chat_template_kwargs={enable_thinking:False,effort:low}",
        r"""actor_rollout_ref.model.custom_chat_template='{{ "a" }}, it\'s \n'""",
        "model_engine=megatron",
        "actor_rollout_ref.model.lora.rank=8",
        "actor_rollout_ref.model.lora.target_modules=[linear_proj,linear_fc1]",
        f"{ACTOR}.optim.lr_decay_style=cosine",
        f"{ACTOR}.optim.min_lr=1e-7",
        "data.train_files=s3://bucket/a.parquet",
    )
    spec = load_text(result.text)
    model, actor = spec.models["policy"], spec.roles["actor"]
    assert (result.errors, [finding for finding in result.findings if finding.changes_maths]) == ([], [])
    assert model.chat_template == r"""{{ "a" }}, it's \n"""
    assert model.chat_template_kwargs == {"enable_thinking": False, "effort": "low"}
    assert (actor.lora.alpha, actor.lora.targets) == (32, ("o_proj", "gate_proj", "up_proj"))
    assert (actor.optimizer.min_lr, spec.data["train"].path) == (1e-7, ("s3://bucket/a.parquet",))


def test_veomni_has_a_cosine_and_warms_up_by_its_ratio_alone(script):
    keys = f"{ACTOR}.optim.lr_warmup_steps=7", f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1", "model_engine=veomni"
    optimizer = planned(script, *keys, "trainer.total_training_steps=50").roles["actor"].training.optimizer
    assert (optimizer.schedule, optimizer.warmup) == ("cosine", 5)


def test_distillation_has_a_teacher_on_its_own_pool(script):
    keys = ["enabled=True", "nnodes=1", "n_gpus_per_node=1", "teacher_models.teacher_model.model_path=Qwen/Qwen2.5-3B"]
    losses = "loss_mode=k1", "use_policy_gradient=True", "use_task_rewards=False", "loss_max_clamp=10"
    keys = [f"distillation.{key}" for key in (*keys, *(f"distillation_loss.{key}" for key in losses))]
    plan = planned(script, *keys, f"{ACTOR}.use_kl_loss=True")
    assert loss_of(plan) == ("distillation_ppo_loss", {"estimator": "k1", "most": 10, "low": 0.2, "high": 0.2})
    assert (set(plan.pools), "anchor" in plan.roles) == ({"main", "teaching"}, False)
    assert refused(script, *keys, f"{ROLLOUT}.temperature=0.7") == [f"{ROLLOUT}.temperature"]


def test_gdpo_weights_the_rewards_parts(script, tmp_path):
    (tmp_path / "mine.py").write_text("def compute_score(solution_str): return {'score': 1, 'a': 1, 'b': 1}")
    keys = "algorithm.adv_estimator=gdpo", "+algorithm.gdpo_reward_keys=[a,b]", "+algorithm.gdpo_reward_weights=[1,0.5]"
    result = imported(script, *keys, f"reward.custom_reward_function.path={tmp_path}/mine.py")
    assert (result.errors, "mean(grpo(reward.a) + 0.5 * grpo(reward.b))" in result.text) == ([], True)
    with pytest.raises(RecipeError, match="a list of names"):
        imported(script, keys[0], "+algorithm.gdpo_reward_keys=['a) #']")


@pytest.mark.parametrize(
    ("program", "keys", "batch", "steps", "sync"),
    [
        ("experimental.one_step_off_policy.main_ppo", "rollout.n_gpus_per_node=1", 64, None, "lag = 1"),
        (
            "experimental.fully_async_policy.fully_async_main",
            "rollout.n_gpus_per_node=1 rollout.total_rollout_steps=1000 async_training.require_batches=2 "
            "async_training.trigger_parameter_sync_step=3 async_training.staleness_threshold=1.5",
            96,
            10,
            "lag = 2, stream = true",
        ),
        (
            "trainer.main_ppo",
            f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1 {ROLLOUT}.n_gpus_per_node=1",
            64,
            None,
            "lag = 1, stream = true",
        ),
    ],
)
def test_asynchronous_trainers_sample_on_their_own_pool(script, program, keys, batch, steps, sync):
    script.write_text(SCRIPT.replace("trainer.main_ppo", program))
    plan = planned(script, *keys.split())
    (train,) = calls(plan, "train")
    assert (plan.data["train"].batch, plan.experiment.steps, train.updates) == (batch, steps, batch // 16)
    assert (set(plan.pools), bool(train.loss[0].function)) == ({"main", "sampling"}, "experimental" in program)
    assert f"rollout.sync(actor, {sync})" in imported(script, *keys.split()).text


def test_dapos_own_trainer_shapes_rewards_up_to_the_length_that_it_names(script):
    script.write_text(SCRIPT.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo"))
    keys = [f"reward_model.overlong_buffer.{key}" for key in ("enable=True", "len=64", "penalty_factor=2")]
    assert calls(planned(script, *keys), "overlong")[0].buffer == 64
    shorter = imported(script, *keys, "+reward.reward_kwargs.max_resp_len=200")
    assert (shorter.errors, "+ 2 * min((136 - samples.length) / 64, 0)" in shorter.text) == ([], True)


def test_tools_become_an_environment_and_are_not_imported(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/search.py").write_text(
        "raise SystemExit\nclass Search(BaseTool):\n  async def execute(self): ..."
    )
    (tmp_path / "plain.py").write_text('@function_tool\ndef add(a: int) -> str:\n  """Adds."""\ndef other(): ...')
    (tmp_path / "tools.yaml").write_text("tools:\n  - class_name: mine.search.Search\n    config: {type: native}")
    keys = "enable=True", "tool_config_path=tools.yaml", "function_tool_path=plain.py", "max_user_turns=2"
    keys = [f"{ROLLOUT}.multi_turn.{key}" for key in keys]
    assert calls(planned(script, *keys), "generate")[0].environment == "tools"
    tools = load_text(imported(script, *keys).text).roles["tools"]
    assert ([tool.name for tool in tools.tools], tools.max_turns, tools.max_tokens) == (["Search", "add"], 3, 768)
    (tmp_path / "mine/search.py").unlink()
    assert refused(script, *keys) == [f"{ROLLOUT}.multi_turn.tool_config_path"]


def test_a_config_of_the_users_own_lies_under_the_overrides(script, tmp_path):
    text = (
        "defaults: [ppo_trainer, _self_]\ndata: {train_batch_size: 8}\nactor_rollout_ref: {actor: {optim: {lr: 3e-6}}}"
    )
    (tmp_path / "mine.yaml").write_text(text)
    keys = f"--config-path={tmp_path}", "--config-name=mine"
    plan = planned(script, *keys)
    assert (plan.data["train"].batch, plan.roles["actor"].training.optimizer.lr) == (64, 3e-6)
    (tmp_path / "mine.yaml").write_text(text.replace("_self_", "another"))
    assert refused(script, *keys) == ["--config-name"]
    (tmp_path / "mine.yaml").write_text(text.replace("ppo_trainer, _self_", "_self_, ppo_trainer"))
    assert refused(script, *keys) == ["--config-name"]


def test_a_config_with_verls_name_in_the_users_folder_is_not_taken_for_verls(script, tmp_path):
    folder = f"--config-path={tmp_path}"
    assert refused(script, folder) == ["--config-name"]
    (tmp_path / "ppo_megatron_trainer.yaml").write_text("defaults: [ppo_trainer]\ntrainer: {total_epochs: 3}")
    assert planned(script, folder, "--config-name=ppo_megatron_trainer").experiment.passes == 3
    (tmp_path / "ppo_trainer.yaml").write_text("trainer: {total_epochs: 2}")
    assert refused(script, folder) == refused(script, folder, "--config-name=ppo_megatron_trainer") == ["--config-name"]
    assert refused(script, "--config-path=./config") == []


@pytest.mark.parametrize(("epochs", "steps"), [(2, 6), (50, 100)])
def test_the_steps_or_the_epochs_end_the_run_whichever_come_first(script, tmp_path, epochs, steps):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"] * 200}), tmp_path / "a.parquet")
    keys = [f"data.train_files={tmp_path}/a.parquet", "data.filter_overlong_prompts=False"]
    keys += [f"trainer.total_epochs={epochs}", "trainer.total_training_steps=100"]
    result = run(script, *keys, f"{ACTOR}.optim.lr_warmup_steps_ratio=0.05")
    spec = load_text(result.stdout)
    assert (spec.experiment.steps, spec.roles["actor"].optimizer.warmup) == (steps, 5)
    assert "Warnings" not in result.stderr
    assert run(script, *keys, f"{ACTOR}.optim.lr_scheduler_type=cosine").exit_code == (steps < 100)


def test_rows_that_cannot_be_counted_are_the_reports_first_words(script):
    report = " ".join(run(script, "trainer.total_epochs=2", "trainer.total_training_steps=100").stderr.split())
    assert re.match(r"Warnings verl also stops at trainer.total_epochs=2.* fewer than 3,200.* Notes .* Transl", report)


def test_a_filter_on_a_custom_functions_acc_is_refused(script):
    keys, function = ["algorithm.filter_groups.enable=True"], "custom_reward_function.path=mine.py"
    assert refused(script, *keys, function, "algorithm.filter_groups.metric=acc") == ["algorithm.filter_groups.metric"]
    assert refused(script, *keys, function, "algorithm.filter_groups.metric=score") == []
    assert refused(script, *keys, "algorithm.filter_groups.metric=acc") == []


@pytest.mark.parametrize(("folder", "is_refused"), [("my_sft", True), ("Qwen2.5-0.5B-Instruct-mcore", False)])
def test_first_weights_from_a_distributed_checkpoint_are_not_dropped_silently(script, folder, is_refused):
    path = f"{ACTOR}.megatron.dist_checkpointing_path=/saved/{folder}"
    keys = "model_engine=megatron", path, f"{ACTOR}.megatron.use_dist_checkpointing=True"
    assert (bool(refused(script, *keys)), folder in imported(script, *keys).warnings[0]) == (is_refused, True)
    assert (refused(script, *keys[:2]), imported(script, *keys[:2]).warnings) == ([], [])


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (f"{ROLLOUT}.engine_kwargs.vllm.quantization=fp8", "quantized weights"),
        (f"{ROLLOUT}.engine_kwargs.sglang.kv_cache_dtype=fp8", "quantized KV cache"),
        (f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides.rope_scaling.factor=4", "another config"),
        (f"{ROLLOUT}.engine_kwargs.vllm.logits_processors=[a]", "may change what it computes"),
        (f"{ACTOR}.fsdp_config.model_dtype=fp16", "another precision"),
        (f"{ACTOR}.clip_ratio_hi=0.28", "did you mean clip_ratio_high?"),
        (f"{ACTOR}.kl_loss_coeff=0.1", "did you mean kl_loss_coef?"),
        ("algorithm.kl_ctrl.kl_coeff=0.1", "did you mean kl_coef?"),
        ("custom_reward_function.reward_kwargs.x=null", "no null"),
    ],
)
def test_a_key_that_may_change_the_maths_is_refused_with_its_reason(script, override, reason):
    findings = imported(script, "custom_reward_function.path=mine.py", override).findings
    (found,) = [finding for finding in findings if finding.changes_maths]
    assert (found.key, reason in found.reason) == (override.partition("=")[0], True)


@pytest.mark.parametrize(
    ("keys", "differs"),
    [
        ("lora_rank=8", True),
        ("lora_rank=8 target_modules=[q_proj,o_proj]", False),
        ("lora.rank=8", False),
        ("lora.rank=8 lora.type=canonical_lora", True),
    ],
)
def test_adapters_that_distrl_shares_and_verl_does_not_are_noted(script, keys, differs):
    engine = f"model_engine={'megatron' if 'lora.' in keys else 'dp'}"
    notes = imported(script, engine, *(f"actor_rollout_ref.model.{key}" for key in keys.split())).notes
    assert any("q, k and v share" in note for note in notes) == differs


@pytest.mark.parametrize(
    "override",
    [
        "actor_rollout_ref.model.path=someone/unheard-of-7b",
        "actor_rollout_ref.model.path=/absent/gpt-oss-20b-bf16",
        "actor_rollout_ref.model.path=/absent/Qwen3-VL-8B-Instruct",
        "data.train_files=/data/geo3k/train.parquet",
    ],
)
def test_what_may_not_run_as_written_is_refused(script, override):
    assert refused(script, override) == [override.partition("=")[0]]


@pytest.mark.parametrize(("kind", "status"), [("granite", 0), ("bert", 1)])
def test_a_config_at_hand_decides_whether_another_family_runs(script, tmp_path, kind, status):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
    config = {"model_type": kind, "vocab_size": 256, "max_position_embeddings": 1024} | sizes
    (tmp_path / "granite").mkdir()
    (tmp_path / "granite/config.json").write_text(json.dumps(config))
    assert run(script, f"actor_rollout_ref.model.path={tmp_path}/granite").exit_code == status


def test_without_the_extra_the_error_names_it(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "tree_sitter_bash", None)
    result = run(script)
    assert (result.exit_code, 'pip install "distrl[verl]"' in result.stderr) == (1, True)
