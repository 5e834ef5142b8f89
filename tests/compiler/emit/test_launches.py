import json
import re
import subprocess
from dataclasses import replace
from importlib.metadata import version

import pytest
import yaml

from distrl.compiler.emit.launches import launch_files
from tests.compiler.emit.support import EXAMPLES, KEY, KEYED, configured, plan_of, run_script

AWKWARD = "a \"b\" 'c' $(touch made) `touch made` <i>*é*</i> #1;\nend"


def pretrain_flags(text, folder):
    [call] = run_script(text, folder, recorded=["torchrun"], env={"NODE_RANK": "0", "MASTER_ADDR": "first"})
    arguments = " ".join(call["argv"][call["argv"].index("pretrain_gpt.py") + 1 :])
    return {flag.partition(" ")[0]: flag.partition(" ")[2].strip() for flag in arguments.split("--")[1:]}


@pytest.mark.parametrize("spec", EXAMPLES)
def test_every_example_has_each_launch_or_a_reason(spec):
    plan = plan_of(spec)
    files = launch_files(plan)
    per_role = {f"megatron/{role}/{name}" for role in plan.model_roles for name in ("config", "pretrain_gpt")}
    assert {path.rpartition(".")[0] for path in files} == {"workers", "torchrun", "slurm", "rayjob"} | per_role
    for path, text in files.items():
        if path.endswith(".sh"):
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        elif path.endswith((".json", ".yaml")):
            assert (json.loads if path.endswith(".json") else yaml.safe_load)(text)


@pytest.mark.parametrize(
    ("spec", "overrides", "path", "reason"),
    [
        ("workers", [], "torchrun.txt", "is a worker role"),
        ("edge_cloud", [], "torchrun.txt", "model roles are in 2"),
        ("edge_cloud", [], "megatron/student/pretrain_gpt.txt", "between an edge and a cloud"),
        ("ppo_async", [], "megatron/critic/pretrain_gpt.txt", "scalar head"),
        ("grpo_7b", [], "megatron/rollout/pretrain_gpt.txt", "not trained"),
        ("tiny_sft", ["student.lora.rank=4"], "megatron/student/pretrain_gpt.txt", "no LoRA"),
        ("tiny_sft", ["student.optimizer.kind=muon"], "megatron/student/pretrain_gpt.txt", "only AdamW"),
        ("tiny_sft", ["main.devices_per_node=3"], "megatron/student/pretrain_gpt.txt", "8 rows do not divide by 3"),
    ],
)
def test_a_missing_launch_says_why(spec, overrides, path, reason):
    assert reason in launch_files(plan_of(spec, *overrides))[path]


def test_torchrun_starts_each_node_with_its_own_ranks(tmp_path):
    script = launch_files(plan_of("tiny_sft", "main.devices_per_node=[3, 1]"))["torchrun.sh"]
    folder = tmp_path / "a $b"
    [call] = run_script(script, folder, "my run", recorded=["torchrun"], env={"NODE_RANK": "1", "MASTER_ADDR": "first"})
    assert call["argv"] == [
        *[
            "torchrun",
            "--nnodes=2",
            "--node-rank=1",
            "--nproc-per-node=1",
            "--master-addr=first",
            "--master-port=29500",
            "--shutdown-timeout=300",
        ],
        *["-m", "distrl.runtime.executor.torchrun", f"{folder}/plan.json", "--out", "my run"],
    ]


def test_pretrain_arguments_carry_the_layout_and_the_sources_maths(tmp_path):
    plan = plan_of("moe_30b")
    path = "megatron/student/pretrain_gpt.sh"
    assert "config.json was not at hand" in launch_files(plan)[path]
    script = launch_files(configured(plan, "qwen30b", rope_theta=1e6, norm_topk_prob=True))[path]
    assert "not at hand" not in script
    flags = pretrain_flags(script, tmp_path)
    expected = {"rotary-base": "1000000", "num-query-groups": "4", "group-query-attention": "", "kv-channels": "128"}
    expected |= {"expert-model-parallel-size": "8", "expert-tensor-parallel-size": "1", "global-batch-size": "128"}
    assert {name: flags[name] for name in expected} == expected
    assert "moe-router-pre-softmax" not in flags
    odd = configured(plan, "qwen30b", rope_scaling={"type": "linear", "factor": 2.5})
    assert "no flags for" in launch_files(odd)["megatron/student/pretrain_gpt.txt"]
    mixed = configured(plan, "qwen30b", mlp_only_layers=[0], intermediate_size=64)
    assert "only models of equal layers" in launch_files(mixed)["megatron/student/pretrain_gpt.txt"]


