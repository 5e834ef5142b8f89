"""A script that runs a plan under torchrun, without Ray."""

from itertools import accumulate, pairwise

from distrl.compiler.emit.needs import grace_seconds, variable_checks
from distrl.compiler.emit.text import NoLaunch, shell_script, slug, words
from distrl.compiler.plan.placement import ProcessSet
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import WorkerRole
from distrl.compiler.plan.secret_patterns import REFERENCE


def torchrun_script(plan: Plan) -> str:
    for name, role in plan.roles.items():
        if isinstance(role, WorkerRole):
            raise NoLaunch(f"{name!r} is a worker role, which runs on Ray")
    sets = {part.processes for role in plan.model_roles.values() for part in role.parts}
    if len(sets) != 1:
        raise NoLaunch(f"torchrun starts one set of processes, and this plan's model roles are in {len(sets)}")
    comments, launcher = torchrun_launcher(plan, plan.process_sets[sets.pop()])
    usage = [
        "Runs plan.json without Ray. It resumes if the run folder holds a checkpoint.",
        "Usage: torchrun.sh [RUN_FOLDER]",
    ]
    body = [
        *variable_checks(plan),
        'here=$(dirname -- "${BASH_SOURCE[0]}")',
        f"out=${{1:-runs/{slug(plan.experiment.name)}}}",
        *launcher,
        f"    --shutdown-timeout={grace_seconds(plan)} \\",
        '    -m distrl.runtime.executor.torchrun "$here/plan.json" --out "$out"',
    ]
    return shell_script(usage + comments, body)


def torchrun_launcher(plan: Plan, processes: ProcessSet) -> tuple[list[str], list[str]]:
    """Comments, and the lines of a torchrun command that lacks only its program."""
    ranks = _ranks_by_node(plan, processes)
    # A secret must not reach a command line, so each rank sets those itself.
    settings = [f"{name}={value}" for name, value in processes.env.items() if not REFERENCE.search(value)]
    start = f"exec {words('env', '--', *settings)} torchrun" if settings else "exec torchrun"
    if len(ranks) == 1:
        return [], [f"{start} --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks[0]} \\"]
    comment = f"Start it on each of {len(ranks)} nodes, with NODE_RANK (from 0) and MASTER_ADDR (node 0's address) set."
    return [comment], [
        ': "${NODE_RANK:?must be the number of this node, from 0}" "${MASTER_ADDR:?must be the address of node 0}"',
        f"ranks=({words(*ranks)})",
        f'{start} --nnodes={len(ranks)} --node-rank="$NODE_RANK" --nproc-per-node="${{ranks[$NODE_RANK]}}" \\',
        '    --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" \\',
    ]


def _ranks_by_node(plan: Plan, processes: ProcessSet) -> list[int]:
    ranks: dict[tuple[str, int], int] = {}
    for part in processes.devices:
        for first, stop in pairwise(accumulate(plan.pools[part.pool].nodes, initial=0)):
            if (count := min(stop, part.stop) - max(first, part.start)) > 0:
                ranks[part.pool, first] = ranks.get((part.pool, first), 0) + count
    return list(ranks.values())
