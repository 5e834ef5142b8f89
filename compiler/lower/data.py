"""A `data` block, with all that the pipeline asks of its rows."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from distrl.compiler.context import Context
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.reward_columns import columns_needed
from distrl.compiler.plan.calls import Draw, Field, Generate, Infer, Train
from distrl.compiler.plan.experiment import SITE_FOLDER, Data
from distrl.compiler.plan.graph import data_of, judges, sampling_of
from distrl.compiler.plan.roles import ModelRole, RewardRole, Role
from distrl.compiler.templates import template_text
from distrl.dsl.schema.blocks import Source


def data_for(context: Context, graph: Graph, roles: Mapping[str, Role], name: str) -> Data:
    block, calls, kind = context.spec.data[name], graph.calls.values(), context.kind(name)
    reading = (call for call in calls if isinstance(call, Generate | Infer | Train) and not judges(graph.calls, call))
    readers = [roles.get(call.role) for call in reading if _reads_text(graph, call, name)]
    fields = (call for call in calls if isinstance(call, Field) and call.kind == "column")
    is_whole = kind != "random" and all(it.evaluates for it in calls if isinstance(it, Draw) and it.data == name)
    paths = block.path + tuple(path for source in block.source.values() for path in source.path)
    beside_spec = os.path.abspath((context.spec.source.path or Path()).parent / SITE_FOLDER)
    data = Data(
        kind=kind,  # type: ignore[arg-type]
        model=next((reader.model for reader in readers if isinstance(reader, ModelRole)), None),
        paths=paths,
        split=block.split,
        subset=block.subset,
        batch=None if block.batch == "all" or is_whole else block.batch,
        max_tokens=block.max_tokens,
        overlong=block.overlong,
        shuffle=block.shuffle,
        stays_on=block.stays_on,
        checkpoint_folder=block.checkpoint_folder or (beside_spec if block.stays_on and not paths else None),
        columns=dict(block.columns),
        needs=columns_needed(context, graph.calls, roles, name, nullable=False),
        nullable=columns_needed(context, graph.calls, roles, name, nullable=True),
        numeric=tuple(dict.fromkeys(call.name for call in fields if data_of(graph.calls, call.rows) == name)),
        chat_template=template_text(context, f"{name}.chat_template", block.chat_template),
        chat_template_kwargs=dict(block.chat_template_kwargs),
    )
    return replace(data, sources={each: _source(data, source, roles) for each, source in block.source.items()})


def _source(data: Data, block: Source, roles: Mapping[str, Role]) -> Data:
    def own(by_role: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        others = {name for name in by_role if isinstance(roles[name], RewardRole)}.difference(block.rewards or by_role)
        return {name: columns for name, columns in by_role.items() if name not in others}

    return replace(
        data,
        paths=block.path,
        split=block.split,
        subset=block.subset,
        batch=None,
        columns=data.columns | block.columns,
        chat_template_kwargs=data.chat_template_kwargs | block.chat_template_kwargs,
        needs=own(data.needs),
        nullable=own(data.nullable),
        weight=block.weight,
        rewards=block.rewards,
    )


def _reads_text(graph: Graph, call: Generate | Infer | Train, data: str) -> bool:
    rows = call.prompts if isinstance(call, Generate) else call.rows
    return sampling_of(graph.calls, rows) is None and data_of(graph.calls, rows) == data
