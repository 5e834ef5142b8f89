"""Every file that `distrl compile --out` writes beside plan.json."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from urllib.parse import quote

from distrl.compiler.emit.kuberay import ray_job
from distrl.compiler.emit.mermaid import worker_graph
from distrl.compiler.emit.pretrain_gpt import pretrain_arguments
from distrl.compiler.emit.slurm import slurm_script
from distrl.compiler.emit.text import NoLaunch, shell_script, words
from distrl.compiler.emit.torchrun import torchrun_launcher, torchrun_script
from distrl.compiler.plan.megatron_config import padded_vocab, transformer_settings
from distrl.compiler.plan.plan import Plan

_ADD_ITERATIONS = "Add --train-iters, with more than any --lr-warmup-iters: the spec counts passes over its data."


def launch_files(plan: Plan) -> dict[str, str]:
    """Text by relative path. A launch that the plan cannot have becomes a `.txt` file that says why."""
    emitters: dict[str, Callable[[], str]] = {
        "workers.mmd": partial(worker_graph, plan),
        "torchrun.sh": partial(torchrun_script, plan),
        "slurm.sh": partial(slurm_script, plan),
        "rayjob.yaml": partial(ray_job, plan),
    }
    for name, role in plan.model_roles.items():
        model = plan.models[role.model]
        if model.architecture.on_transformers:
            continue
        notes = []
        if model.provisional:
            notes.append(
                "The model's config.json was not at hand, so the norm's epsilon, the RoPE settings and the router's "
                f"normalisation may be {model.shape.family}'s defaults here. A distrl run reads the real ones."
            )
        arguments = (plan, name, notes)
        folder = f"megatron/{quote(name, safe='')}"
        emitters[f"{folder}/config.json"] = partial(_configuration, *arguments)
        emitters[f"{folder}/pretrain_gpt.sh"] = partial(_pretrain_script, *arguments)
    files = {}
    for path, emit in emitters.items():
        try:
            files[path] = emit()
        except NoLaunch as reason:
            files[f"{path.rpartition('.')[0]}.txt"] = f"There is no {path.rpartition('/')[2]}: {reason}.\n"
    return files


def _configuration(plan: Plan, name: str, notes: list[str]) -> str:
    role = plan.model_roles[name]
    model = plan.models[role.model]
    content = {
        "role": name,
        "notes": notes,
        "transformer_config": transformer_settings(role, model.architecture),
        "padded_vocab": padded_vocab(model.shape.vocab, role.parallel.tp),
        "model": asdict(model),
        "parts": [
            {"processes": part.processes, "parallel": asdict(part.parallel), "chunks": list(map(asdict, part.chunks))}
            for part in role.parts
        ],
        "training": asdict(role.training) if role.training else None,
    }
    return json.dumps(content, indent=2) + "\n"


def _pretrain_script(plan: Plan, name: str, notes: list[str]) -> str:
    arguments = pretrain_arguments(plan, name)
    launching, launcher = torchrun_launcher(plan, plan.process_sets[plan.model_roles[name].processes])
    comments = [
        "The role's model, layout, batch and optimizer, for Megatron-LM 0.21. Run it in a checkout of that project.",
        "It trains random weights on mock data with the next-token loss. Further arguments are passed on.",
        *([_ADD_ITERATIONS] if plan.experiment.steps is None else []),
    ]
    body = [
        "arguments=(",
        *(f"    {words(*flag)}" for flag in arguments),
        ")",
        "export CUDA_DEVICE_MAX_CONNECTIONS=1",
        *launcher,
        '    pretrain_gpt.py "${arguments[@]}" "$@"',
    ]
    return shell_script(comments + notes + launching, body)
