"""The reference, as Markdown: for `explain`, for an editor's hover, and for the pages under docs/.

`python -m distrl.cli.manual docs` brings those pages up to date.
"""

import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from inspect import cleandoc
from pathlib import Path
from typing import NamedTuple

import distrl.compiler
from distrl.compiler.graph.signatures import FUNCTIONS, METHODS, Builtin
from distrl.dsl.diagnostic import CHECKS, Check
from distrl.dsl.examples import diff, key_example
from distrl.dsl.schema.base import Schema
from distrl.dsl.schema.forms import Form
from distrl.dsl.schema.keys import BLOCKS, DATA_KINDS, ROLE_KINDS, UNNAMED, Key, keys_of
from distrl.dsl.schema.roles import VERL_DISPATCH, RewardModel
from distrl.dsl.wording import listing

MARKER = "<!-- Generated from here on by `python -m distrl.cli.manual docs`. -->"

# Each block's name in a dotted key, its header, and its schema.
SECTIONS: list[tuple[str, str, type[Schema]]] = [
    *(
        (name, name if name in UNNAMED else f"{name} NAME{': KIND' * (name == 'data')}", schema)
        for name, schema in BLOCKS.items()
    ),
    *((kind, f"role NAME: {kind}", schema) for kind, schema in ROLE_KINDS.items()),
    ("reward", "role NAME: reward { model = .. }", RewardModel),
]
WORDS = {
    "step": "In the pipeline, `step` counts from 1 and `steps` is the last. An expression of them can stand for a "
    "coefficient, a temperature or a clip: `0.01 * (1 - step / steps) * kl(base)`. See also `ramp`.",
    "where": "`where = VALUE` on a loss term leaves out the rows or tokens at which the value is 0, from its sum and "
    "from its divisor: `ppo_clip(advantages, where = not samples.truncated)`.",
    "truncated": "`samples.truncated` is 1 for a row that ran into `max_new_tokens`. `samples.length` counts a row's "
    "trained tokens, and `samples.NAME` is a numeric column of its data.",
    "import": '`import "models.dsl"` adds the declarations of another file. The path is relative to this one.',
    "param": "`param nodes = 2` names a value. `--set nodes=4` overrides it.",
    "role": f"`role NAME: KIND {{ .. }}` declares what the pipeline calls. The kinds are {listing(ROLE_KINDS)}.",
    "pipeline": "`pipeline { .. }` is one training step: statements that run as if in written order.",
    "every": "`every 10 { .. }` in the pipeline runs its statements in every tenth step.",
    "when": "`when step > 10 { .. }` in the pipeline runs its statements in the steps for which the comparison holds.",
    "evaluate": "`evaluate every 50 { .. }` in the pipeline runs its statements before the first step, after every "
    "50th and after the last, on all rows of their data. Without `every 50`, only before and after the run.",
    "sweep": "`sweep { .. }` lists the points that `distrl sweep` runs: every combination of its lines.",
    "vary": "`vary KEY in [..]` in a sweep tries each value. `vary A, B in [[..], ..]` changes keys together.",
    "grow": "`grow KEY in [..]` in a sweep tries the values in order, and ends at the first failure.",
    "auto": "`auto` leaves a size or setting to the compiler, which takes the fastest legal choice that fits.",
    **{kind: f"`data NAME: {kind}`: {meaning}" for kind, meaning in DATA_KINDS.items()},
}


class Located(NamedTuple):
    path: tuple[str, ...]  # such as ("policy", "parallel", "tp")
    schema: type[Schema]
    key: Key


def all_checks() -> dict[str, Check]:
    # A check registers itself when the module that raises it is imported.
    for module in pkgutil.walk_packages(distrl.compiler.__path__, "distrl.compiler."):
        if ".importers." not in module.name:  # those have no checks, and need extras
            import_module(module.name)
    return dict(sorted(CHECKS.items()))


def all_keys() -> Iterator[Located]:
    def below(path: tuple[str, ...], schema: type[Schema]) -> Iterator[Located]:
        for key in keys_of(schema).values():
            yield Located((*path, key.name), schema, key)
            yield from below((*path, key.name), key.schema) if key.schema else ()

    for name, _, schema in SECTIONS:
        yield from below((name,), schema)


def check_page(check: Check) -> str:
    summary, _, rest = cleandoc(check.explanation).partition("\n\n")
    parts = [f"### `{check.code}`", f"{check.severity.capitalize()}. {summary}", rest, f"```diff\n{diff(check)}\n```"]
    return "\n\n".join(filter(None, parts))