@pytest.mark.parametrize(
    ("warmup", "steps", "rising", "decay"), [("0.1", 50, "5", "50"), ("0.29", 100, "29", "100"), ("3", 3, "3", "4")]
)
def test_pretrain_warms_up_for_whole_iterations_and_fewer_than_it_decays_for(tmp_path, warmup, steps, rising, decay):
    plan = plan_of("tiny_sft", f"tiny_sft.steps={steps}", f"student.optimizer.warmup={warmup}")
    flags = pretrain_flags(launch_files(plan)["megatron/student/pretrain_gpt.sh"], tmp_path)
    assert (flags["lr-warmup-iters"], flags["lr-decay-iters"], flags["train-iters"]) == (rising, decay, str(steps))


def test_slurm_asks_for_each_kind_of_node_and_passes_its_arguments_on(tmp_path):
    script = launch_files(plan_of("edge_cloud", "rented.nodes=2", "rented.devices_per_node=4"))["slurm.sh"]
    onsite, rented = script.split("set -euo")[0].split("#SBATCH hetjob")
    assert "--constraint=clinic" in onsite
    assert {"--nodes=2", "--gpus-per-node=4", "--cpus-per-task=5", "--mem=0", "--requeue"} <= set(rented.split())
    [call] = run_script(script, tmp_path, "--out", "x", recorded=["python"], env={"SLURM_SUBMIT_DIR": "/my plans"})
    *_, plan, _, first, _, second, _, option, value = call["argv"]
    assert (plan, option, value) == ("/my plans/plan.json", "--out", "x")
    assert json.loads(first) == {"gpus": 1, "labels": {"site": "clinic"}, "holds_data": True}
    assert json.loads(second) == {"gpus": 4, "labels": {"site": "cloud"}, "holds_data": False}


