"""The model that an earlier run trained."""

import os

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.runs import NoWeights, folder_of, is_run, trained_in
from distrl.dsl.diagnostic import Check, Refusal

UNUSABLE_RUN = Check(
    "unusable-run",
    "error",
    "A model's `source` is a run's folder that has no checkpoint yet, or has several trained policies and names none.",
    example="""
    - model tiny { source = "./runs/sft" }
    + model tiny { source = "HuggingFaceTB/SmolLM2-135M" }""",
    context=SUPERVISED,
    files={"runs/sft/run.json": '{"format_version": 1}'},
)


def earlier_model(context: Context, name: str, source: str) -> Model | None:
    """None for a source that is no run."""
    folder = folder_of(source)
    if not os.path.isabs(folder) or not is_run(folder):
        return None
    try:
        _, role, plan = trained_in(folder)
    except NoWeights as error:
        raise Refusal(
            UNUSABLE_RUN(str(error).replace(str(folder), source), context.spec.mark(f"{name}.source"))
        ) from None
    return plan.model_of(role)
