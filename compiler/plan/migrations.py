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


def _cap_importance_weights(plan: Document) -> None:
    """Updates get the default `cap`, unless the plan lacks the old log-probs that their weights would need."""
    updated = set()
    for call in plan["calls"]:
        if call["op"] == "train":
            is_only_update = call["role"] not in updated and call["updates"] * call["epochs"] == 1
            kinds = {term["kind"] for term in call["loss"]}
            # Format 1 provided them for `ppo_clip` and `gspo` alone.
            if "custom" in kinds and kinds.isdisjoint(("ppo_clip", "gspo")) and not is_only_update:
                call["cap"] = None
            updated.add(call["role"])


PLAN_FORMAT = Format(FORMAT_VERSION, {2: (_unmerge_generators, _cap_importance_weights)})
