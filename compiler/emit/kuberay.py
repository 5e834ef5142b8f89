"""A KubeRay RayJob that brings up Ray and runs the plan."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from distrl.compiler.emit.needs import grace_seconds
from distrl.compiler.emit.nodes import NodeGroup, assumed_pools, node_groups
from distrl.compiler.emit.text import NoLaunch, slug
from distrl.compiler.plan.calls import Generate
from distrl.compiler.plan.experiment import SITE_FOLDER
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole
from distrl.compiler.plan.secrets import variables_of

_RAY_VERSION = "2.61.0"
_MOUNT = "/distrl"
_CLAIM = _SECRET = "distrl"
_RDMA = "rdma/rdma_shared_device_a"  # as NVIDIA's network operator names it
_FASTEST_TCP = 25e9 / 8  # bytes/s for one device
_RETRIES = 3
_GIB = 2**30
# Beyond what the estimate counts: Ray's own processes, and torch and its libraries in each of ours.
_POD_BYTES, _CPU_PROCESS_BYTES, _GPU_PROCESS_BYTES = 2 * _GIB, _GIB, 6 * _GIB
_STORE_BYTES = 2 * _GIB  # of Ray's object store, for each device
_KEEP_SITE = (
    f"- put the `checkpoint_folder` of data that stays on a pool, by default `{SITE_FOLDER}` beside it, on a volume "
    "that outlives the pods;"
)
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def ray_job(plan: Plan) -> str:
    groups = node_groups(plan)
    own_claims = dict.fromkeys(_claim(group) for group in groups if group.is_edge)
    needed = variables_of(plan)
    extras = "run,vllm" if any(role.on_vllm for role in plan.model_roles.values()) else "run"
    comments = [
        "Needs KubeRay 1.5.1 or later. Before `kubectl apply -f rayjob.yaml`:",
        f"- set `image` to one that has distrl[{extras}] and ray[default];",
        f"- make the claim `{_CLAIM}` (ReadWriteMany), which pods mount at {_MOUNT}, and put plan.json in "
        f"{_folder(plan)};",
        *(f"- make the claim `{claim}` on storage that only its pods can read;" for claim in own_claims),
        *([_KEEP_SITE] if any(group.holds_data for group in groups) else []),
        *([f"- put {', '.join(needed)} in the Secret `{_SECRET}`;"] if needed else []),
        f"- put {' and '.join(_logins(plan))} in the Secret `{_SECRET}`, if the run needs to log in;",
        *(
            [f"- rename `{_RDMA}` to your cluster's RDMA resource. Without RDMA, remove it and `IPC_LOCK`;"]
            if any(_uses_rdma(plan, group, groups) for group in groups)
            else []
        ),
        "- see that the data, model folders and Python files are at the absolute paths that plan.json gives.",
        *assumed_pools(plan),
    ]
    job = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": _name(plan)},
        "spec": {
            "entrypoint": f"distrl run {_folder(plan)}/plan.json --address auto --out {_folder(plan)}/run",
            # Each retry has a new cluster, and resumes.
            "backoffLimit": _RETRIES + plan.experiment.restarts,
            "shutdownAfterJobFinishes": True,
            # Errors that could quote data that stays on a pool are in their pod's logs alone.
            "ttlSecondsAfterFinished": 3600 if any(group.holds_data for group in groups) else 300,
            "rayClusterSpec": {
                "rayVersion": _RAY_VERSION,
                "authOptions": {"mode": "token"},  # the operator makes one for each cluster
                "headGroupSpec": _head(plan),
                "workerGroupSpecs": [
                    _workers(plan, group, index, _uses_rdma(plan, group, groups)) for index, group in enumerate(groups)
                ],
            },
        },
    }
    return "\n".join([*(f"# {comment}" for comment in comments), *_yaml(job), ""])


def _name(plan: Plan) -> str:
    name = slug(plan.experiment.name)
    return name if name[0].isalpha() else f"run-{name}"


def _folder(plan: Plan) -> str:
    return f"{_MOUNT}/{_name(plan)}"


def _logins(plan: Plan) -> list[str]:
    return ["HF_TOKEN", *(["WANDB_API_KEY"] if plan.experiment.log.wandb else [])]


def _head(plan: Plan) -> dict[str, Any]:
    """With no CPUs on offer, it gets the driver and the workers for data, rewards and advantages, but no pool."""
    rewards = [role for role in plan.roles.values() if isinstance(role, RewardRole)]
    cpus = 2 + sum(role.workers for role in rewards)
    processes = cpus + 1 + len(rewards)  # the advantages' and the rewards' own workers mostly wait
    store = 2 * _STORE_BYTES
    container = _container(plan, cpus, processes * _CPU_PROCESS_BYTES + store, keeps_logs=True)
    # Else Ray kills a stopped job after 3 s.
    container["env"].append({"name": "RAY_JOB_STOP_WAIT_TIME_S", "value": str(grace_seconds(plan))})
    # The driver hands them to the workers.
    optional = dict.fromkeys(_logins(plan), True) | dict.fromkeys(variables_of(plan), False)
    container["env"] += [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": _SECRET, "key": name, "optional": may_lack}}}
        for name, may_lack in optional.items()
    ]
    return {
        "rayStartParams": {"num-cpus": "0", "object-store-memory": str(store)},
        "template": _pod(plan, container, _CLAIM, {}),
    }


def _players(plan: Plan, group: NodeGroup) -> int:
    """The most processes that environments start on one of its nodes."""
    count = 0
    for name, environment in {(it.role, it.environment) for it in plan.calls if isinstance(it, Generate)}:
        generator, role = plan.model_roles[name], plan.roles.get(environment or "")
        is_here = any(part.pool == group.pool for part in plan.process_sets[generator.processes].devices)
        if is_here and isinstance(role, EnvironmentRole):
            count += role.workers * min(generator.parallel.dp, -(-group.devices // generator.parallel.tp))
    return count


def _workers(plan: Plan, group: NodeGroup, index: int, rdma: bool) -> dict[str, Any]:
    for key in group.labels:
        prefix = key.rpartition("/")[0]
        if prefix and not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", prefix):
            raise NoLaunch(f"Kubernetes needs a lower-case DNS name before the '/' of pool {group.pool!r}'s {key!r}")
    store = group.devices * _STORE_BYTES
    sets = sum(any(part.pool == group.pool for part in it.devices) for it in plan.process_sets.values())
    memory = store + (plan.estimate.host_bytes.get(group.pool, 0) if plan.estimate else 0)
    memory += max(sets, 1) * group.devices * (_GPU_PROCESS_BYTES if group.gpus else _CPU_PROCESS_BYTES)
    memory += _players(plan, group) * _CPU_PROCESS_BYTES
    container = _container(plan, group.cpus, memory, keeps_logs=group.is_edge or not group.holds_data)
    limits = {"nvidia.com/gpu": str(group.gpus)} if group.gpus else {}
    container["resources"]["limits"] = limits | ({_RDMA: "1"} if rdma else {})
    if rdma:
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    return {
        "groupName": f"{slug(group.pool)}-{index}",
        "replicas": group.count,
        "minReplicas": group.count,
        "maxReplicas": group.count,
        "labels": group.labels,
        # The operator makes /dev/shm as large as the memory request, but Ray would size its store by the machine.
        "rayStartParams": {"num-cpus": str(group.cpus), "object-store-memory": str(store)},
        "template": _pod(plan, container, _claim(group), group.labels if group.holds_data else {}),
    }


def _uses_rdma(plan: Plan, group: NodeGroup, groups: list[NodeGroup]) -> bool:
    """Without it NCCL falls back to TCP in silence, and the plan's layout was chosen for a faster network."""
    linked = [it for it in groups if it.gpus and not it.is_edge]
    speed = plan.pools[group.pool].speeds.network_bandwidth or math.inf
    return group in linked and sum(it.count for it in linked) > 1 and speed > _FASTEST_TCP