def test_every_launch_waits_longer_for_a_longer_step():
    plan = plan_of("tiny_sft")
    files = launch_files(replace(plan, estimate=replace(plan.estimate, step_seconds=1000)))
    assert "--grace=3300 " in files["slurm.sh"]
    assert "--shutdown-timeout=3300 " in files["torchrun.sh"]
    cluster = yaml.safe_load(files["rayjob.yaml"])["spec"]["rayClusterSpec"]
    head, worker = (group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert head["terminationGracePeriodSeconds"] == worker["terminationGracePeriodSeconds"] == 3300
    assert {"name": "RAY_JOB_STOP_WAIT_TIME_S", "value": "3300"} in head["containers"][0]["env"]


def test_a_launch_names_a_secret_and_never_holds_it(tmp_path, capfd):
    files = launch_files(plan_of("tiny_sft", KEYED, 'student.env.PLAIN="1"'))
    assert [path for path, text in files.items() if KEY in text] == []
    head = yaml.safe_load(files["rayjob.yaml"])["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    sources = [it["valueFrom"]["secretKeyRef"] for it in head["containers"][0]["env"] if "valueFrom" in it]
    assert {it["key"]: it["optional"] for it in sources} == {"HF_TOKEN": True, "JUDGE_API_KEY": False}
    for script in ("slurm.sh", "torchrun.sh"):
        with pytest.raises(subprocess.CalledProcessError):
            run_script(files[script], tmp_path / script)
        assert "takes JUDGE_API_KEY from the environment" in capfd.readouterr().err
    traced = {"JUDGE_API_KEY": KEY, "SHELLOPTS": "xtrace"}
    [call] = run_script(files["torchrun.sh"], tmp_path / "set", recorded=["torchrun"], env=traced)
    assert (call["env"]["JUDGE_API_KEY"], call["env"]["PLAIN"]) == (KEY, "1")
    trace = capfd.readouterr().err
    assert "torchrun" in trace
    assert KEY not in trace


@pytest.mark.parametrize("spec", EXAMPLES)
def test_the_ray_job_meets_the_rules_of_kuberay_s_operator(spec):
    """Those of its validation.go, in 1.7, that concern the fields which the job has."""
    plan = plan_of(spec)
    job = yaml.safe_load(launch_files(replace(plan, experiment=replace(plan.experiment, name="7" * 99)))["rayjob.yaml"])
    assert re.fullmatch("[a-z]([a-z0-9-]{0,45}[a-z0-9])?", job["metadata"]["name"])
    assert job["spec"]["shutdownAfterJobFinishes"]  # which a TTL needs
    assert min(job["spec"]["ttlSecondsAfterFinished"], job["spec"]["backoffLimit"]) > 0
    cluster = job["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    for group in cluster["workerGroupSpecs"]:
        assert 0 < group["minReplicas"] == group["replicas"] == group["maxReplicas"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert "labels" not in group["rayStartParams"]
        [container] = group["template"]["spec"]["containers"]
        # The request is also the size of /dev/shm.
        requested = int(container["resources"]["requests"]["memory"].removesuffix("Gi")) * 2**30
        assert requested > int(group["rayStartParams"]["object-store-memory"])


def worker_containers(*spec):
    groups = yaml.safe_load(launch_files(plan_of(*spec))["rayjob.yaml"])["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    return [group["template"]["spec"]["containers"][0] for group in groups]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["main.device=h100", "main.nodes=2"], True),
        (["main.device=h100", "main.nodes=2", "main.speeds.network_bandwidth=10Gbps"], False),
        (["main.device=h100", "main.devices_per_node=2"], False),
        (["main.nodes=2"], False),
    ],
)
def test_pods_ask_for_rdma_where_the_plan_counts_on_it(overrides, expected):
    [container] = worker_containers("tiny_sft", *overrides)
    assert any("rdma" in name for name in container["resources"].get("limits", {})) == expected
    assert ("securityContext" in container) == expected


def test_a_pod_requests_the_memory_that_offloading_takes():
    plain, offloaded = (
        int(worker_containers("grpo_7b", f"actor.offload={offload}")[0]["resources"]["requests"]["memory"][:-2])
        for offload in ("[]", "[optimizer]")
    )
    held = max(plan_of("grpo_7b", "actor.offload=[optimizer]").estimate.host_bytes.values())
    assert offloaded > max(plain, held / 2**30)


def test_a_label_that_only_kubernetes_refuses_leaves_no_ray_job():
    plan = plan_of("tiny_sft")
    files = launch_files(replace(plan, pools={"main": replace(plan.pools["main"], labels={"My_Lab/site": "a"})}))
    assert "slurm.sh" in files
    assert "lower-case DNS name" in files["rayjob.txt"]


def test_the_ray_job_has_a_group_for_each_pool():
    job = yaml.safe_load(launch_files(plan_of("edge_cloud", 'rented.labels.no="007"'))["rayjob.yaml"])
    assert job["spec"]["entrypoint"].startswith("distrl run /distrl/edge-cloud/plan.json --address auto")
    onsite, rented = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert onsite["labels"] == onsite["template"]["spec"]["nodeSelector"] == {"site": "clinic"}
    claims = [it["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] for it in (onsite, rented)]
    assert claims == ["distrl-onsite", "distrl"]
    assert (rented["labels"], rented["replicas"]) == ({"site": "cloud", "no": "007"}, 1)
    assert rented["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}


def graph_edges(text):
    names = dict(re.findall(r'(\w+)[\[(]+"([^<"]*)<br>', text))
    return {(names[start], label, names[end]) for start, label, end in re.findall(r'(\w+) \S+>\|"(.*)"\| (\w+)', text)}


def test_the_graph_shows_what_flows_between_roles():
    edges = graph_edges(launch_files(plan_of("grpo_7b"))["workers.mmd"])
    assert {("actor", "weights", "rollout"), ("rollout", "samples", "actor")} <= edges
    assert {label for _, label, end in edges if end == "actor"} == {"samples", "rewards", "log_probs"}


def test_names_and_values_stay_text(tmp_path):
    plan = plan_of("tiny_sft")
    [(name, processes)] = plan.process_sets.items()
    plan = replace(
        plan,
        experiment=replace(plan.experiment, name=AWKWARD),
        process_sets={name: replace(processes, env={"NOTE": AWKWARD})},
        roles={f"../{AWKWARD}": plan.roles["student"]},
        calls=tuple(replace(call, role=f"../{AWKWARD}") if call.op == "train" else call for call in plan.calls),
    )
    files = launch_files(plan)
    assert all(".." not in path.split("/") and re.fullmatch(r"[\w%./]+", path) for path in files)
    scripts = [text for path, text in files.items() if path.endswith(("torchrun.sh", "pretrain_gpt.sh"))]
    assert len(scripts) == 2
    for index, script in enumerate(scripts):
        assert run_script(script, tmp_path / str(index), recorded=["torchrun"])[0]["env"]["NOTE"] == AWKWARD
    assert not list(tmp_path.rglob("made"))
    assert re.search(r"^#SBATCH --job-name=[a-z0-9-]+$", files["slurm.sh"], re.MULTILINE)
    assert re.fullmatch("[a-z][a-z0-9-]*", yaml.safe_load(files["rayjob.yaml"])["metadata"]["name"])
    [label] = re.findall(r'role0\["([^"<*`\n]*)<br>', files["workers.mmd"])
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == f"../{AWKWARD}"

    labelled = replace(plan, pools={"main": replace(plan.pools["main"], labels={"site": AWKWARD})})
    assert all(
        "Ray cannot give a node the label" in launch_files(labelled)[path] for path in ("slurm.txt", "rayjob.txt")
    )
