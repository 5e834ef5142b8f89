"""Checks a role's `megatron { }` block."""

from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.plan.megatron_config import LAYOUT_DEPENDENT, RESERVED, SETTABLE
from distrl.dsl.diagnostic import Check
from distrl.dsl.schema import roles
from distrl.dsl.wording import closest, listing


def _example(wrong: str, right: str) -> str:
    return f"""
      role actor: policy {{
        model = tiny, pool = main, optimizer {{ lr = 1e-5 }}
    -   megatron {{ {wrong} }}
    +   megatron {{ {right} }}
      }}"""


MEGATRON_SETTING = Check(
    "megatron-setting",
    "error",
    f"""A `megatron` block has a setting that cannot be passed through, has the wrong value, or would have no effect.

    It takes {listing(SETTABLE, most=100)}.""",
    example=_example("deterministic = true", "deterministic_mode = true"),
    context=SUPERVISED,
)
LAYOUT_DEPENDENT_RESULT = Check(
    "layout-dependent",
    "warning",
    """A setting makes the result depend on the layout and the micro-batches.

    Dropout, the experts' auxiliary losses and token dropping are off by default for this reason.""",
    example=_example("hidden_dropout = 0.1", "hidden_dropout = 0"),
    context=SUPERVISED,
)
_FORMS: dict[type, str] = {bool: "`true` or `false`", float: "a number of at least 0"}


def megatron_settings(context: Context, role: str, block: roles.ModelRole) -> dict[str, Any]:
    for name, value in block.megatron.items():
        marks = context.spec.mark(f"{role}.megatron.{name}")
        if name in RESERVED:
            context.report(MEGATRON_SETTING(f"`{name}` cannot be set: {RESERVED[name]}", marks, help="remove it"))
        elif name not in SETTABLE:
            meant = closest(name, SETTABLE)
            help = f"did you mean `{meant}`?" if meant else f"the settings are {listing(SETTABLE)}"
            context.report(MEGATRON_SETTING(f"`{name}` is no Megatron setting that distrl passes on", marks, help=help))
        elif fault := _wrong_value(name, value) or _without_effect(context, block, name):
            context.report(MEGATRON_SETTING(f"`{name}` {fault}", marks))
        elif name in LAYOUT_DEPENDENT and value:
            message = f"with `{name}` above 0, the results of `{role}` depend on its layout and micro-batches"
            context.report(LAYOUT_DEPENDENT_RESULT(message, marks))
    return dict(block.megatron)


def _wrong_value(name: str, value: Any) -> str | None:
    form = SETTABLE[name]
    if isinstance(form, tuple):
        return None if value in form else f"must be {listing(form, 'or')}"
    if type(value) not in ((int, float) if form is float else (form,)) or value < 0:
        return f"must be {_FORMS[form]}"
    return "must be below 1" if name.endswith("_dropout") and value >= 1 else None


def _without_effect(context: Context, block: roles.ModelRole, name: str) -> str | None:
    model = context.models.get(block.model)
    if name.startswith("moe_") and model and not model.shape.experts:
        return f"has no effect: `{block.model}` has no experts"
    experts = model.architecture.experts if model else None
    if name in LAYOUT_DEPENDENT and name.startswith("moe_") and experts and experts.router != "softmax":
        return f"cannot be used with the sigmoid router of `{block.model}`"
    return None
