"""Secrets and `${env:NAME}` belong in `env` and in the arguments of the user's code."""

import re
from collections.abc import Iterator

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.plan.secret_patterns import REFERENCE, has_secret_form, may_be_secret_name
from distrl.dsl import syntax
from distrl.dsl.diagnostic import Check
from distrl.dsl.evaluate import Evaluator

MISPLACED_SECRET = Check(
    "misplaced-secret",
    "error",
    """A token, a URL's password or `${env:NAME}` is in a key that plans and checkpoints store as it is.

    Only `env`, `args`, `mcp` and the arguments of your own methods and losses can hold a secret or a variable.""",
    example="""
    - data chats: examples { path = "https://me:${env:PASSWORD}@example.com/chats.jsonl", batch = 16, max_tokens = 64 }
    + data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64 }""",
    context=SUPERVISED,
)
BAD_VARIABLE = Check(
    "bad-variable",
    "error",
    "A value is meant to come from the environment, but is not written `${env:NAME}`, and would be passed as it is.",
    example="""
    - role actor: policy { model = tiny, pool = main, env { API_KEY = "$KEY" }, optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main, env { API_KEY = "${env:KEY}" }, optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
_AS_IN_A_SHELL = re.compile(r"(?:Bearer )?\$\{?(?:oc\.env:)?([A-Z_][A-Z0-9_]*)\}?")


def check_secrets(context: Context) -> None:
    spec = context.spec
    for key, entry in spec.entries.items():
        if not isinstance(entry, syntax.Assign):
            continue
        _, block, *_ = key.split(".")
        name = entry.name.name
        for text in _texts(spec.evaluator, entry.value):
            if block not in ("env", "args", "mcp"):
                if "${env:" in text or has_secret_form(text):
                    help = "give a path, a name or s3://..; the hub's token comes from HF_TOKEN or `hf auth login`"
                    what = "a variable" if "${env:" in text else "a token or a password"
                    context.report(MISPLACED_SECRET(f"`{name}` cannot hold {what}", spec.mark(key), help=help))
            elif "${env:" in REFERENCE.sub("", text):
                message = f"`{name}` has `${{env:` without a variable's name and `}}`"
                context.report(BAD_VARIABLE(message, spec.mark(key), help="write `${env:NAME}`"))
            elif (meant := _AS_IN_A_SHELL.fullmatch(text)) and may_be_secret_name(name):
                message = f"`{name}` would get this text, and not the variable's value"
                context.report(BAD_VARIABLE(message, spec.mark(key), help=f"write `${{env:{meant[1]}}}`"))


def _texts(evaluator: Evaluator, value: syntax.Expr) -> Iterator[str]:
    seen: set[str] = set()
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, syntax.Text):
            yield node.value
        elif isinstance(node, syntax.ListOf):
            pending += node.items
        elif isinstance(node, syntax.Name) and node.name not in seen and (found := evaluator.params.get(node.name)):
            seen.add(node.name)
            pending.append(found.value)
