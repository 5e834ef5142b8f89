"""A real Kubernetes API server, and a RayJob's pods as KubeRay 1.7's operator would make them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.support.commands import wait_until
from tests.support.machines import machines
from tests.support.runs import ROOT

_SERVICE = "head-svc"


@contextmanager
def api_server(folder):
    """Gives a function that runs kubectl. The server knows the RayJob, and has no operator."""
    definition = os.environ.get("KUBERAY_RAYJOB_CRD")
    if not definition or not all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl", "openssl"])):
        pytest.skip(
            "needs openssl, conda-forge's etcd, kubernetes-server and kubernetes-client on PATH, and in "
            "KUBERAY_RAYJOB_CRD the path of KubeRay's ray-operator/config/crd/bases/ray.io_rayjobs.yaml"
        )
    key, token = folder / "accounts.key", secrets.token_hex(16)
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "users.csv").write_text(f"{token},tester,1,system:masters\n")
    with machines(folder, "server") as [server], (folder / "servers.log").open("w") as log:
        server.environment["HOME"] = str(folder)
        server.start("etcd", f"--data-dir={folder / 'etcd'}", stdout=log, stderr=log)
        options = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": server.address,
            "cert-dir": folder / "certificates",
            "token-auth-file": folder / "users.csv",
            "service-account-issuer": "https://server",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
        }
        server.start("kube-apiserver", *(f"--{name}={it}" for name, it in options.items()), stdout=log, stderr=log)

        def kubectl(*arguments, text=None):
            login = ["--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify", f"--token={token}"]
            pipe = subprocess.PIPE
            process = server.start("kubectl", *login, *arguments, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
            output, _ = process.communicate(text, timeout=120)
            return subprocess.CompletedProcess(arguments, process.returncode, output)

        wait_until(lambda: kubectl("get", "namespace", "default").returncode == 0)
        created = kubectl("create", "--filename", definition)
        assert created.returncode == 0, created.stdout
        # `kubectl wait` fails at once while the definition has no conditions yet.
        wait_until(lambda: kubectl("get", "rayjobs").returncode == 0)
        yield kubectl


def install_ray_default(folder):
    """What `ray[default]` adds, apart from the tests' own environment. It is compiled: a node has 30 s to start."""
    wanted = [it.partition(";")[0] for it in requires("ray") if it.endswith('extra == "default"')]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, "--target", folder, *wanted], check=True)
    return folder


class RayJob:
    """The job's cluster. Its claim is the folder that the manifest names, and `secret` is its Secret."""

    def __init__(self, job, pods, folder, site, secret, stack):
        self._spec, self._folder = job["spec"], folder
        cluster = self._spec["rayClusterSpec"]
        self.head, self.submitter, *self.workers = pods
        self.token = secrets.token_hex(32)
        injected = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        injected = injected if cluster.get("authOptions") == {"mode": "token"} else {}
        (folder / "tmp").mkdir()
        image = {"HOME": str(folder / "tmp"), "RAY_TMPDIR": "/mnt", "PYTHONPATH": str(site), "PYTHONUNBUFFERED": "1"}
        for pod in pods:
            pod.environment |= image | injected
            known = f"127.0.0.1 localhost\n{pod.address} {pod.name}\n"
            pod.hosts_file.write_text(f"{known}{self.head.address} {_SERVICE}\n")
        groups = [group for group in cluster["workerGroupSpecs"] for _ in range(group["replicas"])]
        self._hooks = {}
        for pod, group in zip([self.head, *self.workers], [cluster["headGroupSpec"], *groups], strict=True):
            self._start(pod, group, secret, stack.enter_context((folder / f"{pod.name}.log").open("w")))

    def _start(self, pod, group, secret, log):
        [container] = group["template"]["spec"]["containers"]
        for variable in container["env"]:
            if "value" in variable:
                pod.environment[variable["name"]] = variable["value"]
            elif (source := variable["valueFrom"]["secretKeyRef"])["key"] in secret or not source["optional"]:
                pod.environment[variable["name"]] = secret[source["key"]]
        pod.environment["RAY_ADDRESS"] = f"{'127.0.0.1' if pod is self.head else _SERVICE}:6379"
        self._hooks[pod] = container["lifecycle"]["preStop"]["exec"]["command"]
        shared_memory = container["resources"]["requests"]["memory"].replace("Gi", "g")
        pod.run("mount", "-t", "tmpfs", "-o", f"size={shared_memory}", "none", "/dev/shm")
        pod.run("mount", "-t", "tmpfs", "none", "/mnt")
        settings = group["rayStartParams"] | {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
        settings |= {"dashboard-host": "0.0.0.0"} if pod is self.head else {"address": f"{_SERVICE}:6379"}
        if labels := group.get("labels"):
            settings["labels"] = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
        flags = " ".join(f"--{name}={value}" for name, value in sorted(settings.items()))
        command = f"ulimit -n 65536; ray start {'--head' if pod is self.head else ''} --block {flags}"
        process = pod.start("/bin/bash", "-c", "--", command, stdout=log, stderr=log, start_new_session=True)
        # One at a time: they share the cores, and Ray gives a node 30 s to start.
        output = Path(log.name)
        wait_until(lambda: "Ray runtime started" in output.read_text() or process.poll() is not None, 600)
        assert process.poll() is None, output.read_text()

    def submit(self, name):
        where = f"--address http://{_SERVICE}:8265"
        submit = f"ray job submit {where} --no-wait --submission-id {name} -- {self._spec['entrypoint']} ;"
        self.submitter.run("/bin/bash", "-ce", "--", submit)

    def follow(self, name):
        """What the job printed, and its last status."""
        output = self._ask("logs", "--follow", name)
        return output, json.loads(self.head.run("python", "-c", _STATUS, name).splitlines()[-1])

    def evict(self, pod):
        pod.run(*self._hooks[pod])

    def delete(self):
        """Up to the moment at which the head's hook returns. The other hooks may last until their pods end."""
        self._ask("stop", "--no-wait", "job")
        for pod in self.workers:
            pod.hosts_file.write_text(pod.hosts_file.read_text().replace(_SERVICE, "gone"))
        hooks = [pod.start(*self._hooks[pod]) for pod in self.workers]
        self.evict(self.head)
        return hooks

    def _ask(self, command, *arguments):
        return self.submitter.run("ray", "job", command, f"--address=http://{_SERVICE}:8265", *arguments)


_STATUS = """
import json, sys
from ray.job_submission import JobSubmissionClient
print(json.dumps(JobSubmissionClient("http://127.0.0.1:8265").get_job_status(sys.argv[1])))
"""


@contextmanager
def ray_job(job, folder: Path, site, secret):
    count = sum(group["replicas"] for group in job["spec"]["rayClusterSpec"]["workerGroupSpecs"])
    folder.mkdir()
    names = [f"{folder.name}-{it}" for it in ("head", "submitter", *range(count))]
    with ExitStack() as stack:
        yield RayJob(job, stack.enter_context(machines(folder, *names)), folder, site, secret, stack)
