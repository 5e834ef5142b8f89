"""From a spec to a plan, or to every diagnostic that one pass can find."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from distrl.compiler.checks.cluster import check_cluster
from distrl.compiler.checks.edge import check_edges
from distrl.compiler.checks.exchange import check_exchanges
from distrl.compiler.checks.experiment import check_blocks, check_length
from distrl.compiler.checks.lengths import check_lengths
from distrl.compiler.checks.memory import check_memory
from distrl.compiler.checks.residency import check_residency
from distrl.compiler.checks.routing import check_replay
from distrl.compiler.checks.secrets import check_secrets
from distrl.compiler.checks.sources import check_sources
from distrl.compiler.checks.streams import check_concurrency, check_streams
from distrl.compiler.checks.usage import called_roles, check_unmentioned, check_usage
from distrl.compiler.checks.waste import check_waste
from distrl.compiler.context import Context
from distrl.compiler.estimate.memory import memory_of
from distrl.compiler.estimate.workload import jobs_of
from distrl.compiler.graph.builder import build_graph
from distrl.compiler.graph.values import Graph
from distrl.compiler.lower.assemble import draft_plan
from distrl.compiler.lower.sharing import with_shared_weights
from distrl.compiler.masking import secrets_of, without_secrets
from distrl.compiler.models.shapes import resolve_models
from distrl.compiler.placement.pools import FoundDevice, resolve_pools
from distrl.compiler.placement.processes import process_sets
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secrets import concealed
from distrl.compiler.roles.python import check_python
from distrl.compiler.roles.resolve import Roles
from distrl.compiler.roles.vllm import check_vllm
from distrl.compiler.search.auto import resolve_auto
from distrl.compiler.search.budgets import fill_budgets
from distrl.compiler.search.options import Legal
from distrl.dsl.diagnostic import Diagnostic
from distrl.dsl.load import load, load_text, read_text
from distrl.dsl.review import reviewed
from distrl.dsl.spec import Reader, Setting, Spec

__all__ = ["Compiled", "FoundDevice", "compile_loaded", "compile_spec"]

# Linting accepts libraries and unknown shapes, and makes no plan.
Goal = Literal["plan", "lint"]


class Compiled(NamedTuple):
    spec: Spec
    diagnostics: list[Diagnostic]
    plan: Plan | None
    draft: Plan | None  # before `auto` and default budgets are resolved; without estimates and rank tables
    open_keys: dict[str, frozenset[str]]  # of each role, those that are `auto`
    legal: Legal
    sound: Plan  # what has no mistake, with `auto` and budgets resolved; to look at, never to run


def compile_spec(
    path: Path,
    overrides: Iterable[str | Setting] = (),
    *,
    text: str | None = None,
    files: Reader = read_text,
    found: Mapping[str, FoundDevice] | None = None,
    goal: Goal = "plan",
) -> Compiled:
    """`text` stands in for the file at `path`. `found` binds pools whose `device` is `auto`."""
    spec = load(path, overrides, files) if text is None else load_text(text, overrides, path, files)
    return compile_loaded(spec, found=found, goal=goal)


def compile_loaded(
    spec: Spec,
    *,
    found: Mapping[str, FoundDevice] | None = None,
    goal: Goal = "plan",
    advise: bool = True,
    row_counts: Mapping[str, int] | None = None,
) -> Compiled:
    """Without `advise`, no time goes into remedies for memory, and no fix is offered."""

    def retry(mended: Spec) -> list[Diagnostic]:
        return _compile(Context(mended, row_counts), found or {}, "lint", advise=False).diagnostics

    compiled = _compile(Context(spec, row_counts), found or {}, goal, advise)
    diagnostics = compiled.diagnostics if advise else [each._replace(fix=None) for each in compiled.diagnostics]
    diagnostics = reviewed(spec, diagnostics, retry)
    return compiled._replace(diagnostics=diagnostics and without_secrets(diagnostics, secrets_of(spec)))


def _compile(context: Context, found: Mapping[str, FoundDevice], goal: Goal, advise: bool) -> Compiled:
    spec = context.spec
    check_blocks(context, must_run=goal == "plan")
    resolve_models(context, shapes_needed=goal == "plan")
    resolve_pools(context, found)
    check_python(context)
    check_secrets(context)
    graph = build_graph(context, spec.pipeline) if spec.pipeline else Graph()
    called = called_roles(graph)
    launched = [name for name in spec.roles if name in called or context.is_own(name)]
    sets, processes = process_sets(context, launched)
    roles = Roles(context, processes)

    check_lengths(context, graph)
    check_exchanges(context, graph)
    check_residency(context, graph)
    check_edges(context, graph, roles.resolved)
    check_vllm(context, graph, roles.resolved)
    check_replay(context, graph, roles.resolved)
    check_streams(context, graph)
    check_waste(context, graph, roles)
    whole = spec.pipeline is not None and graph.complete
    if whole:
        check_length(context, graph)
        check_sources(context, graph)
    if whole and spec.names_known and _all_blocks_read(spec):
        check_usage(context, graph)
    elif spec.pipeline and spec.names_known:
        check_unmentioned(context, spec.pipeline)

    # Roles with mistakes are left out, so that the memory of the others is checked in the same pass.
    sound = {
        name: roles.resolved[name] for name in launched if name in roles.resolved and not context.is_doubtful(name)
    }
    draft = concealed(draft_plan(context, graph, sound, sets))
    whole = whole and len(sound) == len(launched)
    open_keys = {name: keys for name, keys in roles.open_keys.items() if name in draft.roles}
    chosen = with_shared_weights(resolve_auto(draft, open_keys, roles.legal)) if open_keys else draft
    plan = fill_budgets(chosen)
    check_concurrency(context, plan)
    memory = memory_of(plan, jobs_of(plan))
    if not spec.is_library:
        check_memory(context, chosen, memory.devices, roles.legal, advise and whole)
    check_cluster(context, plan.pools, {} if spec.is_library else memory.host_bytes)

    runs = whole and goal == "plan" and spec.ok and not context.error_count
    diagnostics = [*spec.diagnostics, *context.diagnostics]
    return Compiled(
        spec,
        diagnostics,
        _finished(plan) if runs else None,
        draft if whole else None,
        open_keys,
        roles.legal,
        plan,
    )


def _all_blocks_read(spec: Spec) -> bool:
    read = {*spec.models, *spec.pools, *spec.data, *spec.roles}
    return all(name in read or each.keyword in ("param", "experiment") for name, each in spec.declared.items())


def _finished(plan: Plan) -> Plan:
    from distrl.compiler.lower.finish import finished  # linting does without the estimates of time

    return finished(plan)
