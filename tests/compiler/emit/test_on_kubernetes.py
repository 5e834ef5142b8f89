"""The emitted RayJob, before a real API server, and with its containers' commands run on machines of their own."""

import json

import pytest
import yaml

from distrl.compiler.emit.launches import launch_files
from tests.compiler.emit.support import (
    EXAMPLES,
    KEY,
    KEYED,
    SPECS,
    assert_nowhere,
    compile_into,
    plan_of,
    saved_step,
    steps_done,
)
from tests.support.commands import distrl, set_flags, wait_until
from tests.support.kuberay import api_server, install_ray_default, ray_job
from tests.support.runs import assert_same_results, lines_of

pytestmark = pytest.mark.long

SECRET = {"JUDGE_API_KEY": KEY, "HF_TOKEN": "hf_" + "Zq3" * 11}


def test_the_api_server_accepts_every_example_and_its_pods(tmp_path):
    examples = [[name] for name in EXAMPLES]
    create = ["create", "--validate=strict", "--dry-run=server", "--output=json", "--filename=-"]
    with api_server(tmp_path) as kubectl:
        for example in [*examples, ["tiny_sft", KEYED, 'main.labels.no="007"', 'tiny_sft.log.wandb="p"']]:
            text = launch_files(plan_of(*example))["rayjob.yaml"]
            accepted = kubectl(*create, text=text)
            assert accepted.returncode == 0, accepted.stdout
            cluster = json.loads(accepted.stdout)["spec"]["rayClusterSpec"]
            assert cluster["authOptions"] == {"mode": "token"}
            # The definition checks a pod's fields, but not the rules for their values.
            pods = [
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{at}", "labels": group.get("labels")}}
                | {"spec": group["template"]["spec"]}
                for at, group in enumerate([cluster["headGroupSpec"], *cluster["workerGroupSpecs"]])
            ]
            accepted = kubectl(*create, text=yaml.safe_dump_all(pods))
            assert accepted.returncode == 0, accepted.stdout
        assert "unknown field" in kubectl(*create, text=text.replace("authOptions", "authOption")).stdout


def test_its_commands_run_the_plan_and_a_deletion_or_an_eviction_loses_no_step(tmp_path):
    site, claim = install_ray_default(tmp_path / "site"), tmp_path / "claim"
    folder, run = claim / "tiny-sft", claim / "tiny-sft" / "run"
    settings = ["main.nodes=2", "main.labels.site=here", KEYED]
    compile_into(folder, "tiny_sft", "tiny_sft.steps=1000000", *settings)
    job = yaml.safe_load((folder / "rayjob.yaml").read_text().replace("/distrl", str(claim)))

    with ray_job(job, tmp_path / "first", site, SECRET) as cluster:
        cluster.submit("job")
        wait_until(lambda: steps_done(run), 600)
        secrets = [cluster.token, *SECRET.values()]
        assert_nowhere(secrets, [it for pod in (cluster.head, *cluster.workers) for it in pod.processes()], claim)
        hooks = cluster.delete()
        deleted = steps_done(run)
        assert saved_step(run) == deleted
        wait_until(lambda: len(list(folder.glob("pod-logs/*/raylet.out"))) == 3)
        assert [hook.poll() for hook in hooks] == [None, None]

    with ray_job(job, tmp_path / "second", site, SECRET) as cluster:
        cluster.submit("job")
        wait_until(lambda: steps_done(run) > deleted, 600)
        cluster.evict(cluster.workers[0])
        evicted = steps_done(run)
        assert saved_step(run) == evicted
        output, status = cluster.follow("job")
        assert status == "FAILED"  # which the operator retries
        assert f"resuming after step {deleted}" in output
        compile_into(folder, "tiny_sft", f"tiny_sft.steps={evicted + 2}", *settings)
        cluster.submit("retry")
        assert cluster.follow("retry")[1] == "SUCCEEDED"
        assert_nowhere([cluster.token, *secrets], [], claim, tmp_path / "first", tmp_path / "second")

    distrl("run", SPECS / "tiny_sft.dsl", "--out", tmp_path / "alone", *set_flags(f"tiny_sft.steps={evicted + 2}"))
    assert_same_results(lines_of(run), lines_of(tmp_path / "alone"), tolerance=1e-3)
