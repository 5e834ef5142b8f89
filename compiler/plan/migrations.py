"""How the plans of earlier releases are read. Checkpoints hold them, so no step is ever removed.

A new field whose default is what an older plan meant needs no step.
"""

from distrl.compiler.plan.formats import Document, Format
from distrl.compiler.plan.plan import FORMAT_VERSION


def _unmerge_generators(plan: Document) -> None:
    """A generator holds its policy's adapters, where it had them merged into its weights."""
    for call in plan["calls"]:
        if call["op"] == "sync":
            policy, generator = plan["roles"][call["source"]], plan["roles"][call["role"]]
            generator["generation"] |= {"lora": (policy["training"] or {}).get("lora"), "policy_dtype": policy["dtype"]}


PLAN_FORMAT = Format(FORMAT_VERSION, {2: (_unmerge_generators,)})
