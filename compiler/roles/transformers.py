"""Refuses the settings of a role that only the Megatron engine honours."""

from collections.abc import Iterator

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.families.registry import all_families
from distrl.compiler.layout.legality import SIZES
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.roles.vllm import uses_vllm
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema import roles

UNSUPPORTED_BY_TRANSFORMERS = Check(
    "unsupported-by-transformers",
    "error",
    """A role whose model runs on the transformers engine has a setting that only the Megatron engine honours.

    That engine runs a model's own code, whole, on each dp rank, and `distributed_optimizer` shards it with FSDP2. It
    has no other parallel size, and no `edge`, `megatron`, `replay_routing`, `offload`, `overlap_grad_reduce`, selective
    `recompute`, Muon or training in fp16.""",
    example="""
      model tiny { source = "HuggingFaceTB/SmolLM2-1.7B", family = transformers }
      role actor: policy {
        model = tiny, pool = main, optimizer { lr = 1e-5 }
    -   parallel { tp = 2 }
    +   distributed_optimizer = true
      }""",
    context=SUPERVISED,
)
_UNSPLIT = "its own code computes whole layers on whole rows"


def check_transformers(context: Context, name: str, block: roles.ModelRole) -> None:
    model = context.models.get(block.model)
    if model is None or not model.architecture.on_transformers:
        return
    spec, faults = context.spec, list(_faults(context, name, block))
    for key, what, why, help in faults:
        context.report(
            UNSUPPORTED_BY_TRANSFORMERS(
                f"`{name}` cannot have {what} on the transformers engine: {why}",
                spec.mark(key),
                spec.mark(f"{block.model}.{'family' if spec.written(f'{block.model}.family') else 'source'}"),
                notes=[_reason(block.model, model.architecture)],
                help=help,
            )
        )
    if faults:
        raise Refusal


def _reason(model: str, architecture: Architecture) -> str:
    if architecture.model_type in all_families():
        return f"`{model}` is on that engine because of its `family`"
    return f"`{model}` is on that engine because it is a {architecture.model_type} model"


def _faults(context: Context, name: str, block: roles.ModelRole) -> Iterator[tuple[str, str, str, str]]:
    """Each one's key, the setting, the reason and the remedy."""
    trained = block if isinstance(block, roles.TrainedRole) else None
    spread = "remove it" + (", and shard the model with `distributed_optimizer = true`" if trained else "")
    for size in () if uses_vllm(block) else SIZES[1:]:
        if isinstance(value := getattr(block.parallel, size), int) and value > 1:
            yield f"{name}.parallel.{size}", f"{size} = {value:,}", _UNSPLIT, spread
    if block.parallel.layers is not None:
        yield f"{name}.parallel.layers", "`layers`", "it has no pipeline stages", "remove it"
    if getattr(block, "edge", None):
        yield f"{name}.edge", "an `edge`", "a model's own code cannot be cut between two sites", "remove it"
    if block.megatron:
        yield f"{name}.megatron", "`megatron` settings", "Megatron has no part in it", "remove them"
    if isinstance(block, roles.Policy) and block.replay_routing:
        yield f"{name}.replay_routing", "`replay_routing`", "the model's own routers choose its experts", "remove it"
    if trained is None:
        return
    if trained.offload not in ((), "auto"):
        lean = "use `recompute = full` or `distributed_optimizer = true`"
        yield f"{name}.offload", "`offload`", "it keeps activations and moments on the device", lean
    if trained.recompute == "selective":
        yield f"{name}.recompute", "`recompute = selective`", "it recomputes whole layers alone", "use `full` or `none`"
    if context.spec.written(key := f"{name}.overlap_grad_reduce"):
        why = "sharded gradients are always reduced during the backward pass, and whole ones after it"
        yield key, "`overlap_grad_reduce`", why, "remove it"
    if trained.optimizer.kind == "muon":
        yield f"{name}.optimizer.kind", "Muon", "it cannot tell which tensors fuse several matrices", "use `adamw`"
    if context.spec.models[block.model].dtype == "fp16":
        yield (
            f"{block.model}.dtype",
            "fp16",
            "it has no loss scaling, so small gradients would vanish",
            "use bf16 or fp32",
        )
