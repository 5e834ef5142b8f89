"""A Slurm job that brings up Ray on its nodes and runs the plan."""

import json

from distrl.compiler.emit.needs import grace_seconds, variable_checks
from distrl.compiler.emit.nodes import NodeGroup, assumed_pools, node_groups
from distrl.compiler.emit.text import NoLaunch, shell_script, slug, words
from distrl.compiler.plan.plan import Plan

_USAGE = [
    "Submit it from this folder, with distrl's environment active: sbatch slurm.sh [OPTIONS of distrl run]",
    "Add your site's account, partition and time limit to each group of #SBATCH lines.",
    "The job saves and requeues itself `--grace` seconds before its time limit. `sbatch --no-requeue` only saves.",
]


def slurm_script(plan: Plan) -> str:
    groups = node_groups(plan)
    if not groups:
        raise NoLaunch("no role is on a pool")
    directives = [f"#SBATCH --job-name={slug(plan.experiment.name)}", "#SBATCH --open-mode=append"]
    for index, group in enumerate(groups):
        directives += ["#SBATCH hetjob"] * bool(index) + _directives(group)
    body = [
        *variable_checks(plan),
        "# It makes the job's Ray token, starts Ray on each node with srun, and then runs `distrl run`.",
        'exec python -P -m distrl.runtime.launch.slurm "$SLURM_SUBMIT_DIR/plan.json" \\',
        *(f"    {words('--group', _offer(group))} \\" for group in groups),
        f'    --grace={grace_seconds(plan)} "$@"',
    ]
    return shell_script(_USAGE + assumed_pools(plan), body, directives)


def _directives(group: NodeGroup) -> list[str]:
    options = [f"--nodes={group.count}", "--ntasks-per-node=1", f"--cpus-per-task={group.cpus}"]
    options += ["--exclusive", "--mem=0", "--requeue"]
    if group.gpus:
        options.append(f"--gpus-per-node={group.gpus}")
    if group.holds_data and (features := [value for value in group.labels.values() if value]):
        options.append(f"--constraint={'&'.join(features)}")
    return [f"#SBATCH {option}" for option in options]


def _offer(group: NodeGroup) -> str:
    return json.dumps({"gpus": group.gpus, "labels": group.labels, "holds_data": group.holds_data})