def _claim(group: NodeGroup) -> str:
    """An edge's part of a checkpoint shows which tokens occur in the data."""
    return f"{_CLAIM}-{slug(group.pool)}" if group.is_edge else _CLAIM


def _container(plan: Plan, cpus: int, memory_bytes: int, keeps_logs: bool) -> dict[str, Any]:
    hook = ["python", "-P", "-m", "distrl.runtime.launch.pre_stop"]
    hook += [f"--logs={_folder(plan)}/pod-logs"] if keeps_logs else []
    return {
        "name": "ray",
        "image": "distrl",
        "env": [
            {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"},
            {"name": "HF_HOME", "value": f"{_MOUNT}/huggingface"},  # one download serves all pods and retries
        ],
        # Memory has no limit, so that a short estimate kills nothing.
        "resources": {"requests": {"cpu": str(cpus), "memory": f"{math.ceil((_POD_BYTES + memory_bytes) / _GIB)}Gi"}},
        "lifecycle": {"preStop": {"exec": {"command": hook}}},
        "volumeMounts": [{"name": "distrl", "mountPath": _MOUNT}],
    }


def _pod(plan: Plan, container: dict[str, Any], claim: str, node_selector: dict[str, str]) -> dict[str, Any]:
    return {
        "spec": {
            "nodeSelector": node_selector,
            "terminationGracePeriodSeconds": grace_seconds(plan),
            "containers": [container],
            "volumes": [{"name": "distrl", "persistentVolumeClaim": {"claimName": claim}}],
        }
    }


def _yaml(mapping: dict[str, Any], quote_keys: bool = False) -> Iterator[str]:
    """Scalars are JSON, which YAML reads alike. So are the user's keys, since a bare `no` would be false."""
    for key, value in mapping.items():
        name = json.dumps(key) if quote_keys else key
        if isinstance(value, dict):
            lines = [f"  {line}" for line in _yaml(value, key in ("labels", "nodeSelector"))]
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            lines = [f"{'  ' if at else '- '}{line}" for item in value for at, line in enumerate(_yaml(item))]
        else:
            yield f"{name}: {json.dumps(value)}"
            continue
        if lines:
            yield from (f"{name}:", *lines)