def key_page(title: str, schema: type[Schema], key: Key) -> str:
    facts = [f"It takes {_takes(key)}.", "Required." if key.required else key.default and f"Default: {key.default}."]
    example = key_example(schema, key.name)
    parts = [f"### {title}", key.description, " ".join(facts).strip(), _code(example) if example else ""]
    return "\n\n".join(filter(None, parts))


def block_page(header: str, schema: type[Schema]) -> str:
    kinds = [f"- `{kind}`: {meaning}" for kind, meaning in DATA_KINDS.items() if header.startswith("data")]
    keys = [f"- `{key.name}`{' (required)' * key.required}: {key.description}" for key in keys_of(schema).values()]
    return "\n\n".join(filter(None, [f"### `{header}`", schema.__doc__, "\n".join(kinds), "Keys:", "\n".join(keys)]))


def builtin_page(builtin: Builtin) -> str:
    owner = f"A method of {listing(builtin.kinds)} roles. " if builtin.kinds else ""
    takes = [
        f"- `{name}`: {takes.description if isinstance(takes, Form) else listing(takes, 'or')}"
        for name, takes, _ in builtin.parameters
    ]
    about = f"{owner}{builtin.description} Gives {builtin.gives}."
    return "\n\n".join(filter(None, [f"### `{builtin.signature}`", about, "\n".join(takes), _code(builtin.example)]))


def _code(text: str) -> str:
    return f"```\n{text}\n```"


def _takes(key: Key) -> str:
    if key.schema:
        return f"{'a name and ' * key.open}a block of {listing(keys_of(key.schema))}"
    described = key.form.description if key.form else ""
    if key.name == "dispatch":
        described += f" (or verl's {', '.join(f'`{theirs}`' for theirs in VERL_DISPATCH)})"
    return f"a block of `NAME = value`, each {described}" if key.open else described


def _table(schema: type[Schema], shown: dict[Key, str], section: str) -> str:
    """A key that an earlier role has too is described there alone."""
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    shared: dict[str, list[str]] = {}
    for key in keys_of(schema).values():
        if section in ROLE_KINDS and key in shown:
            shared.setdefault(shown[key], []).append(key.name)
            continue
        if section in ROLE_KINDS:
            shown[key] = section
        outer = f"{key.name}{'.NAME' * key.open}."
        for prefix, row in [
            ("", key),
            *((outer, inner) for inner in (keys_of(key.schema) if key.schema else {}).values()),
        ]:
            takes = f"a block{' with a name' * row.open}" if row.schema else _takes(row)
            default = "required" if row.required else row.default
            rows.append(f"| `{prefix}{row.name}` | {takes} | {default} | {row.description} |")
    remarks = [f"As in a `{kind}`: {listing(names)}." for kind, names in shared.items()]
    return "\n\n".join(filter(None, [" ".join(remarks), "\n".join(rows) if len(rows) > 2 else ""]))


def language_reference() -> str:
    parts = ["## Blocks"]
    shown: dict[Key, str] = {}
    for name, header, schema in SECTIONS:
        kinds = "\n".join(f"- `{kind}`: {meaning}" for kind, meaning in DATA_KINDS.items() if name == "data")
        parts += [f"### `{header}`", schema.__doc__ or "", kinds, _table(schema, shown, name)]
    parts += ["## Methods", *map(builtin_page, METHODS.values())]
    parts += ["## Functions", *map(builtin_page, FUNCTIONS.values())]
    return "\n\n".join(filter(None, parts))


def diagnostics_reference() -> str:
    checks = all_checks().values()
    summaries = (re.sub(r"\s+", " ", cleandoc(check.explanation).partition("\n\n")[0]) for check in checks)
    rows = (
        f"| [`{check.code}`](#{check.code}) | {check.severity} | {summary} |"
        for check, summary in zip(checks, summaries, strict=True)
    )
    table = "\n".join(["| Code | Severity | Summary |", "|---|---|---|", *rows])
    return "\n\n".join(["## Codes", table, *map(check_page, checks)])


def current_pages(folder: Path) -> dict[Path, str]:
    """Each page's hand-written start, followed by its generated part."""
    generated = {folder / "language.md": language_reference(), folder / "diagnostics.md": diagnostics_reference()}
    return {
        path: f"{path.read_text(encoding='utf-8').partition(MARKER)[0]}{MARKER}\n\n{text}\n"
        for path, text in generated.items()
    }


if __name__ == "__main__":
    for page, content in current_pages(Path(sys.argv[1])).items():
        page.write_text(content, encoding="utf-8")
