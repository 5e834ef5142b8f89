"""Shows a plan: devices, roles, calls and the batch arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate, groupby, pairwise

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from distrl.cli import edge_view
from distrl.cli.estimate_view import estimate_view
from distrl.compiler.estimate.describe import gib
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.placement.devices import describe, roles_by_devices
from distrl.compiler.plan import calls
from distrl.compiler.plan.calls import Call
from distrl.compiler.plan.kernels import missing_kernels
from distrl.compiler.plan.placement import Parallel, Pool, Slice
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole, ModelRole, RewardRole, WorkerRole
from distrl.compiler.plan.wording import counted
from distrl.compiler.words import listed, when


def show_plan(console: Console, plan: Plan) -> None:
    experiment = plan.experiment
    length = (
        counted(experiment.steps, "step")
        if experiment.steps
        else f"{counted(experiment.passes or 0, 'pass', 'passes')} over {experiment.training_data}"
    )
    console.print(Text.assemble((experiment.name, "bold"), f": {length}, seed {experiment.seed}"))
    _section(console, "Devices", ("pool", "devices", "nodes", "roles"), _device_rows(plan))
    _section(console, "Roles", ("role", "kind", "runs", "on", "layout"), _role_rows(plan))
    _section(console, "Kernels", ("role", "uses", "lacks"), _kernel_rows(plan))
    _section(console, "Calls", ("call", "dispatch", "gives", "when"), (_call_row(plan, call) for call in plan.calls))
    _section(console, "Batches", ("call", "rows"), _batch_rows(plan))
    _section(console, "Edge schedules", edge_view.HEADERS, edge_view.schedule_rows(plan))
    if plan.model_roles:
        console.print()
        console.print(estimate_view(plan))


def _section(console: Console, title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = list(rows)
    if not cells:
        return
    shown = [column for column in range(len(headers)) if any(row[column] for row in cells)]
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in shown:
        table.add_column(headers[column], overflow="fold", style="cyan" if column == 0 else "")
    for row in cells:
        table.add_row(*(Text(row[column]) for column in shown))
    console.print()
    console.print(Text(title, "bold"))
    console.print(Padding.indent(table, 2))


def _device_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for name, pool in plan.pools.items():
        memory = f", {gib(pool.memory_bytes)}" if pool.memory_bytes else ""
        title = f"{name} ({sum(pool.nodes):,} x {pool.device}{memory})"
        for run, roles in roles_by_devices(plan, name):
            yield title, _span(run.start, run.stop - 1), _nodes_of(pool, run), ", ".join(roles) or "idle"
            title = ""


def _nodes_of(pool: Pool, run: Slice) -> str:
    ranges = pairwise(accumulate(pool.nodes, initial=0))
    nodes = [node for node, (start, stop) in enumerate(ranges) if start < run.stop and run.start < stop]
    return _span(nodes[0], nodes[-1])


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _role_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    def devices(processes: str) -> str:
        return describe(plan.process_sets[processes].devices, plan.pools)

    for name, role in plan.roles.items():
        if isinstance(role, RewardRole):
            runs = role.function.name if role.function else str(role.rule)
            yield name, role.kind, runs, role.stays_on or "", counted(role.workers, "process", "processes")
        elif isinstance(role, EnvironmentRole):
            runs = ", ".join([it.name for it in role.symbols] + [counted(len(role.mcp), "MCP server")] * bool(role.mcp))
            yield name, role.kind, runs, "", f"{counted(role.workers, 'process', 'processes')} a replica"
        elif isinstance(role, WorkerRole):
            yield name, role.kind, role.worker_class.name, devices(role.processes), _layout(role.parallel)
        else:
            guessed = plan.models[role.model].architecture.on_transformers
            model = f"{role.model} {'~' * guessed}{_rounded(role.parameters)} {role.dtype}"
            model += "\non transformers; estimates are guesses" * guessed
            yield name, role.kind.replace("_", " "), model, devices(role.processes), _model_layout(role)
            if edge := role.edge:
                ends = f"layers {edge.first_layers} + {edge.last_layers}"
                yield "", "edge", ends, devices(edge.processes), _layout(edge.parallel)


def _kernel_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    jobs = jobs_of(plan)
    for name, part in plan.parts.items():
        role, job = plan.model_roles[part.role], jobs[part.role]
        if part.kernels.names:
            capability = job.hardware_at(part.on_edge).capability
            absent = missing_kernels(capability, job.architecture, role.dtype, role.parallel.expert_tp)
            yield name, ", ".join(part.kernels.names), "\n".join(f"{it} needs {need}" for it, need in absent.items())


def _layout(parallel: Parallel) -> str:
    return " ".join(f"{name}={size}" for name, size in asdict(parallel).items() if size > 1 or name == "dp")


def _model_layout(role: ModelRole) -> str:
    lines = [_layout(role.parallel)]
    if len(role.layers) > 1:
        runs = [(size, len(list(same))) for size, same in groupby(role.layers)]
        lines.append("layers " + " + ".join(f"{count} x {size}" if count > 1 else str(size) for size, count in runs))
    if training := role.training:
        lines += [f"recompute {training.recompute}"] * (training.recompute != "none")
        lines += ["distributed optimizer"] * training.distributed_optimizer
        lines += [f"offload {listed(training.offload)}"] * bool(training.offload)
    lines += [f"park {listed(role.park)}"] * bool(role.park)
    if role.generation and role.generation.shares_weights_with:
        lines.append(f"{role.generation.shares_weights_with}'s tensors")
    if role.generation and (limits := role.generation.vllm_limits):
        share = limits.gpu_memory_utilization
        lines += ["vLLM" + (f", {share:.0%} of a device" if share else ""), "tokens depend on the layout"]
    return "\n".join(lines)


def _rounded(parameters: int) -> str:
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if parameters >= size * 0.9995:
            return f"{parameters / size:.3g}{unit}"
    return str(parameters)


def _call_row(plan: Plan, call: Call) -> tuple[str, ...]:
    dispatch, gives = "", ""
    if result := call.result:
        names = ", ".join(name for name in result.names if name != result.type)
        gives = f"{names}: {result.type}" if names else result.type
    match call:
        case calls.Infer(adapters=False):
            dispatch, gives = "split", f"{gives}, from {call.role} without its adapters"
        case calls.Generate() | calls.Infer() | calls.Score():
            dispatch = "split"
        case calls.Train():
            dispatch = "split_reduce"
        case calls.Invoke() if isinstance(role := plan.roles[call.role], WorkerRole):
            dispatch = role.methods[call.method].dispatch
        case calls.Sync():
            dispatch, gives = (
                "broadcast",
                f"{call.source}'s weights" + ", held" * call.hold + ", streamed" * call.stream,
            )
        case calls.Adopt():
            dispatch, gives = "broadcast", f"weights after step t-{call.behind}"
    return call.id, dispatch, gives, when(call.guards)


def _batch_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    results = {call.id: call.result for call in plan.calls if call.result}
    for call in plan.calls:
        if isinstance(call, calls.Generate) and (samples := call.result):
            prompts = results[call.prompts].rows
            made = f"{counted(prompts, 'prompt')} x {call.n} = {counted(prompts * call.n, 'sample')}" if prompts else ""
            length = f"up to {samples.prompt_tokens:,} + {samples.new_tokens:,} tokens"
            if call.environment:
                length = f"up to {samples.token_limit:,} tokens in {call.environment}"
            length += f"; {call.ahead + 1:,} batches under way" * bool(call.ahead)
            share = _share(prompts, plan.model_roles[call.role].parallel.dp, "prompt")
            yield call.id, f"{made or f'all prompts x {call.n}'}, of {length}{share}"
        elif isinstance(call, calls.Train | calls.Infer):
            role, rows = plan.model_roles[call.role], results[call.rows]
            noun = "pair" if rows.type == "pairs" else "row"
            text = counted(rows.rows, noun) if rows.rows else f"all {noun}s"
            updates = call.updates if isinstance(call, calls.Train) else 1
            if updates > 1:
                text += f" / {updates:,} updates" + (f" = {_quotient(rows.rows, updates)}" if rows.rows else "")
            if isinstance(call, calls.Train) and call.epochs > 1:
                text += f", {call.epochs} epochs"
            limit = counted(role.micro_batch, "row") if role.micro_batch else counted(role.micro_tokens or 0, "token")
            yield call.id, f"{text}{_share(rows.rows, role.parallel.dp, noun, updates)}; up to {limit} a pass"


def _share(rows: int | None, dp: int, noun: str, updates: int = 1) -> str:
    if not rows or dp == 1:
        return ""
    each = _quotient(rows, dp * updates)
    return f"; over dp {dp:,}, {each} {noun}{'' if each == '1' else 's'} a rank"


def _quotient(total: int, parts: int) -> str:
    whole, left = divmod(total, parts)
    return f"{whole:,} or {whole + 1:,}" if left else f"{whole:,}"
