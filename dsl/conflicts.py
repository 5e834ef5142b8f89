"""Rules between the keys of one block."""

import re
import shlex
import warnings
from collections.abc import Iterator

from distrl.dsl import limits, syntax
from distrl.dsl.checks import CONFLICTING_KEYS, MISSING_KEY, OVER_LIMIT, UNKNOWN_KEY, WRONG_VALUE
from distrl.dsl.diagnostic import Diagnostic
from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.blocks import Cluster, Data, Experiment, Pool
from distrl.dsl.schema.roles import BatchedRole, Environment, Generator, Reward, TrainedRole
from distrl.dsl.spec import Spec
from distrl.dsl.wording import listing


def conflicts(spec: Spec, name: str, block: Schema) -> Iterator[Diagnostic]:
    if isinstance(block, Experiment):
        yield from _one_of(spec, name, "steps", "passes", help="add `steps = ...` or `passes = ...`")
    elif isinstance(block, BatchedRole):
        yield from _one_of(spec, name, "micro_batch", "micro_tokens")
        if isinstance(block, TrainedRole):
            yield from _warmup(spec, name, block)
            yield from _muon(spec, name, block)
    elif isinstance(block, Pool | Cluster):
        yield from _machines(spec, name, block)
    elif isinstance(block, Data):
        yield from _data(spec, name, block)
    elif isinstance(block, Reward):
        yield from _one_of(spec, name, "function", "rule", help="add a `function`, a `rule`, or a `model` on a `pool`")
        yield from _rule(spec, name, block) if block.rule and not block.function else ()
    elif isinstance(block, Environment):
        yield from _environment(spec, name, block)
    elif isinstance(block, Generator) and block.min_new_tokens > block.max_new_tokens:
        message = f"`min_new_tokens` is {block.min_new_tokens}, above the {block.max_new_tokens} of `max_new_tokens`"
        yield CONFLICTING_KEYS(message, spec.mark(f"{name}.min_new_tokens"), spec.mark(f"{name}.max_new_tokens"))


def _one_of(spec: Spec, name: str, first: str, second: str, help: str | None = None) -> Iterator[Diagnostic]:
    """With `help`, one of the two is required."""
    given = [key for key in (second, first) if spec.written(f"{name}.{key}")]
    if len(given) == 2:
        places = (spec.span(f"{name}.{key}") for key in given)
        yield CONFLICTING_KEYS(f"`{name}` has both `{first}` and `{second}`", *places, help="keep one of them")
    elif help and not given:
        yield MISSING_KEY(f"`{name}` has neither `{first}` nor `{second}`", spec.span(name), help=help)


def _warmup(spec: Spec, name: str, block: TrainedRole) -> Iterator[Diagnostic]:
    """`steps / 20` of a short run must not turn into a share of that run."""
    key, warmup = f"{name}.optimizer.warmup", block.optimizer.warmup
    entry = spec.entries.get(key)
    value = spec.evaluator.definition(entry.value) if isinstance(entry, syntax.Assign) else None
    if 0 < warmup < 1 and isinstance(value, syntax.Binary):
        message = f"`warmup` comes to {warmup:g}, which could be part of a step or a share of the run"
        yield WRONG_VALUE(message, spec.mark(key), help="write a whole number of steps, or a percentage alone")


def _muon(spec: Spec, name: str, block: TrainedRole) -> Iterator[Diagnostic]:
    if block.optimizer.kind == "muon" and isinstance(block.offload, tuple) and "optimizer" in block.offload:
        places = spec.mark(f"{name}.offload"), spec.mark(f"{name}.optimizer.kind")
        help = "use `distributed_optimizer` or `park` in its place"
        yield CONFLICTING_KEYS("Muon's state cannot be offloaded", *places, help=help)


def _machines(spec: Spec, name: str, block: Pool | Cluster) -> Iterator[Diagnostic]:
    sizes = block.node_sizes
    places = spec.mark(f"{name}.nodes") if block.nodes else [], spec.mark(f"{name}.devices_per_node")
    if block.nodes not in (None, len(sizes)):
        message = f"`nodes` is {block.nodes}, but `devices_per_node` lists {len(sizes)} nodes"
        yield CONFLICTING_KEYS(message, *places, help="leave `nodes` out: a list gives the count")
    elif sum(sizes) > limits.DEVICES:
        yield OVER_LIMIT(f"`{name}` has {sum(sizes):,} devices, and the limit is {limits.DEVICES:,}", *places)


def _data(spec: Spec, name: str, block: Data) -> Iterator[Diagnostic]:
    if block.checkpoint_folder and not spec.written(f"{name}.stays_on"):
        message = "`checkpoint_folder` has no effect without `stays_on`"
        yield CONFLICTING_KEYS(message, spec.span(f"{name}.checkpoint_folder"), help="remove it")
    if spec.declared[name].kind != "random":
        if not block.path and name not in spec.doubtful:
            yield MISSING_KEY(f"data `{name}` lacks `path`", spec.span(name), help='add `path = "..."`')
        return
    for key in ("path", "overlong", "shuffle", "columns"):
        if spec.written(f"{name}.{key}"):
            message = f"`{key}` has no effect on `random` data, which reads no file"
            yield CONFLICTING_KEYS(message, spec.span(f"{name}.{key}"), help="remove it")
    if block.batch == "all" and f"{name}.batch" not in spec.doubtful:
        message = "`random` data has no end, so `batch` cannot be `all`"
        yield CONFLICTING_KEYS(message, spec.mark(f"{name}.batch"), help="give a number of rows")


def _rule(spec: Spec, name: str, block: Reward) -> Iterator[Diagnostic]:
    known = ("column", "pattern") if block.rule == "regex" else ("column",)
    for argument, value in block.args.items():
        place = spec.mark(f"{name}.args.{argument}")
        if argument not in known:
            yield UNKNOWN_KEY(
                f"rule `{block.rule}` has no argument `{argument}`", place, help=f"it takes {listing(known)}"
            )
        elif not isinstance(value, str):
            yield WRONG_VALUE(f"`{argument}` takes text in quotes", place)
        elif argument == "pattern":
            try:
                with warnings.catch_warnings(action="ignore"):
                    re.compile(value)
            except (re.error, RecursionError, OverflowError) as error:
                yield WRONG_VALUE(f"`pattern` is not a regular expression: {error}", place)
    if block.rule == "regex" and block.args.keys() <= {"column"}:
        help = 'add `args { pattern = "..." }`'
        yield MISSING_KEY("rule `regex` lacks its `pattern`", spec.span(f"{name}.rule"), help=help)


def _environment(spec: Spec, name: str, block: Environment) -> Iterator[Diagnostic]:
    given = {"tools": block.tools, "mcp": block.mcp, "class": block.environment_class}
    others = [key for key, value in given.items() if value]
    if block.agent and others:
        places = (spec.span(f"{name}.{key}") for key in (others[0], "agent"))
        message = f"`{name}` has both `agent` and `{others[0]}`"
        yield CONFLICTING_KEYS(message, *places, help="an agent brings its own tools: keep one of the two")
    elif not block.agent and not others and name not in spec.doubtful:
        help = "add `tools`, `mcp`, a `class` or an `agent`"
        yield MISSING_KEY(f"nothing in `{name}` answers the model", spec.span(name), help=help)
    for server in block.mcp:
        try:
            if not shlex.split(server):
                raise ValueError("it is blank")
        except ValueError as error:
            yield WRONG_VALUE(f"an item of `mcp` is no URL and no command: {error}", spec.mark(f"{name}.mcp"))
