"""The `pretrain_gpt.py` arguments against Megatron-LM's own parser. It downloads about 250 MB."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from distrl.compiler.emit.launches import launch_files
from distrl.compiler.plan.architecture import RopeScaling
from distrl.compiler.plan.megatron_config import SETTABLE
from tests.compiler.emit.support import plan_of, run_script

pytestmark = pytest.mark.long

MIXTURE = ["tiny.experts=4", "tiny.top_k=2"]
PASSED_THROUGH = {
    "attention_dropout": 0.1,
    "hidden_dropout": 0.2,
    "bias_activation_fusion": False,
    "bias_dropout_fusion": False,
    "clone_scatter_output_in_embedding": False,
    "deallocate_pipeline_outputs": True,
    "deterministic_mode": True,
    "batch_p2p_sync": True,
    "moe_aux_loss_coeff": 0.01,
    "moe_z_loss_coeff": 0.001,
    "moe_expert_capacity_factor": 1.5,
    "moe_token_drop_policy": "position",
    "moe_router_dtype": "fp64",
}


def tiny(devices=1, *overrides, **sizes):
    layout = [f"student.parallel.{name}={size}" for name, size in sizes.items()]
    return ["tiny_sft", f"main.devices_per_node={devices}", *layout, *overrides]


CASES = {
    **{spec: [spec] for spec in ("tiny_sft", "grpo_7b", "moe_30b", "ppo_async", "gpt_scaling")},
    "tp above the KV heads": tiny(4, tp=4),
    "interleaved": tiny(4, pp=2, vpp=2),
    "uneven stages": tiny(2, pp=2, layers=[3, 1]),
    "uneven and interleaved": tiny(2, "tiny.layers=6", pp=2, vpp=2, layers=[1, 2, 2, 1]),
    "cp": tiny(8, "noise.max_tokens=31", "student.distributed_optimizer=true", tp=2, cp=2),
    "qwen2": tiny(2, "tiny.family=qwen2", "tiny.dtype=fp16", "student.recompute=selective"),
    "qwen3": tiny(1, "tiny.family=qwen3", "tiny.dtype=bf16", "student.offload=[optimizer]", "tiny_sft.seed=0"),
    "mixtral": tiny(8, "tiny.family=mixtral", *MIXTURE, tp=2, ep=2, expert_tp=2),
    "schedule": tiny(1, "student.optimizer.schedule=cosine", "student.optimizer.warmup=1"),
    "a share of warm-up": tiny(1, "tiny_sft.steps=25", "student.optimizer.warmup=0.1"),
    "linear": tiny(),
    "llama3": tiny(),
    "yarn": tiny(),
    "megatron block": tiny(
        1,
        *["tiny.family=qwen3_moe", *MIXTURE, "student.recompute=full"],
        *(f"student.megatron.{name}={json.dumps(value)}" for name, value in PASSED_THROUGH.items()),
    ),
}
SCALINGS = {
    "linear": RopeScaling(kind="linear", factor=2.0),
    "llama3": RopeScaling(kind="llama3", factor=8.0, original_context=8192, fast_turns=4.0),
    "yarn": RopeScaling(kind="yarn", factor=1.0, original_context=64),
}
# How distrl drives the model, which says nothing of what the model is.
OUR_OWN = {"activation_func", "params_dtype", "pipeline_dtype", "pipeline_model_parallel_layout", "batch_p2p_comm"}
OUR_OWN |= {"variable_seq_lengths", "perform_initialization", "use_cpu_initialization", "transformer_impl"}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """For each case: the role, our configuration, and the one that Megatron-LM makes of the arguments."""
    folder = tmp_path_factory.mktemp("megatron-lm")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        folder / "site",
    ]
    wheels = ["--ignore-requires-python", "--python-version", "3.12", "--only-binary", ":all:", "megatron-core==0.21.0"]
    subprocess.run([*install, *wheels], check=True)
    subprocess.run([*install, "triton"], check=True)
    cases, ours = {}, {}
    for name, (spec, *overrides) in CASES.items():
        plan = plan_of(spec, *overrides)
        [(role_name, role)] = [each for each in plan.model_roles.items() if each[1].kind == "policy"]
        model = plan.models[role.model]
        rope = model.architecture.rope and replace(model.architecture.rope, scaling=SCALINGS.get(name))
        model = replace(model, architecture=replace(model.architecture, rope=rope))
        files = launch_files(replace(plan, models={role.model: model}))
        script, env = files[f"megatron/{role_name}/pretrain_gpt.sh"], {"NODE_RANK": "0", "MASTER_ADDR": "first"}
        [call] = run_script(script, folder / name, recorded=["torchrun"], env=env)
        env = {"CUDA_DEVICE_MAX_CONNECTIONS": call["env"]["CUDA_DEVICE_MAX_CONNECTIONS"]}
        arguments = call["argv"][call["argv"].index("pretrain_gpt.py") + 1 :]
        cases[name] = {"arguments": arguments, "env": env | {"WORLD_SIZE": str(role.parallel.world)}}
        ours[name] = role, json.loads(files[f"megatron/{role_name}/config.json"])["transformer_config"]
    wrong = {
        "unknown flag": ["--virtual-pipeline-model-parallel-size", "2"],
        "bad size": ["--context-parallel-size", "3"],
    }
    base = cases["interleaved"]
    cases |= {name: base | {"arguments": base["arguments"] + extra} for name, extra in wrong.items()}
    subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("megatron_lm.py"), folder / "out.json"],
        input=json.dumps(cases),
        text=True,
        check=True,
        env=os.environ | {"PYTHONPATH": str(folder / "site")},
    )
    return ours, json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_megatron_lm_accepts_the_arguments_and_builds_our_configuration(checked, name):
    (role, ours), theirs = checked[0][name], checked[1][name]
    assert "error" not in theirs, theirs["error"]
    shared = ours.keys() - OUR_OWN
    assert {key: theirs[key] for key in shared} == {key: ours[key] for key in shared}
    assert theirs["dp"] == role.parallel.dp
    assert theirs["layers"] == (list(role.layers) if len(set(role.layers)) > 1 else None)


def test_the_check_covers_every_setting_and_can_fail(checked):
    assert PASSED_THROUGH.keys() == SETTABLE.keys()
    assert "SystemExit" in checked[1]["unknown flag"]["error"]
    assert "AssertionError" in checked[1]["bad size"]["error"]
