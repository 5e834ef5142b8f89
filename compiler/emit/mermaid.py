"""The worker graph: roles inside their sets of processes, and what flows between them in a step."""

import re
from collections.abc import Iterator
from dataclasses import asdict

from distrl.compiler.plan import calls
from distrl.compiler.plan.graph import inputs_of, role_of
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import Deviceless, ModelRole


def worker_graph(plan: Plan) -> str:
    # Ids are ours, so no name can be taken for one of Mermaid's words.
    ids = {name: f"role{index}" for index, name in enumerate(plan.roles)}
    ids |= {name: f"data{index}" for index, name in enumerate(plan.data)}
    lines = [f"{ids[name]}[({_label(name, data.kind)})]" for name, data in plan.data.items()]
    members: dict[str, list[str]] = {name: [] for name in plan.process_sets}
    links = []
    for name, role in plan.roles.items():
        if isinstance(role, Deviceless):
            lines.append(f"{ids[name]}([{_label(name, role.kind)}])")
            continue
        kind = role.kind.replace("_", " ")
        members[role.processes].append(f"{ids[name]}[{_label(name, kind, _sizes(role.parallel))}]")
        if isinstance(role, ModelRole) and role.edge:
            members[role.edge.processes].append(f"{ids[name]}edge[{_label(name, 'edge', _sizes(role.edge.parallel))}]")
            links.append(f"{ids[name]}edge <-->|{_label('activations')}| {ids[name]}")
    for index, (name, processes) in enumerate(plan.process_sets.items()):
        where = " + ".join(f"{part.pool}[{part.start}:{part.stop}]" for part in processes.devices)
        lines += [f"subgraph set{index}[{_label(where)}]", *(f"    {node}" for node in members[name]), "end"]
    links += dict.fromkeys(_flows(plan, ids))
    return "\n".join(["flowchart LR", *(f"    {line}" for line in lines + links), ""])


def _flows(plan: Plan, ids: dict[str, str]) -> Iterator[str]:
    # A split role meets the data at its edge alone.
    ports = ids | {name: f"{ids[name]}edge" for name, role in plan.model_roles.items() if role.edge}
    # For each call, the values of roles and data that it is made from.
    origins: dict[str, list[tuple[str, str]]] = {}
    for call in plan.calls:
        made_from = list(dict.fromkeys(origin for each in inputs_of(call) for origin in origins[each]))
        owner = call.data if isinstance(call, calls.Draw) else role_of(call)
        if owner is None:
            origins[call.id] = made_from
            continue
        origins[call.id] = [(owner, call.result.type)] if call.result else []
        yield from (f"{ports[name]} -->|{_label(kind)}| {ports[owner]}" for name, kind in made_from if name != owner)
        if isinstance(call, calls.Generate) and call.environment:
            yield f"{ids[owner]} <-->|{_label('turns')}| {ids[call.environment]}"
        if isinstance(call, calls.Sync):
            yield f"{ids[call.source]} -.->|{_label('weights')}| {ids[owner]}"


def _sizes(parallel: Parallel) -> str:
    return ", ".join(f"{name} {size}" for name, size in asdict(parallel).items() if size > 1) or "1 rank"


def _label(*lines: str) -> str:
    """Entity codes keep quotes, HTML and Markdown as text. An underscore inside a word means nothing to Markdown."""
    unsafe = r"[^\w ,]|(?<![^\W_])_|_(?![^\W_])"
    return '"' + "<br>".join(re.sub(unsafe, lambda match: f"#{ord(match[0])};", line) for line in lines) + '"'
