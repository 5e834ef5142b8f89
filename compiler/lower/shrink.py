"""The plan that `distrl rehearse` runs: the same calls on the same data, with tiny models on a few CPU processes."""

from dataclasses import replace
from itertools import accumulate

from distrl.compiler.estimate.workload import ASSUMED_STEPS
from distrl.compiler.families.registry import architecture_for
from distrl.compiler.lower.finish import finished
from distrl.compiler.lower.sharing import with_shared_weights
from distrl.compiler.lower.tiny import tiny_architecture
from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Call
from distrl.compiler.plan.experiment import Checkpoints, Data, Log
from distrl.compiler.plan.guards import first_step
from distrl.compiler.plan.kernels import Kernels
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Parallel, Pool, ProcessSet, Slice
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole, ModelRole, RewardRole, Role, WorkerRole, is_url
from distrl.compiler.plan.schedules import at_step

STEPS = 2
MOST_PROCESSES = 8  # each takes seconds to import Megatron
MOST_WORKERS = 12  # ranks of `worker` roles, beside those
_AXES = ("tp", "pp", "cp", "dp")  # in the order in which they are kept
_POOL = "rehearsal"
_LAYERS, _ROWS, _NEW_TOKENS, _RANDOM_TOKENS = 4, 4, 16, 64
_TURNS = 3
_LONG_ROW = 2048


def shrunk(plan: Plan) -> Plan:
    sizes = _set_sizes(plan)
    starts = accumulate(sizes.values(), initial=0)
    sets = {
        name: ProcessSet(devices=(Slice(_POOL, start, start + size),), env=plan.process_sets[name].env)
        for (name, size), start in zip(sizes.items(), starts, strict=False)
    }
    experiment = replace(plan.experiment, steps=STEPS, passes=None, restarts=0, checkpoint=Checkpoints(), log=Log())
    longest = max((data.max_tokens for data in plan.data.values()), default=0) + _NEW_TOKENS
    longest = max([longest, *(it.max_tokens for it in plan.roles.values() if isinstance(it, EnvironmentRole))])
    questions = (call.result for call in plan.calls if isinstance(call, calls.Ask))
    longest = max([longest, *(it.prompt_tokens + _NEW_TOKENS for it in questions if it)])
    small = Plan(
        experiment=experiment,
        models={name: _model(model) for name, model in plan.models.items()},
        pools={_POOL: Pool(nodes=(sum(sizes.values()),))} if sizes else {},
        process_sets=sets,
        data={name: _data(data) for name, data in plan.data.items()},
        roles={name: _role(role, sizes, longest) for name, role in plan.roles.items()},
        calls=tuple(_call(call, plan.experiment.steps or ASSUMED_STEPS) for call in plan.calls),
    )
    small = finished(with_shared_weights(small))
    # The vocabulary is the real one, so a long row's logits would not fit in a laptop.
    sliced = {
        name: replace(role, parts=tuple(replace(part, kernels=Kernels(sliced_logits=True)) for part in role.parts))
        for name, role in small.model_roles.items()
    }
    return replace(small, roles=small.roles | sliced)


def _set_sizes(plan: Plan) -> dict[str, int]:
    """Sets double in turn, each until its roles have every axis that they use, or the processes run out."""
    workers = [(it.processes, it.parallel) for it in plan.roles.values() if isinstance(it, WorkerRole)]
    layouts = workers + [(part.processes, part.parallel) for part in plan.parts.values()]
    # A worker's code may count on its number of ranks, so a small set of them stays whole.
    whole: dict[str, int] = {}
    for name, parallel in workers:
        has_edge = any(part.on_edge and part.processes == name for part in plan.parts.values())
        if not has_edge and sum((whole | {name: parallel.world}).values()) <= MOST_WORKERS:
            whole[name] = parallel.world
    sizes = {name: 1 for name in plan.process_sets if name not in whole}
    for axes in range(1, len(_AXES) + 1):
        for name in sizes:
            wanted = any(own == name and len(_used(parallel)) >= axes for own, parallel in layouts)
            if wanted and sum(sizes.values()) + sizes[name] <= MOST_PROCESSES:
                sizes[name] *= 2
    return sizes | whole


def _used(parallel: Parallel) -> list[str]:
    return [axis for axis in _AXES if getattr(parallel, axis) > 1]


def _layout(parallel: Parallel, processes: int) -> Parallel:
    kept = dict.fromkeys(_used(parallel)[: (processes & -processes).bit_length() - 1], 2)
    small = Parallel(**kept | {"dp": kept.get("dp", 1) * processes >> len(kept)})
    ep = 2 if parallel.ep > 1 and processes // small.pp % 2 == 0 else 1
    expert_tp = 2 if parallel.expert_tp > 1 and processes // small.pp % (2 * ep) == 0 else 1
    return replace(small, ep=ep, expert_tp=expert_tp, vpp=2 if parallel.vpp > 1 and small.pp > 1 else 1)


