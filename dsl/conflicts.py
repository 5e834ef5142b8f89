"""Rules between the keys of one block."""

import re
import shlex
import warnings
from collections.abc import Iterator

from distrl.dsl import limits, syntax
from distrl.dsl.checks import CONFLICTING_KEYS, MISSING_KEY, OVER_LIMIT, UNKNOWN_KEY, WRONG_VALUE
from distrl.dsl.diagnostic import Diagnostic, Label
from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.blocks import Cluster, Data, Experiment, Pool
from distrl.dsl.schema.roles import BatchedRole, Environment, Generator, Reward, TrainedRole
from distrl.dsl.spec import Spec
from distrl.dsl.wording import listing


def conflicts(spec: Spec, name: str, block: Schema) -> Iterator[Diagnostic]:
    if isinstance(block, Experiment):
        yield from _one_of(spec, name, "steps", "passes", help="add `steps = ...` or `passes = ...`")
        yield from _needs(spec, f"{name}.log", "wandb_name", "wandb")
    elif isinstance(block, BatchedRole):
        yield from _one_of(spec, name, "micro_batch", "micro_tokens")
        if isinstance(block, TrainedRole):
            yield from _warmup(spec, name, block)
            yield from _muon(spec, name, block)
            yield from _floor(spec, name, block)
    elif isinstance(block, Pool | Cluster):
        yield from _machines(spec, name, block)
    elif isinstance(block, Data):
        yield from _data(spec, name, block)
    elif isinstance(block, Reward):
        help = None if block.judge else "add a `function`, a `rule`, a `judge`, or a `model` on a `pool`"
        yield from _one_of(spec, name, "function", "rule", help=help)
        yield from _judge(spec, name, block) if block.judge else _needs(spec, name, "rubric", "judge")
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


def _needs(spec: Spec, name: str, key: str, other: str) -> Iterator[Diagnostic]:
    if spec.written(f"{name}.{key}") and not spec.written(f"{name}.{other}"):
        yield MISSING_KEY(f"`{key}` has no effect without `{other}`", spec.span(f"{name}.{key}"), help="remove it")


def _floor(spec: Spec, name: str, block: TrainedRole) -> Iterator[Diagnostic]:
    optimizer, floor = block.optimizer, spec.mark(f"{name}.optimizer.min_lr")
    if optimizer.min_lr > optimizer.lr:
        message = f"`min_lr` is {optimizer.min_lr:g}, above the {optimizer.lr:g} of `lr`"
        yield CONFLICTING_KEYS(message, floor, spec.mark(f"{name}.optimizer.lr"))
    elif optimizer.min_lr and optimizer.schedule == "constant":
        help = "add `schedule = cosine` or `linear`"
        yield CONFLICTING_KEYS("`min_lr` has no effect on a constant learning rate", floor, help=help)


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
    yield from _needs(spec, name, "checkpoint_folder", "stays_on")
    first = next(iter(block.path or [path for source in block.source.values() for path in source.path]), "")
    if block.stays_on and "://" in first and not block.checkpoint_folder:
        message = f"`{name}` is read from a URL, so it needs a `checkpoint_folder` on the nodes of `{block.stays_on}`"
        yield MISSING_KEY(message, spec.span(f"{name}.stays_on"), help="its tokenized rows are kept there too")
    if spec.declared[name].kind != "random":
        if block.source:
            yield from _mixture(spec, name, block)
        elif not block.path and name not in spec.doubtful:
            yield MISSING_KEY(f"data `{name}` lacks `path`", spec.span(name), help='add `path = "..."`')
        return
    of_files = ("path", "split", "subset", "overlong", "shuffle", "columns", "chat_template", "chat_template_kwargs")
    for key in (*of_files, *(f"source.{source}" for source in block.source)):
        if spec.written(f"{name}.{key}"):
            message = f"`{key}` has no effect on `random` data, which reads no file"
            yield CONFLICTING_KEYS(message, spec.span(f"{name}.{key}"), help="remove it")
    if block.batch == "all" and f"{name}.batch" not in spec.doubtful:
        message = "`random` data has no end, so `batch` cannot be `all`"
        yield CONFLICTING_KEYS(message, spec.mark(f"{name}.batch"), help="give a number of rows")


def _mixture(spec: Spec, name: str, block: Data) -> Iterator[Diagnostic]:
    for key in ("path", "split", "subset"):
        if spec.written(f"{name}.{key}"):
            message = f"`{name}` has `source` blocks, and each has its own `{key}`"
            yield CONFLICTING_KEYS(message, spec.span(f"{name}.{key}"), help="move it into a `source`")
    weighted = [f"{name}.source.{each}.weight" for each, source in block.source.items() if source.weight]
    for each, source in block.source.items():
        place = spec.span(f"{name}.source.{each}")
        if not source.path:
            yield MISSING_KEY(f"source `{each}` lacks `path`", place, help='add `path = "..."`')
        if weighted and not source.weight:
            help = "give every source a `weight`, or none"
            yield MISSING_KEY(f"source `{each}` lacks `weight`", place, spec.span(weighted[0]), help=help)
    if weighted and block.batch == "all" and f"{name}.batch" not in spec.doubtful:
        message = "`batch = all` takes every row once, so weights have no effect"
        yield CONFLICTING_KEYS(message, spec.mark(f"{name}.batch"), spec.mark(weighted[0]), help="remove the weights")


def _judge(spec: Spec, name: str, block: Reward) -> Iterator[Diagnostic]:
    for other in ("function", "rule"):
        yield from _one_of(spec, name, other, "judge")
    if not block.rubric:
        help = 'add `rubric = "Is this right? Say yes or no. {completion}"`, or the path of such a file'
        yield MISSING_KEY(f"the judge of `{name}` lacks a `rubric`", spec.span(name), help=help)
    if "://" in str(block.judge) and "model" not in block.args:
        help = 'add `args { model = "NAME" }`'
        yield MISSING_KEY("an endpoint must be told which model judges", spec.span(f"{name}.judge"), help=help)
    for argument, value in block.args.items():
        place = spec.mark(f"{name}.args.{argument}")
        if argument == "pattern":
            yield from _pattern(value, place, groups=1)
        elif "://" in str(block.judge):
            continue
        elif argument != "max_prompt_tokens":
            help = f"it takes `pattern` and `max_prompt_tokens`; sampling is set in `role {block.judge}`"
            yield UNKNOWN_KEY(f"a generator as judge has no argument `{argument}`", place, help=help)
        elif type(value) is not int or value < 1:
            yield WRONG_VALUE(f"`{argument}` takes a whole number from 1", place)


def _pattern(value: object, place: list[Label], groups: int = 0) -> Iterator[Diagnostic]:
    if not isinstance(value, str):
        yield WRONG_VALUE("`pattern` takes text in quotes", place)
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            if re.compile(value).groups < groups:
                yield WRONG_VALUE("`pattern` needs a group around the score", place, help='such as "Grade: (\\d+)"')
    except (re.error, RecursionError, OverflowError) as error:
        yield WRONG_VALUE(f"`pattern` is not a regular expression: {error}", place)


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
            yield from _pattern(value, place)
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
