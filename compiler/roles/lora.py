"""LoRA's `targets` against the projections that a model has."""

from collections.abc import Iterator

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.families.registry import names_of
from distrl.compiler.plan.architecture import Architecture, Attention, DeltaNet, Dense, Experts, LatentAttention
from distrl.compiler.plan.roles import Lora
from distrl.dsl.diagnostic import Check
from distrl.dsl.schema import roles
from distrl.dsl.wording import listing

UNKNOWN_TARGET = Check(
    "unknown-target",
    "error",
    """LoRA's `targets` name a projection that the model lacks, or that takes no adapter.

    Embeddings, the head, routers and routed experts take none. On the transformers engine the run checks the names.""",
    example="""
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-4 }
    -   lora { rank = 8, targets = ["query", "value"] }
    +   lora { rank = 8, targets = ["q_proj", "v_proj"] }
      }""",
    context=SUPERVISED,
)


def check_targets(context: Context, name: str, block: roles.ModelRole) -> None:
    model = context.models.get(block.model)
    if not isinstance(block, roles.Policy) or not block.lora or not model or model.architecture.on_transformers:
        return
    modules = list(adaptable(model.architecture))
    for target in block.lora.targets:
        if not any(map(Lora(rank=1, alpha=1, targets=(target,)).adapts, modules)):
            known = dict.fromkeys(module.rpartition(".")[2] for module in modules)
            message = f"`{block.model}` has no projection `{target}` that LoRA can adapt"
            marks = context.spec.mark(f"{name}.lora.targets")
            context.report(UNKNOWN_TARGET(message, marks, help=f"it has {listing(known, most=20)}"))


def adaptable(architecture: Architecture) -> Iterator[str]:
    """Their names on the hub."""
    names = names_of(architecture)
    for index, layer in enumerate(architecture.layers):
        match layer.mixer:
            case Attention():
                own = [f"{names.attention}.{it}" for it in (*names.qkv, names.out)]
            case LatentAttention(query_rank=rank):
                own = [f"{names.attention}.{it}" for it in ("q_b_proj" if rank else "q_proj", names.out)]
            case DeltaNet():
                own = [f"{names.delta_net}.{it}" for it in (*dict.fromkeys(names.delta_inputs), "out_proj")]
        match layer.feed_forward:
            case Dense():
                own += [f"{names.mlp}.{it}" for it in (*names.up, names.down)]
            case Experts(shared=shared):
                own += [f"{names.mlp}.{names.shared_expert}.{it}" for it in (*names.up, names.down) if shared]
        yield from (f"{names.layers}.{index}.{it}" for it in own)