def _model(model: Model) -> Model:
    revision = model.tokenizer_revision if model.tokenizer else model.revision
    architecture = model.architecture
    if architecture.on_transformers:  # its code cannot be shrunk unseen, so a Llama stands in
        sizes = replace(model.shape, family="llama", heads=2, kv_heads=1, head_size=2, experts=0, top_k=0)
        architecture = architecture_for(sizes)
    small = tiny_architecture(architecture, _LAYERS)
    chat = {"chat_template": model.chat_template, "chat_template_kwargs": model.chat_template_kwargs}
    return Model(architecture=small, tokenizer=model.tokenizer or model.source, tokenizer_revision=revision, **chat)  # type: ignore[arg-type]


def _data(data: Data) -> Data:
    tokens = min(data.max_tokens, _RANDOM_TOKENS) if data.kind == "random" else data.max_tokens
    rows = _ROWS if tokens <= _LONG_ROW else _ROWS // 2  # a CPU is slow at the logits of a real vocabulary
    # What only workers read keeps its batch, which their code may count on.
    batch = min(data.batch or rows, rows) if data.model else data.batch
    sources = {name: replace(it, stays_on=None, checkpoint_folder=None) for name, it in data.sources.items()}
    return replace(data, batch=batch, max_tokens=tokens, stays_on=None, checkpoint_folder=None, sources=sources)


def _role(role: Role, sizes: dict[str, int], longest: int) -> Role:
    if isinstance(role, RewardRole):
        if role.judge and not is_url(role.judge) and role.fallback is None:  # a random model gives no verdict
            role = replace(role, fallback=0.0)
        return replace(role, workers=1, stays_on=None)
    if isinstance(role, EnvironmentRole):
        turns = role.max_turns if role.agent else min(role.max_turns, _TURNS)  # an agent's last lines must run too
        return replace(role, workers=1, max_turns=turns, rehearsed=True)
    if isinstance(role, WorkerRole) and sizes[role.processes] == role.parallel.world:
        return role
    role = replace(role, parallel=_layout(role.parallel, sizes[role.processes]))
    return _model_role(role, sizes, longest) if isinstance(role, ModelRole) else role


def _model_role(role: ModelRole, sizes: dict[str, int], longest: int) -> ModelRole:
    training, generation, edge, layers = role.training, role.generation, role.edge, _LAYERS
    if training:
        training = replace(training, optimizer=replace(training.optimizer, warmup=0))
    if generation:
        new = min(generation.max_new_tokens, _NEW_TOKENS)
        generation = replace(generation, max_new_tokens=new, min_new_tokens=min(generation.min_new_tokens, new))
        generation = replace(generation, cache_tokens=_ROWS * longest, engine="native", vllm={}, vllm_limits=None)
    if edge:
        first, last = min(edge.first_layers, 1), min(edge.last_layers, 1)
        edge = replace(edge, parallel=Parallel(tp=sizes[edge.processes]), first_layers=first, last_layers=last)
        layers -= first + last
    stages = role.parallel.pp * role.parallel.vpp
    split = tuple((layers + stage) // stages for stage in range(stages))
    budget = role.micro_tokens and min(role.micro_tokens, longest)
    changed = replace(role, training=training, generation=generation, edge=edge, layers=split, micro_tokens=budget)
    return replace(changed, dtype="fp32", park=())  # CPUs are slow in 16 bits, and have nowhere to park


def _call(call: Call, steps: int) -> Call:
    """Without guards, every block runs in both steps. Schedules stay at their first numbers."""
    call = at_step(call, first_step(call.guards, steps) or 1, steps)
    result = call.result
    if result and not result.episodes:
        result = replace(result, new_tokens=min(result.new_tokens, _NEW_TOKENS))
    call = replace(call, guards=(), result=result)
    match call:
        case calls.Draw():
            return replace(call, uses=())
        case calls.Generate(turn_tokens=int(tokens)):
            return replace(call, turn_tokens=min(tokens, _NEW_TOKENS))
        case calls.Sync():
            return replace(call, temporary=False)
        case calls.Train():
            return replace(call, updates=min(call.updates, 2), epochs=min(call.epochs, 2))
        case calls.Overlong():
            return replace(call, limit=min(call.limit, _NEW_TOKENS), buffer=min(call.buffer, _NEW_TOKENS // 2))
        case calls.Filter():  # a random model's rewards seldom differ, and no row would reach the loss
            return replace(call, keeps_all=True)
    return call
